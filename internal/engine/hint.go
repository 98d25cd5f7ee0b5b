package engine

import (
	"cmp"
	"fmt"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// UsualNodeSize stands in for the size of a node before the ranks have met.
const UsualNodeSize = 8

// HeapHint returns a budget with which the calls of a demand take one wave in a group
// with these settings, within the limits of round.Hint. Experts may be 0 for any number.
func HeapHint(s *Settings, d round.Demand) (int64, error) {
	if s.Size < 1 || s.Size > layout.MaxRanks {
		return 0, fmt.Errorf("the number of ranks is %d, but must be from 1 to %d", s.Size, layout.MaxRanks)
	}
	d.Experts = cmp.Or(d.Experts, layout.MaxExperts)
	if err := checkDemand(d, s.Size); err != nil {
		return 0, err
	}
	nodes := make([]int, s.Size)
	for rank := range nodes {
		nodes[rank] = rank / cmp.Or(s.RanksPerNode, UsualNodeSize)
	}
	return round.Budget{Topology: round.NewTopology(nodes), Forwards: s.Forwarding()}.Hint(d), nil
}

// WaveTokens returns the largest cap with which the calls of a demand take one wave.
// It is the same on all ranks, and for the life of the group.
func (g *Group) WaveTokens(d round.Demand) (int64, error) {
	if err := checkDemand(d, g.Size()); err != nil {
		return 0, err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	return min(g.scheduler.WaveTokens(d, g.scheduler.Room), layout.MaxTokens), nil
}

func checkDemand(d round.Demand, ranks int) error {
	shape := plan.Shape{Cap: d.Tokens, TopK: d.TopK, Experts: d.Experts}
	return cmp.Or(checkHidden(d.Hidden), shape.Check(ranks))
}

func checkHidden(hidden int) error {
	if hidden < 1 || hidden > layout.MaxRowBytes/2 {
		return fmt.Errorf("the hidden size is %d, but must be from 1 to %d", hidden, layout.MaxRowBytes/2)
	}
	return nil
}
