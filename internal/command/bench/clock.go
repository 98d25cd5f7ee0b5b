package bench

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/engine"
)

// span is when one rank began a timed call, on its host's clock, and for how long
// it ran.
type span struct {
	Start int64
	Took  time.Duration
}

// samples are times in ascending order.
type samples []time.Duration

func sorted(s []time.Duration) samples {
	slices.Sort(s)
	return s
}

func (s samples) median() time.Duration { return (s[(len(s)-1)/2] + s[len(s)/2]) / 2 }

// p99 returns the least sample that 99% do not exceed.
func (s samples) p99() time.Duration { return s[(99*len(s)+99)/100-1] }

// meet is a barrier whose release is as tight as the ranks allow.
func (r *rank) meet(ctx context.Context) error {
	if r.local.whole() {
		return r.local.spin.wait(ctx)
	}
	return r.Count(ctx, &r.empty, engine.Routing{}, r.Queue())
}

// onHostClock times work from a common start until the last rank ends. Before
// each iteration, and after all ranks have ended the last, it calls prepare.
func (c *localRanks) onHostClock(ctx context.Context, iters int, prepare func(context.Context, *rank, int) error, work func(context.Context, *rank) error) (samples, error) {
	c.progress.Expect(iters)
	err := c.each(ctx, func(ctx context.Context, r *rank) error {
		r.spans = make([]span, iters)
		for i := range iters {
			if err := prepare(ctx, r, i); err != nil {
				return err
			}
			// The first barrier wakes those who have slept, so the second is tight.
			for range 2 {
				if err := r.meet(ctx); err != nil {
					return err
				}
			}
			start := time.Now()
			if err := work(ctx, r); err != nil {
				return err
			}
			r.spans[i] = span{start.UnixNano(), time.Since(start)}
			if r == c.ranks[0] {
				c.progress.Step()
			}
			if err := r.meet(ctx); err != nil {
				return err
			}
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	all, err := gather(ctx, c, func(r *rank) []span { return r.spans })
	if err != nil {
		return nil, err
	}
	return longest(all, c.ranks[0].Member().Host), nil
}

// longest returns, for each iteration, the most time between the first start and
// the last end on any host. The clocks of two hosts are never compared.
func longest(ranks [][]span, host func(rank int) string) samples {
	times, starts := make([]time.Duration, len(ranks[0])), map[string]int64{}
	for i := range times {
		clear(starts)
		for rank, spans := range ranks {
			if start, seen := starts[host(rank)]; !seen || spans[i].Start < start {
				starts[host(rank)] = spans[i].Start
			}
		}
		for rank, spans := range ranks {
			times[i] = max(times[i], time.Duration(spans[i].Start-starts[host(rank)])+spans[i].Took)
		}
	}
	return sorted(times)
}

func unprepared(context.Context, *rank, int) error { return nil }

// hostTimes times a call on the host's clock. If asked it poisons the outputs before the
// last iteration, so a check that follows sees what one timed call wrote.
func (c *localRanks) hostTimes(ctx context.Context, op *operation, iters int, poison bool) (samples, error) {
	prepare := func(ctx context.Context, r *rank, i int) error {
		if poison && i == iters-1 {
			if err := r.poison(ctx, op); err != nil {
				return err
			}
		}
		if r.gpu == nil {
			return nil
		}
		if poison && i == iters-1 {
			if err := r.meet(ctx); err != nil {
				return err
			}
		}
		if err := r.gpu.flush(); err != nil {
			return err
		}
		return r.wait(ctx)
	}
	return c.onHostClock(ctx, iters, prepare, func(ctx context.Context, r *rank) error { return r.call(ctx, op) })
}

// settle poisons a call's outputs if asked, flushes the GPUs' caches, and waits.
func (c *localRanks) settle(ctx context.Context, op *operation, poison bool) error {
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

// repeat takes samples one by one, each from a settled device.
func (c *localRanks) repeat(ctx context.Context, op *operation, iters int, sample func() (time.Duration, error)) (samples, error) {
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
