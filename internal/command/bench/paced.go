package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/observe/trace"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// The rates that a link can be paced at, in bytes a second.
const (
	slowestLink = 1e6
	fastestLink = 1e13
)

// readRate reads the value of a flag for a rate, in bytes a second.
func readRate(text string) (rate float64, ok bool) {
	size, perSecond := strings.CutSuffix(strings.TrimSpace(text), "/s")
	bytes, err := config.ParseBytes(size)
	// The parser would take bits for bytes.
	return float64(bytes), err == nil && perSecond && strings.HasSuffix(size, "B") && bytes >= slowestLink && bytes <= fastestLink
}

// readLink takes in the value of --link-rate.
func (j *job) readLink(text string) error {
	var ok bool
	if j.PCIe = strings.EqualFold(text, "pcie"); j.PCIe || text == "" {
		return nil
	} else if j.LinkRate, ok = readRate(text); !ok {
		return fmt.Errorf("--link-rate is %q, but must be pcie or a rate in bytes from 1MB/s to 10TB/s, such as 370GB/s", text)
	}
	return nil
}

// mirrored reports whether the job times one rank, with a link to its peers.
func (j *job) mirrored() bool { return j.LinkRate > 0 || j.PCIe || j.NICRate > 0 }

// tune puts the ranks of a run with --link-rate on one GPU, where they take turns.
func (o *options) tune(s *engine.Settings) {
	if o.linkRate != "" || o.nicRate != "" {
		s.InTurn, s.GPU = true, new(0)
	}
	if o.nicRate != "" {
		s.RanksPerNode = cmp.Or(s.RanksPerNode, engine.UsualNodeSize)
	}
}

// checkLink refuses a site on which the job's link cannot be timed.
func (j *job) checkLink(site *spawn.Site) error {
	flag := either(j.NICRate > 0, "--nic-rate", "--link-rate")
	switch {
	case !j.mirrored():
		return nil
	case site.Device != device.CUDA:
		return errors.New(flag + " needs a GPU")
	case site.Processes:
		return errors.New(flag + " runs all ranks in one process; leave out --processes, and start it without a launcher")
	case j.Sweep:
		return errors.New("a sweep looks for this machine's best settings, not a paced link's; leave out --sweep or " + flag)
	case j.NICRate > 0:
		site.GPUs, site.Here = 1, site.Here[:1]
		return j.checkNIC()
	case j.nodes() > 1 || len(j.Nodes) < 2:
		return errors.New("--link-rate needs one node of at least 2 ranks, or --nic-rate for several nodes")
	}
	site.GPUs = 1
	return nil
}

// measureLink takes the figures of one rank that has the GPU to itself.
func (c *localRanks) measureLink(ctx context.Context) (*report, error) {
	if err := c.open(ctx); err != nil {
		return nil, err
	}
	rate, err := c.copyRate(ctx)
	if err != nil {
		return nil, err
	}
	m, err := c.newMirror(ctx)
	if err == nil {
		err = c.fill(ctx, (*rank).tokenRows)
	}
	if err == nil && c.nic != nil {
		err = c.fill(ctx, (*rank).expertRows)
	}
	if err != nil {
		return nil, err
	}
	result := c.newReport(rate)
	result.TimedRank = new(m.timed.Rank())
	if result.Dispatch, err = m.figures(ctx, &dispatching, m.twice(), c.idealDispatch, rate); err != nil {
		return nil, err
	}
	if err := c.readCounts(); err != nil {
		return nil, err
	}
	if result.Combine, err = m.figures(ctx, &combining, m.ranks, c.idealCombine, rate); err != nil {
		return nil, err
	}
	empty, err := m.samples(ctx, nil, result.Combine.Iters, func() error { return nil })
	if err != nil {
		return nil, err
	}
	if result.TimerUs = new(micros(empty.median())); c.SignalSMs > 0 {
		if result.Signals, err = m.signalTimes(ctx, result.Combine.Iters, empty.median()); err != nil {
			return nil, err
		}
	}
	return result, c.conclude(ctx, result)
}

// direct reports whether a call moves rows straight to or from its peers' shared buffers.
func (j *job) direct(op *operation) bool {
	if op == &dispatching {
		return j.Shared && !j.ByExpert && !j.capped()
	}
	return j.Shared && (!j.ByExpert || j.LateWeights)
}

