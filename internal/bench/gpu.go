package bench

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/mem"
	"github.com/shunter-ep/shunter/internal/shm"
)

// inside makes driver calls in a context, and stops at the first that fails.
func inside(cuda *driver.Context, calls ...func() error) error {
	if err := cuda.Enter(); err != nil {
		return err
	}
	defer cuda.Leave()
	for _, call := range calls {
		if err := call(); err != nil {
			return err
		}
	}
	return nil
}

// gpuRank is a rank's own way to the driver.
type gpuRank struct {
	cuda   *driver.Context
	stream driver.Stream
	// mark is a timing event.
	mark driver.Event
	// sweep is several times the L2 cache. Only the first rank on each GPU has it.
	sweep mem.Span
}

// poll waits for the rank's stream without sleeping, for at most that long.
func (g *gpuRank) poll(limit time.Duration) (done bool, err error) {
	for start := time.Now(); time.Since(start) < limit; runtime.Gosched() {
		if err = g.cuda.Enter(); err == nil {
			done, err = g.cuda.StreamQuery(g.stream)
			g.cuda.Leave()
		}
		if done || err != nil {
			break
		}
	}
	return done, err
}

func (g *gpuRank) fill(s mem.Span, value byte) error {
	if s.Bytes == 0 {
		return nil
	}
	return inside(g.cuda, func() error { return g.cuda.MemsetD8Async(s.Addr, value, s.Bytes, g.stream) })
}

// flush queues a write that drives everything else out of the L2 cache.
func (g *gpuRank) flush() error { return g.fill(g.sweep, 0) }

func (g *gpuRank) record() error {
	return inside(g.cuda, func() error { return g.cuda.EventRecord(g.mark, g.stream) })
}

func (g *gpuRank) await(e driver.Event) error {
	return inside(g.cuda, func() error { return g.cuda.StreamWaitEvent(g.stream, e) })
}

// gpus is what the ranks of this process share: a stream on the first one's GPU,
// from which they are started and timed, and pinned memory.
type gpus struct {
	cuda       *driver.Context
	stream     driver.Stream
	start, end driver.Event
	// count is the number of GPUs that the ranks of this process use.
	count int
	// pinned has a chunk for each worker, and then the gate.
	pinned []byte
	gate   mem.Addr
	opened uint32
	// undo holds what close must release, in the order of acquisition.
	undo []func() error
}

// open returns a hold on a GPU's context, which lasts until close.
func (g *gpus) open(ordinal int) (*driver.Context, error) {
	gpu, err := driver.GetDevice(ordinal)
	if err != nil {
		return nil, err
	}
	cuda, err := driver.Open(gpu)
	if err == nil {
		g.undo = append(g.undo, cuda.Close)
	}
	return cuda, err
}

// keep has close call release in a context, unless err says that there is nothing
// to release. It returns err.
func (g *gpus) keep(err error, cuda *driver.Context, release func() error) error {
	if err == nil {
		g.undo = append(g.undo, func() error { return inside(cuda, release) })
	}
	return err
}

func (g *gpus) newEvent(cuda *driver.Context, e *driver.Event) func() error {
	return func() (err error) {
		*e, err = cuda.NewTimingEvent()
		return g.keep(err, cuda, func() error { return cuda.DestroyEvent(*e) })
	}
}

func (c *crew) openGPUs() (err error) {
	g := &gpus{}
	c.gpus = g
	seen := map[int]bool{}
	for _, r := range c.ranks {
		ordinal := r.Device().Info().Ordinal
		r.gpu = &gpuRank{stream: driver.Stream(r.Queue().Stream)}
		if r.gpu.cuda, err = g.open(ordinal); err != nil {
			return err
		}
		properties, err := r.gpu.cuda.Device().Properties()
		if err == nil && !seen[ordinal] {
			seen[ordinal] = true
			r.gpu.sweep, err = r.Alloc(min(4*int64(properties.L2Bytes), flushBytes))
		}
		if err = errors.Join(err, inside(r.gpu.cuda, g.newEvent(r.gpu.cuda, &r.gpu.mark))); err != nil {
			return err
		}
	}
	g.count = len(seen)
	if g.cuda, err = g.open(c.info().Ordinal); err != nil {
		return err
	}
	const gatePage = 64 << 10
	if g.pinned, err = shm.Private(int64(c.cores)*chunkBytes + gatePage); err != nil {
		return err
	}
	g.undo, g.gate = append(g.undo, func() error { return shm.Free(g.pinned) }), mem.Of(g.pinned[c.cores*chunkBytes:])
	return inside(g.cuda, g.newEvent(g.cuda, &g.start), g.newEvent(g.cuda, &g.end),
		func() (err error) {
			g.stream, err = g.cuda.NewStream(0)
			return g.keep(err, g.cuda, func() error { return g.cuda.DestroyStream(g.stream) })
		},
		func() error {
			err := g.cuda.HostRegister(mem.Of(g.pinned), int64(len(g.pinned)))
			return g.keep(err, g.cuda, func() error { return g.cuda.HostUnregister(mem.Of(g.pinned)) })
		})
}

