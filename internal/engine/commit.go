package engine

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// This file has the collective calls that are not rounds. They fail in the same way as rounds.
// Those that change something do so on all surviving ranks or on none, by the two-phase commit
// of package membership.

// The collective calls that are not rounds, as messages name them.
const (
	callAllocShared = "the allocation of a shared buffer"
	callFreeShared  = "the release of a shared buffer"
	callInstall     = "the installation of a placement table"
	callStep        = "the sum of the replicas' gradients"
)

// committer runs the collective calls that are not rounds. The group's lock guards it.
type committer struct {
	*rankInfo
	health  *health
	placers *placers

	ledger membership.Ledger
	// staged is the change that is in doubt, if any.
	staged *change
}

// A change is what a rank has staged.
type change struct {
	offer
	// subject is the placer that is changed, if one is.
	subject Placer
	// apply and drop may be nil. late is set if the call has failed, and a recovery applies the change.
	apply func(late bool) error
	drop  func() error
}

// An offer must be the same on all ranks for a change to be applied.
type offer struct {
	Call string
	// Reason is why the rank cannot make the call, if it cannot.
	Reason    string  `json:",omitempty"`
	Signature []field `json:",omitempty"`
}

// A field is a value that the ranks compare. Differs is what an error says of a rank that has
// another value.
type field struct{ Differs, Value string }

func newOffer(call string, reason error, signature ...field) offer {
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

// commit is collective, and applies a change on all ranks or drops it on all. If the group
// breaks meanwhile, the change may be in doubt. The next recovery then applies or drops it.
func (k *committer) commit(ctx context.Context, c *change) error {
	if err := k.health.unusable(); err != nil {
		return errors.Join(err, c.end(false, false))
	}
	waiting, leave := k.enter(ctx, c.Call)
	defer leave()
	start := clock.Now()
	commit, mine := k.ledger.Prepare(0, k.settings.CollectiveTimeout(), k.member.View(), c.Reason == ""), encode(c.offer)
	k.placers.begin(c.subject, commit.ID)
	k.member.Offer(commit.ID.Number, mine, false)
	timer := clock.NewTimer(commit.Wake)
	defer timer.Stop()
	for interrupted, ready, blamed := waiting.Done(), false, false; ; {
		ranks, more := k.member.Participants(commit.ID.Number)
		outcome := commit.Step(clock.Since(start), ranks, k.health.monitor.diagnosed.Load() != nil)
		if commit.Ready && !ready {
			ready = true
			k.member.Offer(commit.ID.Number, mine, true)
		}
		switch {
		case outcome == membership.Apply:
			return c.end(true, false)
		case outcome == membership.Drop:
			return errors.Join(k.compareOffers(ranks), c.end(false, false))
		case outcome == membership.InDoubt || ctx.Err() != nil || k.lifetime.Err() != nil:
			k.staged = c
			return k.health.fail(ctx, commit.Awaited)
		case commit.Culprits != nil && !blamed:
			blamed = true
			k.health.blame(commit.Culprits)
			continue
		}
		timer.Reset(commit.Wake - clock.Since(start))
		select {
		case <-more:
		case <-timer.C:
		case <-interrupted:
			interrupted = nil
		case <-ctx.Done():
		case <-k.lifetime.Done():
		}
	}
}

// enter tells the monitor that the rank is in a collective call that is not a round. The
// context that it returns also ends when the group fails.
func (k *committer) enter(ctx context.Context, call string) (_ context.Context, leave func()) {
	m := k.health.monitor
	m.call.Store(&call)
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(m.failed, cancel)
	return ctx, func() {
		stop()
		cancel()
		m.call.Store(nil)
	}
}

// collective runs f, whose collective calls on the control plane must leave the group's state
// as it is. If a rank passes an error to Agree, the call is refused. A rank that has gone or
// is late breaks the group.
func (k *committer) collective(ctx context.Context, call string, f func(context.Context) error) error {
	waiting, leave := k.enter(ctx, call)
	defer leave()
	err := f(waiting)
	named, ok := errors.AsType[*cluster.CallError](err)
	switch {
	case err == nil:
		return nil
	case waiting.Err() != nil || k.lifetime.Err() != nil:
		return k.health.fail(ctx, nil)
	case !ok:
		return &Error{Cause: diagnosis.CauseMismatch, message: fmt.Sprintf("%s failed: %v", call, err), causes: []error{ErrRefused, err}}
	case errors.Is(named, cluster.ErrGone) || errors.Is(named, context.DeadlineExceeded):
		k.health.blame(named.Ranks)
		return k.health.fail(ctx, named.Ranks)
	}
	return &Error{Cause: CauseRefused, Ranks: named.Ranks, message: fmt.Sprintf("%s was refused by %v", call, err), causes: []error{ErrRefused, err}}
}

// compareOffers explains why a change was dropped. It blames the lowest rank that has
// refused, or else those whose offer is not the most common one.
func (k *committer) compareOffers(participants []membership.Participant) error {
	refusal := func(cause diagnosis.Cause, ranks []int, format string, args ...any) error {
		return &Error{Cause: cause, Ranks: ranks, message: fmt.Sprintf(format, args...) + " (nothing has changed)", causes: []error{ErrRefused}}
	}
	offers, counts, usual := make([]offer, k.size), map[string]int{}, k.rank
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
			return refusal(CauseRefused, []int{rank}, "%s refused %s: %s", k.name(rank), o.Call, o.Reason)
		}
		if p.Offer != nil && !slices.Equal(p.Offer, participants[usual].Offer) {
			odd = append(odd, rank)
		}
	}
	theirs, ours := &offers[odd[0]], &offers[usual]
	for i, t := range theirs.Signature {
		if theirs.Call == ours.Call && t != ours.Signature[i] {
			return refusal(diagnosis.CauseMismatch, odd, "%s %s than %s; give all ranks the same", k.name(odd[0]), t.Differs, k.name(usual))
		}
	}
	return refusal(diagnosis.CauseMismatch, odd, "%s is in %s, but %s is in %s; make the same calls in the same order on all ranks",
		k.name(odd[0]), theirs.Call, k.name(usual), ours.Call)
}

// resolveInDoubt is collective, and begins the set-up of a later epoch. All ranks apply the
// change that a failure has left in doubt, or all drop it.
func (k *committer) resolveInDoubt(ctx context.Context) error {
	settled, err := k.ledger.Settle(k.member.Epoch(), k.rank, func(mine membership.Record) ([]membership.Record, error) {
		return cluster.Gather(ctx, k.member, mine)
	})
	if k.placers.noteCompleted(settled.Completed, true); err != nil {
		return err
	}
	if c := k.staged; c != nil {
		k.staged, err = nil, c.end(settled.Apply, true)
		k.placers.noteCompleted(settled.Ended, settled.Apply)
	}
	return k.member.Agree(ctx, err)
}
