package conformance

import (
	"slices"
	"strings"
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
	moves = "basic by-rank by-expert capacity scales casts every-value trees types dropped-choices sides unaligned shared mixed models limits waves"
	brief = "basic mixed masks split empty shared waves"
	least = "mixed masks"
)

func (l lineup) plays(topic string) bool {
	named := strings.Fields(l.topics)
	return slices.Contains(named, topic) || named[0] == all && topic != "large" && (topic != "streams" || l.Path.GPU)
}

func nodes(count, size int) []int { return slices.Repeat([]int{size}, count) }

// The rounds of these teams soon pass 2^31 or 2^32, and their heaps are the least.
var (
	oneByThree = spec{Nodes: nodes(1, 3), Heap: 1, FirstRound: 1<<32 - 6}
	threeByTwo = spec{Nodes: nodes(3, 2), Heap: 1, FirstRound: 1<<32 - 6}
	threeOne   = spec{Nodes: []int{3, 1}, Heap: 1, FirstRound: 1<<31 - 6, Faulty: true}
)

func lineups(p path) []lineup {
	switch {
	case p.Emulated && long:
		return append(gpuLineups(p), lineup{"1x35", spec{Nodes: nodes(1, 35), TwoGPUs: true}, 2, least})
	case p.Emulated:
		return emulatorLineups(p)
	case p.GPU:
		return gpuLineups(p)
	}
	return cpuLineups(p)
}

func cpuLineups(p path) []lineup {
	if !p.leads() {
		return []lineup{
			{"1x4", spec{Nodes: nodes(1, 4)}, 4, moves},
			{"3x2-least-heap", threeByTwo, 4, "mixed trees types"},
		}
	}
	list := []lineup{
		{"1x1", spec{Nodes: nodes(1, 1)}, 6, brief},
		{"1x4", spec{Nodes: nodes(1, 4)}, 10, all},
		{"1x3-least-heap", oneByThree, 4, all},
		{"1x8", spec{Nodes: nodes(1, 8), FirstRound: 1<<31 - 6}, 2, brief + " trees"},
		{"1x8-processes", spec{Nodes: nodes(1, 8), Processes: true}, 2, brief + " refusals allocations"},
		{"1x35", spec{Nodes: nodes(1, 35), Heap: 1}, 3, least + " surveys"},
		{"1x168", spec{Nodes: nodes(1, 168), Heap: 1}, 1, least},
		{"3,1", spec{Nodes: []int{3, 1}}, 4, all},
		{"3,1-faulty", threeOne, 4, brief + " refusals changed-ids"},
		{"3x2-least-heap", threeByTwo, 4, all},
		{"3x2-faulty", spec{Nodes: nodes(3, 2), Faulty: true}, 2, brief},
		{"2x4-processes", spec{Nodes: nodes(2, 4), Processes: true}, 2, brief},
		{"2x8", spec{Nodes: nodes(2, 8)}, 2, least + " trees shared"},
		{"2x8-faulty", spec{Nodes: nodes(2, 8), Faulty: true}, 2, least + " split"},
		{"4x8-faulty", spec{Nodes: nodes(4, 8), Faulty: true}, 2, least + " split"},
		// The least heaps of this team take over 4 GB together.
		{"20x8-faulty", spec{Nodes: nodes(20, 8), Heap: 1, Faulty: true}, 1, least},
	}
	if !long {
		return list
	}
	const small = least + " basic split empty shared trees"
	return append(list,
		lineup{"1x2", spec{Nodes: nodes(1, 2)}, 40, all + " large"},
		lineup{"4x8", spec{Nodes: nodes(4, 8)}, 4, small},
		lineup{"16x8", spec{Nodes: nodes(16, 8), Heap: 1}, 2, small},
		lineup{"16x8-faulty", spec{Nodes: nodes(16, 8), Heap: 1, Faulty: true}, 2, small},
		lineup{"20x8", spec{Nodes: nodes(20, 8), Heap: 1}, 2, small},
		lineup{"1x1024", spec{Nodes: nodes(1, 1024), Heap: 1}, 1, least})
}

func emulatorLineups(p path) []lineup {
	if !p.leads() {
		return []lineup{
			{"1x2", spec{Nodes: nodes(1, 2)}, 3, moves},
			{"3,1-faulty", threeOne, 2, "mixed"},
		}
	}
	return []lineup{
		{"1x1", spec{Nodes: nodes(1, 1)}, 3, least},
		{"1x3", spec{Nodes: nodes(1, 3)}, 3, all},
		{"1x3-least-heap", oneByThree, 2, "mixed waves split"},
		{"1x4-processes", spec{Nodes: nodes(1, 4), Processes: true, TwoGPUs: true}, 2, "mixed split shared"},
		{"1x35", spec{Nodes: nodes(1, 35), Heap: 1, TwoGPUs: true}, 1, "masks"},
		{"3,1-faulty", threeOne, 2, brief + " sides changed-ids"},
		{"3x2-least-heap", threeByTwo, 2, "basic mixed types addends"},
	}
}

func gpuLineups(p path) []lineup {
	big := by(p, "", "", " large")
	if !p.leads() {
		return []lineup{
			{"1x4", spec{Nodes: nodes(1, 4)}, 8, moves + " split" + big},
			{"3x2-least-heap", threeByTwo, 4, brief + " trees types sides"},
		}
	}
	return []lineup{
		{"1x1", spec{Nodes: nodes(1, 1)}, 6, brief},
		{"1x4", spec{Nodes: nodes(1, 4)}, 12, all},
		{"1x3-least-heap", oneByThree, 4, all},
		{"1x8", spec{Nodes: nodes(1, 8), FirstRound: 1<<31 - 6}, 4, brief + " trees models streams" + big},
		{"1x16", spec{Nodes: nodes(1, 16)}, 4, least + " split"},
		{"1x8-processes", spec{Nodes: nodes(1, 8), Processes: true}, 2, all},
		{"3,1-faulty", threeOne, 2, brief + " refusals changed-ids"},
		{"3x2-least-heap", threeByTwo, 3, all},
		{"2x4-processes", spec{Nodes: nodes(2, 4), Processes: true}, 2, brief + " trees sides streams allocations" + big},
		{"2x8-processes", spec{Nodes: nodes(2, 8), Processes: true}, 2, brief + " models"},
	}
}
