package bench

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

func TestEveryModeIsVerified(t *testing.T) {
	for _, device := range []string{"cpu", "cuda"} {
		for _, test := range []struct {
			cudaTier testenv.Tier
			flags    string
		}{
			{testenv.Quick, ""},
			{testenv.Full, "--shared --dtype fp8"},
			{testenv.Full, "--layout expert --dtype fp8 --processes"},
			{testenv.Full, "--late-weights --shared --ranks-per-node 3"},
			{testenv.Quick, "--mode decode --dtype fp8 --ranks-per-node 3"},
			{testenv.Full, "--mode decode --dtype nvfp4"},
			{testenv.Full, "--dtype mxfp8"},
			{testenv.Full, "--mode decode --late-weights --nodes 2 --topk-groups 1"},
			{testenv.Full, "--nodes 2 --ranks-per-node 1"},
			{testenv.Full, "--tokens 0"},
			{testenv.Full, "--ranks-per-node 3 --experts 2 --topk 1 --hidden 1 --dtype fp8"},
		} {
			t.Run(device+" "+test.flags, func(t *testing.T) {
				if device == "cuda" {
					testenv.From(t, test.cudaTier)
					needGPU(t)
				}
				r := verified(t, small+test.flags+" --device "+device)
				var pairs int
				for _, count := range r.ExpertCounts {
					pairs += int(count)
				}
				if r.Device != device || len(r.ExpertCounts) != r.Experts || pairs != r.Ranks*r.Tokens*r.TopK {
					t.Errorf("%s counted %v for %d ranks of %d tokens with top-%d", r.Device, r.ExpertCounts, r.Ranks, r.Tokens, r.TopK)
				}
				inTurn, bare := r.Mode == "decode" && len(r.NodeSizes) == 1, slices.Equal(r.NodeSizes, []int{1, 1})
				for _, f := range []*figures{r.Dispatch, r.Combine} {
					if f.MedianUs <= 0 || f.P99Us < f.MedianUs || f.Waves != 1 || f.Iters != 2 || (f.FloorUs > 0) != (r.Tokens > 0) {
						t.Errorf("the figures are %+v", f)
					}
					if (f.Clock == "gpu") != (device == "cuda" && !r.Processes) || (f.BareUs != nil) != bare {
						t.Errorf("the clock is the %s's, and the bare time is %v", f.Clock, f.BareUs)
					}
					if (f.NetworkBytes > 0) != (len(r.NodeSizes) > 1) || (r.Transport == "tcp") != (len(r.NodeSizes) > 1) {
						t.Errorf("%d bytes went over %q", f.NetworkBytes, r.Transport)
					}
					// With several GPUs, no one stream can take all the halves.
					if device == "cpu" && (f.PerRankUs != nil) != inTurn {
						t.Errorf("the time per rank is %v", f.PerRankUs)
					}
				}
			})
		}
	}
}

func TestTheNamesThatScriptsRelyOn(t *testing.T) {
	stdout, _, _ := execute(t, small+"--mode decode --json")
	var top map[string]any
	if err := json.Unmarshal([]byte(stdout), &top); err != nil {
		t.Fatal(err)
	}
	both := "median_us p99_us per_rank_us waves floor_us peer_bytes network_bytes"
	for object, names := range map[string]string{
		"": "verified device kernels ranks heap_bytes expert_counts rank_imbalance release_us", "dispatch": both + " fresh_median_us", "combine": both,
	} {
		fields := top
		if object != "" {
			fields = top[object].(map[string]any)
		}
		for name := range strings.FieldsSeq(names) {
			if fields[name] == nil {
				t.Errorf("%q lacks %s", object, name)
			}
		}
	}
}

func TestAWrongRowFailsTheRun(t *testing.T) {
	for _, c := range []struct{ output, flags string }{
		{"received rows", ""},
		{"received scales", "--dtype fp8"},
		{"received scales", "--dtype fp8 --mode decode"},
		{"received scales", "--dtype nvfp4 --mode decode"},
		{"received ids", ""},
		{"received weights", "--layout expert"},
		{"experts' counts", ""},
		{"combined rows", "--processes"},
		{"combined rows", "--device cuda"},
	} {
		t.Run(c.output+" "+c.flags, func(t *testing.T) {
			if strings.Contains(c.flags, "cuda") {
				needGPU(t)
			}
			stdout, stderr, status := execute(t, small+c.flags+" --json", plantVariable+"="+c.output)
			if want := "wrong result: rank 1, " + c.output; status != 1 || strings.Count(stderr, want) != 1 || parse(t, stdout).Verified {
				t.Fatalf("exit status %d with %q and %q", status, stdout, stderr)
			}
		})
	}
}

func TestBytesAreCloseToTheIdeal(t *testing.T) {
	for _, flags := range []string{"--dtype fp8", "--layout expert --nodes 2", "--late-weights --nodes 2"} {
		r := verified(t, small+"--hidden 7168 --tokens 64 "+flags)
		for _, f := range []*figures{r.Dispatch, r.Combine} {
			for _, bytes := range [][2]int64{{f.PeerBytes, f.IdealPeerBytes}, {f.NetworkBytes, f.IdealNetworkBytes}} {
				if off := bytes[0] - bytes[1]; 50*max(off, -off) > bytes[1] {
					t.Errorf("%s: %d bytes moved, and the ideal is %d", flags, bytes[0], bytes[1])
				}
			}
		}
	}
}

func writeFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "routing.csv")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestARoutingFileIsDealtOut(t *testing.T) {
	// Rank 0 gets two tokens and experts 0 and 1; rank 1 gets three of each.
	path := writeFile(t, "0,4\n4,4\n2,-1\n4,1\n-1,-1\n")
	for _, flags := range []string{"--processes", "--mode decode"} {
		r := verified(t, "--device cpu --ranks-per-node 2 --hidden 8 --iters 1 --routing "+path+" "+flags)
		if !slices.Equal(r.ExpertCounts, []int32{1, 1, 1, 0, 4}) || r.TopK != 2 || r.Tokens != 3 || r.RankImbalance != 10.0/7 {
			t.Errorf("counts %v, top-%d, %d tokens, imbalance %v", r.ExpertCounts, r.TopK, r.Tokens, r.RankImbalance)
		}
		// Both of rank 0's tokens go to rank 1, and one of rank 1's comes back.
		if r.Combine.IdealPeerBytes != 3*16 {
			t.Errorf("the ideal is %d bytes", r.Combine.IdealPeerBytes)
		}
	}
}

func TestTheTextSaysWhatRan(t *testing.T) {
	stdout, stderr, status := execute(t, "--model MIXTRAL-8x7b --nodes 2,1 --tokens 4 --iters 1", "SHUNTER_KERNELS=portable")
	for _, want := range []string{"cpu", "portable kernels", "transport  tcp", "nodes of 2 1", "hidden 4096, top-2 of 8", "GB/s", "over the floor", "with a row per expert", "verified"} {
		if status != 0 || !strings.Contains(stdout, want) {
			t.Fatalf("no %q, with exit status %d, in\n%s%s", want, status, stdout, stderr)
		}
	}
}

func TestTheVariableSizesNodesUnlessAFlagDoes(t *testing.T) {
	for flags, want := range map[string][]int{"": {3}, "--nodes 2 --processes": {3, 3}, "--nodes 2,1": {2, 1}, "--ranks-per-node 1 --sweep": {1}} {
		r := verified(t, "--device cpu --tokens 1 --hidden 8 --iters 1 "+flags, "SHUNTER_RANKS_PER_NODE=3")
		if !slices.Equal(r.NodeSizes, want) || r.Sweep != nil && r.Sweep.Trials[1].Skipped != "" {
			t.Errorf("%q gave nodes of %v, and the sweep %+v", flags, r.NodeSizes, r.Sweep)
		}
	}
}

func TestBadFlagsAreRefused(t *testing.T) {
	path := writeFile(t, "0,4\n7,1\n")
	for flags, want := range map[string]string{
		"--tokens -1":                             "from 0 to 1048576",
		"--tokens 1048577":                        "from 0 to 1048576",
		"--hidden 0":                              "from 1 to 524288",
		"--hidden 524289":                         "from 1 to 524288",
		"--topk 65":                               "from 1 to 64",
		"--experts 16385":                         "from 1 to 16384",
		"--topk 5 --experts 4":                    "only 4 experts",
		"--nodes 129 --ranks-per-node 8":          "1032 ranks, but the limit is 1024",
		"--nodes 3,x":                             "sizes such as 3,1",
		"--nodes 3,1 --ranks-per-node 2":          "leave out --ranks-per-node",
		"--nodes 4 --experts 8 --topk-groups 1":   "too few for top-8",
		"--tokens 1048576 --hidden 524288":        "TiB of memory",
		"--heap 100TB --processes":                "TiB of it heaps",
		"--heap lots":                             "--heap: \"lots\" is not a size",
		"--heap 1KiB --processes":                 "too small",
		"--sweep --trace " + t.TempDir():          "leave out --trace or --sweep",
		"--trace --json":                          "needs a path",
		"--routing=":                              "needs a path",
		"--model gpt":                             "one of DeepSeek-V3",
		"--mode fast":                             "one of bulk, decode",
		"--device tpu":                            "one of auto, cpu, cuda",
		"--mode decode --layout rank":             "always by expert",
		"--late-weights --layout rank":            "needs --layout expert",
		"--routing " + path + " --experts 7":      "token 1, choice 0 has the id 7",
		"--routing " + path + " --topk 3":         "2 ids per token",
		"--routing " + path + " --tokens 3":       "leave out --tokens",
		"--routing " + path + ".gone --processes": "routing.csv.gone",
	} {
		stdout, stderr, status := execute(t, "--device cpu "+flags)
		if status != 1 || stdout != "" || strings.Count(stderr, want) != 1 {
			t.Errorf("%s gave exit status %d with %q and %q", flags, status, stdout, stderr)
		}
	}
}

// The children hold the test's pipes, so the command ends only once they all have.
func TestADeadChildIsNamed(t *testing.T) {
	_, stderr, status := execute(t, small+"--ranks-per-node 3 --processes", plantVariable+"=death")
	if status != 1 || !strings.Contains(stderr, "rank 2") {
		t.Fatalf("exit status %d with %q", status, stderr)
	}
}

func TestUnderALauncherRankZeroPrints(t *testing.T) {
	for _, second := range []string{"", "--tokens 3"} {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		env := func(rank int) []string {
			return []string{fmt.Sprint("RANK=", rank), "WORLD_SIZE=2", "SHUNTER_ADDR=" + listener.Addr().String()}
		}
		_ = listener.Close()
		other, silence, log := program(t, small+"--json "+second, env(1)...)
		if err := other.Start(); err != nil {
			t.Fatal(err)
		}
		stdout, stderr, status := execute(t, small+"--json", env(0)...)
		err = other.Wait()
		switch {
		case second != "" && (status != 1 || err == nil || !strings.Contains(stderr, "rank 1 has 3 tokens")):
			t.Errorf("ranks with different flags gave exit status %d and %q", status, stderr)
		case second == "" && (status != 0 || err != nil || silence.Len() > 0 || parse(t, stdout).Ranks != 2):
			t.Errorf("rank 0 gave %q and %q, and rank 1 %q and %q", stdout, stderr, silence, log)
		}
	}
}
