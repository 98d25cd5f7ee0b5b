package cpu

import (
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// recorder stamps the flight recorder, as the kernels' record.cuh does. It reads
// the clock once between two steps, so a step's signals count towards the next.
type recorder struct {
	// ring is mapped, since Record copies it while steps write to it.
	ring   *layout.Recorder
	opened time.Time
	nowNs  int64
	// awaited is the rank that the wait in progress has seen missing last, or -1.
	awaited int
}

func (r *recorder) open() error {
	data, err := shm.Private(mem.SizeOf[layout.Recorder]())
	r.ring, r.opened, r.awaited = mem.At[layout.Recorder](mem.Of(data)), time.Now().Add(-1), -1
	return err
}

func (r *recorder) close() error {
	ring := r.ring
	if r.ring = nil; ring == nil {
		return nil
	}
	return shm.Free(mem.BytesOf(ring))
}

// tick ends one step and begins the next.
func (r *recorder) tick() { r.nowNs = int64(time.Since(r.opened)) }

// stamp notes a step that has just ended.
func (r *recorder) stamp(c *layout.Call, step layout.Step, n layout.Round) {
	phase, begin, totals := step.Phase(), r.nowNs, &r.ring.Totals
	if !step.Stamped() {
		totals.EarlyDelivers += uint64(count(step.Op == layout.OpDeliver))
		totals.EarlySums += uint64(count(step.Op == layout.OpSum))
		r.awaited = -1
		return
	}
	r.tick()
	s := r.ring.Stamp(n, phase)
	s.BeginNs, s.EndNs, s.Wave, s.Kind = begin, r.nowNs, step.Wave, c.Signature().Kind
	s.Experts, s.Awaited, s.Round = uint16(c.Signature().Experts), int16(r.awaited), n
	totals.Steps[phase]++
	totals.StepNs[phase] += uint64(r.nowNs - begin)
	if r.awaited >= 0 {
		totals.AwaitedNs[r.awaited] += uint64(r.nowNs - begin)
		r.awaited = -1
	}
}

// load notes what a dispatch has counted.
func (r *recorder) load(g *layout.Group, c *layout.Call, n layout.Round) {
	p, totals, load := &c.Plan, &r.ring.Totals, r.ring.Load(n)
	for local, rows := range p.Totals.Add(int(p.FirstExpert)).Slice(min(int(p.LocalExperts), len(load))) {
		load[local] = rows
		totals.ExpertRows[local] += uint64(rows)
	}
	r.ring.Labels[n%layout.RecordedRounds] = layout.Label{Layer: uint16(c.Options >> layout.LayerShift), Placer: c.Signature().Placer}
	bases, bytes := p.Bases.Slice(int(g.Ranks)+1), uint64(c.Signature().TokenBytes())
	for source := range int(g.Ranks) {
		totals.Received[source] += uint64(bases[source+1]-bases[source]) * bytes
	}
}

// Record implements device.Device.
func (d *Device) Record(to []byte) error {
	copy(to, mem.BytesOf(d.recorder.ring))
	return nil
}