// close may wait for the whole GPU, so no rank may be waiting there.
func (g *gpus) close() (err error) {
	for g != nil && len(g.undo) > 0 {
		last := len(g.undo) - 1
		err, g.undo = errors.Join(err, g.undo[last]()), g.undo[:last]
	}
	return err
}

func (g *gpus) staging(worker int) []byte {
	if g == nil {
		return nil
	}
	return g.pinned[worker*chunkBytes:][:chunkBytes]
}

// errGate means that the host had to wait before all the work was queued.
var errGate = errors.New("the launches did not fit behind the gate")

// gateTime is how long the gate may stay shut. A stream's wait has no deadline of
// its own, and the host may be waiting for work that lies behind it.
const gateTime = 2 * time.Second

// behindGate holds the timing stream while queue runs, so that what follows on
// that stream is not paced by the host. The start event marks the release.
func (g *gpus) behindGate(queue func() error) error {
	g.opened++
	word, value := mem.At[uint32](g.gate), g.opened
	overdue := time.AfterFunc(gateTime, func() { atomic.StoreUint32(word, value) })
	defer atomic.StoreUint32(word, value)
	err := inside(g.cuda,
		func() error {
			at, err := g.cuda.HostGetDevicePointer(g.gate)
			if err != nil {
				return err
			}
			return g.cuda.StreamWaitValue32(g.stream, at, value, driver.WaitAtLeast)
		},
		func() error { return g.cuda.EventRecord(g.start, g.stream) })
	if err == nil {
		err = queue()
	}
	if !overdue.Stop() && err == nil {
		return errGate
	}
	return err
}

// finish records the end event after the work on the timing stream.
func (g *gpus) finish() error {
	return inside(g.cuda, func() error { return g.cuda.EventRecord(g.end, g.stream) })
}

// elapsed waits for the timing stream, and returns the time between two events.
func (g *gpus) elapsed(ctx context.Context, from, to driver.Event) (took time.Duration, err error) {
	err = inside(g.cuda,
		func() error { return g.cuda.Synchronize(ctx, g.stream) },
		func() (err error) {
			took, err = g.cuda.Elapsed(from, to)
			return err
		})
	return took, err
}

// alone times work that queue puts on the timing stream.
func (g *gpus) alone(ctx context.Context, queue func() error) (time.Duration, error) {
	if err := g.behindGate(func() error { return inside(g.cuda, queue, g.finish) }); err != nil {
		return 0, err
	}
	return g.elapsed(ctx, g.start, g.end)
}

// gatedWaves is the most waves whose launches surely fit in a stream's queue.
const gatedWaves = 64

// settle poisons a call's outputs if asked, flushes the GPUs' caches, and waits.
func (c *crew) settle(ctx context.Context, op *operation, poison bool) error {
	for _, r := range c.ranks {
		if poison {
			if err := r.poison(ctx, op); err != nil {
				return err
			}
		}
	}
	for _, r := range c.ranks {
		if r.gpu == nil {
			break
		}
		if err := errors.Join(r.gpu.flush(), r.wait(ctx)); err != nil {
			return err
		}
	}
	return nil
}

// waitAll waits for the streams of all ranks.
func (c *crew) waitAll(ctx context.Context) error {
	return c.each(ctx, func(ctx context.Context, r *rank) error { return r.Sync(ctx, r.Queue().Stream) })
}

// repeat takes samples one by one, each from a settled device.
func (c *crew) repeat(ctx context.Context, op *operation, iters int, sample func() (time.Duration, error)) (samples, error) {
	c.progress.Expect(iters)
	times := make([]time.Duration, iters)
	for i := range times {
		err := errors.Join(context.Cause(ctx), c.settle(ctx, op, op != nil && i == iters-1))
		if err == nil {
			times[i], err = sample()
		}
		if err != nil {
			return nil, err
		}
		c.progress.Step()
	}
	return sorted(times), nil
}

// gatedTimes times a call on the GPU's clock. Each rank queues it on its own
// stream, between the common start event and an event of its own.
func (c *crew) gatedTimes(ctx context.Context, op *operation, iters int) (samples, error) {
	g := c.gpus
	queue := func() error {
		return c.each(ctx, func(ctx context.Context, r *rank) error {
			if err := r.gpu.await(g.start); err != nil {
				return err
			}
			return errors.Join(op.start(r, ctx, r.Queue(), false), r.gpu.record())
		})
	}
	return c.repeat(ctx, op, iters, func() (time.Duration, error) {
		err := g.behindGate(queue)
		// If some rank could not queue its call, the others wait for it in vain.
		if err == nil || errors.Is(err, errGate) {
			err = cmp.Or(c.waitAll(ctx), err)
		}
		if err != nil {
			return 0, err
		}
		var last time.Duration
		for _, r := range c.ranks {
			took, err := g.elapsed(ctx, g.start, r.gpu.mark)
			if err != nil {
				return 0, err
			}
			last = max(last, took)
		}
		return last, nil
	})
}
