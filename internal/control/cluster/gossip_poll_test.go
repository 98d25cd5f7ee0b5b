package cluster

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

// eventually waits until every member finds that ok holds.
func eventually(t *testing.T, group []*Member, what string, ok func(*Member) bool) {
	t.Helper()
	for _, m := range group {
		for start := time.Now(); !ok(m); time.Sleep(time.Millisecond) {
			if time.Since(start) > testTimeout {
				t.Fatalf("rank %d never found %s", m.Rank(), what)
			}
		}
	}
}

// freeze keeps members from passing anything on, as if their processes had stopped.
func freeze(group []*Member, ranks ...int) (running []*Member, thaw func()) {
	for _, rank := range ranks {
		group[rank].mesh.mu.Lock()
	}
	running = slices.DeleteFunc(slices.Clone(group), func(m *Member) bool { return slices.Contains(ranks, m.Rank()) })
	return running, func() {
		for _, rank := range ranks {
			group[rank].mesh.mu.Unlock()
		}
	}
}

func TestTheLatestAnswerAndTheFirstNoticeAreKept(t *testing.T) {
	eachKind(t, Config{Size: 6}, func(t *testing.T, group []*Member) {
		_, changed := group[0].LatestPoll()
		group[5].Answer(1, []byte("first"))
		group[5].Answer(1, []byte("second"))
		if !group[5].Announce(7, 2, []byte("kept")) || group[5].Announce(7, 2, []byte("equal")) || group[5].Announce(7, 1, nil) {
			t.Error("only the first notice with the highest number is kept")
		}
		<-changed
		eventually(t, group, "the answer and the notice", func(m *Member) bool {
			poll, _ := m.LatestPoll()
			a := m.Peer(5)
			number, body := m.Notice(7)
			other, _ := m.Notice(0)
			return poll == 1 && a.Poll == 1 && string(a.Answer) == "second" && number == 2 && string(body) == "kept" && other == 0
		})
	})
}

func TestAStatusPollGetsPastFrozenRanks(t *testing.T) {
	// No heartbeat falls due, so only the status poll can repair the ring.
	group := mustJoin(t, configs(t, Config{Size: 16, HeartbeatInterval: time.Hour}))
	running, thaw := freeze(group, 0, 1, 2, 3, 4, 7, 10, 11, 12)
	defer thaw()
	running[0].Answer(1, []byte(fmt.Sprint(running[0].Rank())))
	eventually(t, running, "all answers", func(m *Member) bool {
		for _, other := range running {
			if poll, _ := other.LatestPoll(); other.Peer(other.Rank()).Poll < poll {
				other.Answer(poll, []byte(fmt.Sprint(other.Rank())))
			}
		}
		return !slices.ContainsFunc(running, func(other *Member) bool {
			return string(m.Peer(other.Rank()).Answer) != fmt.Sprint(other.Rank())
		})
	})
}

func TestAFrozenRankIsSilentUntilItWakes(t *testing.T) {
	group := mustJoin(t, configs(t, Config{Size: 8, HeartbeatInterval: 30 * time.Millisecond}))
	silent := func(want ...int) func(*Member) bool {
		return func(m *Member) bool {
			for rank := range m.Size() {
				if p := m.Peer(rank).Presence; (p == Silent) != slices.Contains(want, rank) || p > Silent {
					return false
				}
			}
			return true
		}
	}
	for _, frozen := range [][]int{{0, 1, 2, 6}, {1}} {
		func() {
			running, thaw := freeze(group, frozen...)
			defer thaw()
			eventually(t, running, fmt.Sprint("the silence of ", frozen), silent(frozen...))
		}()
		eventually(t, group, "all ranks running", silent())
		must(t, together(group, barrier)...)
	}
}
