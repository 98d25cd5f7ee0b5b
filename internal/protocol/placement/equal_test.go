package placement

import (
	"cmp"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// skewed returns loads whose logarithms have that deviation.
func skewed(random *rand.Rand, layers, experts int, deviation float64) [][]float64 {
	loads := make([][]float64, layers)
	for layer := range loads {
		for range experts {
			loads[layer] = append(loads[layer], math.Round(1000*math.Exp(deviation*random.NormFloat64())))
		}
	}
	return loads
}

func busiest(loads []float64, seats []int, ranks int) float64 {
	copies, sums := map[int]float64{}, make([]float64, ranks)
	for _, expert := range seats {
		copies[expert]++
	}
	for seat, expert := range seats {
		sums[seat*ranks/len(seats)] += loads[expert] / copies[expert]
	}
	return slices.Max(sums)
}

// heaviestFirst deals weights to bins of equal size, and returns each bin's indices.
func heaviestFirst(weights []float64, bins int) [][]int {
	assigned := make([][]int, bins)
	for _, i := range ascending(len(weights), func(i int) float64 { return -weights[i] }) {
		open := slices.DeleteFunc(ascending(bins, func(bin int) float64 { return sum(pick(weights, assigned[bin])) }), func(bin int) bool {
			return len(assigned[bin]) == len(weights)/bins
		})
		assigned[open[0]] = append(assigned[open[0]], i)
	}
	return assigned
}

// greedyPeak is the busiest rank of the greedy plan, worked out the plain way.
func greedyPeak(loads []float64, seats, groups, nodes, ranks int) (peak float64) {
	if groups%nodes != 0 {
		groups, nodes = 1, 1
	}
	byGroup := slices.Collect(slices.Chunk(loads, len(loads)/groups))
	for _, node := range heaviestFirst(each(byGroup, sum), nodes) {
		experts := each(slices.Concat(pick(byGroup, node)...), func(load float64) *[2]float64 { return &[2]float64{load, 1} })
		for range seats/nodes - len(experts) {
			slices.MaxFunc(experts, func(a, b *[2]float64) int { return cmp.Compare(a[0]/a[1], b[0]/b[1]) })[1]++
		}
		var pieces []float64
		for _, e := range experts {
			pieces = append(pieces, slices.Repeat([]float64{e[0] / e[1]}, int(e[1]))...)
		}
		for _, rank := range heaviestFirst(pieces, ranks/nodes) {
			peak = max(peak, sum(pick(pieces, rank)))
		}
	}
	return peak
}

func TestEveryRebalancingIsSoundAndNoWorseThanGreedy(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := Rebalancing{Groups: rapid.IntRange(1, 6).Draw(t, "groups"), Nodes: rapid.IntRange(1, 3).Draw(t, "nodes")}
		groupSize := rapid.IntRange(1, 5).Draw(t, "group size")
		experts := r.Groups * groupSize
		r.Ranks = r.Nodes * rapid.IntRange(1, 4).Draw(t, "ranks per node")
		r.Seats = ((experts+r.Ranks-1)/r.Ranks + rapid.IntRange(0, 3).Draw(t, "spare seats")) * r.Ranks
		loads := each(rapid.SliceOfN(rapid.IntRange(0, 5000), experts, experts).Draw(t, "loads"), func(n int) float64 { return float64(n) })
		if r.Loads = [][]float64{loads}; rapid.Bool().Draw(t, "has previous") {
			r.Previous = [][]int{rapid.SliceOfN(rapid.IntRange(-1, experts-1), r.Seats, r.Seats).Draw(t, "previous")}
		}
		result := must(Rebalance(r))
		seats := result.SeatExperts[0]
		for expert, own := range result.ExpertSeats[0] {
			copies := result.Copies[0][expert]
			if copies < 1 || len(own) != slices.Max(result.Copies[0]) || slices.Max(append(own[copies:], -1)) != -1 {
				t.Fatalf("expert %d has %d copies in %v", expert, copies, own)
			}
			for _, seat := range own[:copies] {
				first := result.ExpertSeats[0][expert-expert%groupSize][0]
				if seats[seat] != expert || r.Groups%r.Nodes == 0 && seat*r.Nodes/r.Seats != first*r.Nodes/r.Seats {
					t.Fatalf("expert %d has the seat %d of %v", expert, seat, seats)
				}
			}
		}
		if got, greedy := busiest(loads, seats, r.Ranks), greedyPeak(loads, r.Seats, r.Groups, r.Nodes, r.Ranks); len(seats) != r.Seats || got > greedy*(1+1e-9) {
			t.Fatalf("%v has a rank with %v, and the greedy plan %v", seats, got, greedy)
		}
		r.Previous = result.SeatExperts
		if again := must(Rebalance(r)); !reflect.DeepEqual(again, result) {
			t.Fatalf("the same loads changed %v to %v", seats, again.SeatExperts)
		}
	})
}

