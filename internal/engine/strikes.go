package engine

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/cluster"
	"github.com/shunter-ep/shunter/internal/diagnosis"
	"github.com/shunter-ep/shunter/internal/layout"
)

// This is the monitor's part in a group that shrinks. The reason for a strike is
// a verdict.

// catchUpTime is how long after a strike no rank is struck off for lateness. One that
// was waiting for the culprit is as overdue in the next round, through no fault of its
// own. It must leave room for two verdicts within verdictTime.
const catchUpTime = 2 * time.Second

// canvassTime bounds the wait for the votes of ranks that are out. A chair answers no
// roll call meanwhile, so it must be less than quietTime.
const canvassTime = longestTick

// followStrikes acts on the strikes and marks of all ranks, and reports whether
// more is likely to happen soon.
func (m *monitor) followStrikes() (unsettled bool) {
	g, member := m.g, m.g.member
	var highest uint64
	for rank := range g.size {
		if member.Struck(rank) != nil && !g.shrink.struck.Has(rank) {
			g.strike(rank, true)
			m.struckAt = m.now
		}
		if presence := m.attendance(rank).Presence; presence != cluster.Lost {
			unsettled, highest = unsettled || presence >= cluster.Closed, max(highest, member.MarkOf(rank))
		}
	}
	if highest%2 == 0 || member.MarkOf(g.rank) >= highest {
		return unsettled || g.amended()
	}
	// Somebody is ready for a recovery. This rank is not, if it is past that call or
	// waits in a round, as it would in a graph.
	g.shrink.marking.Lock()
	defer g.shrink.marking.Unlock()
	if stalled, _ := g.state(); member.MarkOf(g.rank) < highest && (stalled || 2*g.shrink.passed.Load() > highest) {
		member.Mark(highest + 1)
	}
	return true
}

// strike tells all ranks of a verdict that strikes some off.
func (m *monitor) strike(v *diagnosis.Verdict, ranks ...int) {
	news := false
	for _, rank := range ranks {
		news = m.g.member.Strike(rank, encode(v)) || news
	}
	if news {
		m.g.settings.Log.Warn(m.g.lossWarning(v))
	}
}

func (g *Group) lossWarning(v *diagnosis.Verdict) string {
	return "shunter: " + v.Loss(g.member.Host) + "; the others go on, and the mask says so"
}

// strikeGone strikes off the ranks that a long wait needs and that have gone. Some
// may be waiting for a rank that only this one has masked, so they are told of it.
func (m *monitor) strikeGone(wait diagnosis.Wait) {
	g := m.g
	for rank := range g.size {
		if g.shrink.struck.Has(rank) && g.member.Struck(rank) == nil {
			m.strike(&diagnosis.Verdict{Cause: diagnosis.CauseMasked, Ranks: []int{rank}, Step: wait.Step}, rank)
		}
	}
	for missed := range wait.Missing.Below(g.size) {
		for _, rank := range [...]int{missed, int(g.peers[missed].Via)} {
			cause := map[cluster.Presence]diagnosis.Cause{cluster.Dead: diagnosis.CauseDead, cluster.Closed: diagnosis.CauseClosed}[m.attendance(rank).Presence]
			if cause != "" && (g.peers[rank].Lane < 0 || m.now-m.since >= farGrace) {
				m.strike(&diagnosis.Verdict{Cause: cause, Ranks: []int{rank}, Step: wait.Step}, rank)
			}
		}
	}
}

// overdue reports whether a wait goes on past its deadline, for a strike.
func (m *monitor) overdue(wait diagnosis.Wait) bool {
	return m.g.settings.Shrink && wait.State == diagnosis.Waiting && m.stalled != 0 && wait.Step == m.step &&
		m.now-m.since+layout.StallNs >= m.g.settings.Timeout
}

// strikeCulprits is the chair's. It reports whether the group can go on after a
// verdict, and otherwise leaves the one that is to break it.
func (m *monitor) strikeCulprits(e diagnosis.Evidence, v *diagnosis.Verdict) bool {
	member := m.g.member
	if slices.ContainsFunc(e.Witnesses, func(w diagnosis.Witness) bool {
		return w.Presence == diagnosis.Answered && w.Wait != nil && w.Wait.State >= diagnosis.Expired && !w.Wait.Overdue
	}) {
		// A call that cannot do without a rank has failed, most likely for a strike.
		for rank := range m.g.size {
			if step := v.Step; json.Unmarshal(member.Struck(rank), v) == nil {
				v.Step = step
				break
			}
		}
		return false
	}
	if m.struckAt != 0 && m.now-m.struckAt < catchUpTime {
		return true
	}
	if v.Cause == diagnosis.CauseMismatch || !m.quorate(v) {
		return false
	}
	m.strike(v, culpritsOf(v)...)
	return true
}

func culpritsOf(v *diagnosis.Verdict) []int {
	if v.Cause == diagnosis.CauseLink {
		return v.Ranks[:1]
	}
	return v.Ranks
}

// quorate reports whether the ranks that have answered may go on without a verdict's culprits.
func (m *monitor) quorate(v *diagnosis.Verdict) bool {
	var side, leaving []int
	for rank := range m.g.size {
		switch a := m.g.member.Attendance(rank); {
		case a.Call < m.answered || a.Presence >= cluster.Closed:
		case slices.Contains(culpritsOf(v), rank) || m.g.shrink.struck.Has(rank):
			leaving = append(leaving, rank)
		default:
			side = append(side, rank)
		}
	}
	return m.g.quorate(side, leaving)
}

func (g *Group) quorate(side, leaving []int) bool {
	ctx, cancel := context.WithTimeout(g.life, canvassTime)
	defer cancel()
	return g.member.Quorate(ctx, side, leaving)
}

// withdraw strikes this rank off, when its caller has given up or its device has failed.
func (m *monitor) withdraw(wait diagnosis.Wait) {
	v := diagnosis.Verdict{Cause: diagnosis.CauseCancelled, Ranks: []int{m.g.rank}, Step: wait.Step}
	if failure := m.device.Load(); failure != nil {
		v.Cause, v.Detail = diagnosis.CauseDevice, *failure
	}
	m.strike(&v, m.g.rank)
}

// standAside is all that the monitor of a rank does once that is struck off. What
// fails on it now is no concern of the others.
func (m *monitor) standAside() {
	v := diagnosis.Verdict{Cause: diagnosis.CauseMasked, Ranks: []int{m.g.rank}}
	_ = json.Unmarshal(m.g.member.Struck(m.g.rank), &v) // Only its own caller may know.
	for _, p := range m.petitioners {
		p.reply <- v
	}
	m.petitioners = nil
	if wait, ok := m.g.latestWait(); ok && wait.State >= diagnosis.Expired {
		v.Step = wait.Step
		m.enforce(&v)
	}
}
