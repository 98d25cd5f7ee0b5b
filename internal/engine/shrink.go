package engine

import (
	"context"
	"fmt"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// In a group that shrinks, a rank that would break a round is evicted instead, and the round
// ends without its rows. That needs no call from the host, so it works in a graph. Package
// round says who takes over its relaying, and how it is kept from writing to the slots.
//
// Only a recovery evens out the relaying and makes new slots that the evicted rank has not
// mapped. One therefore follows at the first safe point that all ranks reach. A safe point is
// a call that routes a plan while no dispatch is waiting for its combine.

// shrink is what a rank needs to find a safe point. The group's lock guards it, and each epoch
// starts with the zero value.
type shrink struct {
	// uncombined counts the dispatches that are waiting for their combine, up to two. readmit
	// is set if the next recovery is to wait for lost ranks. vetoes counts the safe points at
	// which this rank has waited a long time for a recovery that others then declined.
	uncombined int
	readmit    bool
	vetoes     int
}

// mostVetoes is the number of vetoes after which a rank leaves the recovery to CleanMask.
// Ranks that replay graphs never stop at a safe point, and each try delays them.
const mostVetoes = 8

// Mirror has the group keep an int32 for each rank in host memory, until Close. The word is 1
// for a rank in Lost, and is set before any call ends without that rank's rows.
func (g *Group) Mirror(to mem.Span) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	var args checker
	words := array[int32](&args, "the mask", to, int64(g.size))
	if args.err != nil {
		return fmt.Errorf("shunter: %w", args.err)
	}
	g.control.setMirror(words.Slice(g.size))
	return nil
}

// Mask waits for the work on a stream. If masked is set, it then evicts the rank. Otherwise it
// has the next recovery wait for that rank. It is not collective, but every rank should do the
// same.
func (g *Group) Mask(ctx context.Context, rank int, masked bool, stream device.Stream) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if rank < 0 || rank >= g.size {
		return fmt.Errorf("shunter: cannot mask rank %d: the ranks run from 0 to %d", rank, g.size-1)
	}
	if err := g.calls.sync(ctx, stream); err != nil {
		return err
	}
	switch out := g.scheduler.Lost(rank) || g.control.evicted.Has(rank) || g.control.evicted.Has(g.rank); {
	case masked && !out:
		g.control.evict(rank, false)
	case !masked && out:
		g.shrink.readmit = true
	}
	return nil
}

// CleanMask recovers the group with every rank that is running, and is collective
// among those. It does nothing if the group is sound and whole.
func (g *Group) CleanMask(ctx context.Context, stream device.Stream) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.calls.sync(ctx, stream); g.health.failure == nil && (err != nil || len(g.Lost()) == 0) || g.closed {
		return err
	}
	return g.recoverAndWarn(ctx, cluster.RecoveryOptions{Readmit: true})
}
