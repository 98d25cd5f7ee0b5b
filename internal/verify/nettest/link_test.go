package nettest

import (
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/faulty"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// meter counts the bytes that each rail of an endpoint accepts.
type meter struct {
	transport.Endpoint
	rails [transport.MaxRails]atomic.Int64
}

func (m *meter) Write(w transport.Write) error {
	err := m.Endpoint.Write(w)
	if err == nil {
		m.rails[w.Rail].Add(w.Bytes)
	}
	return err
}

// metered puts a meter on each rank of a group.
func metered(s *engine.Settings, ranks int) []meter {
	meters := make([]meter, ranks)
	s.WrapEndpoint = func(rank int, inner transport.Endpoint) transport.Endpoint {
		meters[rank].Endpoint = inner
		return &meters[rank]
	}
	return meters
}

// testTwoRails checks the results on unequal nodes, that both rails carry a fair
// share, and that the group still works after the bare transport has been timed.
func testTwoRails(t *testing.T, s engine.Settings, transportName string) {
	s.Rails = 2
	meters := metered(&s, 3)
	groups := joinLocal(t, s, 2, 1)
	exerciseAll(t, groups)
	must(t, each(groups, func(g *engine.Group) error {
		elapsed, err := g.BareTime(t.Context(), 3<<20+5)
		if err == nil && elapsed <= 0 {
			err = fmt.Errorf("the bare transport took %v", elapsed)
		}
		return err
	}))
	for rank, g := range groups {
		a, b := meters[rank].rails[0].Load(), meters[rank].rails[1].Load()
		if g.Transport() != transportName || g.NetworkBytes() != a+b || min(a, b) <= (a+b)/10 {
			t.Errorf("rank %d reports %d bytes over %q, and its rails took %d and %d", rank, g.NetworkBytes(), g.Transport(), a, b)
		}
	}
	exerciseAll(t, groups)
}

func TestTwoRailsOfTCP(t *testing.T) { testTwoRails(t, engine.Settings{}, "tcp") }

func TestRoundsWrapOnABadNetwork(t *testing.T) {
	exerciseAll(t, joinLocal(t, engine.Settings{
		Rails: 3, FirstRound: math.MaxUint32 - 5,
		WrapEndpoint: func(rank int, inner transport.Endpoint) transport.Endpoint {
			return faulty.Wrap(inner, uint64(rank), transporttest.LosslessFaults())
		},
	}, 3, 1, 2))
}

func TestOneNodeHasNoNetwork(t *testing.T) {
	g := joinLocal(t, engine.Settings{}, 1)[0]
	if _, err := g.BareTime(t.Context(), 1); err == nil || g.Transport() != "" || g.NetworkBytes() != 0 {
		t.Errorf("the transport is %q with %d bytes, and timing it gave the error %v", g.Transport(), g.NetworkBytes(), err)
	}
}

func TestRanksMustTimeTheSameBytes(t *testing.T) {
	groups := joinLocal(t, engine.Settings{}, 1, 1)
	for rank, err := range each(groups, func(g *engine.Group) error {
		_, err := g.BareTime(t.Context(), int64(100+g.Rank()))
		return err
	}) {
		if err == nil || !strings.Contains(err.Error(), "101 on rank 1") {
			t.Errorf("rank %d got %v", rank, err)
		}
	}
	exerciseAll(t, groups)
}

func TestALinkThatDropsEverythingEndsByTheDeadline(t *testing.T) {
	testenv.From(t, testenv.Full)
	const timeout = 2 * time.Second
	var lossy *faulty.Endpoint
	groups := joinLocal(t, engine.Settings{
		Timeout: timeout,
		WrapEndpoint: func(rank int, inner transport.Endpoint) transport.Endpoint {
			if rank != 1 {
				return inner
			}
			lossy = faulty.Wrap(inner, 1, faulty.Faults{})
			return lossy
		},
	}, 2, 2)
	run := func(g *engine.Group) error { return layer{seed: 1, tokens: 8, hidden: 64}.run(t.Context(), g) }
	must(t, each(groups, run))
	lossy.Set(faulty.Faults{Cut: []faulty.Link{{Peer: 3, Rail: faulty.Any}}})

	start := time.Now()
	errs := each(groups, run)
	if elapsed := time.Since(start); elapsed < timeout {
		t.Errorf("the calls ended after %v, with a deadline of %v", elapsed, timeout)
	}
	for rank, err := range errs {
		var failure *engine.Error
		if !errors.As(err, &failure) || !errors.Is(err, engine.ErrBroken) || len(failure.Ranks) == 0 {
			t.Fatalf("rank %d got %v", rank, err)
		}
		if !slices.Equal(failure.Ranks, []int{1, 3}) || !strings.Contains(err.Error(), "the link from rank 1 (") {
			t.Errorf("rank %d blames the ranks %v: %v", rank, failure.Ranks, err)
		}
	}
}

// unplugged is an endpoint whose writes fail.
type unplugged struct{ transport.Endpoint }

func (unplugged) Write(w transport.Write) error {
	return fmt.Errorf("rail %d to rank %d: no carrier", w.Rail, w.Peer)
}

func TestATimeoutTellsOfAFailedLink(t *testing.T) {
	t.Parallel()
	groups := joinLocal(t, engine.Settings{
		Timeout:      2 * time.Second,
		WrapEndpoint: func(_ int, inner transport.Endpoint) transport.Endpoint { return unplugged{inner} },
	}, 1, 1)
	for rank, err := range each(groups, func(g *engine.Group) error { return exercise(t.Context(), g) }) {
		if want := fmt.Sprintf("rail 0 to rank %d: no carrier", 1-rank); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("rank %d got %v, which lacks %q", rank, err, want)
		}
	}
}

