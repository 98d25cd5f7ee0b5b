// Package cpu runs a rank's steps on the calling goroutine, in shared memory.
package cpu

import (
	"context"
	"fmt"
	"os"
	"runtime"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cpu/simd"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// Device is the CPU of one rank.
type Device struct {
	simd       *simd.Set
	group      *layout.Group
	state      layout.State
	rung       func()
	progressor device.Progressor
	router     plan.Router
	recorder   recorder
	// These choose the stores of packs and of returns.
	packs, returns storePolicy
	deferred       *deferredRelays

	// These are scratch space, kept so that a step allocates nothing.
	windows  []layout.Window
	packed   []int
	stagings []mem.Addr
	targets  []mem.Addr
	terms    []simd.Term
	cast     []byte
	local    [layout.MaxTopK / 64]uint64
}

// Open returns a device that uses the named routines, or the fastest.
func Open(kernels string) (*Device, error) {
	set, err := simd.Select(kernels)
	if err != nil {
		return nil, err
	}
	d := &Device{simd: set, deferred: &deferredRelays{device: Device{simd: set}}}
	return d, d.recorder.open()
}

// Info implements device.Device.
func (d *Device) Info() device.Info {
	return device.Info{Kind: device.CPU, Name: runtime.GOARCH, Kernels: d.simd.Name(), Granule: 16 << 10}
}

// Stream implements device.Device.
func (d *Device) Stream() device.Stream { return 0 }

// Alloc implements device.Device.
func (d *Device) Alloc(bytes int64) (mem.Span, error) {
	data, err := shm.Private(bytes)
	return mem.Span{Addr: mem.Of(data), Bytes: int64(len(data))}, err
}

// Free implements device.Device.
func (d *Device) Free(s mem.Span) error { return shm.Free(mem.Slice[byte](s.Addr, int(s.Bytes))) }

// Copy implements device.Device.
func (d *Device) Copy(dst, src mem.Addr, bytes int64) error {
	copy(mem.Slice[byte](dst, int(bytes)), mem.Slice[byte](src, int(bytes)))
	return nil
}

// Create implements device.Device.
func (d *Device) Create(_ string, bytes, _ int64) (device.Segment, error) {
	return device.HostSegment(shm.Create(bytes))
}

// Open implements device.Device.
func (d *Device) Open(_ string, file *os.File, bytes int64) (device.Segment, error) {
	return device.HostSegment(shm.Open(file, bytes))
}

// Renew implements device.Device.
func (d *Device) Renew(own device.Segment) error { return own.(*shm.Segment).Renew() }

// Pin implements device.Device.
func (d *Device) Pin(host device.Segment, _ int64) (device.Segment, error) { return host, nil }

// Start implements device.Device.
func (d *Device) Start(g *layout.Group, first layout.Round, rung func()) error {
	d.group, d.rung = g, rung
	d.state.Next, d.state.Broken, d.state.ActiveMask = first, 0, g.ControlBlock.At(0).ActiveMask
	clear(d.state.Writers[:])
	d.deferred.start(d)
	d.windows = make([]layout.Window, g.NodeSize)
	d.packed = make([]int, g.Nodes)
	return nil
}

// Employ has the device drive the network itself while it runs steps.
func (d *Device) Employ(progressor device.Progressor) { d.progressor = progressor }

// Run implements device.Device.
func (d *Device) Run(ctx context.Context, c *layout.Call, steps []layout.Step, _ device.Queue) error {
	if d.progressor != nil {
		defer d.progressor.Release()
	}
	callState := &d.state.CallStates[c.CallState]
	d.recorder.tick()
	for _, step := range steps {
		if step.Wave == 0 && (step.Op == layout.OpRoute || step.Op == layout.OpClaim || step.Signals&layout.SignalNode != 0) {
			callState.Stopped = 0
		}
		if d.state.Broken == 0 && callState.Stopped == 0 && step.Runs(callState.Waves) {
			d.step(ctx, c, step, callState)
		}
		if step.Last != 0 && (d.state.Broken != 0 || callState.Stopped != 0 || !round.Sound(d.group, c, 0)) {
			d.poison(c)
		}
	}
	if d.state.Broken != 0 {
		d.deferred.takeAllBack()
	}
	return nil
}

func (d *Device) step(ctx context.Context, c *layout.Call, step layout.Step, callState *layout.CallState) {
	if step.Op == layout.OpClaim {
		round.Claim(d.group, &d.state)
		return
	}
	if step.Op == layout.OpReturn && step.Wave == 0 && c.InputSignals.Words != 0 && round.Sound(d.group, c, 0) && !d.awaitInput(ctx, c) {
		return
	}
	r := &callState.Rounds[step.Wave&1]
	if step.Signals&layout.SignalNode != 0 {
		*r = d.state.Next
		d.state.Next++
		if c.IDs != 0 && c.Signature().Kind == layout.KindCombine && step.Wave == 0 && round.Sound(d.group, c, 0) {
			c.Header.Fixed.Fault = plan.ChangedID(c)
		}
	}
	switch {
	case step.Op == layout.OpRoute:
		d.router.Route(d.group, c, &d.state.ActiveMask)
		r = &d.state.Next
	case step.Op == layout.OpWait:
		d.wait(ctx, c, step, callState)
	case step.Op == layout.OpRelay && d.deferred.takeBack(*r):
		d.recorder.stamp(c, step, *r)
		return
	case step.Op == layout.OpPack && step.Part == layout.PartRest:
		// The other ranks need these rows even if this one has no room for theirs.
		d.move(c, step, *r)
	case step.Op == layout.OpDeliver && !round.Sound(d.group, c, 0), !round.Sound(d.group, c, step.Wave):
	default:
		d.move(c, step, *r)
	}
	d.recorder.stamp(c, step, *r)
	if step.Signals&layout.SignalNode != 0 {
		d.state.PeerBytes[0] += uint64(d.group.NodeSize-1) * uint64(mem.SizeOf[layout.FixedHeader]())
		round.Post(d.group, c, step.Signals, *r, shm.Wake)
	}
	if step.Signals&layout.SignalDeferred != 0 {
		d.deferred.keep(c, *r)
	}
	if step.Signals&layout.SignalLinks != 0 {
		round.Ring(d.group, c, step, *r)
		d.rung()
	}
	if step.Signals&layout.SignalRelayed != 0 {
		round.Release(d.group, *r, shm.Wake)
		d.rung()
	}
	if step.Signals&layout.SignalSettled != 0 {
		round.Settle(d.group, *r, shm.Wake)
	}
}

func (d *Device) move(c *layout.Call, step layout.Step, r layout.Round) {
	switch step.Op {
	case layout.OpNone:
	case layout.OpPack:
		first, end := c.WaveRange(step.Wave)
		d.packs.run(c, int64(end-first), func(stream bool) int64 { return d.pack(c, step, r, stream) })
	case layout.OpDeliver:
		d.deliver(c, step, r)
	case layout.OpReturn:
		d.returns.run(c, int64(c.Signature().WaveTokens), func(stream bool) int64 { return d.returnRows(c, step, r, stream) })
		d.stageWeights(c, step.Wave, r)
	case layout.OpRelay:
		d.relay(c, step.Wave, r)
	case layout.OpSum:
		d.sum(c, step, r)
	default:
		panic(fmt.Sprint("cpu: no such move: ", step.Op))
	}
	d.simd.Fence()
}

// batchTokens is how many tokens' rows are looked up before any is moved. The
// cache misses of the look-ups then overlap, instead of each waiting behind a row.
const batchTokens = 128

// cacheBytes is how much one step may write and still expect its reader to
// find it in the cache. Larger writes bypass the cache.
const cacheBytes = 4 << 20

// streams reports whether that many rows of the call should bypass the cache.
func streams(c *layout.Call, rows int64) bool { return rows*int64(c.Signature().RowBytes) > cacheBytes }

// moved counts bytes if they cross to or from another rank's memory.
func (d *Device) moved(rank int32, bytes int32) {
	if rank != d.group.Rank {
		d.state.PeerBytes[0] += uint64(bytes)
	}
}

// ReadMap implements device.Device.
func (d *Device) ReadMap(m *layout.MapReading, _ device.Queue) error {
	plan.ReadMap(m)
	return nil
}

// WriteMap implements device.Device.
func (d *Device) WriteMap(m *layout.MapReading, _ device.Queue) error {
	plan.WriteMap(m)
	return nil
}

// DispatchLayout implements device.Device.
func (d *Device) DispatchLayout(s *layout.DispatchLayout, _ device.Queue) error {
	plan.DispatchLayout(s)
	return nil
}

// Capturing implements device.Device.
func (d *Device) Capturing(device.Stream) bool { return false }

// Sync implements device.Device.
func (d *Device) Sync(context.Context, device.Stream) error { return nil }

// PeerBytes implements device.Device.
func (d *Device) PeerBytes() (int64, error) { return d.state.Moved(), nil }

// Stop implements device.Device.
func (d *Device) Stop(context.Context) {}

// Detach implements device.Device.
func (d *Device) Detach() (layout.Round, error) {
	d.state.Broken, d.progressor = 1, nil
	return d.state.Next, nil
}

// Close implements device.Device.
func (d *Device) Close() error { return d.recorder.close() }
