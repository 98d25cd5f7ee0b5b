package engine

import (
	"context"
	"slices"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/monitor"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// recoverAtSafePoint recovers a group that has masked ranks, if all ranks stop at this call for it.
// A call is a safe point for that if no earlier dispatch is waiting for its combine. A
// failure is kept in the group.
func (g *Group) recoverAtSafePoint(ctx context.Context, q device.Queue) {
	s := &g.shrink
	if !g.settings.Shrink || g.closed || g.health.failure != nil || s.uncombined > 0 {
		return
	}
	alone := g.control.evicted.Has(g.rank)
	if (s.readmit || g.control.hasEvicted() && !alone) && s.vetoes < mostVetoes && !g.device.Capturing(q.Stream) {
		if skip, ok := g.stopAtSafePoint(ctx, q.Stream); ok {
			_ = g.recoverAndWarn(ctx, cluster.RecoveryOptions{Skip: skip, Readmit: s.readmit})
		}
	}
	g.health.monitor.safePoints.Add(1)
}

// stopAtSafePoint reports whether a recovery is to follow, and for which ranks that is
// not to wait.
func (g *Group) stopAtSafePoint(ctx context.Context, stream device.Stream) (skip []int, ok bool) {
	if g.device.Sync(ctx, stream) != nil || ctx.Err() != nil || g.Troubled() {
		return nil, false
	}
	start, agreed := clock.Now(), make(chan monitor.Agreement, 1)
	g.health.monitor.tell(func(m *monitor.Machine) { m.EnterSafePoint(func(a monitor.Agreement) { agreed <- a }) })
	select {
	case a := <-agreed:
		if a.Vetoed && clock.Since(start) >= layout.StallNs {
			g.shrink.vetoes++
		}
		// A masked rank goes on alone, unless its caller has asked for it back.
		return a.Skip, !a.Vetoed && (!a.Alone || g.shrink.readmit)
	case <-ctx.Done():
	case <-g.lifetime.Done():
	}
	g.health.monitor.tell((*monitor.Machine).LeaveSafePoint)
	return nil, false
}

// recoverAndWarn recovers the group, and logs a warning for each rank that this loses and that
// was not masked before. Only the lowest rank that is in both epochs logs it.
func (g *Group) recoverAndWarn(ctx context.Context, options cluster.RecoveryOptions) error {
	past, masked := g.member, g.Lost()
	if err := g.recover(ctx, options); err != nil {
		return err
	}
	lowest := true
	for rank := range g.size {
		if slices.Contains(masked, rank) || past.Evicted(rank) != nil || g.member.Lost(rank) {
			continue
		}
		lowest = lowest && rank >= g.rank
	}
	for _, rank := range g.member.LostRanks() {
		if !lowest || slices.Contains(masked, rank) || past.Evicted(rank) != nil {
			continue
		}
		v := diagnosis.Diagnosis{Cause: diagnosis.CauseAbsent, Ranks: []int{rank}, Timeout: g.settings.Timeout}
		switch presence := past.Peer(rank).Presence; {
		case presence == cluster.Closed:
			v.Cause = diagnosis.CauseClosed
		case presence == cluster.Dead || g.member.Void(rank):
			v.Cause = diagnosis.CauseDead
		case presence == cluster.Silent:
			v.Cause = diagnosis.CauseFrozen
		}
		g.settings.Log.Warn(g.lossWarning(&v))
	}
	return nil
}
