package simulation

import (
	"cmp"
	"flag"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

var seedCount = flag.Uint64("seeds", 0, "play this many histories instead of the tier's number")

// playSeeds plays histories on all cores, and requires that each milestone is met by some.
// newPlayer is called once for each core, with the map in which its histories count the milestones.
func playSeeds(t *testing.T, milestones []string, newPlayer func(seen map[string]int) func(seed uint64) error) {
	seeds := cmp.Or(*seedCount, testenv.ByTier[uint64](t, 2000, 2000, 100_000))
	var next, failures atomic.Uint64
	var workers sync.WaitGroup
	counts := make([]map[string]int, runtime.GOMAXPROCS(0))
	for i := range counts {
		counts[i] = map[string]int{}
		play := newPlayer(counts[i])
		workers.Go(func() {
			for seed := next.Add(1); seed <= seeds && failures.Load() < 10; seed = next.Add(1) {
				if err := play(seed); err != nil {
					t.Error(err)
					failures.Add(1)
				}
			}
		})
	}
	workers.Wait()
	for _, milestone := range milestones {
		total := 0
		for _, seen := range counts {
			total += seen[milestone]
		}
		if t.Logf("%9d  %s", total, milestone); total == 0 && !t.Failed() {
			t.Errorf("no history has met %q", milestone)
		}
	}
}
