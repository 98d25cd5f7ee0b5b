package placement

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
)

// Model has the tables of a model's MoE layers, which all have the same experts and ranks.
type Model struct {
	// Layers has at least one, by ascending ID.
	Layers []Layer
	// Unnumbered marks one table that does not say which layer it is for.
	Unnumbered bool
}

// Layer is a table with its layer's number. In a server's file a rank may hold an expert twice,
// which Table.Check refuses. Merged returns a table without such repeats.
type Layer struct {
	ID int
	*Table
}

// Merged returns the table with one seat, of a larger share, for a rank's copies of an expert.
func (l Layer) Merged() *Table {
	t, twice := &Table{Experts: l.Experts, Ranks: make([][]int, len(l.Ranks)), Shares: make([][]int, len(l.Ranks))}, false
	for rank, experts := range l.Ranks {
		seats := map[int]int{}
		for _, expert := range experts {
			if seat, ok := seats[expert]; ok {
				t.Shares[rank][seat]++
				twice = true
				continue
			}
			seats[expert], t.Ranks[rank], t.Shares[rank] = len(seats), append(t.Ranks[rank], expert), append(t.Shares[rank], 1)
		}
	}
	if !twice {
		return l.Table
	}
	return t
}

func (m *Model) check() error {
	if len(m.Layers) == 0 {
		return errors.New("it has no layers")
	}
	for i, l := range m.Layers {
		switch err := l.Merged().Check(); {
		case l.ID < 0:
			return fmt.Errorf("it has layer %d, but layers count from 0", l.ID)
		case i > 0 && l.ID == m.Layers[i-1].ID:
			return fmt.Errorf("it has layer %d twice", l.ID)
		case len(l.Ranks) != len(m.Layers[0].Ranks):
			return fmt.Errorf("layer %d has %d ranks, but layer %d has %d", l.ID, len(l.Ranks), m.Layers[0].ID, len(m.Layers[0].Ranks))
		case err != nil:
			return fmt.Errorf("layer %d: %w", l.ID, err)
		}
	}
	return nil
}

// Find returns the layer with that number, or the one table that has none.
func (m *Model) Find(id int) (Layer, bool) {
	i := slices.IndexFunc(m.Layers, func(l Layer) bool { return l.ID == id || m.Unnumbered })
	return m.Layers[max(i, 0)], i >= 0
}

// Match returns the tables for some layers in ascending order: by their numbers, or else
// in turn if there are as many. A file may count the dense layers or not.
func (m *Model) Match(ids []int) ([]Layer, error) {
	layers := make([]Layer, len(ids))
	for i, id := range ids {
		var ok bool
		if layers[i], ok = m.Find(id); !ok && len(ids) == len(m.Layers) {
			return m.Layers, nil
		} else if !ok {
			return nil, fmt.Errorf("it has no layer %d; its %d layers run from %d to %d", id, len(m.Layers), m.Layers[0].ID, m.Layers[len(m.Layers)-1].ID)
		}
	}
	return layers, nil
}

// ModelRequest asks for the tables of many layers.
type ModelRequest struct {
	// Loads is by layer and expert. All layers have equally many.
	Loads map[int][]float64
	// Replicas is the number of extra copies in each layer.
	Ranks, Replicas int
	// RanksPerNode and Groups may be 0, for one node and one group.
	RanksPerNode, Groups int
	// Previous, if not nil, is the placement from which few experts should move.
	Previous *Model
	Format   Format
}

// LayerIDs returns the layers that get a table, in ascending order. vllm-ascend counts only
// MoE layers, so its format leaves out those without any load, which are the dense ones.
func (r *ModelRequest) LayerIDs() []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(r.Loads)), func(id int) bool {
		return r.Format == Ascend && !slices.ContainsFunc(r.Loads[id], func(load float64) bool { return load != 0 })
	})
}

