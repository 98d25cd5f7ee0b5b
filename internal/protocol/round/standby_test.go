package round

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// Ranks learn of masks at different times, so each has a mask of its own here.
func TestSourcesNeverShareAChannelWhateverTheyHaveMasked(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var nodeOf []int
		for node, size := range rapid.SliceOfN(rapid.IntRange(1, 5), 2, 4).Draw(t, "sizes") {
			nodeOf = append(nodeOf, slices.Repeat([]int{node}, size)...)
		}
		some := rapid.SliceOfN(rapid.IntRange(0, len(nodeOf)-1), 0, 3)
		lost := some.Draw(t, "lost")
		top, taken := NewTopology(nodeOf).WithStandbys().Without(lost), map[layout.Route]int{}
		for source, sourceNode := range nodeOf {
			if top.Lost(source) {
				continue
			}
			var control layout.ControlBlock
			masked := some.Draw(t, "masked")
			out := func(rank int) bool { return top.Lost(rank) || slices.Contains(masked, rank) }
			top.ChooseRelays(&control, source, out)
			for node, members := range top.Members {
				route, reachable := control.Routes[node], node != sourceNode && slices.ContainsFunc(members, func(rank int) bool { return !out(rank) })
				if (route != 0) != reachable {
					t.Fatalf("rank %d has the route %#x into node %d", source, route, node)
				}
				if !reachable {
					continue
				}
				if other, ok := taken[route]; ok || out(route.Relay()) || int(top.Links(route.Relay())[route.Channel()].Rank) != source {
					t.Fatalf("rank %d takes relay channel %d of rank %d, which is out or not its own (taken: %v, by %d)", source, route.Channel(), route.Relay(), ok, other)
				}
				if taken[route] = source; len(lost) == 0 && len(masked) <= 1 && int(route.Channel()) >= top.SpareChannels {
					t.Fatalf("one mask gives rank %d relay channel %d, but only %d are kept", source, route.Channel(), top.SpareChannels)
				}
			}
		}
	})
}
