package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/observe/trace"
)

// A rank delays a round if it has worked longer than the usual rank since its previous send,
// and has then waited less. The delay is the smaller of those two differences. Both are needed:
// a slow link changes the waits but not the work, and a barrier outside Shunter changes the
// time between sends but not the waits.

// delay is a rank's part in the lateness of one round.
type delay struct {
	rankRound
	rank int
	ns   int64
	// usualNs and usualOutsideNs are the ownNs and outsideNs of the usual rank.
	usualNs, usualOutsideNs int64
	// large is set if ns is beyond the tolerance, and byLoad if the rows that the rank's
	// experts have just had account for it.
	large, byLoad bool
}

// lostNs returns the part of a delay that counts against its rank.
func (d delay) lostNs() int64 {
	if !d.large || d.byLoad {
		return 0
	}
	return d.ns
}

// delays returns the rounds in order, each with the ranks that have timed it.
func (g *group) delays() [][]delay {
	byNumber := map[uint32][]delay{}
	for _, r := range g.traced() {
		for number, t := range r.byNumber {
			if t.timed && t.received {
				byNumber[number] = append(byNumber[number], delay{rankRound: t, rank: r.Rank})
			}
		}
	}
	rounds := slices.SortedFunc(maps.Values(byNumber), func(a, b []delay) int { return int(int32(a[0].Number - b[0].Number)) })
	for _, round := range rounds {
		g.compareRanks(round)
	}
	return rounds
}

func (g *group) compareRanks(round []delay) {
	own := each(round, func(d delay) int64 { return d.ownNs })
	unwaited := each(round, func(d delay) int64 { return -d.waitNs })
	outside := each(round, func(d delay) int64 { return d.outsideNs })
	usualRows := max(median(each(round, func(d delay) int64 { return rowsOf(d.load) })), 1)
	// The usual rank is the median one. If most ranks are late, the median one is late too. So
	// each rank is also compared with the fastest quarter, where only a delay above noise counts.
	for _, share := range []float64{0.5, 0.25} {
		usual, wait, usualOutside := quantile(own, share), -quantile(unwaited, share), quantile(outside, share)
		for i := range round {
			d := &round[i]
			if ns := max(min(d.ownNs-usual, wait-d.waitNs), 0); share == 0.5 || ns >= max(g.noiseNs(), 2*d.ns) {
				d.ns, d.usualNs, d.usualOutsideNs, d.large = ns, usual, usualOutside, g.rankTolerance().exceeded(ns, usual)
				d.byLoad = d.Kind == combine && accounts(float64(rowsOf(d.load))/float64(usualRows), d.ownNs, usual)
			}
		}
	}
}

// noiseNs is more than a busy host makes a sound rank late by.
func (g *group) noiseNs() int64 {
	if g.dedicated() {
		return int64(5 * time.Millisecond)
	}
	return int64(100 * time.Millisecond)
}

// series returns the delays of each rank in rounds that follow the same kind of work.
func series(rounds [][]delay) (all [][]delay) {
	type key struct {
		rank      int
		kind      string
		laterWave bool
	}
	at := map[key]int{}
	for _, round := range rounds {
		for i := 0; i < len(round) && len(round) > 1; i++ {
			k := key{round[i].rank, round[i].Kind, round[i].Wave > 0}
			if _, ok := at[k]; !ok {
				at[k], all = len(all), append(all, nil)
			}
			all[at[k]] = append(all[at[k]], round[i])
		}
	}
	return all
}

// enoughRounds reports whether any series is long enough to judge.
func enoughRounds(rounds [][]delay) bool {
	return slices.ContainsFunc(series(rounds), func(s []delay) bool { return len(s) >= leastSamples })
}

func longest(rounds [][]delay) (worst delay) {
	for _, round := range rounds {
		for _, d := range round {
			if d.ns > worst.ns {
				worst = d
			}
		}
	}
	return worst
}

// behind returns the rank that one of a rank's waits was for. That is the last to
// arrive, unless it is a relay that spent most of the time waiting for what it sums.
func (g *group) behind(waiter int, round uint32, wait trace.Step) int {
	last := *wait.Last
	if g.ranks[last] == nil || g.ranks[last].byNumber[round].Round == nil || wait.Name != trace.Wait && wait.Name != trace.WaitHeaders {
		return last
	}
	for _, step := range g.ranks[last].byNumber[round].Steps {
		if step.Name == trace.WaitNode && step.Last != nil && 2*step.Ns >= wait.Ns && *step.Last != waiter {
			return *step.Last
		}
	}
	return last
}

