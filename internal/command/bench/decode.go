package bench

import (
	"cmp"
	"context"
	"errors"
	"math"
	"runtime"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
)

// inTurn reports whether one thread or stream can take the halves of all ranks.
func (c *localRanks) inTurn() bool {
	return c.Decode && c.whole() && c.nodes() == 1 && (c.gpus == nil || c.gpus.count == 1)
}

// splits reports whether a call has two halves. One of several waves runs whole,
// and so would wait for ranks whose turn has not come.
func (c *localRanks) splits(ctx context.Context, op *operation) (bool, error) {
	err := c.each(ctx, func(ctx context.Context, r *rank) error {
		if err := op.start(r, ctx, r.Queue(), true); err != nil {
			return err
		}
		return errors.Join(r.receive(ctx, r.Queue().Stream), r.wait(ctx))
	})
	return c.ranks[0].sent.Waves == 1, err
}

// turn returns the queue for a rank that has the GPU to itself, so that its SMs
// are not shared out. A limit that the user has set holds.
func (r *rank) turn(stream device.Stream) device.Queue {
	return device.Queue{Stream: stream, SMs: cmp.Or(r.SMs(), math.MaxInt32)}
}

func (r *rank) receive(ctx context.Context, stream device.Stream) error {
	return r.Receive(ctx, r.sent.Serial, stream)
}

// halves starts the send halves of all ranks, and then their receive halves.
func (c *localRanks) halves(ctx context.Context, op *operation, stream device.Stream) error {
	for _, r := range c.ranks {
		if err := op.start(r, ctx, r.turn(stream), true); err != nil {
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
func (c *localRanks) turnTimes(ctx context.Context, op *operation, iters int) (times samples, err error) {
	g := c.gpus
	if g == nil {
		return c.repeat(ctx, op, iters, func() (time.Duration, error) {
			start := time.Now()
			err := c.halves(ctx, op, 0)
			return time.Since(start), err
		})
	}
	launch, err := g.capture(func() error { return c.halves(ctx, op, device.Stream(g.stream)) })
	if err == nil {
		err = g.upload(ctx, launch)
	}
	if err != nil {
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

// allocations returns the Go allocations of a rank's call, rounded down as
// testing.AllocsPerRun does. It counts those of the whole process.
func (c *localRanks) allocations(ctx context.Context, op *operation, calls int) (int, error) {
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

func (c *localRanks) decodeFigures(ctx context.Context, op *operation, f *figures) error {
	c.progress.Begin("timing " + op.name + " in turn")
	allocations, err := c.allocations(ctx, op, min(f.Iters, 20))
	if f.allocsPerCall = allocations; err != nil || !c.inTurn() {
		return err
	}
	if splits, err := c.splits(ctx, op); err != nil || !splits {
		return err
	}
	times, err := c.turnTimes(ctx, op, f.Iters)
	if err != nil {
		return err
	}
	f.PerRankUs = new(micros(times.median() / time.Duration(len(c.ranks))))
	return c.check(ctx, op)
}