// figures prepares a call by the turns of some ranks, times it and checks it.
func (m *mirror) figures(ctx context.Context, op *operation, turns []*rank, idealOf func(rowCounts) ideal, copyRate float64) (*figures, error) {
	m.progress.Begin("preparing " + op.name)
	if err := m.inTurn(ctx, turns, m.turn(op)); err != nil {
		return nil, err
	}
	r, moved := m.timed, m.counts[m.timed.Rank()]
	if m.direct(op) {
		moved.peers, moved.peerChoices = moved.sentPeers, moved.sentChoices
	}
	least := idealOf(moved)
	rate, err := m.linkRate(ctx, (op == &dispatching) != m.direct(op))
	if err != nil {
		return nil, err
	}
	f := &figures{IdealPeerBytes: least.peer, Clock: "gpu"}
	took := 1e6 * ratio(float64(least.peer), rate)
	if rate > 0 {
		f.LinkUs, f.LinkGBps = new(took), new(rate/1e9)
	}
	if m.nic != nil {
		f.IdealNetworkBytes, f.perExpertBytes, f.WireUs = least.network, least.perExpert, new(1e6*float64(least.network)/m.NICRate)
		took = max(took, *f.WireUs)
	}
	f.Iters = m.iterations(time.Duration(took * 1e3))

	m.progress.Begin("timing " + op.name)
	if f.GraphUs, err = m.replayed(ctx, op, f.Iters, 1); err == nil && m.Decode && r.sent.Waves == 1 {
		f.PerRankUs, err = m.replayed(ctx, op, f.Iters, callsInARow)
	}
	if err != nil {
		return nil, err
	}
	if m.hooked() && r.sent.Waves == 1 {
		if f.LateHookUs, err = m.lateHook(ctx, op, f.Iters, 2*time.Duration(*f.GraphUs*1e3)); err != nil {
			return nil, err
		}
	}
	sent := r.NetworkBytes()
	before, err := r.Device().PeerBytes()
	if err != nil {
		return nil, err
	}
	times, err := m.samples(ctx, op, f.Iters, func() error { return m.inARow(ctx, r, op, 1) })
	if err != nil {
		return nil, err
	}
	f.setTimes(times, least.memory, copyRate)
	after, err := r.Device().PeerBytes()
	f.PeerBytes, f.NetworkBytes = (after-before)/int64(f.Iters), (r.NetworkBytes()-sent)/int64(f.Iters)
	return f, cmp.Or(err, m.noteSteps(f), m.verify(ctx, op))
}

// callsInARow is the number of decode calls that share the start of one graph.
const callsInARow = 8

// replayed returns the microseconds of each of some calls that follow each other in a graph,
// and checks their rows.
func (m *mirror) replayed(ctx context.Context, op *operation, iters, calls int) (*float64, error) {
	replay, err := m.gpus.capture(func() error { return m.inARow(ctx, m.timed, op, calls) })
	if err == nil {
		err = m.asTurnOf(ctx, m.timed, func() error { return m.gpus.upload(ctx, replay) })
	}
	if err != nil {
		return nil, err
	}
	times, err := m.samples(ctx, op, iters, replay)
	if err != nil {
		return nil, err
	}
	return new(micros(times.median()) / float64(calls)), m.verify(ctx, op)
}

// linkRate returns the bytes a second that the link carries to the timed rank, or from it.
// For PCIe that is the rate of the driver's own copies.
func (m *mirror) linkRate(ctx context.Context, inward bool) (float64, error) {
	if !m.PCIe {
		return m.LinkRate, nil
	}
	g, buffer := m.gpus, m.ranks[0].gpu.flusher
	host, err := g.pin(buffer.Bytes)
	if err != nil {
		return 0, err
	}
	to, from := mem.Of(host), buffer.Addr
	if inward {
		to, from = from, to
	}
	times, err := m.samples(ctx, nil, copies, func() error { return g.cuda.MemcpyAsync(to, from, buffer.Bytes, g.stream) })
	if err != nil {
		return 0, err
	}
	return float64(buffer.Bytes) / max(times[0], 1).Seconds(), nil
}

// samples times what queue puts on the timed rank's stream, each time after a flush of the
// cache. It poisons the call's outputs before the last time.
func (m *mirror) samples(ctx context.Context, op *operation, iters int, queue func() error) (samples, error) {
	return m.samplesOf(ctx, op, iters, func() (time.Duration, error) { return m.gpus.alone(ctx, queue) })
}

func (m *mirror) samplesOf(ctx context.Context, op *operation, iters int, take func() (time.Duration, error)) (samples, error) {
	m.progress.Expect(iters)
	r, flusher, times := m.timed, m.ranks[0], make([]time.Duration, iters)
	for i := range times {
		var err error
		if op != nil && i == iters-1 {
			err = r.poison(ctx, op)
		}
		if err = errors.Join(err, context.Cause(ctx), flusher.gpu.flush(), flusher.wait(ctx)); err == nil {
			err = m.asTurnOf(ctx, r, func() (err error) {
				times[i], err = take()
				return err
			})
		}
		if err = errors.Join(err, r.Check()); err != nil {
			return nil, err
		}
		m.progress.Step()
	}
	return sorted(times), nil
}

// step is when a step of the latest timed call ran, counted from the start of its first.
type step struct {
	Name    string  `json:"name"`
	Wave    int     `json:"wave"`
	BeginUs float64 `json:"begin_us"`
	EndUs   float64 `json:"end_us"`

	beginNs, endNs int64
}

// noteSteps reads the waves and the steps of the timed rank's latest call from its flight recorder.
func (m *mirror) noteSteps(f *figures) error {
	next, err := m.timed.cuda().NextRound()
	recorder := new(layout.Recorder)
	if err = errors.Join(err, m.timed.Device().Record(mem.BytesOf(recorder))); err != nil {
		return err
	}
	f.Waves = int(next - m.first)
	origin := int64(math.MaxInt64)
	for wave := range f.Waves {
		round := m.first + layout.Round(wave)
		for phase, name := range trace.StepNames {
			if stamp := recorder.Stamp(round, phase); stamp.Round == round && stamp.EndNs > 0 {
				origin = min(origin, stamp.BeginNs)
				f.Steps = append(f.Steps, step{Name: name, Wave: wave, beginNs: stamp.BeginNs, endNs: stamp.EndNs})
			}
		}
	}
	for i, s := range f.Steps {
		f.Steps[i].BeginUs, f.Steps[i].EndUs = micros(time.Duration(s.beginNs-origin)), micros(time.Duration(s.endNs-origin))
	}
	slices.SortFunc(f.Steps, func(a, b step) int { return cmp.Compare(a.beginNs, b.beginNs) })
	return nil
}