// lateness describes the rounds in which a rank is late. Times are medians.
type lateness struct {
	// when says which rounds those are. steady is set if they are most of one kind.
	when                          string
	steady                        bool
	ns, ownNs, usualNs, outsideNs int64
	costNs                        int64
}

func newLateness(delays []delay, when string) *lateness {
	return &lateness{
		when: when, ns: median(each(delays, func(d delay) int64 { return d.ns })),
		ownNs:     median(each(delays, func(d delay) int64 { return d.ownNs })),
		usualNs:   median(each(delays, func(d delay) int64 { return d.usualNs })),
		outsideNs: median(each(delays, func(d delay) int64 { return d.outsideNs - d.usualOutsideNs })),
		costNs:    sum(each(delays, func(d delay) int64 { return d.ns })),
	}
}

func (g *group) rankTolerance() tolerance {
	if g.dedicated() {
		return tolerance{int64(50 * time.Microsecond), 0.15}
	}
	// Of the ranks that take turns on a processor, one must be the last.
	return tolerance{timeSlice, min(max(g.Sharing-1, 0.25), 2)}
}

// lateRanks returns, by rank, how it holds the group up, or nil. It does so if it delays
// three in four rounds of some series, or if its delays cost much time however rare they are.
func (g *group) lateRanks(rounds [][]delay, t *times) []*lateness {
	late := make([]*lateness, len(g.ranks))
	for _, s := range series(rounds) {
		l := newLateness(s, fmt.Sprintf("the median of %d %s rounds", len(s), s[0].Kind))
		if len(s) < leastSamples || !g.rankTolerance().exceeded(quantile(each(s, func(d delay) int64 { return d.ns }), 0.25), l.usualNs) {
			continue
		}
		if old := late[s[0].rank]; old == nil || l.costNs > old.costNs {
			late[s[0].rank], l.steady = l, true
		}
	}
	for rank, l := range g.costlyRanks(rounds, t) {
		if old := late[rank]; l != nil && (old == nil || l.costNs > 2*old.costNs) {
			late[rank] = l
		}
	}
	return late
}

// slowRanks has a finding for each host with late ranks, unless their experts' load explains them.
func (g *group) slowRanks(late []*lateness, e *experts, t *times) (findings []finding) {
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
		worst := slices.MaxFunc(ranks, func(a, b int) int { return cmp.Compare(late[a].costNs, late[b].costNs) })
		l, verb := late[worst], " is slow"
		if len(ranks) > 1 {
			verb = " are slow"
		}
		f := finding{
			Cause: slowRank, Ranks: ranks, Title: capital(g.names(ranks...)) + verb, costNs: l.costNs,
			Evidence: fmt.Sprintf("Rank %d keeps the others waiting for %s in %s, which costs %s of the time. It takes %s to get there, and the usual rank %s.",
				worst, duration(l.ns), l.when, t.percent(l.costNs), duration(l.ownNs), duration(l.usualNs)),
			Advice: "The time goes inside Shunter's steps. Check whether it has more tokens than the others, is throttled, or shares its device.",
		}
		if 2*l.outsideNs >= l.ownNs-l.usualNs {
			f.Advice = "The time goes between its calls, not in Shunter. Check what else it does there, such as loading data or logging, and whether it is throttled or shares its device."
		}
		if e != nil && l.steady {
			f.Evidence += fmt.Sprintf(" Its experts have %.2f times the usual rank's rows, which does not explain it.", e.ratio(worst))
		}
		findings = append(findings, f)
	}
	return findings
}

// stallNs is the delay that is worth a finding even once.
const stallNs = int64(2 * time.Second)

// stalls reports whether one delay is long, or is far beyond noise and costly. The recorder
// may hold only one step of a large model, in which a late data loader is a single delay.
// Ranks that all pause, as for a checkpoint, come back at slightly different times, so a delay
// that is short beside the usual rank's time does not count.
func (g *group) stalls(d delay, t *times) bool {
	return d.ns >= stallNs || d.ns >= max(10*g.noiseNs(), d.usualNs) && t.share(d.ns) >= costlyShare
}

func (g *group) stall(d delay) finding {
	return finding{
		Cause: slowRank, Ranks: []int{d.rank}, costNs: d.ns,
		Title:    fmt.Sprintf("%s stalled the group for %s", capital(g.names(d.rank)), duration(d.ns)),
		Evidence: fmt.Sprintf("It took %s to get to the %s of round %d, and the usual rank %s.", duration(d.ownNs), d.Kind, d.Number, duration(d.usualNs)),
		Advice:   "Look for what it did then: a checkpoint, a compilation, a profiler or a collection of garbage.",
	}
}
