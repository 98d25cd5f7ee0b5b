package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/shunter-ep/shunter/internal/observe/trace"
)

// This file looks at each dispatch by itself, since means over all of them hide layers
// that each have their own hot expert.

// layerOf returns the layer that the caller has named, or -1.
func layerOf(l *trace.Load) int {
	if l == nil || l.Layer == nil {
		return -1
	}
	return *l.Layer
}

// hotSpot is an expert of a layer, with its rank.
type hotSpot struct{ layer, expert, rank int }

// dispatch describes the busiest rank of one dispatch.
type dispatch struct {
	// imbalance is its rows over the mean rank's.
	imbalance float64
	// hotSpot is its busiest expert, which has share times the mean expert's rows.
	hotSpot
	share float64
	hot   bool
}

func (g *group) dispatches() (all []dispatch) {
	byNumber := map[uint32][]*rank{}
	for _, r := range g.traced() {
		for number, t := range r.byNumber {
			if t.Load != nil && len(t.Load.Rows) > 0 {
				byNumber[number] = append(byNumber[number], r)
			}
		}
	}
	for _, number := range slices.Sorted(maps.Keys(byNumber)) {
		loads := each(byNumber[number], func(r *rank) *trace.Load { return r.byNumber[number].Load })
		rows := each(loads, rowsOf)
		at, total := slices.Index(rows, slices.Max(rows)), float64(max(sum(rows), 1))
		busiest, most := loads[at], slices.Max(loads[at].Rows)
		meanExpert := total / sum(each(loads, func(l *trace.Load) float64 { return float64(len(l.Rows)) }))
		d := dispatch{
			imbalance: float64(rows[at]) * float64(len(rows)) / total, share: float64(most) / meanExpert,
			hotSpot: hotSpot{layerOf(busiest), busiest.First + slices.Index(busiest.Rows, most), byNumber[number][at].Rank},
		}
		d.hot = d.imbalance >= heavyShare && standsOut(float64(most), meanExpert)
		all = append(all, d)
	}
	// Beside named dispatches, the others are their backward passes.
	if slices.ContainsFunc(all, func(d dispatch) bool { return d.layer >= 0 }) {
		all = slices.DeleteFunc(all, func(d dispatch) bool { return d.layer < 0 })
	}
	return all
}

// hotLayers has a finding if experts are hot in some dispatches only, or if the ranks' rows
// cost much time. It leaves out what the finding on experts that are always hot covers.
func (g *group) hotLayers(dispatches []dispatch, rounds [][]delay, always []finding, t *times) []finding {
	var covered finding
	if len(always) > 0 {
		covered = always[0]
	}
	f := finding{Cause: hotExpert, Advice: placeAdvice}
	for _, round := range rounds {
		f.costNs += slices.Max(each(round, func(d delay) int64 {
			if !d.large || !d.byLoad || slices.Contains(covered.Ranks, d.rank) {
				return 0
			}
			return d.ns
		}))
	}
	shares := map[hotSpot][]float64{}
	for _, d := range dispatches {
		if d.hot && !slices.Contains(covered.Experts, d.expert) {
			shares[d.hotSpot] = append(shares[d.hotSpot], d.share)
		}
	}
	maps.DeleteFunc(shares, func(_ hotSpot, seen []float64) bool { return len(seen) < leastDispatches })
	spots := slices.SortedFunc(maps.Keys(shares), func(a, b hotSpot) int {
		return cmp.Or(cmp.Compare(sum(shares[b]), sum(shares[a])), a.layer-b.layer, a.expert-b.expert)
	})
	hot := len(slices.Concat(slices.Collect(maps.Values(shares))...))
	switch {
	case hot > 0 && (2*hot >= len(dispatches) || t.share(f.costNs) >= costlyShare/2):
		g.describeSpots(&f, spots, shares)
		f.Evidence = fmt.Sprintf("In %d of %d dispatches the busiest rank has a hot expert: %s.", hot, len(dispatches), f.Evidence)
	case t.share(f.costNs) >= 2*costlyShare:
		f.Title, f.Evidence = "The ranks' rows are uneven", "The busiest rank changes from one dispatch to the next."
	default:
		return nil
	}
	if f.costNs > 0 {
		f.Evidence += fmt.Sprintf(" Waiting for the ranks with more rows costs %s of the time.", t.percent(f.costNs))
	}
	return []finding{f}
}

func (g *group) describeSpots(f *finding, spots []hotSpot, shares map[hotSpot][]float64) {
	name := func(s hotSpot) string {
		if s.layer < 0 {
			return fmt.Sprint("expert ", s.expert)
		}
		return fmt.Sprintf("expert %d of layer %d", s.expert, s.layer)
	}
	for _, s := range spots {
		if f.Experts = append(f.Experts, s.expert); !slices.Contains(f.Ranks, s.rank) {
			f.Ranks = append(f.Ranks, s.rank)
		}
	}
	f.Evidence = few(each(spots, func(s hotSpot) string {
		return fmt.Sprintf("%s (rank %d, %.1f × the mean)", name(s), s.rank, median(shares[s]))
	}))
	switch first := spots[0]; {
	case len(spots) > 1:
		f.Title = "Layers have hot experts of their own"
	case first.layer < 0:
		f.Title = fmt.Sprintf("Expert %d on %s is hot in some layers", first.expert, g.names(first.rank))
	default:
		f.Title = fmt.Sprintf("%s on %s is hot", capital(name(first)), g.names(first.rank))
	}
}
