package report

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

const ms = 1000 * us

func TestRareDelaysAreJudgedByTheirCost(t *testing.T) {
	late := func(ns int64, when func(rank, layer int) bool) func(int, int) int64 {
		return func(rank, layer int) int64 { return only(when(rank, layer), ns) }
	}
	for name, c := range map[string]struct {
		model
		want, evidence string
	}{
		"once per step": {
			model{rankNs: late(200*ms, func(rank, layer int) bool { return rank == 5 && layer%6 == 0 })},
			"slow rank: Rank 5 (node1) is slow", "in 20 of 239 rounds, once every 12, which costs 96% of the time",
		},
		"in three long steps": {
			model{rankNs: late(30*ms, func(rank, layer int) bool { return rank == 5 && layer%40 == 3 })},
			"slow rank: Rank 5 (node1) is slow", "% for rank 5",
		},
		"a little in one layer": {
			model{named: 4, rankNs: late(900*us, func(rank, layer int) bool { return rank == 2 && layer%4 == 3 })},
			"slow rank: Rank 2 (node0) is slow", "before the combine of layer 3",
		},
		"now and then": {
			model{rankNs: late(4*ms, func(rank, layer int) bool {
				return rank == 7 && slices.Contains([]int{3, 5, 19, 44, 50, 83, 101, 117}, layer)
			})},
			"slow rank: Rank 7 (node1) is slow", "in 8 of 239 rounds, which",
		},
		"most ranks": {
			model{rankNs: late(50*ms, func(rank, layer int) bool { return rank < 6 && layer%10 == 0 })},
			"slow rank: Ranks 0, 1, 2 and 3 (node0) are slow; slow rank: Ranks 4 and 5 (node1) are slow", "",
		},
		"in the only recorded step": {
			model{rankNs: func(rank, layer int) int64 { return 8*ms + only(rank == 5 && layer == 30, 200*ms) }},
			"slow rank: Rank 5 (node1) stalled the group for 211 ms", "% for rank 5",
		},
		"too little to matter": {model{rankNs: late(300*us, func(rank, layer int) bool { return rank == 5 && layer%10 == 0 })}, "", "Nothing to blame"},
		"moving": {
			model{rankNs: late(20*ms, func(rank, layer int) bool { return layer%5 == 0 && rank == layer/5%8 })},
			"moving delay: Lateness moves between the ranks", "In 24 of 239 rounds one of 8 ranks",
		},
		"beside a pause of all": {
			model{rankNs: func(rank, layer int) int64 {
				return only(layer == 1, 3000*ms) + only(rank == 5 && layer%6 == 0, 10*ms)
			}},
			"slow rank: Rank 5 (node1) is slow", "in which all ranks paused",
		},
		"a hot expert in each layer": {
			model{hot: func(layer int) int { return layer % 6 * 5 }},
			"hot expert: Layers have hot experts of their own", "In 120 of 120 dispatches",
		},
		"a hot expert in one named layer": {
			model{named: 4, hot: func(layer int) int { return []int{-1, 9, -1, -1}[layer%4] }},
			"hot expert: Expert 9 of layer 1 on rank 2 (node0) is hot", "Waiting for the ranks with more rows costs",
		},
		"hot layers and a late rank": {
			model{named: 6, hot: func(layer int) int { return layer % 6 * 5 }, rankNs: late(20*ms, func(rank, layer int) bool { return rank == 1 && layer%6 == 1 })},
			"slow rank: Rank 1 (node0) is slow; hot expert: Layers have hot experts of their own", "expert 5 of layer 1 (rank 1, ",
		},
	} {
		c.nodes, c.nodeSize, c.layers = 2, 4, 120
		if v := groupOf(c.traces()).analyze(); summary(v) != c.want || !strings.Contains(v.text(), c.evidence) {
			t.Errorf("%s: wanted %q with %q, got:\n%s", name, c.want, c.evidence, v.text())
		}
	}
}

func TestLongWaitsAreNeverCalledNothing(t *testing.T) {
	slowNetwork := model{nodes: 2, nodeSize: 2, layers: 20, linkNs: func(_, _ int) int64 { return 5 * ms }}.traces()
	for want, g := range map[string]*group{
		"goes to the network as a whole": groupOf(slowNetwork),
		// The late rank has left no trace.
		"% for rank 1":        groupOf(slices.Delete(oneSlowRank.traces(), 1, 2)),
		"Too little to judge": groupOf(oneSlowRank.traces()[:1]),
	} {
		if v := g.analyze(); strings.Contains(v.text(), "Nothing to blame") || !strings.Contains(v.text(), want) || len(v.Findings) > 0 {
			t.Errorf("wanted %q, got:\n%s", want, v.text())
		}
	}
}

// Every rank has the same noise, whose tail is long: one in 100 of its layers takes 3 ms longer in the mean.
func TestNoiseBlamesNobody(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 3))
		m := model{
			nodes: 1 + random.IntN(2), nodeSize: 2 + random.IntN(3), layers: 20 + random.IntN(100), seed: seed,
			rows: func(int) int32 { return modelRows + int32(10*random.NormFloat64()) },
			rankNs: func(_, _ int) int64 {
				return int64(random.ExpFloat64() * float64(40*us+only(random.IntN(100) == 0, 3*ms)))
			},
		}
		if v := groupOf(m.traces()).analyze(); slices.ContainsFunc(v.Findings, func(f finding) bool { return f.Ranks != nil }) {
			t.Errorf("seed %d:\n%s", seed, v.text())
		}
	}
}
