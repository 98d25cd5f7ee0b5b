package simulation

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
)

func anyHost(int) string { return "host" }

// inTrouble reports whether a wait has failed or a diagnosis has been given.
func (g *group) inTrouble() bool { return g.troubled }

// settled reports whether every running rank has its diagnosis, if it needs one or its side has one.
func (g *group) settled() bool {
	return !g.troubled || !slices.ContainsFunc(g.live, func(r *rank) bool {
		return (r.failedAt != 0 || g.judged[r.side]) && !r.stopped && r.diagnosis == nil
	})
}

// waitFailed follows the failure of a rank's wait.
func (r *rank) waitFailed() {
	g := r.g
	if g.cause == "" {
		violate("the wait of rank %d for round %d has failed without a cause: %v", r.number, r.controlBlock.Failure.Round, r.machine.Failure())
	}
	g.note(r.number, "fails in round %d", int64(r.controlBlock.Failure.Round))
	if !g.inTrouble() {
		g.disturbDiagnosis()
	}
	// A rank whose own caller gave up needs no diagnosis.
	if g.troubled = true; !r.cancelled {
		r.failedAt = r.runningTime()
	}
	r.wakeMonitor()
}

// mayBlame reports whether another rank is at fault, from this one's side.
func (r *rank) mayBlame(number int) bool {
	if other := r.g.ranks[number]; r.g.partitioned {
		return other != nil && other.side != r.side
	}
	return slices.Contains(r.g.culprits, number)
}

// fits reports whether a cause is that of the fault.
func (g *group) fits(cause diagnosis.Cause) bool {
	return cause == g.cause || g.sleeping != nil && cause == diagnosis.CauseLink || g.disconnected && cause == diagnosis.CauseDead
}

// checkDiagnosis requires the cause of the fault, and none but its culprits.
func (r *rank) checkDiagnosis(v *diagnosis.Diagnosis) {
	g, innocent := r.g, func(number int) bool { return !r.mayBlame(number) }
	wrong := !g.fits(v.Cause) || len(v.Ranks) == 0 || slices.ContainsFunc(v.Ranks, innocent)
	if g.sleeping != nil && v.Cause == diagnosis.CauseLink {
		wrong = innocent(v.Ranks[0])
	}
	for _, l := range v.Links {
		// The way back is stuck too, if it has lost a rail and cannot learn what was lost.
		stuck := slices.ContainsFunc(g.ranks[l.From].ends[l.To], func(e end) bool { return e.doomed })
		wrong = wrong || innocent(l.From) || innocent(l.To) && g.sleeping == nil || l.From != g.culprits[0] && !stuck
	}
	if wrong || g.anyDied && len(v.Ranks) < g.firstVictims {
		violate("wrong diagnosis: the fault was %q of the ranks %v, but %s", g.cause, g.culprits, v.Failure(anyHost))
	}
	if g.Shrinks && r.mayGoOn() && !r.masked.Has(r.number) && !g.exposed() {
		violate("a side that may go on is broken instead: %s", v.Failure(anyHost))
	}
	g.troubled, g.judged[r.side] = true, true
	g.note(v.Ranks[0], "is blamed by rank %d, with %d in all, for round %d", int64(r.number), int64(len(v.Ranks)), int64(v.Round))
	switch {
	case g.Shrinks:
		g.seen["sides that may not mask"]++
	case g.partitioned:
		g.seen["diagnoses on a partition"]++
	default:
		g.seen["diagnoses: "+string(v.Cause)]++
	}
}

// checkAgreement requires that the ranks of a side all return the same error.
func (r *rank) checkAgreement(v *diagnosis.Diagnosis) {
	i := slices.IndexFunc(r.g.live, func(other *rank) bool { return other.diagnosis != nil && other.side == r.side && !other.stopped })
	if i >= 0 && r.g.live[i].diagnosis != v && r.g.live[i].diagnosis.Failure(anyHost) != v.Failure(anyHost) {
		violate("rank %d says %q, but rank %d %q", r.number, v.Failure(anyHost), r.g.live[i].number, r.g.live[i].diagnosis.Failure(anyHost))
	}
}

// checkWarning requires that only culprits are named, unless others have been slowed.
func (r *rank) checkWarning(v *diagnosis.Diagnosis) {
	if !r.g.slowed && slices.ContainsFunc(v.Ranks, func(number int) bool { return !r.mayBlame(number) }) {
		violate("wrong warning: the fault was %q of the ranks %v, but %s", r.g.cause, r.g.culprits, v.Warning(anyHost))
	}
	r.g.note(v.Ranks[0], "is named in a warning by rank %d", int64(r.number))
	r.g.seen["warnings"]++
}
