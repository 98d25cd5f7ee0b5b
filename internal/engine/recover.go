package engine

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// A recovery ends one epoch of the group and opens the next. Each rank lets its
// device come to rest and leaves the network. Those that the control plane then
// brings together make their slots, mailboxes and links anew, so that nothing which was
// under way, and no rank that was left out, can reach a later round.

// mostAttempts bounds how often a recovery starts over because another rank has left or
// frozen. An attempt with fewer ranks than any before it starts the count anew.
const mostAttempts = 4

// Recover is collective among the ranks that go on, and makes the group work again
// with those. It also serves on a group that is not broken, to let ranks in or out.
// No graph of the group may be running or replayed meanwhile. After an error the
// group is broken, and may try again.
func (g *Group) Recover(ctx context.Context, wish cluster.RecoveryOptions) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return ErrClosed
	}
	if err := wish.Check(g.rank, g.size); err != nil {
		return fmt.Errorf("shunter: %s cannot recover: %w", g.name(g.rank), err)
	}
	return g.recover(ctx, wish)
}

func (g *Group) recover(ctx context.Context, wish cluster.RecoveryOptions) (err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(g.life, func() { cancel(ErrClosed) })()
	g.settle(ctx)
	for attempts, lost := 0, 0; attempts < mostAttempts; attempts++ {
		if err = g.regroup(ctx, wish); err == nil && g.life.Err() == nil {
			g.failure = nil
			return nil
		}
		if !errors.Is(err, cluster.ErrGone) {
			break
		}
		if now := len(g.member.LostRanks()); now > lost {
			attempts, lost = 0, now
		}
	}
	if g.life.Err() != nil {
		err = ErrClosed
	}
	// The other ranks have the same error, or else learn from this one's leaving.
	g.failure = g.unrecovered(errors.Join(err, g.retire(ctx)))
	g.abort()
	g.recorder.note(g.failure)
	return g.failure
}

func (g *Group) regroup(ctx context.Context, wish cluster.RecoveryOptions) error {
	if err := g.retire(ctx); err != nil {
		// Without a device this rank cannot go on, and the others should not wait for it.
		return errors.Join(err, g.member.Close())
	}
	member, err := g.member.Regroup(ctx, wish)
	if err != nil {
		return err
	}
	g.swap(func() { g.member = member })
	return member.SetUp(ctx, g.resume)
}

// settle lets the calls that have been made come to their end, good or bad.
func (g *Group) settle(ctx context.Context) {
	if g.retired {
		return
	}
	unfinished := g.finishPending(ctx)
	g.device.Stop(ctx)
	controlBlock := g.controlBlock.Load()
	if g.failure == nil && atomic.LoadUint32(&controlBlock.Failed) != 0 {
		g.failure = g.recordFailure(g.stalled(ctx))
	} else if verdict := g.monitor.verdict.Load(); g.failure == nil && verdict != nil {
		g.failure = verdict
	}
	if g.failure != nil {
		_ = g.collectRefusal() // Only its own call will return it now.
		g.keepFailure(unfinished)
	}
}

// retire leaves an epoch, or what there is of one. The device is then detached.
func (g *Group) retire(ctx context.Context) (err error) {
	if !g.retired {
		g.retired = true
		g.device.Stop(ctx)
		// The last messages of a broken group are of no use to anybody.
		grace := closeGrace
		if g.failure != nil {
			grace = time.Millisecond
		}
		flushing, cancel := clock.WithTimeout(ctx, grace)
		defer cancel()
		_ = g.network.close(flushing) // A link that fails now is about to be replaced.
		g.monitor.stop()
		if g.shrink.evicted.Has(g.rank) {
			g.member.Evict(g.rank, encode(diagnosis.Diagnosis{Cause: diagnosis.CauseMasked, Ranks: []int{g.rank}}))
		}
		g.next, err = g.device.Detach()
	}
	g.member.Leave()
	return err
}

func (g *Group) unrecovered(cause error) error {
	e := broken("", nil, diagnosis.Step{}, fmt.Sprintf("%s could not recover: %v", g.name(g.rank), cause), cause)
	switch {
	case errors.Is(cause, membership.ErrExcluded):
		e.Cause, e.Ranks = CauseExcluded, []int{g.rank}
	case errors.Is(cause, membership.ErrNoQuorum):
		e.Cause = CausePartition
	}
	return e
}

// Lost returns the ranks that the group goes on without, in ascending order. A rank
// that has itself been evicted off goes on without all others.
func (g *Group) Lost() (ranks []int) {
	topology := g.Topology()
	g.controlBlockMu.Lock()
	defer g.controlBlockMu.Unlock()
	for rank := range g.size {
		if g.shrink.without(topology, g.rank, rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// Lacking returns the tokens that have an expert on a lost rank, given their ids.
func (g *Group) Lacking(ids []int64, topK, experts int) (tokens []int) {
	var lost layout.RankSet
	for _, rank := range g.Lost() {
		lost.Add(rank)
	}
	for i, id := range ids {
		token := i / topK
		if id >= 0 && id < int64(experts) && lost.Has(layout.OwnerOf(int(id), g.size, experts)) && (tokens == nil || tokens[len(tokens)-1] != token) {
			tokens = append(tokens, token)
		}
	}
	return tokens
}

// Invitation returns the Settings.Invitation of a process that is to take the place
// of a lost rank.
func (g *Group) Invitation() string { return g.Member().Invitation() }

// later returns the later of two rounds.
func later(a, b layout.Round) layout.Round { return a + layout.Round(max(int32(b-a), 0)) }
