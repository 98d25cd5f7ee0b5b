package simulation

import (
	"flag"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

var onlySeed = flag.Int("seed", -1, "play only the history of this seed, and print it")

// milestones must each be met by some history, or the checks prove too little.
var milestones = []string{
	"exact calls", "refusals", "waves", "dispatches in two parts", "combines in two parts", "two calls in flight",
	"relays that weigh", "relays that the proxy starts", "calls that need fewer waves", "round 2^31", "round 2^32", "offsets beyond 2^32",
	"pauses", "pauses of the job past the deadline", "pauses of the job in a diagnosis", "failovers", "writes to a shut rail",
	"diagnoses: dead", "diagnoses: frozen", "diagnoses: absent", "diagnoses: cancelled", "diagnoses: link", "diagnoses on a partition",
	"warnings", "lost coordinators",
	"masks: dead", "masks: frozen", "masks: absent", "masks: cancelled", "masks: link", "masks after connections broke", "sides that may not mask",
	"masked ranks that wake", "tokens that a loss has made NaN", "exact calls through a standby",
	"recoveries at a safe point", "recoveries", "endings without some ranks", "endings without a quorum",
}

func TestHistories(t *testing.T) {
	if *onlySeed >= 0 {
		if _, err := (history{seed: uint64(*onlySeed), log: t.Output()}).play(newMemory(t), map[string]int{}); err != nil {
			t.Error(err)
		}
		return
	}
	playSeeds(t, milestones, func(seen map[string]int) func(uint64) error {
		memory := newMemory(t)
		return func(seed uint64) error {
			_, err := history{seed: seed}.play(memory, seen)
			return err
		}
	})
}

func TestOneSeedGivesOneHistory(t *testing.T) {
	const seeds = 100
	digests, memories := map[uint64]bool{}, []*memory{newMemory(t), newMemory(t)}
	for seed := range uint64(seeds) {
		// The second play is in other memory, which another history has used last.
		first, again := map[string]int{}, map[string]int{}
		one, _ := history{seed: seed}.play(memories[seed%2], first)
		two, _ := history{seed: seed}.play(memories[1-seed%2], again)
		if digests[one] = true; one != two || !maps.Equal(first, again) {
			t.Errorf("seed %d gave the histories %#x and %#x", seed, one, two)
		}
	}
	if len(digests) != seeds {
		t.Errorf("%d seeds gave only %d different histories", seeds, len(digests))
	}
}

func TestLargeGroups(t *testing.T) {
	nodes, size, seeds := testenv.ByTier(t, 5, 5, 16), testenv.ByTier(t, 8, 8, 64), testenv.ByTier[uint64](t, 1, 4, 12)
	var layout []int
	for node := range nodes {
		layout = append(layout, slices.Repeat([]int{node}, size)...)
	}
	memory := newMemory(t)
	for seed := range seeds {
		t.Run(fmt.Sprintf("%d ranks, seed %d", len(layout), seed), func(t *testing.T) {
			seen := map[string]int{}
			if _, err := (history{seed: seed, nodes: layout}).play(memory, seen); err != nil {
				t.Error(err)
			}
			t.Log(seen)
		})
	}
}
