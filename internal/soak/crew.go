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

	"github.com/shunter-ep/shunter/internal/cli"
	"github.com/shunter-ep/shunter/internal/cluster"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/launch"
	"github.com/shunter-ep/shunter/internal/shm"
	"github.com/shunter-ep/shunter/internal/transport"
	"github.com/shunter-ep/shunter/internal/workload"
)

// meetEvery is the most rounds between two meetings, at which the ranks pool their
// findings and stop if one has a failure.
const meetEvery = 100

// grace is how long a rank that has failed waits for the others' findings. Tests
// of hangs make it shorter.
var grace = 5 * time.Second

// crew is the ranks of this process, which are all of the group or just one.
type crew struct {
	*options
	stdout, stderr io.Writer
	tamper         func(*rank, *trip)
	settings       engine.Settings
	// taps maps a rank's number to its *tap.
	taps     sync.Map
	warnings warnings

	job      *job
	schedule schedule
	pool     *workload.Rows
	ranks    []*rank
	meter    cli.Meter
	// baseline is the process's usage at the first meeting.
	baseline *usage
	// begun is the latest round that the first rank has begun, and beats counts
	// what the watchdog takes for progress.
	begun, beats atomic.Int64

	mu sync.Mutex
	// known has the latest findings of each rank, as far as they have come here.
	known []findings
	modes map[string]int
}

// tune adds what the scenario and the faults need to the settings.
func (c *crew) tune(s *engine.Settings) {
	if c.scenario.crowd && s.Heap == 0 {
		s.Heap, s.RaiseHeap = 1, true
	}
	if c.faults.onNetwork() != "" {
		s.WrapEndpoint = func(rank int, inner transport.Endpoint) transport.Endpoint {
			t := c.faults.wrap(inner, (&job{Seed: c.seed}).random(forNetwork, rank).Uint64())
			c.taps.Store(rank, t)
			return t
		}
	}
	if len(c.scenario.outages) > 0 || slices.ContainsFunc(c.faults, func(f fault) bool { return len(f.outages) > 0 }) {
		c.prepareForOutages(s)
	}
	c.settings = *s
}

// run is the soak in one process.
func (c *crew) run(ctx context.Context, j *job, groups []*engine.Group) error {
	c.job, c.schedule.job, c.known, c.modes = j, j, make([]findings, len(j.Nodes)), map[string]int{}
	c.pool = workload.NewRows(j.Seed, max(j.Hidden, fullShape.hidden)+2)
	for _, g := range groups {
		r := &rank{Group: g, crew: c}
		r.findTap()
		c.ranks = append(c.ranks, r)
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
		last, cancel := context.WithTimeout(ctx, grace)
		defer cancel()
		_ = launch.Each(len(groups), func(i int) error { return groups[i].Member().Agree(last, nil) })
	}
	if result.Failure != "" {
		return fmt.Errorf("%s\nTo repeat it: %s", result.Failure, result.Repeat)
	}
	return err
}

// watch runs the ranks, and reports whether they have ended. A call must end by
// the group's deadline, so it gives up on ranks that take much longer for a round.
// The error is one of set-up.
func (c *crew) watch(ctx context.Context) (ended bool, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	done := make(chan error, 1)
	go func() {
		done <- launch.Each(len(c.ranks), func(i int) error { return c.ranks[i].run(ctx, cancel) })
	}()
	patience := 2*max(c.settings.Timeout, c.settings.SetUpTimeout) + grace
	ticker := time.NewTicker(patience / 16)
	defer ticker.Stop()
	for beats, since := int64(0), time.Now(); ; {
		select {
		case err := <-done:
			return true, err
		case <-ticker.C:
		}
		if now := c.beats.Load(); now != beats {
			beats, since = now, time.Now()
		} else if time.Since(since) > patience {
			break
		}
	}
	round, self := int(c.begun.Load()), c.ranks[0].Rank()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.known[self].Failures = append(slices.Clip(c.known[self].Failures), failure{hang, round,
		fmt.Sprintf("round %d: the process of rank %d has made no progress for %v, although the deadline is %v", round, self, patience, c.settings.Timeout)})
	return false, nil
}