func TestNoRankHoldsAnExpertTwiceUnlessAllowed(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		loads := rapid.SliceOfN(rapid.Float64Range(0, 1e300), 1, 12).Draw(t, "loads")
		ranks := rapid.IntRange(1, 6).Draw(t, "ranks")
		perRank := rapid.IntRange((len(loads)+ranks-1)/ranks, len(loads)).Draw(t, "seats")
		r := EqualRequest{Loads: loads, Ranks: ranks, Replicas: ranks*perRank - len(loads)}
		if rapid.Bool().Draw(t, "has previous") {
			r.Previous = rapid.SliceOfN(rapid.IntRange(-1, len(loads)-1), ranks*perRank, ranks*perRank).Draw(t, "previous")
		}
		table := Table{Experts: len(loads), Ranks: slices.Collect(slices.Chunk(must(PlanEqual(r)), perRank))}
		if err := table.Check(); err != nil {
			t.Fatal(table, err)
		}
	})
}

func TestANewPlanMovesFewExperts(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, nodes := range []int{1, 4} {
		r := Rebalancing{Loads: skewed(random, 8, 256, 0.7), Seats: 288, Groups: 8, Nodes: nodes, Ranks: 32}
		r.Previous = must(Rebalance(r)).SeatExperts
		for _, loads := range r.Loads {
			for expert := range loads {
				loads[expert] *= 1 + 0.05*random.NormFloat64()
			}
		}
		moves := 0
		for layer, seats := range must(Rebalance(r)).SeatExperts {
			moves += Moves(r.Previous[layer], seats, 9)
			for seat, expert := range r.Previous[layer] {
				if rank := seats[seat-seat%9:][:9]; slices.Contains(rank, expert) && seats[seat] != expert {
					t.Errorf("expert %d changed its seat within %v", expert, rank)
				}
			}
		}
		if share := float64(moves) / (8 * 288); share > 0.2 {
			t.Errorf("on %d nodes, %.0f%% of the copies moved", nodes, 100*share)
		}
	}
}

func TestBadRebalancingsAreNamed(t *testing.T) {
	loads := [][]float64{{1, 2, 3, 4}}
	for want, r := range map[string]Rebalancing{
		"there are 4 experts, and room for 2":   {Loads: loads, Seats: 2, Ranks: 2},
		"among 2 ranks; 2 replicas would":       {Loads: loads, Seats: 5, Ranks: 2},
		"into 3 groups":                         {Loads: loads, Seats: 4, Ranks: 2, Groups: 3},
		"3 ranks do not divide evenly among 2":  {Loads: loads, Seats: 6, Ranks: 3, Groups: 2, Nodes: 2},
		"layer 1: expert 0 has the load NaN":    {Loads: [][]float64{{1}, {math.NaN()}}, Seats: 1, Ranks: 1},
		"the previous plan has 2 layers":        {Loads: loads, Seats: 4, Ranks: 2, Previous: [][]int{{}, {}}},
		"the previous plan has 1 seats":         {Loads: loads, Seats: 4, Ranks: 2, Previous: [][]int{{0}}},
		"has expert 4, but the experts are 0 t": {Loads: loads, Seats: 4, Ranks: 2, Previous: [][]int{{0, 1, 2, 4}}},
		"exceed the limit":                      {Loads: loads, Seats: 1 << 40, Ranks: 2},
	} {
		if _, err := Rebalance(r); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("wanted %q, got %v", want, err)
		}
	}
}

// BenchmarkModel plans DeepSeek-V3's 58 layers of 256 experts, with 32 replicas on 32 ranks.
func BenchmarkModel(b *testing.B) {
	loads := skewed(rand.New(rand.NewPCG(1, 2)), 58, 256, 1)
	for _, format := range Formats {
		b.Run(format, func(b *testing.B) {
			r := ModelRequest{Loads: map[int][]float64{}, Ranks: 32, Replicas: 32, Format: Format(format)}
			for layer := range loads {
				r.Loads[layer] = loads[layer]
			}
			for b.Loop() {
				must(PlanModel(r))
			}
		})
	}
	b.Run("rebalance", func(b *testing.B) {
		for b.Loop() {
			must(Rebalance(Rebalancing{Loads: loads, Seats: 288, Groups: 8, Nodes: 4, Ranks: 32}))
		}
	})
}
