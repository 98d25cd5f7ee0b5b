package simulation

import (
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/diagnosis"
	"github.com/shunter-ep/shunter/internal/engine"
)

// hearing stands in for the roll calls of the ranks that can reach each other.
type hearing struct {
	open             bool
	suspect, verdict *diagnosis.Verdict
}

func (h *hearing) settled() bool { return !h.open || h.verdict != nil }

func (g *group) inTrouble() bool { return g.hearings[0].open || g.hearings[1].open }

// alarm follows the failure of a rank's wait.
func (g *group) alarm(r *rank) {
	if g.cause == "" {
		violate("the wait of rank %d for round %d has failed without a cause: %v", r.number, r.board.Failure.Round, r.machine.Failure())
	}
	if h := &g.hearings[r.side]; !h.open {
		h.open = true
		g.after(g.upTo(300*time.Millisecond), func() { g.callRoll(r.side) })
	}
}

// callRoll has each rank testify at a time of its own.
func (g *group) callRoll(side int) {
	const span = 5 * time.Millisecond
	e := diagnosis.Evidence{Topology: g.Topology, Witnesses: make([]diagnosis.Witness, g.Ranks())}
	for number, r := range g.ranks {
		switch w := &e.Witnesses[number]; {
		case r == nil:
			w.Presence = diagnosis.Lost
		case r.stopped && g.bereaved:
			w.Presence = diagnosis.Dead
		case r.stopped || r.side != side:
			w.Presence = diagnosis.Silent
		default:
			g.after(g.upTo(span), func() {
				r.poke()
				w.Testimony = engine.Testify(&r.tables, g.Topology, g.first, timeout)
			})
		}
	}
	g.after(span, func() {
		h, v := &g.hearings[side], diagnosis.Judge(e)
		if v.Cause == diagnosis.CauseLink && (h.suspect == nil || h.suspect.Round != v.Round || !slices.Equal(h.suspect.Ranks, v.Ranks)) {
			h.suspect = &v
			g.after(250*time.Millisecond, func() { g.callRoll(side) })
			return
		}
		g.checkVerdict(&v, side)
		h.verdict = &v
		for _, r := range g.live {
			if r.side == side {
				r.board.Abort = 1
				r.poke()
			}
		}
	})
}

// checkVerdict requires the cause of the fault, and none but its culprits.
func (g *group) checkVerdict(v *diagnosis.Verdict, side int) {
	innocent := func(rank int) bool { return !slices.Contains(g.culprits, rank) }
	if g.parted {
		innocent = func(rank int) bool { return g.ranks[rank] == nil || g.ranks[rank].side == side }
	}
	wrong := v.Cause != g.cause || len(v.Ranks) == 0 || slices.ContainsFunc(v.Ranks, innocent)
	for _, l := range v.Links {
		// The way back is stuck too, if it has lost a rail and cannot learn what was lost.
		stuck := slices.ContainsFunc(g.ranks[l.From].ends[l.To], func(e end) bool { return e.doomed })
		wrong = wrong || innocent(l.From) || innocent(l.To) || l.From != g.culprits[0] && !stuck
	}
	if wrong || v.Cause == diagnosis.CauseDead && len(v.Ranks) != len(g.culprits) {
		violate("wrong verdict: the fault was %q of the ranks %v, but %s", g.cause, g.culprits, v.Failure(func(int) string { return "host" }))
	}
	g.note(v.Ranks[0], "is blamed, with %d in all, for round %d", int64(len(v.Ranks)), int64(v.Round))
	if g.parted {
		g.seen["verdicts on a partition"]++
	} else {
		g.seen["verdicts: "+string(v.Cause)]++
	}
}
