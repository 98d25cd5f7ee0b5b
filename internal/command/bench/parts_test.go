package bench

import (
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

func gpuSite(free int64) *spawn.Site {
	return &spawn.Site{
		Device: device.CUDA, Nodes: make([]int, 8), Here: []int{0, 1, 2, 3, 4, 5, 6, 7},
		HeapBytes: 1 << 30, HostBytes: 64 << 30, GPUBytes: free, GPUs: 1,
	}
}

func TestTheDefaultShapeShrinksToFit(t *testing.T) {
	for free, tokens := range map[int64]int{78 << 30: 4096, 12 << 30: 2048} {
		j, err := (&options{layer: -1}).prepare(gpuSite(free))
		if err != nil || j.Tokens != tokens || j.Hidden != 7168 || j.TopK != 8 || j.Experts != 256 {
			t.Errorf("%d free bytes gave %+v and %v", free, j, err)
		}
	}
	_, err := (&options{tokens: 4096, hasTokens: true, layer: -1}).prepare(gpuSite(12 << 30))
	if err == nil || !strings.Contains(err.Error(), "14 GiB of GPU memory (8.0 GiB of it heaps), but 12 GiB is free") {
		t.Errorf("a shape that was asked for gave %v", err)
	}
}

// A token has 5.29 destination ranks in this shape, and at 4250 GB/s the floors
// follow from that.
func TestTheFloorOfTheDefaultShape(t *testing.T) {
	for _, c := range []struct {
		options           options
		dispatch, combine float64
	}{{options{}, 695, 695}, {options{dtype: "fp8"}, 359, 695}, {options{layout: "expert"}, 995, 995}} {
		c.options.layer = -1
		j, err := c.options.prepare(gpuSite(78 << 30))
		if err != nil {
			t.Fatal(err)
		}
		moved := total(countRows(j.layer(), round.NewTopology(j.Nodes)))
		dispatch, combine := float64(j.idealDispatch(moved).memory)/4250e3, float64(j.idealCombine(moved).memory)/4250e3
		if math.Abs(dispatch-c.dispatch) > 2 || math.Abs(combine-c.combine) > 2 {
			t.Errorf("%s has floors of %.0f and %.0f µs", j.describe(), dispatch, combine)
		}
		if expected := 8 * j.received()[0]; math.Abs(expected/float64(moved.rows)-1) > 0.01 {
			t.Errorf("%s has %d rows, but memory was reckoned for %.0f", j.describe(), moved.rows, expected)
		}
	}
}

func TestGroupsFollowUnequalNodes(t *testing.T) {
	j := &job{Nodes: []int{0, 0, 0, 1, 2, 2}, Tokens: 500, TopK: 4, Experts: 20, TopKGroups: 2}
	l, used := j.layer(), map[int64]bool{}
	for ids := range slices.Chunk(slices.Concat(l.IDs...), j.TopK) {
		nodes, different := map[int]bool{}, map[int64]bool{}
		for _, id := range ids {
			nodes[j.Nodes[l.RankOf(id)]], different[id], used[id] = true, true, true
		}
		if len(nodes) > 2 || len(different) != j.TopK {
			t.Fatalf("a token has the experts %v", ids)
		}
	}
	if len(used) != j.Experts {
		t.Errorf("only %d experts were chosen", len(used))
	}
}

func TestATimeRunsFromTheFirstStartToTheLastEnd(t *testing.T) {
	// Rank 2 is on a host whose clock is far ahead.
	ranks := [][]span{{{100, 10}, {200, 5}}, {{104, 10}, {200, 6}}, {{9000, 12}, {9100, 7}}}
	got := longest(ranks, func(rank int) string { return []string{"a", "a", "b"}[rank] })
	if !slices.Equal(got, samples{7, 14}) {
		t.Errorf("the times are %v", got)
	}
}

func TestPercentiles(t *testing.T) {
	var many samples
	for i := range 200 {
		many = append(many, time.Duration(2*i))
	}
	if got := []time.Duration{many.median(), many.p99(), many[:3].median(), many[:3].p99()}; !slices.Equal(got, []time.Duration{199, 394, 2, 4}) {
		t.Errorf("got %v", got)
	}
}
