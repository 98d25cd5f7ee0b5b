package bench

import (
	"slices"
	"strings"
	"testing"
)

// hotTable gives expert 4 a copy on each of two ranks, which leaves a seat empty.
const hotTable = `{"version": 1, "experts": 6, "ranks": [[4, 0, 1, 2], [3, 5, 4]], "shares": [[1, 1, 1, 1], [1, 1, 1]]}`

func TestATableIsComparedWithTheDefault(t *testing.T) {
	files := "--ranks-per-node 2 --hidden 8 --iters 1 --heap 32MiB --sms 2 --placement " + writeFile(t, hotTable) +
		" --routing " + writeFile(t, strings.Repeat("4,0\n4,3\n4,-1\n", 20))
	for _, flags := range []string{"cpu --processes --shared", "cpu --mode decode", "cpu --nodes 1,1 --layout expert", "cuda", "cuda --mode decode"} {
		t.Run(flags, func(t *testing.T) {
			if strings.HasPrefix(flags, "cuda") {
				needGPU(t)
			}
			all := files + " --device " + flags
			if strings.Contains(flags, "--nodes") {
				all = strings.Replace(all, "--ranks-per-node 2", "", 1)
			}
			r := verified(t, all)
			other := r.DefaultPlacement
			if !slices.Equal(r.ExpertCounts, []int32{20, 0, 0, 20, 60, 0}) || r.RankImbalance > 1.05 || other.RankImbalance != 1.6 {
				t.Errorf("counts %v, imbalance %v, and %v by default", r.ExpertCounts, r.RankImbalance, other.RankImbalance)
			}
			if other.Dispatch.MedianUs <= 0 || other.Combine.MedianUs <= 0 {
				t.Errorf("the default placement took %+v and %+v", other.Dispatch, other.Combine)
			}
			// Only expert 0's and expert 3's tokens need to cross, half of each.
			if len(r.NodeSizes) == 2 && r.Combine.IdealNetworkBytes != 20*16 {
				t.Errorf("%d bytes cross nodes", r.Combine.IdealNetworkBytes)
			}
		})
	}
	stdout, _, _ := execute(t, files+" --device cpu")
	if !strings.Contains(stdout, "1.60 with the default placement") || strings.Count(stdout, "by default") != 2 {
		t.Error(stdout)
	}
}

func TestATableMustSuitTheRun(t *testing.T) {
	table := " --placement " + writeFile(t, hotTable)
	for flags, want := range map[string]string{
		"--ranks-per-node 3" + table:                       "is for 2 ranks, but the run has 3",
		"--model Mixtral-8x7B" + table:                     "is for 6 experts, but the run has 8",
		"--routing " + writeFile(t, "3,9\n") + table:       "plan it with --experts 10",
		"--placement " + writeFile(t, `{"version": 1, "e`): "line 1 is not valid JSON",
	} {
		if stdout, stderr, status := execute(t, "--device cpu "+flags); status != 1 || stdout != "" || !strings.Contains(stderr, want) {
			t.Errorf("%s gave exit status %d with %q and %q", flags, status, stdout, stderr)
		}
	}
}
