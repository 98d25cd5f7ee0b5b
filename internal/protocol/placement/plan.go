package placement

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
)

// Request asks for a table.
type Request struct {
	// Counts has the load of each expert, in any unit.
	Counts []int64
	// Replicas is the number of extra copies in all.
	Ranks, Replicas int
	// Nodes, if not nil, has the node of each rank. An expert's copies are then
	// spread over the nodes.
	Nodes []int
}

const (
	// wholeLoad is what the counts are scaled to. The search uses only integers,
	// so that all machines plan the same table.
	wholeLoad = 1 << 30
	// wholeShare is about what the shares of an expert add up to.
	wholeShare = 10_000
	// The search ends once no rank is above the mean by more than one part in
	// tolerance, after mostPerturbations random swaps, or after looking at mostWork copies.
	tolerance         = 2000
	mostPerturbations = 400
	mostWork          = 20_000_000
)

func (r *Request) check() error {
	experts := len(r.Counts)
	if err := checkSize(experts, r.Ranks); err != nil {
		return err
	}
	negative := slices.IndexFunc(r.Counts, func(count int64) bool { return count < 0 })
	switch most := experts * (r.Ranks - 1); {
	case negative >= 0:
		return fmt.Errorf("expert %d has the count %d, but none may be negative", negative, r.Counts[negative])
	case r.Replicas < 0 || r.Replicas > most:
		return fmt.Errorf("there are %d replicas, but %d experts on %d ranks can have from 0 to %d", r.Replicas, experts, r.Ranks, most)
	case r.Nodes != nil && (len(r.Nodes) != r.Ranks || slices.Min(r.Nodes) < 0 || slices.Max(r.Nodes) >= r.Ranks):
		return fmt.Errorf("each of the %d ranks needs a node from 0 to %d", r.Ranks, r.Ranks-1)
	}
	return CheckSeats(r.Ranks, r.seatsPerRank())
}

func (r *Request) seatsPerRank() int { return (len(r.Counts) + r.Replicas + r.Ranks - 1) / r.Ranks }

// Plan returns a table that evens out the ranks' load, with as few seats per rank
// as hold all copies. The same request always gives the same table.
func Plan(r Request) (*Table, error) {
	if err := r.check(); err != nil {
		return nil, fmt.Errorf("cannot plan a placement: %w", err)
	}
	s := newPlanner(&r)
	s.assign()
	// With equal shares the fewest tokens cross nodes, so unequal ones are a last resort.
	if s.swapAll(); s.even() {
		return s.table(false), nil
	}
	s.optimize()
	random := rand.NewPCG(1, 2)
	for tries := 0; tries < mostPerturbations && !s.done(); tries++ {
		trial := s.clone()
		trial.perturb(random)
		if trial.optimize(); trial.better(s) {
			s = trial
		}
	}
	return s.table(r.Replicas > 0), nil
}

// scaled returns loads that add up to about wholeLoad, of which none is 0.
func scaled(counts []int64) []int64 {
	var total float64
	for _, count := range counts {
		total += float64(count)
	}
	loads := make([]int64, len(counts))
	for expert, count := range counts {
		if loads[expert] = wholeLoad / int64(len(counts)); total > 0 {
			loads[expert] = max(int64(float64(count)/total*wholeLoad), 1)
		}
	}
	return loads
}

// replicate gives each replica in turn to the expert whose copies are the busiest.
func replicate(loads []int64, replicas, ranks int) []int64 {
	copies := slices.Repeat([]int64{1}, len(loads))
	for range replicas {
		best := -1
		for expert, load := range loads {
			if copies[expert] < int64(ranks) && (best < 0 || load*copies[best] > loads[best]*copies[expert]) {
				best = expert
			}
		}
		copies[best]++
	}
	return copies
}

// table returns the plan, with each rank's experts in ascending order.
func (s *planner) table(withShares bool) *Table {
	t := &Table{Experts: len(s.first) - 1, Ranks: make([][]int, len(s.on))}
	if withShares {
		t.Shares = make([][]int, len(s.on))
	}
	for _, p := range s.pieces {
		t.Ranks[p.rank] = append(t.Ranks[p.rank], p.expert)
		if withShares {
			t.Shares[p.rank] = append(t.Shares[p.rank], int(cmp.Or(p.load*wholeShare/s.expertLoads[p.expert], 1)))
		}
	}
	return t
}
