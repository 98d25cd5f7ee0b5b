package soak

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// grace is how long a rank that has failed waits for the others' findings. Tests
// of hangs make it shorter.
var grace = 5 * time.Second

// localRanks is the ranks of this process, which are all of the group or just one.
type localRanks struct {
	*options
	stdout, stderr io.Writer
	tamper         func(*rank, *iteration)
	settings       engine.Settings
	// endpoints maps a rank's number to its *countingEndpoint.
	endpoints sync.Map
	warnings  warnings

	job      *job
	schedule schedule
	pool     *workload.Rows
	ranks    []*rank
	meter    cli.Meter
	// gpus has the numbers of those that the ranks use.
	gpus []int
	// baseline is the process's usage at the first gather.
	baseline *usage
	// begun is the latest iteration that the first rank has begun, and progress counts
	// the events that show the watchdog that the ranks are not stuck.
	begun, progress atomic.Int64

	mu sync.Mutex
	// known has the latest findings of each rank, as far as they have come here.
	known []findings
	modes map[string]int
}

// tune adds what the scenario and the faults need to the settings.
func (c *localRanks) tune(s *engine.Settings) {
	if c.scenario.manyRanks && s.Heap == 0 {
		s.Heap, s.RaiseHeap = 1, true
	}
	if c.faults.onNetwork() != "" {
		s.WrapEndpoint = func(rank int, inner transport.Endpoint) transport.Endpoint {
			t := c.faults.wrap(inner, (&job{Seed: c.seed}).random(forNetwork, rank).Uint64())
			c.endpoints.Store(rank, t)
			return t
		}
	}
	if len(c.scenario.outages) > 0 || slices.ContainsFunc(c.faults, func(f fault) bool { return len(f.outages) > 0 }) {
		c.prepareForOutages(s)
	}
	c.settings = *s
}

// run is the soak in one process.
func (c *localRanks) run(ctx context.Context, j *job, groups []*engine.Group) error {
	c.job, c.schedule.job, c.known, c.modes = j, j, make([]findings, len(j.Nodes)), map[string]int{}
	c.pool = workload.NewRows(j.Seed, max(j.Hidden, fullShape.hidden)+2)
	for _, g := range groups {
		r := &rank{Group: g, local: c}
		r.findEndpoint()
		c.ranks = append(c.ranks, r)
		if info := g.Device().Info(); info.Kind == device.CUDA && !slices.Contains(c.gpus, info.Ordinal) {
			c.gpus = append(c.gpus, info.Ordinal)
		}
	}
	c.meter.Begin("setting up")
	leads, stop, start := groups[0].Rank() == 0, func() {}, time.Now()
	if leads {
		stop = c.meter.Show(c.stderr)
	}
	ended, err := c.watch(ctx)
	stop()
	if err != nil || ctx.Err() != nil {
		return errors.Join(context.Cause(ctx), err)
	}
	result := c.report(time.Since(start))
	if leads {
		err = result.print(c.stdout, c.json)
	}
	if ended {
		// A launcher may end all ranks as soon as one fails, so rank 0 prints first.
		last, cancel := clock.WithTimeout(ctx, grace)
		defer cancel()
		_ = spawn.Each(len(groups), func(i int) error { return groups[i].Member().Agree(last, nil) })
	}
	if result.Failure != "" {
		return fmt.Errorf("%s\nTo repeat it: %s", result.Failure, result.Repeat)
	}
	return err
}

// watch runs the ranks, and reports whether they have ended. A call must end by
// the group's deadline, so it gives up on ranks that take much longer for an iteration.
// The error is one of set-up.
func (c *localRanks) watch(ctx context.Context) (ended bool, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	done := make(chan error, 1)
	go func() {
		done <- spawn.Each(len(c.ranks), func(i int) error { return c.ranks[i].run(ctx, cancel) })
	}()
	limit := 2*max(c.settings.Timeout, c.settings.SetUpTimeout) + grace
	ticker := time.NewTicker(limit / 16)
	defer ticker.Stop()
	for progress, since := int64(0), clock.Now(); ; {
		select {
		case err := <-done:
			return true, err
		case <-ticker.C:
		}
		if now := c.progress.Load(); now != progress {
			progress, since = now, clock.Now()
		} else if clock.Since(since) > limit {
			break
		}
	}
	iteration, self := int(c.begun.Load()), c.ranks[0].Rank()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.known[self].Failures = append(slices.Clip(c.known[self].Failures), failure{hang, iteration,
		fmt.Sprintf("iteration %d: the process of rank %d has made no progress for %v, although the deadline is %v", iteration, self, limit, c.settings.Timeout)})
	return false, nil
}

// record keeps a rank's findings, unless later ones are known. The caller holds mu.
func (c *localRanks) record(rank int, f findings) {
	if old := &c.known[rank]; f.Iterations >= old.Iterations && len(f.Failures) >= len(old.Failures) {
		f.Growth = f.Growth.atLeast(old.Growth)
		*old = f
	}
}
