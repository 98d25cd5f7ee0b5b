package soak

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// gatherEvery is the most iterations between two gathers of the ranks' findings. All ranks stop
// at a gather if any has a failure.
const gatherEvery = 100

// run runs the iterations until they end or some rank has a failure. If the ranks
// cannot gather their findings, it stops the others of its process.
func (r *rank) run(ctx context.Context, stopAll context.CancelCauseFunc) (err error) {
	defer func() { err = errors.Join(err, shm.Free(r.host)) }()
	if err := r.setUp(ctx); err != nil {
		return err
	}
	c := r.local
	iterations, first := c.job.Iterations, r == c.ranks[0]
	if first {
		c.meter.Begin(fmt.Sprint(iterations, " iterations"))
		c.meter.Expect(iterations)
	}
	// The first gather ends the warm-up, so a short run has it early.
	every := min((iterations+1)/2, gatherEvery)
	for number := 1; number <= iterations; number++ {
		usable := r.runAndNote(ctx, c.schedule.iteration(number))
		if r.dead {
			break
		}
		if usable && number%every != 0 && number != iterations {
			continue
		}
		sound, err := r.gatherFindings(ctx, usable)
		if sound && (number == every || number == iterations) {
			// The other ranks wait in the next gather meanwhile.
			if first {
				r.checkUsage()
			}
			sound, err = r.gatherFindings(ctx, true)
		}
		if err != nil {
			stopAll(fmt.Errorf("rank %d has stopped: %w", r.Rank(), err))
		}
		if !sound {
			break
		}
	}
	return nil
}

func (r *rank) setUp(ctx context.Context) error {
	c := r.local
	mine := fmt.Sprintf("%+v, scenario %q, faults %v", *c.job, c.scenario.name, c.faults.names())
	jobs, err := r.Member().AllGather(ctx, []byte(mine))
	if err != nil {
		return err
	}
	if odd := slices.IndexFunc(jobs, func(job []byte) bool { return string(job) != string(jobs[0]) }); odd >= 0 {
		return fmt.Errorf("give all ranks the same flags: rank 0 has %s, but rank %d has %s", jobs[0], odd, jobs[odd])
	}
	if c.scenario.first != nil {
		if err := r.Member().Agree(ctx, c.scenario.first(ctx, r)); err != nil {
			return err
		}
	}
	c.progress.Add(1)
	// An allocation can wait for a whole GPU, so no rank may be waiting there yet.
	return r.Member().Agree(ctx, r.allocate(ctx))
}

// runAndNote runs an iteration and notes its result. It reports whether the rank can go on.
func (r *rank) runAndNote(ctx context.Context, x *iterationSpec) bool {
	c, start := r.local, clock.Now()
	if r == c.ranks[0] {
		c.begun.Store(int64(x.number))
		defer c.meter.Step()
	}
	wrong, err := r.runWithOutage(ctx, x)
	if c.progress.Add(1); r.dead {
		return false
	}
	note := func(kind kind, what any) {
		r.found.Failures = append(r.found.Failures, failure{kind, x.number, fmt.Sprintf("%v, rank %d on %s: %v", x, r.Rank(), r.Member().Host(r.Rank()), what)})
	}
	switch {
	case wrong != "":
		note(wrongResult, wrong)
	case err != nil && clock.Since(start) >= c.settings.Timeout:
		note(hang, err)
	case err != nil:
		note(callError, err)
	}
	if err == nil {
		r.found.Iterations++
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil && r == c.ranks[0] {
		for _, trait := range x.traits() {
			c.modes[trait]++
		}
	}
	c.record(r.Rank(), r.found)
	return err == nil
}

// gatherFindings collects the findings of all ranks, and reports whether none has a failure. A
// rank that cannot go on does not wait long, since the others may be waiting for it.
func (r *rank) gatherFindings(ctx context.Context, usable bool) (sound bool, err error) {
	c := r.local
	if !usable {
		var cancel context.CancelFunc
		ctx, cancel = clock.WithTimeout(ctx, grace)
		defer cancel()
	}
	start := clock.Now()
	all, err := cluster.Gather(ctx, r.Member(), r.found)
	c.progress.Add(1)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		if usable {
			f := failure{callError, r.found.Iterations, fmt.Sprintf("after iteration %d, rank %d could not reach the others: %v", r.found.Iterations, r.Rank(), err)}
			if clock.Since(start) >= c.settings.Timeout {
				f.Kind = hang
			}
			r.found.Failures = append(r.found.Failures, f)
			c.record(r.Rank(), r.found)
		}
		return false, err
	}
	for rank, f := range all {
		c.record(rank, f)
	}
	return !slices.ContainsFunc(all, func(f findings) bool { return len(f.Failures) > 0 }), nil
}

// checkUsage takes the process's baseline, or compares its usage with that.
func (r *rank) checkUsage() {
	c := r.local
	now, err := measure(c.gpus)
	if err != nil {
		r.found.Failures = append(r.found.Failures, failure{callError, r.found.Iterations, fmt.Sprintf("rank %d %v", r.Rank(), err)})
		return
	}
	if c.baseline == nil {
		c.baseline = &now
		return
	}
	r.found.Growth = now.minus(*c.baseline)
	if grown := r.found.Growth.beyond(c.job.slack(len(c.ranks))); grown != "" {
		r.found.Failures = append(r.found.Failures, failure{leak, r.found.Iterations,
			fmt.Sprintf("since the warm-up, the process of rank %d has grown by %s", r.Rank(), grown)})
	}
}
