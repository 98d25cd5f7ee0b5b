package soak

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/observe/trace"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
)

// An outage takes one rank out of one iteration. The others must name it, recover, and
// then run that iteration exactly.
type outage struct {
	Kind outageKind
	// Call is 0 for before the dispatch, and 1 for before the combine.
	Iteration, Call, Rank int
}

type outageKind int

const (
	// isLate is late by half of the deadline, which fails nothing.
	isLate outageKind = iota
	// missesDeadline misses the deadline, and then recovers with the others.
	missesDeadline
	// freezes is left out for an iteration, and then let in again.
	freezes
	// dies is lost for good.
	dies
)

const (
	// outageTimeout is the deadline of a run with outages that has been given none.
	outageTimeout = 5 * time.Second
	// A freeze comes again after freezeEvery iterations.
	freezeEvery = 1000
)

// planOutages gives each outage an iteration of its own in the first hundred. They
// spare rank 0, which prints. Those of a scenario all affect the same rank.
func (j *job) planOutages(list faults, ofScenario []outageKind) error {
	kinds := slices.Clone(ofScenario)
	for _, f := range list {
		kinds = append(kinds, f.outages...)
	}
	slices.Sort(kinds)
	if len(kinds) == 0 {
		return nil
	}
	if len(j.Nodes) < 2 {
		return errors.New("the faults freeze and kill, and the scenario stall, need a rank to spare; use --ranks-per-node 2 or more")
	}
	if j.Iterations < len(kinds) {
		return fmt.Errorf("the faults need an iteration each; use --rounds %d or more", len(kinds))
	}
	random := j.random(forOutages, 0)
	target, span := 1+random.IntN(len(j.Nodes)-1), min(j.Iterations, gatherEvery)/len(kinds)
	for i, kind := range kinds {
		if kind >= freezes {
			target = 1 + random.IntN(len(j.Nodes)-1)
		}
		j.Outages = append(j.Outages, outage{kind, 1 + i*span + random.IntN(span), random.IntN(2), target})
	}
	for iteration := freezeEvery; iteration < j.Iterations && slices.Contains(kinds, freezes); iteration += freezeEvery {
		if target = 1 + random.IntN(len(j.Nodes)-1); !j.kills(target) {
			j.Outages = append(j.Outages, outage{freezes, iteration + 1, random.IntN(2), target})
		}
	}
	return nil
}

func (j *job) kills(rank int) bool {
	return slices.ContainsFunc(j.Outages, func(o outage) bool { return o.Kind == dies && o.Rank == rank })
}

// outageIn reports whether one of those iterations has an outage.
func (j *job) outageIn(first, last int) bool {
	return slices.ContainsFunc(j.Outages, func(o outage) bool { return first <= o.Iteration && o.Iteration <= last })
}

// prepareForOutages keeps them short, and has the warnings counted.
func (c *localRanks) prepareForOutages(s *engine.Settings) {
	if os.Getenv("SHUNTER_TIMEOUT") == "" {
		s.Timeout = outageTimeout
	}
	// The failures are meant, so they leave no traces unless that is asked for.
	s.SetUpTimeout, s.Trace = time.Minute, cmp.Or(s.Trace, config.Off)
	c.warnings.Handler = s.Log.Handler()
	s.Log = slog.New(&c.warnings)
}

// warnings keeps the messages that it passes on.
type warnings struct {
	slog.Handler
	mu   sync.Mutex
	seen []string
}

func (w *warnings) Handle(ctx context.Context, r slog.Record) error {
	w.mu.Lock()
	w.seen = append(w.seen, r.Message)
	w.mu.Unlock()
	return w.Handler.Handle(ctx, r)
}

func (w *warnings) naming(rank int) (n int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, message := range w.seen {
		if strings.Contains(message, "is held up") && strings.Contains(message, fmt.Sprintf("rank %d (", rank)) {
			n++
		}
	}
	return n
}

// runWithOutage runs an iteration, through its outage if it has one.
func (r *rank) runWithOutage(ctx context.Context, x *iterationSpec) (wrong string, err error) {
	c := r.local
	i := slices.IndexFunc(c.job.Outages, func(o outage) bool { return o.Iteration == x.number })
	if i < 0 {
		return r.runIteration(ctx, x)
	}
	o := &c.job.Outages[i]
	if r.Rank() == o.Rank {
		r.due = o
	}
	defer func() {
		if r == c.ranks[0] {
			r.found.Warnings = c.warnings.naming(o.Rank)
		}
	}()
	// After this barrier no rank is in an earlier iteration. If the outage makes the barrier fail,
	// the iteration fails too, and its error is the one to check.
	_ = r.Member().Agree(ctx, nil)
	start := time.Now()
	wrong, err = r.runIteration(ctx, x)
	switch {
	case r.dead || wrong != "":
		return wrong, err
	case o.Kind == isLate:
		return "", errors.Join(err, r.checkRecordedWait(o))
	case r.Rank() != o.Rank:
		if err := r.checkDiagnosis(o, err); err != nil {
			return "", err
		}
	}
	if wrong, err = r.recoverFrom(ctx, o, x); wrong != "" || err != nil {
		return wrong, err
	}
	if wrong, err = r.runIteration(ctx, x); o.Kind == dies {
		r.found.LongestRecovery = time.Since(start)
	}
	return wrong, err
}

