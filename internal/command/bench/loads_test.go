package bench

import (
	"math"
	"strings"
	"testing"
)

const twoLayers = "[[0, 0, 0, 0], [400, 300, 300, 0], [0, 100, 450, 450]]"

func TestRoutingFollowsALayersLoads(t *testing.T) {
	flags := "--device cpu --ranks-per-node 2 --hidden 8 --iters 1 --tokens 2000 --loads " + writeFile(t, twoLayers)
	table := writeFile(t, `{"physical_to_logical_map": [[0, 1, 2, 3], [0, 1, 2, 3], [0, 2, 1, 3]]}`)
	for more, want := range map[string][]float64{"": {0.4, 0.3, 0.3, 0}, " --layer 2 --placement " + table: {0, 0.1, 0.45, 0.45}} {
		r := verified(t, flags+more)
		for expert, share := range want {
			if got := float64(r.ExpertCounts[expert]) / 8000; math.Abs(got-share) > 0.02 || share == 0 && got > 0 {
				t.Errorf("with %q the counts are %v", more, r.ExpertCounts)
			}
		}
		if more != "" && r.RankImbalance > 1.15 {
			t.Errorf("the table of layer 2 gives the imbalance %v", r.RankImbalance)
		}
	}
}

func TestLoadsMustSuitTheRun(t *testing.T) {
	loads := "--loads " + writeFile(t, twoLayers)
	for flags, want := range map[string]string{
		loads + " --layer 3":           "the loads have 3 layers from 0 to 2",
		loads + " --layer 0":           "0 experts have a load in layer 0",
		loads + " --topk 4":            "too few for top-4",
		loads + " --model DeepSeek-V3": "has counts of 4 experts",
		loads + " --routing x":         "leave out --routing",
		"--layer 1":                    "give one of them",
		"--routing " + writeFile(t, "90,132,40,61,104,165,39,4,73,56,183,86\n"):                           "give it to --loads",
		"--ranks-per-node 2 --placement " + writeFile(t, `{"physical_to_logical_map": [[0, 1], [1, 0]]}`): "choose one with --layer",
	} {
		if stdout, stderr, status := execute(t, "--device cpu "+flags); status != 1 || stdout != "" || !strings.Contains(stderr, want) {
			t.Errorf("%s gave exit status %d with %q and %q", flags, status, stdout, stderr)
		}
	}
}
