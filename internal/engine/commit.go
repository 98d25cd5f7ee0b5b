package engine

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// This file has the collective calls that are not rounds. They fail as rounds do, and
// those that change something do so on all survivors or on none. Package membership has
// the protocol.

// The collective calls that are not rounds, as messages name them.
const (
	callAllocShared = "the allocation of a shared buffer"
	callFreeShared  = "the release of a shared buffer"
	callInstall     = "the installation of a placement table"
	callStep        = "the sum of the replicas' gradients"
)

// changes is a rank's state in commits. The group's mu guards it.
type changes struct {
	ledger membership.Ledger
	// staged is the change that is in doubt, if any.
	staged *change
}

// A change is what a rank has staged.
type change struct {
	offer
	subject Placer
	// apply and drop may be nil. late is set if the call has failed, and a recovery applies the change.
	apply func(late bool) error
	drop  func() error
}

// An offer must be the same on all ranks for a change to be applied.
type offer struct {
	Call string
	// Reason is why the rank cannot make the call, if it cannot.
	Reason    string `json:",omitempty"`
	Signature []term `json:",omitempty"`
}

// A term is a value that the ranks compare, with what is said of a rank that has another.
type term struct{ Differs, Value string }

func newOffer(call string, reason error, signature ...term) offer {
	if reason != nil {
		return offer{Call: call, Reason: cmp.Or(reason.Error(), "it gave no reason")}
	}
	return offer{Call: call, Signature: signature}
}

func (c *change) end(apply, late bool) error {
	switch {
	case apply && c.apply != nil:
		return c.apply(late)
	case !apply && c.drop != nil:
		return c.drop()
	}
	return nil
}

func (g *Group) setUpTimeout() time.Duration { return max(g.settings.Timeout, g.settings.SetUpTimeout) }

// unusable returns why the group can make no collective call, if it cannot.
func (g *Group) unusable() error {
	if g.closed {
		return ErrClosed
	}
	if g.failure == nil {
		if verdict := g.monitor.verdict.Load(); verdict != nil {
			return verdict
		}
	}
	return g.failure
}

// commit is collective, and applies a change on all ranks or drops it on all. If it
// fails the group, the change may be in doubt, and the next recovery does either.
func (g *Group) commit(ctx context.Context, c *change) error {
	if err := g.unusable(); err != nil {
		return errors.Join(err, c.end(false, false))
	}
	waiting, leave := g.enter(ctx, c.Call)
	defer leave()
	start := clock.Now()
	commit, mine := g.changes.ledger.Prepare(0, g.setUpTimeout(), g.member.View(), c.Reason == ""), encode(c.offer)
	g.placers.begin(c.subject, commit.ID)
	g.member.Offer(commit.ID.Number, mine, false)
	timer := clock.NewTimer(commit.Wake)
	defer timer.Stop()
	for interrupted, ready, blamed := waiting.Done(), false, false; ; {
		ranks, more := g.member.Participants(commit.ID.Number)
		outcome := commit.Step(clock.Since(start), ranks, g.monitor.verdict.Load() != nil)
		if commit.Ready && !ready {
			ready = true
			g.member.Offer(commit.ID.Number, mine, true)
		}
		switch {
		case outcome == membership.Apply:
			return c.end(true, false)
		case outcome == membership.Drop:
			return errors.Join(g.compareOffers(ranks), c.end(false, false))
		case outcome == membership.InDoubt || ctx.Err() != nil || g.life.Err() != nil:
			g.changes.staged = c
			return g.fail(ctx, commit.Awaited)
		case commit.Culprits != nil && !blamed:
			blamed = true
			g.blame(commit.Culprits)
			continue
		}
		timer.Reset(commit.Wake - clock.Since(start))
		select {
		case <-more:
		case <-timer.C:
		case <-interrupted:
			interrupted = nil
		case <-ctx.Done():
		case <-g.life.Done():
		}
	}
}

// enter tells the monitor that the rank is in such a call. The context also ends when
// the group fails.
func (g *Group) enter(ctx context.Context, call string) (_ context.Context, leave func()) {
	m := g.monitor
	m.call.Store(&call)
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(m.ruled, cancel)
	return ctx, func() {
		stop()
		cancel()
		m.call.Store(nil)
	}
}

// collective runs calls of the control plane that change nothing in force. If a rank
// passes an error to an agreement, the call is refused. Any other error fails the group.
func (g *Group) collective(ctx context.Context, call string, f func(context.Context) error) error {
	waiting, leave := g.enter(ctx, call)
	defer leave()
	err := f(waiting)
	named, ok := errors.AsType[*cluster.CallError](err)
	switch {
	case err == nil:
		return nil
	case waiting.Err() != nil || g.life.Err() != nil:
		return g.fail(ctx, nil)
	case !ok:
		return &Error{Cause: diagnosis.CauseMismatch, message: fmt.Sprintf("%s failed: %v", call, err), causes: []error{ErrRefused, err}}
	case errors.Is(named, cluster.ErrGone) || errors.Is(named, context.DeadlineExceeded):
		g.blame(named.Ranks)
		return g.fail(ctx, named.Ranks)
	}
	return &Error{Cause: CauseRefused, Ranks: named.Ranks, message: fmt.Sprintf("%s was refused by %v", call, err), causes: []error{ErrRefused, err}}
}

