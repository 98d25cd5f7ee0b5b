package placement

import (
	"math"
	"slices"
	"testing"

	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

func seats(t *Table, v View, topK int, ids []int64) []int64 {
	v.SeatsPerRank = t.SeatsPerRank()
	return t.Seats(v, topK, ids)
}

func TestTokensStayOnTheirNodeAsFarAsTheSharesAllow(t *testing.T) {
	for _, c := range []struct {
		name string
		// shares has each rank's share of the one expert, or 0.
		shares, nodes, lost []int
		// want has the percentage that each rank gets, for the first and the last rank's tokens.
		first, last []float64
	}{
		{"one node", []int{1, 1, 0, 2}, []int{0, 0, 0, 0}, nil, []float64{25, 25, 0, 50}, []float64{25, 25, 0, 50}},
		{"a copy on each", []int{0, 1, 1, 0}, []int{0, 0, 1, 1}, nil, []float64{0, 100, 0, 0}, []float64{0, 0, 100, 0}},
		{"three to one", []int{1, 2, 1, 0}, []int{0, 0, 1, 1}, nil, []float64{33, 67, 0, 0}, []float64{17, 33, 50, 0}},
		{"uneven nodes", []int{1, 0, 0, 1}, []int{0, 0, 0, 1}, nil, []float64{67, 0, 0, 33}, []float64{0, 0, 0, 100}},
		{"none on its own node", []int{0, 1, 1, 0}, []int{0, 1, 2, 2}, nil, []float64{0, 100, 0, 0}, []float64{0, 0, 100, 0}},
		{"one lost", []int{0, 1, 1, 0}, []int{0, 0, 1, 1}, []int{1}, []float64{0, 0, 100, 0}, []float64{0, 0, 100, 0}},
		{"one of three lost", []int{1, 1, 0, 3}, []int{0, 0, 0, 0}, []int{1}, []float64{25, 0, 0, 75}, []float64{25, 0, 0, 75}},
		{"all lost", []int{0, 1, 1, 0}, []int{0, 0, 1, 1}, []int{1, 2}, []float64{0, 100, 0, 0}, []float64{0, 100, 0, 0}},
	} {
		table, lost := &Table{Experts: 1, Ranks: make([][]int, 4), Shares: make([][]int, 4)}, make([]bool, 4)
		for rank, share := range c.shares {
			if lost[rank] = slices.Contains(c.lost, rank); share > 0 {
				table.Ranks[rank], table.Shares[rank] = []int{0}, []int{share}
			}
		}
		for rank, want := range map[int][]float64{0: c.first, 3: c.last} {
			got := count(seats(table, View{Rank: rank, Nodes: c.nodes, Lost: lost}, 1, make([]int64, 1000)), 4)
			if !slices.EqualFunc(got, want, func(n int64, percent float64) bool {
				return math.Abs(float64(n)/10-percent) < 1 && (n == 0) == (percent == 0)
			}) {
				t.Errorf("%s: 1000 tokens of rank %d go to %v, wanted %v percent", c.name, rank, got, want)
			}
		}
	}
}

func TestRanksWithOneTokenEachSpreadToo(t *testing.T) {
	const ranks = 64
	table, loads := &Table{Experts: 1, Ranks: make([][]int, ranks)}, make([]int, 4)
	copy(table.Ranks, [][]int{{0}, {0}, {0}, {0}})
	for rank := range ranks {
		loads[seats(table, View{Rank: rank, Nodes: make([]int, ranks)}, 1, []int64{0})[0]]++
	}
	if slices.Max(loads) > ranks/4+2 {
		t.Error(loads)
	}
}

func TestIDsOfNoExpertGetNoSeat(t *testing.T) {
	got := seats(sampleTable, View{Nodes: make([]int, 4)}, 7, []int64{5, -1, -2, 6, 11, 12, 1 << 32})
	if want := []int64{8, -1, -2, layout.StrayID + 6, layout.StrayID + 11, 12, 1 << 32}; !slices.Equal(got, want) {
		t.Errorf("got %v, wanted %v", got, want)
	}
}

func BenchmarkSeats(b *testing.B) {
	ids := workload.Routing{Experts: 256, TopK: 8, Skew: 0.8}.IDs(0, 4096)
	table := must(Plan(Request{Counts: count(ids, 256), Ranks: 32, Replicas: 32}))
	forks, out := table.Forks(View{SeatsPerRank: 9, Nodes: make([]int, 32)}), make([]int64, len(ids))
	for b.Loop() {
		seat(out, ids, forks, &layout.Placing{TopK: 8, Experts: 256, Seats: 288})
	}
}
