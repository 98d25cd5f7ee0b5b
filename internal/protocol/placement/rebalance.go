package placement

import (
	"fmt"
	"slices"
)

// Rebalancing has the arguments of rebalance_experts in DeepSeek's EPLB.
type Rebalancing struct {
	// Loads is by layer and expert.
	Loads [][]float64
	// Seats counts all copies of a layer's experts, which EPLB calls num_replicas.
	Seats, Groups, Nodes, Ranks int
	// Previous, if not nil, is the SeatExperts that are in force.
	Previous [][]int
}

// Rebalanced has its results, each by layer.
type Rebalanced struct {
	// SeatExperts has the expert in each seat.
	SeatExperts [][]int
	// ExpertSeats has each expert's seats, padded with -1 to the most that any has.
	ExpertSeats [][][]int
	// Copies has the number of each expert's seats.
	Copies [][]int
}

// Rebalance plans each layer with PlanEqual. Without a previous plan it stays near the
// default placement, so that plans for like loads are alike.
func Rebalance(r Rebalancing) (*Rebalanced, error) {
	if r.Previous != nil && len(r.Previous) != len(r.Loads) {
		return nil, fmt.Errorf("the previous plan has %d layers, but the loads have %d", len(r.Previous), len(r.Loads))
	}
	result, most := &Rebalanced{}, 0
	for layer, loads := range r.Loads {
		request := EqualRequest{Loads: loads, Ranks: r.Ranks, Replicas: r.Seats - len(loads), Groups: r.Groups, Nodes: r.Nodes, Twice: true}
		if r.Previous != nil {
			request.Previous = r.Previous[layer]
		}
		if err := request.prepare(); err != nil {
			return nil, fmt.Errorf("cannot plan layer %d: %w", layer, err)
		}
		if request.Previous == nil {
			request.Previous = request.inOrder()
		}
		seats, byExpert := request.plan(), make([][]int, len(loads))
		for seat, expert := range seats {
			byExpert[expert] = append(byExpert[expert], seat)
		}
		copies := each(byExpert, func(seats []int) int { return len(seats) })
		result.SeatExperts, result.ExpertSeats = append(result.SeatExperts, seats), append(result.ExpertSeats, byExpert)
		result.Copies, most = append(result.Copies, copies), max(most, slices.Max(copies))
	}
	for _, byExpert := range result.ExpertSeats {
		for expert, seats := range byExpert {
			byExpert[expert] = append(seats, slices.Repeat([]int{none}, most-len(seats))...)
		}
	}
	return result, nil
}
