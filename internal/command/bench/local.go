package bench

import (
	"context"
	"errors"
	"runtime"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// localRanks is the ranks of this process, which are all of the group or just one. All
// processes of a group call the same methods in the same order.
type localRanks struct {
	*job
	ranks []*rank
	// here counts the ranks of this host, and cores is this process's share of it.
	here, cores int

	routing *reference.Layer
	rows    *workload.Rows
	// gpus is nil on the CPU.
	gpus     *gpus
	copier   copier
	spin     spinBarrier
	progress *cli.Meter
	tamper   func(*rank, *table)
}

func (u *run) newLocalRanks(j *job, groups []*engine.Group) *localRanks {
	c := &localRanks{job: j, progress: &u.progress, tamper: u.tamper}
	j.SingleRounding = groups[0].SingleRounding()
	for _, g := range groups {
		c.ranks = append(c.ranks, &rank{Group: g, local: c})
	}
	member := groups[0].Member()
	for rank := range member.Size() {
		if member.Host(rank) == member.Host(member.Rank()) {
			c.here++
		}
	}
	c.cores = (runtime.GOMAXPROCS(0)*len(groups) + c.here - 1) / c.here
	c.spin.parties = int64(len(groups))
	// A proxy needs a core as much as a rank does.
	c.spin.crowded = c.here > runtime.GOMAXPROCS(0) || j.nodes() > 1
	return c
}

// whole reports whether all ranks are in this process.
func (c *localRanks) whole() bool { return len(c.ranks) == len(c.Nodes) || c.nic != nil }

func (c *localRanks) info() device.Info { return c.ranks[0].Device().Info() }

// each calls f for all ranks at once. The first to fail ends the others' context.
func (c *localRanks) each(ctx context.Context, f func(context.Context, *rank) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if err := spawn.Each(len(c.ranks), func(i int) error {
		err := f(ctx, c.ranks[i])
		if err != nil {
			cancel(err)
		}
		return err
	}); err != nil {
		return context.Cause(ctx)
	}
	return nil
}

// agree waits, without spinning, for all processes, and fails if any has.
func (c *localRanks) agree(ctx context.Context, err error) error {
	if c.whole() {
		return err
	}
	return c.ranks[0].Member().Agree(ctx, err)
}

// gather returns the value of every rank in the group.
func gather[T any](ctx context.Context, c *localRanks, value func(*rank) T) ([]T, error) {
	if !c.whole() {
		return cluster.Gather(ctx, c.ranks[0].Member(), value(c.ranks[0]))
	}
	all := make([]T, len(c.ranks))
	for i, r := range c.ranks {
		all[i] = value(r)
	}
	return all, nil
}

// parallel calls f for 0 to n-1 on this process's cores, and stops at an error.
func (c *localRanks) parallel(ctx context.Context, n int, f func(worker, i int) error) error {
	var next atomic.Int64
	return spawn.Each(c.cores, func(worker int) error {
		for i := next.Add(1) - 1; i < int64(n); i = next.Add(1) - 1 {
			if err := errors.Join(context.Cause(ctx), f(worker, int(i))); err != nil {
				next.Store(int64(n))
				return err
			}
		}
		return nil
	})
}

// spinBarrier releases goroutines within about a microsecond of each other, as
// long as each has a core.
type spinBarrier struct {
	parties  int64
	crowded  bool
	arrivals atomic.Int64
}

func (b *spinBarrier) wait(ctx context.Context) error {
	goal := (b.arrivals.Add(1) + b.parties - 1) / b.parties * b.parties
	for spins := 1; b.arrivals.Load() < goal; spins++ {
		if b.crowded || spins%(1<<14) == 0 {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			runtime.Gosched()
		}
	}
	return nil
}

// everywhere runs a step on every rank, and waits for the other processes. So a
// rank that allocates, which can wait for a whole GPU, meets none that waits there.
func (c *localRanks) everywhere(ctx context.Context, step func(*rank, context.Context) error) error {
	return c.agree(ctx, c.each(ctx, func(ctx context.Context, r *rank) error { return step(r, ctx) }))
}
