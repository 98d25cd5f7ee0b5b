package report

import (
	"fmt"
	"math"
	"slices"
)

// This file judges delays by the time that they cost, however rare they are.

const (
	// mostChance is how often a sound group may have a rank that seems to be late.
	mostChance = 1e-4
	// A rank that causes soleShare of all the lost time counts as its only cause.
	soleShare = 0.8
)

func worstLoss(round []delay) int64 { return slices.Max(each(round, delay.lostNs)) }

// costlyRanks returns, by rank, the delays that cost much time and are not random, or nil.
// Delays are not random if the rank has far more of them than chance would give it, or if they
// are too long to be noise and make up nearly all the time that the group has lost.
func (g *group) costlyRanks(rounds [][]delay, t *times) []*lateness {
	own := make([][]delay, len(g.ranks))
	for _, round := range rounds {
		for _, d := range round {
			if d.lostNs() > 0 {
				own[d.rank] = append(own[d.rank], d)
			}
		}
	}
	costs := each(own, func(delays []delay) int64 { return sum(each(delays, delay.lostNs)) })
	usual := quantile(each(g.traced(), func(r *rank) int64 { return costs[r.Rank] }), 0.25)
	lost, unlikely := sum(each(rounds, worstLoss)), unlikelyCost(rounds, mostChance/float64(len(g.ranks)))
	late := make([]*lateness, len(g.ranks))
	for rank, cost := range costs {
		if t.share(cost-usual) < costlyShare {
			continue
		}
		delays := typical(own[rank])
		l := newLateness(delays, describeRounds(delays, len(rounds)))
		sole := len(delays) > 1 && l.ns >= g.noiseNs() && float64(l.costNs) >= soleShare*float64(lost)
		if sole || float64(cost) >= unlikely && cost >= 3*usual {
			late[rank] = l
		}
	}
	return late
}

// unlikelyCost returns a sum of delays that a rank reaches with at most that chance, if each
// round's fall on its ranks at random. It is Chernoff's bound, at the best of some slopes.
func unlikelyCost(rounds [][]delay, chance float64) float64 {
	worst := each(rounds, worstLoss)
	scale, least := float64(slices.Max(append(worst, 1))), math.Inf(1)
	for slope := 0.25 / scale; slope*scale < 1e4; slope *= 2 {
		logMoment := 0.0
		for i, round := range rounds {
			if worst[i] > 0 {
				logMoment += slope*float64(worst[i]) + math.Log(mean(each(round, func(d delay) float64 { return math.Exp(slope * float64(d.lostNs()-worst[i])) })))
			}
		}
		least = min(least, (logMoment-math.Log(chance))/slope)
	}
	return least
}

// typical leaves out the delays that are small beside those which make up most of the cost.
func typical(delays []delay) []delay {
	ns := slices.Sorted(slices.Values(each(delays, delay.lostNs)))
	// The longest may be a single accident.
	middle, rest := 0, sum(ns[:max(len(ns)-1, 1)])/2
	for ; rest > ns[middle]; middle++ {
		rest -= ns[middle]
	}
	return slices.DeleteFunc(slices.Clone(delays), func(d delay) bool { return 3*d.ns < ns[middle] })
}

// describeRounds says how some delays of one rank recur.
func describeRounds(delays []delay, rounds int) string {
	text := fmt.Sprintf("%d of %d rounds", len(delays), rounds)
	var gaps []int
	for i := 1; i < len(delays); i++ {
		gaps = append(gaps, int(delays[i].Number-delays[i-1].Number))
	}
	if gap, ok := mostly(gaps); ok && gap > 1 {
		text += fmt.Sprintf(", once every %d", gap)
	}
	if layer, ok := mostly(each(delays, func(d delay) int { return layerOf(d.load) })); ok && layer >= 0 {
		kind, ok := mostly(each(delays, func(d delay) string { return d.Kind }))
		if !ok {
			kind = "calls"
		}
		text += fmt.Sprintf(", before the %s of layer %d", kind, layer)
	}
	return text
}

// mostly returns the value that three in four of several have, if there is one.
func mostly[T int | string](values []T) (T, bool) {
	value := median(values)
	same := slices.DeleteFunc(slices.Clone(values), func(v T) bool { return v != value })
	return value, len(same) > 1 && 4*len(same) >= 3*len(values)
}

// movingDelays has a finding if much time is lost to ranks that no other finding blames.
func (g *group) movingDelays(rounds [][]delay, findings []finding, t *times) []finding {
	blamed := map[int]bool{}
	for _, f := range findings {
		for _, rank := range f.Ranks {
			blamed[rank] = blamed[rank] || f.Cause == slowRank
		}
	}
	var delays []int64
	costs := make([]int64, len(g.ranks))
	for _, round := range rounds {
		worst := worstLoss(round)
		// Where ranks share processors, short delays are only waits for a time slice.
		if d := round[slices.IndexFunc(round, func(d delay) bool { return d.lostNs() == worst })]; worst > 0 && !blamed[d.rank] && (g.dedicated() || worst >= g.noiseNs()/4) {
			delays = append(delays, worst)
			costs[d.rank] += worst
		}
	}
	order := largestFirst(costs)
	if len(order) < 2 || len(delays) < leastSamples || t.share(sum(delays)) < 2*costlyShare {
		return nil
	}
	return []finding{{
		Cause: movingDelay, Title: "Lateness moves between the ranks", costNs: sum(delays),
		Evidence: fmt.Sprintf("In %d of %d rounds one of %d ranks keeps the others waiting, for %s in the median. That costs %s of the time, and at most %s for any one rank.",
			len(delays), len(rounds), len(order), duration(median(delays)), t.percent(sum(delays)), t.percent(costs[order[0]])),
		Advice: "Look for what any rank does at times of its own: loading data, a longer batch, a collection of garbage, or other work on its host.",
	}}
}
