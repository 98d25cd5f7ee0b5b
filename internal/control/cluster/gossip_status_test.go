package cluster

import (
	"math/rand/v2"
	"runtime/debug"
	"syscall"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

func TestEveryCloseIsHeardInAnyOrder(t *testing.T) {
	for _, order := range [][]int{{0, 1, 2, 3, 4, 5, 6}, {6, 5, 4, 3, 2, 1, 0}, {1, 0, 4, 2, 6, 3, 5}} {
		eachKind(t, Config{Size: len(order)}, func(t *testing.T, group []*Member) {
			gone := column(group, watchGone)
			for i, rank := range order {
				must(t, group[rank].Close(), group[rank].Close())
				for _, other := range order[i+1:] {
					wantGone(t, gone[other], departure{rank, true})
				}
			}
		})
	}
}

func TestLateWatcherHearsEarlierDepartures(t *testing.T) {
	eachKind(t, Config{Size: 2}, func(t *testing.T, group []*Member) {
		must(t, group[0].Close())
		wantGone(t, watchGone(group[1]), departure{0, true})
	})
}

// When most ranks close at once, some have only neighbours that are closing too.
func TestRanksThatCloseTogetherAreNotTakenForDead(t *testing.T) {
	const size = 24
	for seed := range testenv.ByTier[uint64](t, 3, 10, 10) {
		group := mustJoin(t, configs(t, Config{Size: size}))
		rand.New(rand.NewPCG(seed, 0)).Shuffle(size, func(i, j int) { group[i], group[j] = group[j], group[i] })
		staying, leaving := group[:1+seed%3], group[1+seed%3:]
		gone := column(staying, watchGone)
		must(t, together(leaving, (*Member).Close)...)
		for _, g := range gone {
			wantGone(t, g, column(leaving, func(m *Member) departure { return departure{m.Rank(), true} })...)
		}
		// Those that stay have found each other again.
		must(t, staying[0].Close())
		for _, g := range gone[1:] {
			wantGone(t, g, departure{staying[0].Rank(), true})
		}
	}
}

func TestConnectionsAreFewAndAllReleased(t *testing.T) {
	const size = 40
	// A finalizer would close a leaked descriptor and hide it.
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	cfgs := configs(t, Config{Size: size, RanksPerNode: 4})
	before := openDescriptors(t)
	group := mustJoin(t, cfgs)
	must(t, together(group, func(m *Member) error {
		_, err := shareSegments(t.Context(), m)
		return err
	})...)
	for _, m := range group {
		m.mesh.mu.Lock()
		if n := len(m.mesh.links); n > fanOut+3 {
			t.Errorf("rank %d has %d links", m.Rank(), n)
		}
		m.mesh.mu.Unlock()
	}
	must(t, together(group, (*Member).Close)...)
	if after := openDescriptors(t); after != before {
		t.Errorf("descriptors went from %d to %d", before, after)
	}
}

func TestFinishedCollectivesAreForgotten(t *testing.T) {
	eachKind(t, Config{Size: 3}, func(t *testing.T, group []*Member) {
		for range 20 {
			must(t, together(group, barrier)...)
		}
		for _, m := range group {
			m.gossip.mu.Lock()
			if n := len(m.gossip.collectives); n != 0 {
				t.Errorf("rank %d keeps %d collectives", m.Rank(), n)
			}
			m.gossip.mu.Unlock()
		}
	})
}

// BenchmarkIdle reports the processor time that 32 idle members use per second.
func BenchmarkIdle(b *testing.B) {
	for _, m := range mustJoin(b, configs(b, Config{Size: 32})) {
		watchGone(m)
	}
	used := func() time.Duration {
		var r syscall.Rusage
		must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &r))
		return time.Duration(r.Utime.Nano() + r.Stime.Nano())
	}
	before := used()
	for b.Loop() {
		time.Sleep(time.Second)
	}
	b.ReportMetric(float64((used()-before).Microseconds())/float64(b.N), "cpu-µs/s")
}
