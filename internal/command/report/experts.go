package report

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/shunter-ep/shunter/internal/observe/trace"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

const (
	// An expert is hot with hotShare times the mean expert's rows, if that is sigmas
	// beyond chance. It matters if its rank has heavyShare times the mean rank's.
	hotShare        = 2
	sigmas          = 5
	heavyShare      = 1.15
	leastDispatches = 3
	// slack is how much more time than its rows account for a rank may take.
	slack = 1.5
)

const placeAdvice = "Spread the load: shunter place --loads plans where experts lie, and which to copy."

// experts has the mean rows per dispatch, over the dispatches with the commonest
// number of experts.
type experts struct {
	// rows is by expert, and byRank by rank. Both are -1 where nothing is recorded.
	rows, byRank []float64
	// usual has what each expert reaches in three dispatches of four.
	usual      []float64
	dispatches int
	// mean is that of the experts. meanRank and usualRank are of the ranks.
	mean, meanRank, usualRank float64
}

// experts returns nil if no dispatch has counted any.
func (g *group) experts() *experts {
	seen := map[int]int{}
	for _, r := range g.traced() {
		for _, l := range r.Loads() {
			seen[l.Experts]++
		}
	}
	if len(seen) == 0 {
		return nil
	}
	count := slices.MaxFunc(slices.Sorted(maps.Keys(seen)), func(a, b int) int { return cmp.Compare(seen[a], seen[b]) })
	e := &experts{usual: make([]float64, count), rows: slices.Repeat([]float64{-1}, count), byRank: slices.Repeat([]float64{-1}, len(g.ranks))}
	for _, r := range g.traced() {
		e.add(r)
	}
	if e.mean, e.meanRank, e.usualRank = mean(known(e.rows)), mean(known(e.byRank)), median(known(e.byRank)); e.mean == 0 {
		return nil
	}
	return e
}

func (e *experts) add(r *rank) {
	all, dispatches := map[int][]float64{}, 0
	for _, l := range r.Loads() {
		if l.Experts == len(e.rows) {
			dispatches++
			for local, rows := range l.Rows {
				all[l.First+local] = append(all[l.First+local], float64(max(rows, 0)))
			}
		}
	}
	if dispatches == 0 {
		return
	}
	e.byRank[r.Rank], e.dispatches = 0, max(e.dispatches, dispatches)
	for _, expert := range slices.Sorted(maps.Keys(all)) {
		e.rows[expert], e.usual[expert] = mean(all[expert]), quantile(all[expert], 0.25)
		e.byRank[r.Rank] += e.rows[expert]
	}
}

func rowsOf(l *trace.Load) (rows int64) {
	for i := 0; l != nil && i < len(l.Rows); i++ {
		rows += int64(l.Rows[i])
	}
	return rows
}

func known(values []float64) []float64 {
	return slices.DeleteFunc(slices.Clone(values), func(v float64) bool { return v < 0 })
}

// ratio compares a rank's rows with the usual rank's.
func (e *experts) ratio(rank int) float64 { return max(e.byRank[rank], 0) / max(e.usualRank, 1) }

// explain reports whether a rank's rows account for its lateness.
func (e *experts) explain(rank int, l *lateness) bool {
	return e != nil && l.steady && accounts(e.ratio(rank), l.ownNs, l.usualNs)
}

// accounts reports whether that many times the usual rank's rows account for a rank's time.
func accounts(ratio float64, ownNs, usualNs int64) bool {
	return ratio >= heavyShare && float64(ownNs) <= slack*ratio*float64(usualNs)
}

// standsOut reports whether an expert's rows in one dispatch make it hot.
func standsOut(rows, mean float64) bool {
	return rows >= max(hotShare*mean, mean+sigmas*math.Sqrt(mean+1))
}

// hot reports whether an expert stands out persistently. A benchmark repeats
// one routing, so chance is reckoned for a single dispatch.
func (e *experts) hot(expert int) bool {
	return e.dispatches >= leastDispatches && standsOut(e.usual[expert], e.mean)
}

// of returns a rank's experts, the busiest first.
func (e *experts) of(rank int) (own []int) {
	for expert := layout.FirstOf(rank, len(e.byRank), len(e.rows)); expert < layout.FirstOf(rank+1, len(e.byRank), len(e.rows)); expert++ {
		own = append(own, expert)
	}
	slices.SortStableFunc(own, func(a, b int) int { return cmp.Compare(e.rows[b], e.rows[a]) })
	return own
}

// hotExperts has at most one finding, for all the ranks that their load holds back.
func (g *group) hotExperts(e *experts, late []*lateness) []finding {
	if e == nil {
		return nil
	}
	f := finding{Cause: hotExpert, Advice: placeAdvice}
	owner := map[int]int{}
	for rank, rows := range e.byRank {
		own := e.of(rank)
		hot := slices.DeleteFunc(slices.Clone(own), func(expert int) bool { return !e.hot(expert) })
		switch held := late[rank] != nil && e.explain(rank, late[rank]); {
		case held && len(own) > 0:
			f.costNs, hot = max(f.costNs, late[rank].costNs), own[:max(len(hot), 1)]
		case rows < heavyShare*e.meanRank || len(hot) == 0:
			continue
		}
		f.Ranks, f.Experts = append(f.Ranks, rank), append(f.Experts, hot...)
		for _, expert := range hot {
			owner[expert] = rank
		}
	}
	if f.Ranks == nil {
		return nil
	}
	slices.SortStableFunc(f.Experts, func(a, b int) int { return cmp.Compare(e.rows[b], e.rows[a]) })
	top := f.Experts[0]
	rank := owner[top]
	if f.Title = fmt.Sprintf("Expert %d on %s is hot", top, g.names(rank)); !e.hot(top) {
		f.Title = fmt.Sprintf("The experts of %s have too many rows", g.names(rank))
	}
	f.Evidence = fmt.Sprintf("Expert %d gets %.0f rows per dispatch, %.1f times the mean, and its rank has %.2f times the mean rank's rows.",
		top, e.rows[top], e.rows[top]/e.mean, e.byRank[rank]/e.meanRank)
	if l := late[rank]; l != nil && e.explain(rank, l) {
		f.Evidence += fmt.Sprintf(" That rank keeps the others waiting for %s in %s, which its rows account for.", duration(l.ns), l.when)
	}
	if len(f.Experts) > 1 {
		f.Evidence += " Next by load: " + few(f.Experts[1:]) + "."
	}
	return []finding{f}
}
