package placement

import (
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

func nodesOf(ranks, perNode int) (nodes []int) {
	for rank := range ranks {
		nodes = append(nodes, rank/perNode)
	}
	return nodes
}

func count(ids []int64, experts int) []int64 {
	counts := make([]int64, experts)
	for _, id := range ids {
		counts[id]++
	}
	return counts
}

func zipf(experts int, skew float64) []int64 {
	counts := make([]int64, experts)
	for i := range counts {
		counts[i*7919%experts] = int64(1e9 * math.Pow(float64(i+1), -skew))
	}
	return counts
}

func TestEveryRequestGivesASoundTable(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := Request{
			Counts: rapid.SliceOfN(rapid.Int64Min(0), 1, 12).Draw(t, "counts"),
			Ranks:  rapid.IntRange(1, 7).Draw(t, "ranks"),
		}
		r.Replicas = rapid.IntRange(0, len(r.Counts)*(r.Ranks-1)).Draw(t, "replicas")
		r.Nodes = nodesOf(r.Ranks, rapid.IntRange(1, 7).Draw(t, "ranks per node"))
		table := must(Plan(r))
		if back, err := Decode(table.Encode()); !reflect.DeepEqual(back, table) {
			t.Fatal(table, back, err)
		}
		if copies := len(slices.Concat(table.Ranks...)); copies != len(r.Counts)+r.Replicas || table.SeatsPerRank() != r.seatsPerRank() {
			t.Fatalf("%v has %d copies", table, copies)
		}
		if again := must(Plan(r)); !reflect.DeepEqual(again, table) {
			t.Fatal(table, again)
		}
	})
}

func TestBadRequestsAreNamed(t *testing.T) {
	for want, r := range map[string]Request{
		"there are 0 experts":       {Ranks: 1},
		"there are 0 ranks":         {Counts: []int64{1}},
		"expert 1 has the count -2": {Counts: []int64{1, -2}, Ranks: 1},
		"can have from 0 to 2":      {Counts: []int64{1, 2}, Ranks: 2, Replicas: 3},
		"needs a node":              {Counts: []int64{1, 2}, Ranks: 2, Nodes: []int{0}},
		"exceed the limit":          {Counts: make([]int64, layout.MaxExperts), Ranks: 2, Replicas: 1},
	} {
		if _, err := Plan(r); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("wanted %q, got %v", want, err)
		}
	}
}

// Each table is planned on some tokens and tried on others.
func TestPlansBalanceOtherTokens(t *testing.T) {
	const ranks, tokens = 8, 2000
	for _, c := range []struct {
		routing workload.Routing
		// quarter sends a quarter of all pairs to expert 3.
		quarter bool
	}{
		{workload.Routing{Experts: 64, TopK: 6, Skew: 0.7}, false},
		{workload.Routing{Experts: 256, TopK: 8, Skew: 1}, false},
		{workload.Routing{Experts: 64, TopK: 4}, true},
		{workload.Routing{Experts: 16, TopK: 2}, true},
		{workload.Routing{Experts: 8, TopK: 2}, true},
	} {
		ids := func(rank, tokens int) []int64 {
			ids := c.routing.IDs(rank, tokens)
			for i := 0; c.quarter && i < len(ids); i++ {
				if i%4 == 0 {
					ids[i] = 3
				} else if ids[i] == 3 {
					ids[i] = (4 + int64(i/4%(c.routing.Experts-1))) % int64(c.routing.Experts)
				}
			}
			return ids
		}
		counts := count(ids(ranks, ranks*tokens), c.routing.Experts)
		for _, perNode := range []int{8, 4, 3} {
			nodes := nodesOf(ranks, perNode)
			table, loads := must(Plan(Request{Counts: counts, Ranks: ranks, Replicas: 8, Nodes: nodes})), make([]int, ranks)
			for rank := range ranks {
				for _, seat := range seats(table, View{Rank: rank, Nodes: nodes}, c.routing.TopK, ids(rank, tokens)) {
					loads[int(seat)/table.SeatsPerRank()]++
				}
			}
			if got := float64(slices.Max(loads)) / float64(tokens*c.routing.TopK); got > 1.05 || table.Imbalance(counts) > 1.02 {
				t.Errorf("%+v on nodes of %d: planned %.3f, and got %.3f", c, perNode, table.Imbalance(counts), got)
			}
		}
	}
}

func TestCopiesSpreadOverNodes(t *testing.T) {
	nodes := nodesOf(16, 4)
	table := must(Plan(Request{Counts: zipf(64, 1), Ranks: 16, Replicas: 16, Nodes: nodes}))
	for expert, copies := range table.copies() {
		on := map[int]bool{}
		for _, c := range copies {
			on[nodes[c.rank]] = true
		}
		if len(on) != min(len(copies), 4) {
			t.Errorf("expert %d has the copies %v", expert, copies)
		}
	}
}

func BenchmarkPlan(b *testing.B) {
	for _, c := range [][3]int{{64, 8, 8}, {512, 256, 0}, {512, 256, 256}, {512, 256, 1536}, {8192, 1024, 8192}, {16, 1024, 8176}, {16382, 2, 2}} {
		b.Run(fmt.Sprintf("experts=%d/ranks=%d/replicas=%d", c[0], c[1], c[2]), func(b *testing.B) {
			r := Request{Counts: zipf(c[0], 0.8), Ranks: c[1], Replicas: c[2], Nodes: nodesOf(c[1], 8)}
			var table *Table
			for b.Loop() {
				table = must(Plan(r))
			}
			b.ReportMetric(table.Imbalance(r.Counts), "imbalance")
		})
	}
}
