package cluster

import (
	"context"
	"testing"
	"time"
)

func hasQuorum(t *testing.T, members []*Member, side ...int) bool {
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	return members[side[0]].HasQuorum(ctx, side, nil)
}

// withoutRank0 runs a test on a group that has left rank 0 out, and has not told it.
func withoutRank0(t *testing.T, size int, test func(t *testing.T, members []*Member)) {
	withoutClock(t, size, func(t *testing.T, members []*Member) {
		must(t, regroup(t.Context(), members, RecoveryOptions{Skip: []int{0}}, []int{1, 2, 3, 4, 5}[:size-1]...)...)
		test(t, members)
	})
}

// Both sides reach rank 0, which is the most that either can hope for.
func TestOneSideHasAQuorumAfterARecovery(t *testing.T) {
	for size := 3; size <= 6; size++ {
		for split := 1; split < 1<<(size-1)-1; split++ {
			var sides [2][]int
			for rank := 1; rank < size; rank++ {
				sides[split>>(rank-1)&1] = append(sides[split>>(rank-1)&1], rank)
			}
			withoutRank0(t, size, func(t *testing.T, members []*Member) {
				for i, side := range sides {
					lead := len(side) - len(sides[1-i])
					if want := lead > 0 || lead == 0 && side[0] == 1; hasQuorum(t, members, side...) != want {
						t.Errorf("of the sides %v, %v should give %t", sides, side, want)
					}
				}
			})
		}
	}
}

func TestALostRankThatIsTakenBackCountsAgain(t *testing.T) {
	withoutRank0(t, 3, func(t *testing.T, members []*Member) {
		if !hasQuorum(t, members, 1) {
			t.Fatal("rank 0 has not resigned")
		}
		must(t, regroup(t.Context(), members, RecoveryOptions{Ranks: []int{0, 2}}, 0, 2)...)
		if hasQuorum(t, members, 1) {
			t.Error("rank 1 goes on beside the ranks 0 and 2")
		}
	})
}

func TestAnEvictedRankCountsUntilItKnows(t *testing.T) {
	withoutClock(t, 2, func(t *testing.T, members []*Member) {
		members[0].gossip = newGossipState(2, 1, nil)
		if members[1].Evict(0, []byte("late")); hasQuorum(t, members, 1) || !hasQuorum(t, members, 0) {
			t.Error("rank 0 has lost its vote to an eviction of which it has not heard")
		}
		if members[0].Evict(0, []byte("late")); !hasQuorum(t, members, 1) {
			t.Error("rank 0 has kept its vote")
		}
	})
}
