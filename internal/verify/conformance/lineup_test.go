package conformance

import (
	"slices"
	"strings"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// lineup is a team, and how hard the tests work it.
type lineup struct {
	name string
	spec
	// cases is the number of random cases for each topic.
	cases int
	// topics lists those that the team plays, or is all.
	topics string
}

const (
	// all leaves out only the topic "large".
	all = "all"
	// moves are the topics in which the paths of one device differ.
	moves  = "basic by-rank by-expert capacity scales casts signals every-value trees types dropped-choices summed-weights truncation unaligned shared mixed models limits waves"
	common = "basic mixed routing-maps split empty shared waves"
	least  = "mixed routing-maps"
	// between are the topics that matter most between nodes.
	between = "basic mixed split dropped-choices changed-ids deferred-relays spare-cap signals"
)

func (l lineup) plays(topic string) bool {
	named := strings.Fields(l.topics)
	return slices.Contains(named, topic) || named[0] == all && topic != "large" && (topic != "streams" || l.Path.GPU) && (topic != "spare-cap" || len(l.Nodes) > 1)
}

func nodes(count, size int) []int { return slices.Repeat([]int{size}, count) }

// The rounds of these teams soon pass 2^31 or 2^32, and their heaps are the least.
var (
	oneByThree = spec{Nodes: nodes(1, 3), Heap: 1, FirstRound: 1<<32 - 6}
	inTwoParts = spec{Nodes: nodes(1, 3), Heap: 1, FirstRound: 1<<32 - 6, Overlap: true}
	threeByTwo = spec{Nodes: nodes(3, 2), Heap: 1, FirstRound: 1<<32 - 6}
	streaming  = spec{Nodes: nodes(3, 2), Heap: 1, FirstRound: 1<<32 - 6, Overlap: true}
	threeOne   = spec{Nodes: []int{3, 1}, Heap: 1, FirstRound: 1<<31 - 6, Faulty: true}
)

// tiered is a lineup, with the first tier that runs it.
type tiered struct {
	lineup
	tier testenv.Tier
}

func from(tier testenv.Tier, lineups []lineup) (list []tiered) {
	for _, l := range lineups {
		list = append(list, tiered{l, tier})
	}
	return list
}

// quickTeams are the teams of the quick tier. Between them they run every topic, on one node
// and on several, as goroutines and as processes.
var quickTeams = strings.Fields("1x1 1x2 1x3 1x4 1x3-least-heap 1x3-overlap 1x4-processes 3,1-faulty 3x2-least-heap 2x2-overlap 2x4-processes")

// slowTopics has the one team with which the quick tier takes each of the slowest topics.
var slowTopics = map[string]string{"limits": "1x3-least-heap"}

func (l lineup) playsQuickly(topic string) bool {
	team, slow := slowTopics[topic]
	return !slow || team == l.name
}

// routine puts the quickTeams among the lineups in the quick tier, and the others in the full one.
func routine(lineups []lineup) []tiered {
	list := from(testenv.Full, lineups)
	for i := range list {
		if slices.Contains(quickTeams, list[i].name) {
			list[i].tier = testenv.Quick
		}
	}
	return list
}

func lineups(p path) []tiered {
	switch {
	case p.Emulated:
		// The long tier also gives the emulator the work of a real GPU.
		long := append(gpuLineups(p), lineup{"1x35", spec{Nodes: nodes(1, 35), TwoGPUs: true}, 2, least})
		for i := range long {
			long[i].name += "-long"
		}
		return append(routine(emulatorLineups(p)), from(testenv.Long, long)...)
	case p.GPU:
		return from(testenv.Quick, gpuLineups(p))
	case p.leads():
		return append(routine(cpuLineups(p)), from(testenv.Long, largeLineups())...)
	}
	return routine(cpuLineups(p))
}

func cpuLineups(p path) []lineup {
	if !p.leads() {
		return []lineup{
			{"1x4", spec{Nodes: nodes(1, 4)}, 4, moves},
			{"3x2-least-heap", threeByTwo, 4, "mixed trees types"},
		}
	}
	return []lineup{
		{"1x1", spec{Nodes: nodes(1, 1)}, 6, common},
		{"1x4", spec{Nodes: nodes(1, 4)}, 10, all},
		{"1x3-least-heap", oneByThree, 4, all},
		{"1x3-overlap", inTwoParts, 4, all},
		{"1x35-overlap", spec{Nodes: nodes(1, 35), Heap: 1, Overlap: true}, 3, least},
		{"1x8", spec{Nodes: nodes(1, 8), FirstRound: 1<<31 - 6}, 2, common + " trees"},
		{"1x8-processes", spec{Nodes: nodes(1, 8), Processes: true}, 2, common + " refusals allocations"},
		{"1x35", spec{Nodes: nodes(1, 35), Heap: 1}, 3, least + " dispatch-layouts"},
		{"2x72", spec{Nodes: nodes(2, 72), Heap: 1}, 1, least},
		{"1x168", spec{Nodes: nodes(1, 168), Heap: 1}, 1, least},
		{"3,1", spec{Nodes: []int{3, 1}}, 4, all},
		{"3,1-faulty", threeOne, 4, common + " refusals changed-ids"},
		{"3x2-least-heap", threeByTwo, 4, all},
		{"2x2-overlap", spec{Nodes: nodes(2, 2), Overlap: true, Faulty: true}, 4, between + " models"},
		{"3x2-faulty", spec{Nodes: nodes(3, 2), Faulty: true}, 2, common},
		{"2x4-processes", spec{Nodes: nodes(2, 4), Processes: true}, 2, common + " deferred-relays"},
		{"2x8", spec{Nodes: nodes(2, 8)}, 2, least + " trees shared"},
		{"2x8-faulty", spec{Nodes: nodes(2, 8), Faulty: true}, 2, least + " split"},
		{"4x8-faulty", spec{Nodes: nodes(4, 8), Faulty: true}, 2, least + " split"},
		// The least heaps of this team take over 4 GB together.
		{"20x8-faulty", spec{Nodes: nodes(20, 8), Heap: 1, Faulty: true}, 1, least},
	}
}

func largeLineups() []lineup {
	const small = least + " basic split empty shared trees"
	return []lineup{
		{"1x2", spec{Nodes: nodes(1, 2)}, 40, all + " large"},
		{"4x8", spec{Nodes: nodes(4, 8)}, 4, small},
		{"16x8", spec{Nodes: nodes(16, 8), Heap: 1}, 2, small},
		{"16x8-faulty", spec{Nodes: nodes(16, 8), Heap: 1, Faulty: true}, 2, small},
		{"20x8", spec{Nodes: nodes(20, 8), Heap: 1}, 2, small},
		{"1x1024", spec{Nodes: nodes(1, 1024), Heap: 1}, 1, least},
	}
}

func emulatorLineups(p path) []lineup {
	if !p.leads() {
		return []lineup{
			{"1x2", spec{Nodes: nodes(1, 2)}, 3, moves},
			{"1x3-overlap", inTwoParts, 2, "mixed"},
			{"3,1-faulty", threeOne, 2, "mixed"},
		}
	}
	return []lineup{
		{"1x1", spec{Nodes: nodes(1, 1)}, 3, least},
		{"1x3", spec{Nodes: nodes(1, 3)}, 3, all},
		{"1x3-least-heap", oneByThree, 2, "mixed waves split"},
		{"1x3-overlap", inTwoParts, 2, "basic mixed waves split trees refusals changed-ids"},
		{"1x2-overlap", spec{Nodes: nodes(1, 2), Overlap: true}, 2, all},
		{"1x2-own-gpus", spec{Nodes: nodes(1, 2), TwoGPUs: true}, 3, common + " capacity casts refusals"},
		{"1x5-overlap", spec{Nodes: nodes(1, 5), Overlap: true}, 2, common + " by-rank by-expert"},
		{"1x4-processes", spec{Nodes: nodes(1, 4), Processes: true, TwoGPUs: true}, 2, "mixed split shared"},
		{"1x35", spec{Nodes: nodes(1, 35), Heap: 1, TwoGPUs: true}, 1, "routing-maps"},
		{"3,1-faulty", threeOne, 2, common + " summed-weights changed-ids"},
		{"3x2-least-heap", threeByTwo, 2, "basic mixed types addends truncation wide wide-weights deferred-relays spare-cap"},
		{"2x2-overlap", spec{Nodes: nodes(2, 2), Overlap: true}, 2, between},
		{"3x2-overlap", streaming, 2, between + " waves refusals trees types summed-weights unaligned truncation"},
	}
}

func gpuLineups(p path) []lineup {
	big := by(p, "", "", " large")
	if !p.leads() {
		return []lineup{
			{"1x4", spec{Nodes: nodes(1, 4)}, 8, moves + " split" + big},
			{"3x2-least-heap", threeByTwo, 4, common + " trees types summed-weights"},
		}
	}
	return []lineup{
		{"1x1", spec{Nodes: nodes(1, 1)}, 6, common},
		{"1x4", spec{Nodes: nodes(1, 4)}, 12, all},
		{"1x3-least-heap", oneByThree, 4, all},
		{"1x8", spec{Nodes: nodes(1, 8), FirstRound: 1<<31 - 6}, 4, common + " trees models streams" + big},
		{"1x3-overlap", inTwoParts, 4, all},
		{"1x8-overlap", spec{Nodes: nodes(1, 8), Overlap: true}, 6, common + " by-rank by-expert capacity casts trees types models streams" + big},
		{"1x16-overlap", spec{Nodes: nodes(1, 16), Overlap: true}, 4, least + " split"},
		{"1x4-overlap-processes", spec{Nodes: nodes(1, 4), Processes: true, Overlap: true}, 2, common},
		{"1x16", spec{Nodes: nodes(1, 16)}, 4, least + " split"},
		{"1x8-processes", spec{Nodes: nodes(1, 8), Processes: true}, 2, all},
		{"3,1-faulty", threeOne, 2, common + " refusals changed-ids"},
		{"3x2-least-heap", threeByTwo, 3, all},
		{"3x2-overlap", streaming, 4, all},
		{"2x4-overlap", spec{Nodes: nodes(2, 4), Overlap: true}, 4, between + " by-rank by-expert capacity casts models streams" + big},
		{"2x4-processes", spec{Nodes: nodes(2, 4), Processes: true}, 2, common + " trees summed-weights streams allocations deferred-relays spare-cap" + big},
		{"2x8-processes", spec{Nodes: nodes(2, 8), Processes: true}, 2, common + " models"},
	}
}
