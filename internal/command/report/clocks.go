package report

import (
	"cmp"
	"math"
	"slices"
)

// alignClocks gives every rank the offset that puts its times on one timeline, which
// starts at 0. No wait ends before every rank has sent its header, so each round
// bounds the difference between two clocks from both sides.
func (g *group) alignClocks() {
	ranks := slices.DeleteFunc(g.traced(), func(r *rank) bool { return len(r.Rounds) == 0 })
	if len(ranks) == 0 {
		return
	}
	reference := slices.MaxFunc(ranks, func(a, b *rank) int { return cmp.Compare(len(a.byNumber), len(b.byNumber)) })
	start := int64(math.MaxInt64)
	for _, r := range ranks {
		r.offsetNs = r.offsetFrom(reference)
		start = min(start, r.Rounds[0].Steps[0].BeginNs+r.offsetNs)
	}
	for _, r := range ranks {
		r.offsetNs -= start
	}
}

// offsetFrom goes back from the latest round until the bounds cross, as they do once
// the clocks have drifted. Without any bounds it has the traces end together.
func (r *rank) offsetFrom(reference *rank) int64 {
	low, high, bounded := int64(math.MinInt64), int64(math.MaxInt64), false
	for _, round := range slices.Backward(r.Rounds) {
		ours, theirs := r.byNumber[round.Number], reference.byNumber[round.Number]
		if !ours.received || !theirs.received {
			continue
		}
		atLeast, atMost := max(low, theirs.sentNs-ours.receivedNs), min(high, theirs.receivedNs-ours.sentNs)
		if atLeast > atMost && bounded {
			break
		}
		low, high, bounded = atLeast, atMost, true
	}
	if !bounded {
		return reference.endNs() - r.endNs()
	}
	return low + (high-low)/2
}

func (r *rank) endNs() int64 {
	steps := r.Rounds[len(r.Rounds)-1].Steps
	return steps[len(steps)-1].EndNs()
}
