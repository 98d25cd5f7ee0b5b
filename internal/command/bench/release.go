package bench

import (
	"context"
	"errors"
	"time"
)

// releaseTimes measures the time from the end of the last rank's send half to the
// end of the receive half in which rank 0 has been waiting. The dispatch has no
// tokens, so that half does little but wait. It leaves the plans without tokens.
func (c *localRanks) releaseTimes(ctx context.Context, iters int) (samples, error) {
	for _, r := range c.ranks {
		r.plan.SetTokens(0)
		r.placing.Tokens = 0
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

func (c *localRanks) gpuRelease(ctx context.Context, waiter, last *rank) (time.Duration, error) {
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