// A rank that has its results may close at once, while its own last message is
// still held up.
func TestCloseSendsTheLastMessage(t *testing.T) {
	groups := joinLocal(t, engine.Settings{
		WrapEndpoint: func(rank int, inner transport.Endpoint) transport.Endpoint {
			return faulty.Wrap(inner, 1, faulty.Faults{StallChance: float64(1 - rank), Stall: 50 * time.Millisecond})
		},
	}, 1, 1)
	must(t, each(groups, func(g *engine.Group) error {
		return errors.Join(layer{seed: 1, tokens: 64, hidden: 4096}.run(t.Context(), g), g.Close())
	}))
}

func sockets(t *testing.T) int {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		t.Fatal(err)
	}
	n := 0
	for _, entry := range entries {
		if target, _ := os.Readlink("/proc/self/fd/" + entry.Name()); strings.HasPrefix(target, "socket:") {
			n++
		}
	}
	return n
}

func TestConnectionsGrowWithNodesPlusNodeSize(t *testing.T) {
	for _, c := range []struct {
		nodeSizes []int
		// most is the links of the rank that has most, and all those of all ranks.
		most, all int
	}{
		{[]int{8, 8}, 1, 16},
		{[]int{4, 4, 4, 4, 4, 4}, 5, 120},
		{[]int{8, 1}, 8, 16},
		{[]int{6, 6, 2}, 6, 36},
	} {
		t.Run(fmt.Sprint(c.nodeSizes), func(t *testing.T) {
			s := engine.Settings{Heap: 1, RaiseHeap: true}
			meters, before := metered(&s, 24), 0
			if runtime.GOOS == "linux" {
				before = sockets(t)
			}
			groups := joinLocal(t, s, c.nodeSizes...)
			must(t, each(groups, func(g *engine.Group) error { return layer{seed: 1, tokens: 8, hidden: 64}.run(t.Context(), g) }))
			most, all := 0, 0
			for rank := range groups {
				links := 0
				for peer := range groups {
					links += len(meters[rank].Rails(peer))
				}
				most, all = max(most, links), all+links
			}
			if most != c.most || all != c.all {
				t.Errorf("a rank has up to %d links and all have %d, not %d and %d", most, all, c.most, c.all)
			}
			// A link has a socket for each direction, and ranks of one process need
			// none for the control plane.
			if runtime.GOOS == "linux" && sockets(t)-before != 2*c.all {
				t.Errorf("the group has %d sockets for %d links", sockets(t)-before, c.all)
			}
		})
	}
}
