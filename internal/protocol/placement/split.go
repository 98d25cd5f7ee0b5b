package placement

import (
	"math"
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// View is a rank's place in its group.
type View struct {
	Rank, SeatsPerRank int
	// Nodes has the node of each rank.
	Nodes []int
	// Lost, if not nil, marks the ranks that neither send nor receive.
	Lost []bool
}

func (v *View) lost(rank int) bool { return v.Lost != nil && v.Lost[rank] }

// MostForks returns the entries that any table with so many experts and seats takes.
func MostForks(experts, seats int) int { return experts + seats }

// Forks returns the table as a rank's device reads it.
//
// Each copy should get its share of the expert's tokens. The split assumes that all living
// ranks send the expert equally many. A node's tokens go to its own copies until those have
// their share. The rest go to the copies whose own nodes send too few. An expert whose copies
// are all lost keeps its first seat.
func (t *Table) Forks(v View) []layout.Fork {
	senders, living := make([]int64, slices.Max(v.Nodes)+1), int64(0)
	for rank, node := range v.Nodes {
		if !v.lost(rank) || rank == v.Rank {
			senders[node]++
			living++
		}
	}
	forks := make([]layout.Fork, t.Experts)
	for expert, copies := range t.copies() {
		number := func(c held) int32 { return int32(c.rank*v.SeatsPerRank + c.seat) }
		forks[expert].Target = number(copies[0])
		if copies = slices.DeleteFunc(copies, func(c held) bool { return v.lost(c.rank) }); len(copies) == 0 {
			continue
		}
		first, reached := len(forks), 0.0
		for i, part := range v.parts(copies, senders, living) {
			if reached += part; part > 0 {
				forks = append(forks, layout.Fork{Span: uint32(min(reached, 1) * math.MaxUint32), Target: number(copies[i])})
			}
		}
		if last := len(forks) - 1; last == first {
			forks[expert].Target, forks = forks[first].Target, forks[:first]
		} else {
			forks[last].Span = math.MaxUint32
			forks[expert] = layout.Fork{Span: uint32(last - first), Target: int32(first)}
		}
	}
	return forks
}

// parts returns the fraction of this rank's tokens that each copy gets.
func (v *View) parts(copies []held, senders []int64, living int64) []float64 {
	// In the same unit, a node sends senders*total and its copies are due shares*living.
	total, shares := sumShares(copies), map[int]int64{}
	for _, c := range copies {
		shares[v.Nodes[c.rank]] += c.share
	}
	unmet := func(node int) int64 { return max(shares[node]*living-senders[node]*total, 0) }
	var allUnmet int64
	for node := range shares {
		allUnmet += unmet(node)
	}
	own := v.Nodes[v.Rank]
	stays := min(float64(shares[own]*living)/float64(senders[own]*total), 1)
	parts := make([]float64, len(copies))
	for i, c := range copies {
		node, toNode := v.Nodes[c.rank], stays
		if node != own {
			toNode = (1 - stays) * float64(unmet(node)) / float64(max(allUnmet, 1))
		}
		parts[i] = toNode * float64(c.share) / float64(shares[node])
	}
	return parts
}

// Place turns ids into seats, in host memory. A kernel does the same on the GPU.
func Place(p *layout.Placing) {
	topK := int(p.TopK)
	ids, out := p.IDs.Slice(int(p.Tokens)*topK), p.Out.Slice(int(p.Tokens)*topK)
	seat(out, ids, p.Forks.Slice(MostForks(int(p.Experts), int(p.Seats))), p)
}

// Seats returns what Place gives for the ids of a rank.
func (t *Table) Seats(v View, topK int, ids []int64) []int64 {
	out := make([]int64, len(ids))
	seat(out, ids, t.Forks(v), &layout.Placing{
		TopK: int32(topK), Experts: int32(t.Experts), Seats: int32(len(t.Ranks) * v.SeatsPerRank), Rank: int64(v.Rank),
	})
	return out
}

func seat(out, ids []int64, forks []layout.Fork, p *layout.Placing) {
	topK, point := int(p.TopK), uint32(p.Rank)*layout.RankStep
	for at := 0; at < len(ids); at, point = at+topK, point+layout.TokenStep {
		for i, id := range ids[at : at+topK] {
			switch {
			case uint64(id) < uint64(p.Experts):
				id = int64(follow(forks, forks[id], point+uint32(id)*layout.ExpertStep))
			case uint64(id) < uint64(p.Seats):
				id += layout.StrayID
			}
			out[at+i] = id
		}
	}
}

func follow(forks []layout.Fork, head layout.Fork, point uint32) int32 {
	if head.Span == 0 {
		return head.Target
	}
	low, high := head.Target, head.Target+int32(head.Span)
	for low < high {
		if middle := (low + high) / 2; forks[middle].Span < point {
			low = middle + 1
		} else {
			high = middle
		}
	}
	return forks[low].Target
}
