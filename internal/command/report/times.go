package report

import (
	"fmt"
	"slices"
	"time"
)

// Shares of the recorded time.
const (
	// A run that waits for muchShare of its time is never called sound.
	muchShare = 0.25
	// costlyShare is the loss that is worth a finding.
	costlyShare = 0.1
)

// times divides the mean rank's time in the recorded rounds.
type times struct {
	totalNs, waitNs int64
	// transitNs is the part of waitNs that even the last rank to arrive has.
	transitNs int64
	// awaitedNs divides waitNs by the rank that it was for.
	awaitedNs []int64
	// pausedNs is left out of totalNs.
	pausedNs int64
}

func (g *group) times(rounds [][]delay) *times {
	t := &times{awaitedNs: make([]int64, len(g.ranks))}
	var pauses []int64
	for _, round := range rounds {
		ranks, waits := int64(len(round)), each(round, func(d delay) int64 { return d.waitNs })
		own := each(round, func(d delay) int64 { return d.ownNs })
		t.waitNs += sum(waits) / ranks
		t.totalNs += (sum(own) + sum(waits)) / ranks
		if pauses = append(pauses, slices.Min(own)); ranks > 1 {
			t.transitNs += slices.Min(waits)
		}
		for _, d := range round {
			for _, step := range d.Steps {
				if step.Last != nil {
					t.awaitedNs[g.behind(d.rank, d.Number, step)] += step.Ns / ranks
				}
			}
		}
	}
	// One long pause of all ranks, as for a checkpoint or between requests, would hide any share.
	for _, round := range largestFirst(pauses) {
		ns := pauses[round]
		if ns < int64(time.Second) || 3*ns <= t.totalNs || len(rounds) < 2*leastSamples {
			break
		}
		t.totalNs, t.pausedNs = t.totalNs-ns, t.pausedNs+ns
	}
	return t
}

func (t *times) share(ns int64) float64 { return min(float64(ns)/float64(max(t.totalNs, 1)), 1) }

func (t *times) percent(ns int64) string {
	if share := t.share(ns); share >= 0.01 {
		return fmt.Sprintf("%.0f%%", 100*share)
	}
	return "under 1%"
}

// describeWaits names the ranks most waited for, if waits matter.
func (g *group) describeWaits(t *times, blamed bool) string {
	if t.totalNs <= 0 || len(g.ranks) == 1 {
		return ""
	}
	text := fmt.Sprintf("The mean rank waited for %s of the recorded %s", t.percent(t.waitNs), duration(t.totalNs))
	order := slices.DeleteFunc(largestFirst(t.awaitedNs), func(rank int) bool { return t.share(t.awaitedNs[rank]) < 0.01 })
	if len(order) == 0 || !blamed && t.share(t.waitNs) < muchShare {
		return text + "."
	}
	const mostRanks = 3
	parts, rest := []string(nil), t.waitNs
	for _, rank := range order[:min(len(order), mostRanks)] {
		parts, rest = append(parts, fmt.Sprintf("%s for rank %d", t.percent(t.awaitedNs[rank]), rank)), rest-t.awaitedNs[rank]
	}
	if len(g.ranks) > len(parts) && t.share(rest) >= 0.01 {
		parts = append(parts, t.percent(rest)+" for the rest")
	}
	return text + ": " + few(parts) + "."
}
