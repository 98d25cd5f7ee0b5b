package engine

import (
	"context"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/diagnosis"
	"github.com/shunter-ep/shunter/internal/layout"
)

// mend recovers a group that has shrunk, if this call is an occasion for it on all
// ranks. A failure is kept in the group.
func (g *Group) mend(ctx context.Context, q device.Queue) {
	s := &g.shrink
	if !g.settings.Shrink || g.closed || g.failure != nil || s.uncombined > 0 {
		return
	}
	alone := s.struck.Has(g.rank)
	if (s.pardoned || g.amended() && !alone) && s.vetoes < mostVetoes && !g.device.Capturing(q.Stream) {
		if skip, ok := g.awaitOccasion(ctx, q.Stream); ok {
			_ = g.recoverAndWarn(ctx, cluster.Wish{Skip: skip, Readmit: s.pardoned})
		}
	}
	s.passed.Add(1)
}

// awaitOccasion reports whether all ranks that count are ready for a recovery, and
// returns those that do not count or have not come by the deadline.
func (g *Group) awaitOccasion(ctx context.Context, stream device.Stream) (skip []int, ok bool) {
	s, member := &g.shrink, g.member
	if g.device.Sync(ctx, stream) != nil || ctx.Err() != nil || g.Troubled() {
		return nil, false
	}
	ready := 2*s.passed.Load() + 1
	s.marking.Lock()
	member.Mark(ready)
	s.marking.Unlock()
	start, patience, deadline := time.Now(), time.After(g.monitor.patience()), time.After(g.settings.Timeout)
	for impatient, overdue := false, false; ; {
		_, stirred := member.Roll()
		m := g.turnout(ready)
		switch {
		case m.vetoed:
			if time.Since(start) >= layout.StallNs {
				s.vetoes++
			}
			return nil, false
		case slices.Contains(m.struck, g.rank):
			// It goes on alone, unless its caller has asked for it back.
			return m.struck, s.pardoned
		case m.late == nil:
			return m.struck, true
		case overdue:
			g.strikeLate(m)
			return append(m.struck, m.late...), true
		case impatient && m.ready[0] == g.rank:
			g.settings.Log.Warn(g.warning(g.lateness(m.late...)))
		}
		impatient = false
		select {
		case <-stirred:
		case <-patience:
			impatient = true
		case <-deadline:
			overdue = true
		case <-ctx.Done():
			return nil, false
		case <-g.life.Done():
			return nil, false
		}
	}
}

// A turnout sorts the ranks at an occasion, and leaves out those that have gone.
type turnout struct {
	ready, late, struck []int
	// vetoed is set if a rank is past the occasion.
	vetoed bool
}

func (g *Group) turnout(ready uint64) (t turnout) {
	out := func(rank int) bool { return g.shrink.struck.Has(rank) || g.member.Struck(rank) != nil }
	alone := out(g.rank)
	for rank := range g.size {
		switch mark := g.member.MarkOf(rank); {
		case alone || out(rank):
			t.struck = append(t.struck, rank)
		case mark >= ready:
			t.ready, t.vetoed = append(t.ready, rank), t.vetoed || mark > ready
		case g.member.Attendance(rank).Presence < cluster.Closed:
			t.late = append(t.late, rank)
		}
	}
	return t
}

// strikeLate tells the ranks that have missed an occasion that they go on alone. A side
// without a quorum tells nobody, lest its word reach the other side later.
func (g *Group) strikeLate(t turnout) {
	leaving := slices.DeleteFunc(slices.Concat(t.late, t.struck), func(rank int) bool {
		return g.member.Attendance(rank).Presence != cluster.Present
	})
	if g.quorate(t.ready, leaving) {
		for _, rank := range t.late {
			g.monitor.strike(g.lateness(rank), rank)
		}
	}
}

// lateness is the verdict on ranks that are running, or may be, and have not come.
func (g *Group) lateness(ranks ...int) *diagnosis.Verdict {
	v := &diagnosis.Verdict{Cause: diagnosis.CauseFrozen, Ranks: ranks, Timeout: g.settings.Timeout}
	if slices.ContainsFunc(ranks, func(rank int) bool { return g.member.Attendance(rank).Presence != cluster.Silent }) {
		v.Cause = diagnosis.CauseAbsent
	}
	return v
}

// recoverAndWarn is for a recovery that the caller has not asked to lose ranks. The
// lowest rank that was there before names those of which no strike has told.
func (g *Group) recoverAndWarn(ctx context.Context, wish cluster.Wish) error {
	past, masked := g.member, g.Lost()
	if err := g.recover(ctx, wish); err != nil {
		return err
	}
	lowest := true
	for rank := range g.size {
		if slices.Contains(masked, rank) || past.Struck(rank) != nil || g.member.Lost(rank) {
			continue
		}
		lowest = lowest && rank >= g.rank
	}
	for _, rank := range g.member.LostRanks() {
		if !lowest || slices.Contains(masked, rank) || past.Struck(rank) != nil {
			continue
		}
		v := diagnosis.Verdict{Cause: diagnosis.CauseAbsent, Ranks: []int{rank}, Timeout: g.settings.Timeout}
		switch presence := past.Attendance(rank).Presence; {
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
