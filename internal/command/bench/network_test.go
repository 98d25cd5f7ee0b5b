package bench

import (
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// pacedNodes is slow enough for the emulator's kernels to outrun the network.
const pacedNodes = small + "--device cuda --nic-rate 1MB/s --nic-latency 2ms --experts 36 --ranks-per-node 2 --nodes 3 "

func TestAPacedNetworkIsVerified(t *testing.T) {
	needGPU(t)
	for _, test := range []struct {
		tier  testenv.Tier
		flags string
	}{
		{testenv.Quick, "--link-rate 1GB/s"},
		{testenv.Full, "--nodes 2 --ranks-per-node 3 --layout expert --dtype fp8 --cap 12 --overlap"},
		{testenv.Quick, "--mode decode --dtype fp8 --late-weights"},
		{testenv.Full, "--ranks-per-node 1 --topk-groups 2 --mode decode"},
		{testenv.Full, "--mode decode --late-weights --cap 400 --hidden 4096 --heap 24MiB --nic-rate 1GB/s"},
		{testenv.Full, "--tokens 300 --hidden 4096 --heap 24MiB --nic-rate 1GB/s"},
	} {
		t.Run(test.flags, func(t *testing.T) {
			testenv.From(t, test.tier)
			r := verified(t, pacedNodes+test.flags)
			for _, f := range []*figures{r.Dispatch, r.Combine} {
				// No machine can be too fast or too slow for this bound.
				if least := *f.WireUs*float64(f.NetworkBytes)/float64(f.IdealNetworkBytes) + 2000; f.NetworkBytes == 0 || min(f.MedianUs, *f.GraphUs) < least {
					t.Errorf("%d bytes took %v µs, and %v in a graph, though the wire needs %v", f.NetworkBytes, f.MedianUs, *f.GraphUs, least)
				}
			}
			if several := strings.Contains(test.flags, "--tokens"); r.Combine.Waves > 4 != several || !several && r.Combine.Waves != 1 {
				t.Errorf("the combine took %d waves", r.Combine.Waves)
			}
		})
	}
}

func TestANetworkThatCannotBeTimedIsRefused(t *testing.T) {
	needGPU(t)
	for flags, want := range map[string]string{
		"--nic-rate 400Gb/s": "a rate in bytes",
		"--nic-latency -1us": "from 0 to 1s",
		"--nic-rate=":        "needs --nic-rate",
		"--nodes 1":          "at least 2 nodes",
		"--experts 35":       "the same number of experts",
		"--shared":           "leave out",
		"--device cpu":       "--nic-rate needs a GPU",
	} {
		if _, stderr, status := execute(t, pacedNodes+flags); status == 0 || !strings.Contains(stderr, want) {
			t.Errorf("%s: exit status %d with %q", flags, status, stderr)
		}
	}
}