// run plays the rounds until they end or some rank has a failure. If the ranks
// cannot meet, it stops the others of its process.
func (r *rank) run(ctx context.Context, stopAll context.CancelCauseFunc) (err error) {
	defer func() { err = errors.Join(err, shm.Free(r.host)) }()
	if err := r.setUp(ctx); err != nil {
		return err
	}
	c := r.crew
	rounds, first := c.job.Rounds, r == c.ranks[0]
	if first {
		c.meter.Begin(fmt.Sprint(rounds, " rounds"))
		c.meter.Expect(rounds)
	}
	// The first meeting ends the warm-up, so a short run has it early.
	every := min((rounds+1)/2, meetEvery)
	for number := 1; number <= rounds; number++ {
		usable := r.round(ctx, c.schedule.round(number))
		if r.dead {
			break
		}
		if usable && number%every != 0 && number != rounds {
			continue
		}
		sound, err := r.meet(ctx, usable)
		if sound && (number == every || number == rounds) {
			// The other ranks wait in the next meeting meanwhile.
			if first {
				r.weigh()
			}
			sound, err = r.meet(ctx, true)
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
	c := r.crew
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
	c.beats.Add(1)
	// An allocation can wait for a whole GPU, so no rank may be waiting there yet.
	return r.Member().Agree(ctx, r.allocate(ctx))
}

// round plays a round and notes its result. It reports whether the rank can go on.
func (r *rank) round(ctx context.Context, x *recipe) bool {
	c, start := r.crew, time.Now()
	if r == c.ranks[0] {
		c.begun.Store(int64(x.number))
		defer c.meter.Step()
	}
	wrong, err := r.endure(ctx, x)
	if c.beats.Add(1); r.dead {
		return false
	}
	note := func(kind kind, what any) {
		r.found.Failures = append(r.found.Failures, failure{kind, x.number, fmt.Sprintf("%v, rank %d on %s: %v", x, r.Rank(), r.Member().Host(r.Rank()), what)})
	}
	switch {
	case wrong != "":
		note(wrongResult, wrong)
	case err != nil && time.Since(start) >= c.settings.Timeout:
		note(hang, err)
	case err != nil:
		note(callError, err)
	}
	if err == nil {
		r.found.Rounds++
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil && r == c.ranks[0] {
		for _, trait := range x.traits() {
			c.modes[trait]++
		}
	}
	c.learn(r.Rank(), r.found)
	return err == nil
}

// learn keeps a rank's findings, unless later ones are known. The caller holds mu.
func (c *crew) learn(rank int, f findings) {
	if old := &c.known[rank]; f.Rounds >= old.Rounds && len(f.Failures) >= len(old.Failures) {
		f.Growth = f.Growth.atLeast(old.Growth)
		*old = f
	}
}

// meet pools the findings of all ranks, and reports whether none has a failure. A
// rank that cannot go on does not wait long, since the others may be waiting for it.
func (r *rank) meet(ctx context.Context, usable bool) (sound bool, err error) {
	c := r.crew
	if !usable {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, grace)
		defer cancel()
	}
	start := time.Now()
	all, err := cluster.Gather(ctx, r.Member(), r.found)
	c.beats.Add(1)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		if usable {
			f := failure{callError, r.found.Rounds, fmt.Sprintf("after round %d, rank %d could not meet the others: %v", r.found.Rounds, r.Rank(), err)}
			if time.Since(start) >= c.settings.Timeout {
				f.Kind = hang
			}
			r.found.Failures = append(r.found.Failures, f)
			c.learn(r.Rank(), r.found)
		}
		return false, err
	}
	for rank, f := range all {
		c.learn(rank, f)
	}
	return !slices.ContainsFunc(all, func(f findings) bool { return len(f.Failures) > 0 }), nil
}

// weigh takes the process's baseline, or compares its usage with that.
func (r *rank) weigh() {
	c, now := r.crew, measure()
	if c.baseline == nil {
		c.baseline = &now
		return
	}
	r.found.Growth = now.minus(*c.baseline)
	if grown := r.found.Growth.beyond(c.job.slack(len(c.ranks))); grown != "" {
		r.found.Failures = append(r.found.Failures, failure{leak, r.found.Rounds,
			fmt.Sprintf("since the warm-up, the process of rank %d has grown by %s", r.Rank(), grown)})
	}
}
