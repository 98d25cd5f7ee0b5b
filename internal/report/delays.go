package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/trace"
)

// A rank delays a round by as much as it has taken longer than the usual rank
// since its previous send, and has then waited less. A slow link makes ranks wait
// without that, and a barrier outside Shunter takes time without making them wait.

// delay is a rank's part in the lateness of one round.
type delay struct {
	turn
	rank int
	ns   int64
	// usualNs and usualOutsideNs are the ownNs and outsideNs of the usual rank.
	usualNs, usualOutsideNs int64
}

// series names the delays of a rank in rounds that follow the same work.
type series struct {
	rank      int
	kind      string
	laterWave bool
}

func (g *group) delays() map[series][]delay {
	rounds := map[uint32][]delay{}
	for _, r := range g.traced() {
		for number, t := range r.turns {
			if t.timed && t.heard {
				rounds[number] = append(rounds[number], delay{turn: t, rank: r.Rank})
			}
		}
	}
	all := map[series][]delay{}
	for _, number := range slices.Sorted(maps.Keys(rounds)) {
		round := rounds[number]
		if len(round) < 2 {
			continue
		}
		// Both medians lean to the ranks that are on time, if half are.
		own := median(each(round, func(d delay) int64 { return d.ownNs }))
		wait := -median(each(round, func(d delay) int64 { return -d.waitNs }))
		outside := median(each(round, func(d delay) int64 { return d.outsideNs }))
		for _, d := range round {
			d.ns, d.usualNs, d.usualOutsideNs = max(min(d.ownNs-own, wait-d.waitNs), 0), own, outside
			key := series{d.rank, d.Kind, d.Wave > 0}
			all[key] = append(all[key], d)
		}
	}
	return all
}

// persistent reports whether any series is long enough to judge.
func persistent(delays map[series][]delay) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(delays)), func(s []delay) bool { return len(s) >= leastSamples })
}

// ordered returns the series in an order that is always the same.
func ordered(delays map[series][]delay) [][]delay {
	return slices.SortedFunc(maps.Values(delays), func(a, b []delay) int {
		return cmp.Or(cmp.Compare(a[0].rank, b[0].rank), cmp.Compare(a[0].Number, b[0].Number))
	})
}

func longest(delays map[series][]delay) (worst delay) {
	for _, d := range slices.Concat(ordered(delays)...) {
		if d.ns > worst.ns {
			worst = d
		}
	}
	return worst
}

// behind returns the rank that one of a rank's waits was for. That is the last to
// arrive, unless it is a relay that spent most of the time waiting for its own node.
func (g *group) behind(waiter int, round uint32, wait trace.Step) int {
	last := *wait.Last
	if g.ranks[last] == nil || g.ranks[last].turns[round].Round == nil || wait.Name != trace.Wait {
		return last
	}
	for _, step := range g.ranks[last].turns[round].Steps {
		if step.Name == trace.WaitNode && step.Last != nil && 2*step.Ns >= wait.Ns && g.Nodes[last] != g.Nodes[waiter] {
			return *step.Last
		}
	}
	return last
}

// lateness describes the series in which a rank costs the most. Times are medians.
type lateness struct {
	kind                          string
	rounds                        int
	ns, ownNs, usualNs, outsideNs int64
}

func (l *lateness) costNs() int64 { return l.ns * int64(l.rounds) }

func (g *group) rankTolerance() tolerance {
	if g.dedicated() {
		return tolerance{int64(50 * time.Microsecond), 0.15}
	}
	// Of the ranks that take turns on a processor, one must be the last.
	return tolerance{timeSlice, min(max(g.Sharing-1, 0.25), 2)}
}

// lateRanks returns, by rank, how it delays three in four of some series, or nil.
func (g *group) lateRanks(delays map[series][]delay) []*lateness {
	late := make([]*lateness, len(g.ranks))
	for _, s := range ordered(delays) {
		ns := each(s, func(d delay) int64 { return d.ns })
		l := &lateness{
			kind: s[0].Kind, rounds: len(s), ns: median(ns),
			ownNs:     median(each(s, func(d delay) int64 { return d.ownNs })),
			usualNs:   median(each(s, func(d delay) int64 { return d.usualNs })),
			outsideNs: median(each(s, func(d delay) int64 { return d.outsideNs - d.usualOutsideNs })),
		}
		if len(s) < leastSamples || !g.rankTolerance().exceeded(quantile(ns, 0.25), l.usualNs) {
			continue
		}
		if old := late[s[0].rank]; old == nil || l.costNs() > old.costNs() {
			late[s[0].rank] = l
		}
	}
	return late
}

// slowRanks blames the late ranks whose experts' load is no excuse, host by host.
func (g *group) slowRanks(late []*lateness, e *experts) (findings []finding) {
	var hosts []string
	slow := map[string][]int{}
	for rank, l := range late {
		if host := g.Hosts[rank]; l != nil && !e.explain(rank, l) {
			if slow[host] = append(slow[host], rank); len(slow[host]) == 1 {
				hosts = append(hosts, host)
			}
		}
	}
	for _, host := range hosts {
		ranks := slow[host]
		worst := slices.MaxFunc(ranks, func(a, b int) int { return cmp.Compare(late[a].costNs(), late[b].costNs()) })
		l, verb := late[worst], " is slow"
		if len(ranks) > 1 {
			verb = " are slow"
		}
		f := finding{
			Cause: slowRank, Ranks: ranks, Title: capital(g.names(ranks...)) + verb, costNs: l.costNs(),
			Evidence: fmt.Sprintf("Rank %d keeps the others waiting for %s in the median of %d %s rounds. It takes %s to get there, and the usual rank %s.",
				worst, duration(l.ns), l.rounds, l.kind, duration(l.ownNs), duration(l.usualNs)),
			Advice: "The time goes inside Shunter's steps. Check whether it has more tokens than the others, is throttled, or shares its device.",
		}
		if 2*l.outsideNs >= l.ownNs-l.usualNs {
			f.Advice = "The time goes between its calls, not in Shunter. Check what else it does there, and whether it is throttled or shares its device."
		}
		if e != nil {
			f.Evidence += fmt.Sprintf(" Its experts have %.2f times the usual rank's rows, which does not explain it.", e.ratio(worst))
		}
		findings = append(findings, f)
	}
	return findings
}

// stallNs is the delay that is worth a finding even once.
const stallNs = int64(2 * time.Second)

func (g *group) stall(d delay) finding {
	return finding{
		Cause: slowRank, Ranks: []int{d.rank}, costNs: d.ns,
		Title:    fmt.Sprintf("%s stalled the group for %s", capital(g.names(d.rank)), duration(d.ns)),
		Evidence: fmt.Sprintf("It took %s to get to the %s of round %d, and the usual rank %s.", duration(d.ownNs), d.Kind, d.Number, duration(d.usualNs)),
		Advice:   "Look for what it did then: a checkpoint, a compilation, a profiler or a collection of garbage.",
	}
}
