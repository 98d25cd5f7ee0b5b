package bench

import (
	"context"
	"errors"
	"runtime"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
)

// inTurn reports whether one thread or stream can take the halves of all ranks.
func (c *crew) inTurn() bool {
	return c.Decode && c.whole() && c.nodes() == 1 && (c.gpus == nil || c.gpus.count == 1)
}

// splits reports whether a call has two halves. One of several waves runs whole,
// and so would wait for ranks whose turn has not come.
func (c *crew) splits(ctx context.Context, op *operation) (bool, error) {
	err := c.each(ctx, func(ctx context.Context, r *rank) error {
		if err := op.start(r, ctx, r.Queue(), true); err != nil {
			return err
		}
		return errors.Join(r.receive(ctx, r.Queue().Stream), r.wait(ctx))
	})
	return c.ranks[0].sent.Waves == 1, err
}

func (r *rank) receive(ctx context.Context, stream device.Stream) error {
	return r.Receive(ctx, r.sent.Serial, stream)
}

// halves starts the send halves of all ranks, and then their receive halves.
func (c *crew) halves(ctx context.Context, op *operation, stream device.Stream) error {
	for _, r := range c.ranks {
		if err := op.start(r, ctx, device.Queue{Stream: stream}, true); err != nil {
			return err
		}
	}
	for _, r := range c.ranks {
		if err := r.receive(ctx, stream); err != nil {
			return err
		}
	}
	return nil
}

// turnTimes times the halves of all ranks in turn: on a GPU as replays of a graph,
// and on the CPU on this goroutine.
func (c *crew) turnTimes(ctx context.Context, op *operation, iters int) (times samples, err error) {
	g := c.gpus
	if g == nil {
		return c.repeat(ctx, op, iters, func() (time.Duration, error) {
			start := time.Now()
			err := c.halves(ctx, op, 0)
			return time.Since(start), err
		})
	}
	var replay driver.GraphExec
	err = inside(g.cuda, func() error {
		if err := g.cuda.BeginCapture(g.stream, driver.CaptureRelaxed); err != nil {
			return err
		}
		queued := c.halves(ctx, op, device.Stream(g.stream))
		graph, err := g.cuda.EndCapture(g.stream)
		if err != nil {
			return errors.Join(queued, err)
		}
		if err = queued; err == nil {
			replay, err = g.cuda.Instantiate(graph)
			err = g.keep(err, g.cuda, func() error { return g.cuda.DestroyGraphExec(replay) })
		}
		return errors.Join(err, g.cuda.DestroyGraph(graph))
	})
	if err != nil {
		return nil, err
	}
	launch := func() error { return g.cuda.GraphLaunch(replay, g.stream) }
	// The first launch uploads the graph, which need not fit behind the gate.
	if err := inside(g.cuda, launch, func() error { return g.cuda.Synchronize(ctx, g.stream) }); err != nil {
		return nil, err
	}
	return c.repeat(ctx, op, iters, func() (time.Duration, error) {
		took, err := g.alone(ctx, launch)
		for _, r := range c.ranks {
			err = errors.Join(err, r.Check())
		}
		return took, err
	})
}

// releaseTimes measures the time from the end of the last rank's send half to the
// end of the receive half in which rank 0 has been waiting. The dispatch has no
// tokens, so that half does little but wait. It leaves the plans without tokens.
func (c *crew) releaseTimes(ctx context.Context, iters int) (samples, error) {
	for _, r := range c.ranks {
		r.plan.SetTokens(0)
	}
	waiter, last := c.ranks[0], c.ranks[len(c.ranks)-1]
	return c.repeat(ctx, nil, iters, func() (took time.Duration, err error) {
		for _, r := range c.ranks[:len(c.ranks)-1] {
			if err := errors.Join(r.startDispatch(ctx, r.Queue(), true), r.wait(ctx)); err != nil {
				return 0, err
			}
		}
		if c.gpus != nil {
			took, err = c.gpuRelease(ctx, waiter, last)
		} else {
			took, err = cpuRelease(ctx, waiter, last)
		}
		for _, r := range c.ranks[1:] {
			err = errors.Join(err, r.receive(ctx, r.Queue().Stream), r.wait(ctx))
		}
		return max(took, 0), err
	})
}

// headStart lets the waiter reach its wait, but not fall asleep in it.
const headStart = 20 * time.Microsecond

func spinFor(d time.Duration) {
	for start := time.Now(); time.Since(start) < d; {
		continue
	}
}

func (c *crew) gpuRelease(ctx context.Context, waiter, last *rank) (time.Duration, error) {
	g := c.gpus
	err := g.behindGate(func() error {
		defer spinFor(headStart)
		return errors.Join(
			last.gpu.await(g.start), last.startDispatch(ctx, last.Queue(), true), last.gpu.record(),
			waiter.receive(ctx, waiter.Queue().Stream), waiter.gpu.record())
	})
	if err = errors.Join(err, waiter.wait(ctx), last.wait(ctx)); err != nil {
		return 0, err
	}
	return g.elapsed(ctx, last.gpu.mark, waiter.gpu.mark)
}

func cpuRelease(ctx context.Context, waiter, last *rank) (time.Duration, error) {
	ready := spinBarrier{parties: 2}
	var released time.Time
	waited := make(chan error, 1)
	go func() {
		err := errors.Join(ready.wait(ctx), waiter.receive(ctx, 0))
		released = time.Now()
		waited <- err
	}()
	err := ready.wait(ctx)
	spinFor(headStart)
	err = errors.Join(err, last.startDispatch(ctx, last.Queue(), true))
	arrived := time.Now()
	err = errors.Join(err, <-waited)
	return released.Sub(arrived), err
}

// allocations returns the Go allocations of a rank's call, rounded down as
// testing.AllocsPerRun does. It counts those of the whole process.
func (c *crew) allocations(ctx context.Context, op *operation, calls int) (int, error) {
	var marks [2]runtime.MemStats
	err := c.each(ctx, func(ctx context.Context, r *rank) (err error) {
		for i := range marks {
			for n := 0; n < i*calls && err == nil; n++ {
				err = r.call(ctx, op)
			}
			if err == nil {
				err = r.meet(ctx)
			}
			if r == c.ranks[0] {
				runtime.ReadMemStats(&marks[i])
			}
			if err == nil {
				err = r.meet(ctx)
			}
		}
		return err
	})
	return int(marks[1].Mallocs-marks[0].Mallocs) / (calls * len(c.ranks)), err
}
