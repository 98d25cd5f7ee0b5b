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

// A recovery ends one epoch of the group and opens the next. Each rank lets its device finish
// and leaves the network. The ranks that the control plane then brings together make new
// slots, mailboxes and links. No write that was under way, and no rank that was left out, can
// therefore reach a later round.

// mostAttempts bounds how often a recovery starts over because another rank has left or
// frozen. An attempt with fewer ranks than any before it starts the count anew.
const mostAttempts = 4

// Recover is collective among the ranks that go on, and makes the group work again
// with those. It also serves on a group that is not broken, to let ranks in or out.
// No graph of the group may be running or replayed meanwhile. After an error the
// group is broken, and may try again.
func (g *Group) Recover(ctx context.Context, options cluster.RecoveryOptions) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return ErrClosed
	}
	if err := options.Check(g.rank, g.size); err != nil {
		return fmt.Errorf("shunter: %s cannot recover: %w", g.name(g.rank), err)
	}
	return g.recover(ctx, options)
}

func (g *Group) recover(ctx context.Context, options cluster.RecoveryOptions) (err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(g.lifetime, func() { cancel(ErrClosed) })()
	g.drain(ctx)
	for attempts, lost := 0, 0; attempts < mostAttempts; attempts++ {
		if err = g.regroup(ctx, options); err == nil && g.lifetime.Err() == nil {
			g.health.failure = nil
			return nil
		}
		if !errors.Is(err, cluster.ErrGone) {
			break
		}
		if now := len(g.member.LostRanks()); now > lost {
			attempts, lost = 0, now
		}
	}
	if g.lifetime.Err() != nil {
		err = ErrClosed
	}
	// The other ranks have the same error, or else learn from this one's leaving.
	g.health.failure = g.unrecovered(errors.Join(err, g.leaveEpoch(ctx)))
	g.control.abort()
	g.recorder.note(g.health.failure)
	return g.health.failure
}

func (g *Group) regroup(ctx context.Context, options cluster.RecoveryOptions) error {
	if err := g.leaveEpoch(ctx); err != nil {
		// Without a device this rank cannot go on, and the others should not wait for it.
		return errors.Join(err, g.member.Close())
	}
	member, err := g.member.Regroup(ctx, options)
	if err != nil {
		return err
	}
	g.withEpoch(func() { g.member = member })
	return member.SetUp(ctx, g.resume)
}

// drain lets all calls that have been made end, and records the failure of those that fail.
func (g *Group) drain(ctx context.Context) {
	if g.detached {
		return
	}
	unfinished := g.calls.finishPending(ctx)
	g.device.Stop(ctx)
	block := g.control.block.Load()
	if g.health.failure == nil && atomic.LoadUint32(&block.Failed) != 0 {
		g.health.failure = g.recorder.recordFailure(g.health.stalled(ctx))
	} else if diagnosed := g.health.monitor.diagnosed.Load(); g.health.failure == nil && diagnosed != nil {
		g.health.failure = diagnosed
	}
	if g.health.failure != nil {
		_ = g.health.collectRefusal() // Only its own call will return it now.
		g.health.keepFailure(unfinished, g.calls.serial)
	}
}

// leaveEpoch stops the device, the network and the monitor, and leaves the control plane. It
// also works on an epoch whose set-up has failed.
func (g *Group) leaveEpoch(ctx context.Context) (err error) {
	if !g.detached {
		g.detached = true
		g.device.Stop(ctx)
		// The last messages of a broken group are of no use to anybody.
		grace := closeGrace
		if g.health.failure != nil {
			grace = time.Millisecond
		}
		flushing, cancel := clock.WithTimeout(ctx, grace)
		defer cancel()
		_ = g.network.close(flushing) // A link that fails now is about to be replaced.
		g.health.monitor.stop()
		if g.control.evicted.Has(g.rank) {
			g.member.Evict(g.rank, encode(diagnosis.Diagnosis{Cause: diagnosis.CauseMasked, Ranks: []int{g.rank}}))
		}
		g.nextRound, err = g.device.Detach()
	}
	g.member.Leave()
	return err
}

func (r *rankInfo) unrecovered(cause error) error {
	e := broken("", nil, diagnosis.Position{}, fmt.Sprintf("%s could not recover: %v", r.name(r.rank), cause), cause)
	switch {
	case errors.Is(cause, membership.ErrExcluded):
		e.Cause, e.Ranks = CauseExcluded, []int{r.rank}
	case errors.Is(cause, membership.ErrNoQuorum):
		e.Cause = CausePartition
	}
	return e
}

// Invitation returns the Settings.Invitation of a process that is to take the place
// of a lost rank.
func (r *rankInfo) Invitation() string { return r.Member().Invitation() }

// later returns the later of two rounds.
func later(a, b layout.Round) layout.Round { return a + layout.Round(max(int32(b-a), 0)) }
