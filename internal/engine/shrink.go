package engine

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// In a group that shrinks, a rank that would break a round is evicted off instead,
// and the round ends without its rows. That needs no host call, so it works in a
// graph. Package round says how its relaying passes on, and how it is kept from the
// slots. Only a recovery evens out the relaying and takes those out of its reach, so one
// follows at the first occasion that all ranks can take: a call that routes, while no
// dispatch awaits its combine.

// shrink is a rank's state in such a group.
type shrink struct {
	// evicted has the ranks that have been evicted off in this epoch, by any rank or by
	// this one's caller. It grows under the group's controlBlockMu, which also guards
	// ousted, set if the others have evicted this rank off, and the mirror.
	evicted layout.RankSet
	ousted  bool
	mirror  []int32

	// The group's mu guards these. uncombined counts the dispatches that await a
	// combine, up to two. pardoned is set if the next recovery is to wait for lost
	// ranks, and vetoes counts the occasions that have cost a stall in vain.
	uncombined int
	pardoned   bool
	vetoes     int

	// passed counts the occasions that are over.
	passed atomic.Uint64
}

// mostVetoes is how often a rank holds up others that replay graphs, before it
// leaves the recovery to CleanMask.
const mostVetoes = 8

// begin is for the start of an epoch.
func (s *shrink) begin() {
	s.uncombined, s.pardoned, s.vetoes = 0, false, 0
	s.passed.Store(0)
}

// without reports whether a rank goes on without another.
func (s *shrink) without(t *round.Topology, self, rank int) bool {
	if s.ousted {
		return rank != self
	}
	return t.Lost(rank) || s.evicted.Has(rank)
}

// showLost brings the mirror up to date. The caller holds controlBlockMu.
func (g *Group) showLost() {
	for rank := range g.shrink.mirror {
		var lost int32
		if g.shrink.without(g.scheduler.Topology, g.rank, rank) {
			lost = 1
		}
		atomic.StoreInt32(&g.shrink.mirror[rank], lost)
	}
}

// Mirror has the group keep an int32 for each rank in host memory, until Close. It
// is 1 for those in Lost, from before any call ends without their rows.
func (g *Group) Mirror(to mem.Span) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	var need needs
	words := array[int32](&need, "the mask", to, int64(g.size))
	if need.err != nil {
		return fmt.Errorf("shunter: %w", need.err)
	}
	g.onControlBlock(func(*layout.ControlBlock) {
		g.shrink.mirror = words.Slice(g.size)
		g.showLost()
	})
	return nil
}

// evict takes a rank out of this rank's waits and sums.
func (g *Group) evict(rank int, byOthers bool) {
	dead := g.member.Peer(rank).Presence == cluster.Dead
	g.onControlBlock(func(b *layout.ControlBlock) {
		g.shrink.ousted = g.shrink.ousted || byOthers && rank == g.rank
		g.shrink.evicted.Add(rank)
		if dead {
			b.Dead.Add(rank)
		}
		masked := func(rank int) bool { return g.shrink.ousted || g.shrink.evicted.Has(rank) }
		// A dispatch that follows a look at the mask must not go to a relay that it shows.
		g.scheduler.ChooseRelays(b, g.rank, masked)
		g.showLost()
		active := g.scheduler.ActiveMask(g.rank, masked)
		b.ActiveMask.Amend(&active)
	})
}

func (g *Group) amended() bool {
	return atomic.LoadUint32(&g.controlBlock.Load().ActiveMask.Evicted) != 0
}

// Mask strikes a rank off once the work on a stream is done, or else has the next
// recovery wait for it. It is not collective, but every rank should do the same.
func (g *Group) Mask(ctx context.Context, rank int, masked bool, stream device.Stream) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if rank < 0 || rank >= g.size {
		return fmt.Errorf("shunter: cannot mask rank %d: the ranks run from 0 to %d", rank, g.size-1)
	}
	if err := g.sync(ctx, stream); err != nil {
		return err
	}
	switch out := g.scheduler.Lost(rank) || g.shrink.evicted.Has(rank) || g.shrink.evicted.Has(g.rank); {
	case masked && !out:
		g.evict(rank, false)
	case !masked && out:
		g.shrink.pardoned = true
	}
	return nil
}

// CleanMask recovers the group with every rank that is running, and is collective
// among those. It does nothing if the group is sound and whole.
func (g *Group) CleanMask(ctx context.Context, stream device.Stream) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.sync(ctx, stream); g.failure == nil && (err != nil || len(g.Lost()) == 0) || g.closed {
		return err
	}
	return g.recoverAndWarn(ctx, cluster.RecoveryOptions{Readmit: true})
}
