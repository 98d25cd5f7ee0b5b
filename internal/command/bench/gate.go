package bench

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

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

// capture makes a graph of what queue puts on the timing stream, and returns its launch.
func (g *gpus) capture(queue func() error) (launch func() error, err error) {
	var replay driver.GraphExec
	launch = func() error { return g.cuda.GraphLaunch(replay, g.stream) }
	record := func() error {
		if err := g.cuda.BeginCapture(g.stream, driver.CaptureRelaxed); err != nil {
			return err
		}
		queued := queue()
		graph, err := g.cuda.EndCapture(g.stream)
		if err != nil {
			return errors.Join(queued, err)
		}
		if err = queued; err == nil {
			replay, err = g.cuda.Instantiate(graph)
			err = g.keep(err, g.cuda, func() error { return g.cuda.DestroyGraphExec(replay) })
		}
		return errors.Join(err, g.cuda.DestroyGraph(graph))
	}
	return launch, inside(g.cuda, record)
}

// upload launches a graph for the first time, which need not fit behind the gate.
func (g *gpus) upload(ctx context.Context, launch func() error) error {
	return inside(g.cuda, launch, func() error { return g.cuda.Synchronize(ctx, g.stream) })
}

// gatedWaves is the most waves whose launches surely fit in a stream's queue.
const gatedWaves = 64

// waitAll waits for the streams of all ranks.
func (c *localRanks) waitAll(ctx context.Context) error {
	return c.each(ctx, func(ctx context.Context, r *rank) error { return r.Sync(ctx, r.Queue().Stream) })
}

// gatedTimes times a call on the GPU's clock. Each rank queues it on its own
// stream, between the common start event and an event of its own.
func (c *localRanks) gatedTimes(ctx context.Context, op *operation, iters int) (samples, error) {
	g := c.gpus
	queue := func() error {
		return c.each(ctx, func(ctx context.Context, r *rank) error {
			if err := r.gpu.await(g.start); err != nil {
				return err
			}
			return errors.Join(op.start(r, ctx, r.queue(), false), r.gpu.record())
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