// ownsProcess reports whether the rank has a process to itself.
func (c *localRanks) ownsProcess() bool { return len(c.ranks) == 1 }

// causeOutage takes this rank out. A goroutine cannot be frozen or killed, and a
// launcher would end the job for a kill, so those sleep and close instead.
func (r *rank) causeOutage(ctx context.Context, kind outageKind) {
	c := r.local
	away := c.settings.Timeout + 3*time.Second
	switch {
	case kind == isLate:
		away = c.settings.Timeout / 2
	case kind == dies && c.Processes:
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL) // A process may always signal itself.
	case kind == dies:
		r.dead = true
		_ = r.Close() // It is of no more use either way.
		return
	case kind == freezes && c.ownsProcess():
		const script = `kill -STOP "$0"; sleep "$1"; kill -CONT "$0"`
		if exec.Command("sh", "-c", script, fmt.Sprint(os.Getpid()), fmt.Sprint(int(away.Seconds()+0.5))).Run() == nil {
			return
		}
	}
	select {
	case <-time.After(away):
	case <-ctx.Done():
	}
}

// checkDiagnosis checks the error that an outage has given another rank.
func (r *rank) checkDiagnosis(o *outage, err error) error {
	want := diagnosis.CauseAbsent
	switch c := r.local; {
	case o.Kind == dies && c.Processes:
		want = diagnosis.CauseDead
	case o.Kind == dies:
		want = diagnosis.CauseClosed
	case o.Kind == freezes && c.ownsProcess():
		want = diagnosis.CauseFrozen
	}
	if e, ok := errors.AsType[*engine.Error](err); !ok || e.Cause != want || !slices.Equal(e.Ranks, []int{o.Rank}) {
		return fmt.Errorf("rank %d should have been found %s, but the iteration ended with: %w", o.Rank, want, cmp.Or(err, errors.New("no error")))
	}
	return nil
}

// checkRecordedWait checks that the rank's own record shows whom it has waited for.
func (r *rank) checkRecordedWait(o *outage) error {
	if nodes := r.local.job.Nodes; r.Rank() == o.Rank || nodes[r.Rank()] != nodes[o.Rank] || r.local.job.nodes() > 1 {
		return nil
	}
	t, err := r.Trace()
	if err != nil {
		return err
	}
	for _, round := range t.Rounds {
		if slices.ContainsFunc(round.Steps, func(s trace.Step) bool {
			return s.Last != nil && *s.Last == o.Rank && time.Duration(s.Ns) > r.local.settings.Timeout/8
		}) {
			return nil
		}
	}
	return fmt.Errorf("its trace has no long wait for rank %d, which was late", o.Rank)
}

// recoverFrom brings the group to where it is to be after an outage. While a frozen
// rank is left out, the others run the iteration without it.
func (r *rank) recoverFrom(ctx context.Context, o *outage, x *iterationSpec) (wrong string, err error) {
	want := r.Lost()
	var all cluster.RecoveryOptions
	for rank := range r.Size() {
		if o.Kind != dies && !slices.Contains(want, rank) {
			all.Ranks = append(all.Ranks, rank)
		}
	}
	if o.Kind == dies {
		want = slices.Sorted(slices.Values(append(want, o.Rank)))
	}
	if o.Kind == freezes && r.Rank() != o.Rank {
		if err := r.recover(ctx, cluster.RecoveryOptions{Skip: []int{o.Rank}}); err != nil || slices.Equal(r.Lost(), want) {
			return "", err
		}
		if wrong, err = r.runIteration(ctx, x); wrong != "" || err != nil {
			return wrong, err
		}
	}
	if err = r.recover(ctx, all); err == nil && !slices.Equal(r.Lost(), want) {
		err = fmt.Errorf("the recovery has lost the ranks %v, not %v", r.Lost(), want)
	}
	return "", err
}

func (r *rank) recover(ctx context.Context, options cluster.RecoveryOptions) error {
	defer r.local.progress.Add(1)
	defer r.findEndpoint()
	r.found.Recoveries++
	return r.Recover(ctx, options)
}