// PlanModel returns a table for each layer. Copies have equal shares if the format is a
// server's, or there are groups or a previous placement.
func PlanModel(r ModelRequest) (*Model, error) {
	ids := r.LayerIDs()
	switch {
	case len(ids) == 0:
		return nil, errors.New("cannot plan a placement: there are no layers with a load")
	case !slices.Contains(Formats, string(r.Format)):
		return nil, fmt.Errorf("the format is %q, but must be one of %q", r.Format, Formats)
	case r.Groups > 1 && r.RanksPerNode == 0:
		return nil, errors.New("each group stays on one node, so groups need the ranks per node too")
	case r.Groups > 1 && r.Ranks > r.RanksPerNode && (r.Ranks%r.RanksPerNode != 0 || r.Groups%(r.Ranks/r.RanksPerNode) != 0):
		return nil, fmt.Errorf("%d groups do not divide evenly among %d ranks in nodes of %d; leave the groups out", r.Groups, r.Ranks, r.RanksPerNode)
	}
	previous := make([]Layer, len(ids))
	if r.Previous != nil {
		var err error
		if previous, err = r.Previous.Match(ids); err != nil {
			return nil, fmt.Errorf("the previous placement: %w", err)
		}
	}
	m := &Model{}
	for i, id := range ids {
		if err := checkLoads(r.Loads[id]); err != nil {
			return nil, fmt.Errorf("cannot plan a placement: layer %d: %w", id, err)
		}
		t, err := r.plan(r.Loads[id], previous[i].Table)
		if err != nil {
			return nil, err
		}
		m.Layers = append(m.Layers, Layer{id, t})
	}
	return m, nil
}

func (r *ModelRequest) plan(loads []float64, previous *Table) (*Table, error) {
	if err := checkSize(len(loads), r.Ranks); err != nil {
		return nil, fmt.Errorf("cannot plan a placement: %w", err)
	}
	perNode := cmp.Or(r.RanksPerNode, r.Ranks)
	if r.Format == Shunter && r.Groups <= 1 && previous == nil {
		nodes := make([]int, r.Ranks)
		for rank := range nodes {
			nodes[rank] = rank / perNode
		}
		return Plan(Request{Counts: Counts(loads), Ranks: r.Ranks, Replicas: r.Replicas, Nodes: nodes})
	}
	equal := EqualRequest{Loads: loads, Ranks: r.Ranks, Replicas: r.Replicas, Groups: r.Groups, Nodes: r.Ranks / perNode, Twice: r.Format == SGLang}
	if previous != nil {
		seats := min((len(loads)+r.Replicas+r.Ranks-1)/r.Ranks, math.MaxInt16)
		if previous.Experts != len(loads) || len(previous.Ranks) != r.Ranks || previous.SeatsPerRank() > seats {
			return nil, fmt.Errorf("the previous placement has %d experts on %d ranks, up to %d on each, but this one has %d on %d, and %d on each",
				previous.Experts, len(previous.Ranks), previous.SeatsPerRank(), len(loads), r.Ranks, seats)
		}
		equal.Previous = previous.Padded(max(seats, 0))
	}
	seats, err := PlanEqual(equal)
	if err != nil {
		return nil, err
	}
	return &Table{Experts: len(loads), Ranks: slices.Collect(slices.Chunk(seats, len(seats)/r.Ranks))}, nil
}

func checkLoads(loads []float64) error {
	if bad := slices.IndexFunc(loads, func(load float64) bool { return !(load >= 0) || math.IsInf(load, 0) }); bad >= 0 {
		return fmt.Errorf("expert %d has the load %v, but each must be finite and not negative", bad, loads[bad])
	}
	return nil
}

// scaledTo multiplies loads by the power of two that puts the largest just below 2^bits.
// That changes none of their ratios.
func scaledTo(loads []float64, bits int) []float64 {
	_, exponent := math.Frexp(slices.Max(loads))
	return each(loads, func(load float64) float64 { return math.Ldexp(load, bits-exponent) })
}

// Counts returns whole numbers in the proportions of some loads.
func Counts(loads []float64) []int64 {
	return each(scaledTo(loads, 48), func(load float64) int64 { return int64(load) })
}
