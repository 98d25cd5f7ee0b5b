package bench

import (
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// paced is slow enough for the emulator's kernels to outrun the link.
const paced = small + "--device cuda --link-rate 1MB/s "

func TestAPacedLinkIsVerified(t *testing.T) {
	needGPU(t)
	for _, test := range []struct {
		tier  testenv.Tier
		flags string
	}{
		{testenv.Full, "--ranks-per-node 3"},
		{testenv.Quick, "--layout expert --dtype fp8 --cap 12 --overlap"},
		{testenv.Full, "--mode decode --dtype fp8 --late-weights"},
		{testenv.Quick, "--mode decode --dtype nvfp4 --late-weights --signals 1"},
		{testenv.Full, "--shared"},
		{testenv.Full, "--shared --late-weights --ranks-per-node 3"},
		{testenv.Quick, "--link-rate pcie"},
	} {
		t.Run(test.flags, func(t *testing.T) {
			testenv.From(t, test.tier)
			r := verified(t, paced+test.flags)
			for _, f := range []*figures{r.Dispatch, r.Combine} {
				if want := float64(f.IdealPeerBytes) / *f.LinkGBps / 1e3; f.IdealPeerBytes == 0 || *f.LinkUs < 0.999*want || *f.LinkUs > 1.001*want {
					t.Errorf("%d bytes at %v GB/s are said to take %v µs", f.IdealPeerBytes, *f.LinkGBps, *f.LinkUs)
				}
				// Headers are counted but not paced. No machine can be too fast or too slow for this bound.
				if least := float64(f.PeerBytes - 128*int64(r.Ranks)); *f.LinkGBps == 0.001 && min(f.MedianUs, *f.GraphUs) < least {
					t.Errorf("%d bytes at 1 MB/s took %v µs, and %v in a graph", f.PeerBytes, f.MedianUs, *f.GraphUs)
				}
				if len(f.Steps) < 3 || f.Steps[0].BeginUs != 0 {
					t.Errorf("the steps are %+v", f.Steps)
				}
			}
		})
	}
}

func TestAWrongRowFailsAPacedRun(t *testing.T) {
	needGPU(t)
	for _, output := range []string{"received rows", "combined rows"} {
		if _, stderr, status := execute(t, paced, plantVariable+"="+output); status != 1 || !strings.Contains(stderr, "wrong result: rank 1, "+output) {
			t.Errorf("exit status %d with %q", status, stderr)
		}
	}
}

func TestALinkThatCannotBeTimedIsRefused(t *testing.T) {
	needGPU(t)
	for flags, want := range map[string]string{
		"--link-rate 370":     "such as 370GB/s",
		"--link-rate 400Gb/s": "a rate in bytes",
		"--link-rate 0GB/s":   "from 1MB/s",
		"--device cpu":        "needs a GPU",
		"--processes":         "leave out --processes",
		"--nodes 2":           "--nic-rate for several",
		"--sweep":             "leave out --sweep",
		"--tokens 500 --hidden 20000 --topk 1 --link-rate 1TB/s --heap 12MiB": "raise --heap",
	} {
		if _, stderr, status := execute(t, paced+flags); status == 0 || !strings.Contains(stderr, want) {
			t.Errorf("%s: exit status %d with %q", flags, status, stderr)
		}
	}
}
