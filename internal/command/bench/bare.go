package bench

import (
	"context"
	"time"
)

// bareFigures compares a bulk call with the transport alone, which moves the same
// bytes spread evenly over the links. That needs one rank per node.
func (c *localRanks) bareFigures(ctx context.Context, f *figures) error {
	nodes := int64(c.nodes())
	if nodes == 1 || nodes != int64(len(c.Nodes)) {
		return nil
	}
	c.progress.Begin("timing the bare transport")
	perLink, iters := f.NetworkBytes/(nodes*(nodes-1)), min(f.Iters, 15)
	c.progress.Expect(iters)
	took := make([][]time.Duration, nodes)
	err := c.each(ctx, func(ctx context.Context, r *rank) error {
		for range iters {
			one, err := r.BareTime(ctx, perLink)
			if err != nil {
				return err
			}
			if took[r.Rank()] = append(took[r.Rank()], one); r == c.ranks[0] {
				c.progress.Step()
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	all, err := gather(ctx, c, func(r *rank) []time.Duration { return took[r.Rank()] })
	if err != nil {
		return err
	}
	slowest := make([]time.Duration, iters)
	for _, times := range all {
		for i, one := range times {
			slowest[i] = max(slowest[i], one)
		}
	}
	f.BareUs = new(micros(sorted(slowest).median()))
	return nil
}
