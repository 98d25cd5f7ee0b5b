package inputfile

import (
	"errors"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/observe/trace"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

func isNamed(r trace.Round) bool { return r.Load != nil && r.Load.Layer != nil }

// readTraces adds up the dispatches that name their layer, in the latest group that has any.
func readTraces(dir string) (*Loads, error) {
	traces, _, err := trace.ReadDir(dir)
	if err != nil {
		return nil, errors.New(cli.Printable(err.Error()))
	}
	slices.SortStableFunc(traces, func(a, b *trace.Trace) int { return a.Written.Compare(b.Written) })
	var latest *trace.Trace
	for _, t := range traces {
		if slices.ContainsFunc(t.Rounds, isNamed) {
			latest = t
		}
	}
	if latest == nil {
		return nil, fmt.Errorf("no dispatch in the traces of %s names its layer; pass layer= to dispatch in Python, or set DispatchArgs.Layer in Go", dir)
	}
	ranks := make([]*trace.Trace, len(latest.Hosts))
	for _, t := range traces {
		if t.Group == latest.Group && len(t.Hosts) == len(ranks) {
			ranks[t.Rank] = t
		}
	}
	if missing := slices.Index(ranks, nil); missing >= 0 {
		return nil, fmt.Errorf("%s has no trace of rank %d, so its experts' loads are missing; copy the traces of all hosts there", dir, missing)
	}
	l := &Loads{Layers: map[int][]float64{}, sparse: true}
	for _, round := range latest.Rounds {
		if err := l.addDispatch(ranks, round.Number); err != nil {
			return nil, fmt.Errorf("the traces of %s: %w", dir, err)
		}
	}
	if len(l.Layers) == 0 {
		return nil, fmt.Errorf("the traces of %s have no named dispatch in common since the latest change of placement; "+
			"write them on all ranks at the same point, some steps after a swap", dir)
	}
	return l, nil
}

// addDispatch adds a round, if all ranks have recorded its loads by layer and expert.
func (l *Loads) addDispatch(ranks []*trace.Trace, number uint32) error {
	var loads []*trace.Load
	for _, t := range ranks {
		round := t.Round(number)
		if round == nil || !isNamed(*round) || round.Load.Placer != 0 && round.Load.Holds == nil {
			return nil
		}
		loads = append(loads, round.Load)
	}
	layer := *loads[0].Layer
	for rank, load := range loads {
		switch own := layout.FirstOf(rank+1, len(ranks), load.Experts) - load.First; {
		case *load.Layer != layer:
			return fmt.Errorf("rank 0 names layer %d in round %d, but rank %d names layer %d", layer, number, rank, *load.Layer)
		case own > len(load.Rows):
			return fmt.Errorf("rank %d has %d experts, but a trace has the loads of only %d; count them from what the dispatch returns", rank, own, len(load.Rows))
		}
		for seat, rows := range load.Rows {
			if load.Placer == 0 {
				l.put(layer, load.First+seat, float64(max(rows, 0)))
			} else if seat < len(*load.Holds) {
				l.put(layer, (*load.Holds)[seat], float64(max(rows, 0)))
			}
		}
	}
	return nil
}