// blame fails the group for ranks that have gone or are late, unless it has failed already.
func (g *Group) blame(culprits []int) {
	v := diagnosis.Diagnosis{Cause: diagnosis.CauseAbsent, Ranks: culprits, Timeout: g.setUpTimeout()}
	for _, weightier := range []struct {
		presence cluster.Presence
		cause    diagnosis.Cause
	}{{cluster.Silent, diagnosis.CauseFrozen}, {cluster.Closed, diagnosis.CauseClosed}, {cluster.Dead, diagnosis.CauseDead}} {
		if ranks := slices.DeleteFunc(slices.Clone(culprits), func(rank int) bool {
			return g.member.Peer(rank).Presence != weightier.presence
		}); len(ranks) > 0 {
			v.Cause, v.Ranks = weightier.cause, ranks
		}
	}
	if v.Cause == diagnosis.CauseAbsent {
		// The late ranks may be in a round, and waiting for this one.
		g.monitor.hear(diagnosis.CauseMismatch)
	}
	g.monitor.pronounce(&v)
}

// fail returns the error of a call that has ended without the awaited ranks, and keeps it.
func (g *Group) fail(ctx context.Context, awaited []int) error {
	wait := diagnosis.Wait{Missing: diagnosis.SetOf(awaited...)}
	switch m := g.monitor; {
	case g.life.Err() != nil:
		g.failure = ErrClosed
		return g.failure
	case ctx.Err() != nil && m.verdict.Load() == nil:
		m.pronounce(&diagnosis.Diagnosis{Cause: diagnosis.CauseCancelled, Ranks: []int{g.rank}, Awaited: awaited})
		g.failure = g.gaveUp(ctx, wait)
	default:
		g.failure = cmp.Or(m.await(ctx), g.unexplained(wait))
	}
	return g.recordFailure(g.failure)
}

// compareOffers explains why a change was dropped. It blames the lowest rank that has
// refused, or else those whose offer is not the most common one.
func (g *Group) compareOffers(participants []membership.Participant) error {
	refusal := func(cause diagnosis.Cause, ranks []int, format string, args ...any) error {
		return &Error{Cause: cause, Ranks: ranks, message: fmt.Sprintf(format, args...) + " (nothing has changed)", causes: []error{ErrRefused}}
	}
	offers, counts, usual := make([]offer, g.size), map[string]int{}, g.rank
	for rank, p := range slices.Backward(participants) {
		if p.Offer != nil {
			_ = json.Unmarshal(p.Offer, &offers[rank]) // One that cannot be read is for another call.
			if counts[string(p.Offer)]++; counts[string(p.Offer)] >= counts[string(participants[usual].Offer)] {
				usual = rank
			}
		}
	}
	var odd []int
	for rank, p := range participants {
		if o := &offers[rank]; o.Reason != "" {
			return refusal(CauseRefused, []int{rank}, "%s refused %s: %s", g.name(rank), o.Call, o.Reason)
		}
		if p.Offer != nil && !slices.Equal(p.Offer, participants[usual].Offer) {
			odd = append(odd, rank)
		}
	}
	theirs, ours := &offers[odd[0]], &offers[usual]
	for i, t := range theirs.Signature {
		if theirs.Call == ours.Call && t != ours.Signature[i] {
			return refusal(diagnosis.CauseMismatch, odd, "%s %s than %s; give all ranks the same", g.name(odd[0]), t.Differs, g.name(usual))
		}
	}
	return refusal(diagnosis.CauseMismatch, odd, "%s is in %s, but %s is in %s; make the same calls in the same order on all ranks",
		g.name(odd[0]), theirs.Call, g.name(usual), ours.Call)
}

// settleChange is collective, and begins the set-up of a later epoch. All ranks apply the
// change that a failure has left in doubt, or all drop it.
func (g *Group) settleChange(ctx context.Context) error {
	s := &g.changes
	settled, err := s.ledger.Settle(g.member.Epoch(), g.rank, func(mine membership.Record) ([]membership.Record, error) {
		return cluster.Gather(ctx, g.member, mine)
	})
	if g.placers.noteCompleted(settled.Completed, true); err != nil {
		return err
	}
	if c := s.staged; c != nil {
		s.staged, err = nil, c.end(settled.Apply, true)
		g.placers.noteCompleted(settled.Ended, settled.Apply)
	}
	return g.member.Agree(ctx, err)
}
