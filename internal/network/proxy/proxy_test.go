package proxy

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/choose"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/affinity"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var allModes = map[string]Mode{"notified": Notified, "inline": Inline, "polling": Polling, "spinning": Spinning}

// connect links ranks over TCP.
func connect(t testing.TB, ranks []*rank) []transport.Endpoint { return connectRails(t, ranks, 1) }

func connectRails(t testing.TB, ranks []*rank, rails int) []transport.Endpoint {
	t.Helper()
	jobs, endpoints := transporttest.Jobs(len(ranks)), make([]transport.Endpoint, len(ranks))
	transporttest.Must(t, transporttest.Each(len(ranks), func(i int) error {
		jobs[i].Rails = rails
		choice, err := choose.Transport(t.Context(), jobs[i], choose.TCP, nil)
		if err == nil {
			endpoints[i], err = choice.Connect(t.Context(), ranks[i].Topology.Linked(i), ranks[i].regions[:])
		}
		return err
	}))
	t.Cleanup(func() {
		transporttest.Must(t, transporttest.Each(len(ranks), func(i int) error { return endpoints[i].Close() }))
	})
	return endpoints
}

// start returns a proxy that runs until the test ends.
func start(t testing.TB, r *rank, endpoint transport.Endpoint, mode Mode) *Proxy {
	t.Helper()
	p, err := Start(r.Config, endpoint, mode)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = p.Pause(t.Context()) })
	return p
}

// ringFor rings as the kind of device that the proxy expects.
func (r *rank) ringFor(p *Proxy, n layout.Round, afterNode bool) {
	switch r.ring(n, afterNode); p.mode {
	case Notified:
		p.Ring()
	case Inline:
		p.Ring()
		p.Release()
	default:
	}
}

func (r *rank) await(t testing.TB, n layout.Round) {
	for start := time.Now(); !r.arrived(0, n); time.Sleep(20 * time.Microsecond) {
		if time.Since(start) > time.Minute {
			t.Fatalf("round %d did not reach rank %d", n, r.Group.Rank)
		}
	}
}

func TestRoundsAllocateNothing(t *testing.T) {
	for name, mode := range allModes {
		t.Run(name, func(t *testing.T) {
			ranks := newRanks(t, 0, 2<<20, 0, 1)
			endpoints := connectRails(t, ranks, 1+int(mode)%2)
			proxies := []*Proxy{start(t, ranks[0], endpoints[0], mode), start(t, ranks[1], endpoints[1], mode)}
			var n layout.Round
			allocations := testing.AllocsPerRun(20, func() {
				for i, r := range ranks {
					r.address(n, int64(n%3)<<20)
					r.ringFor(proxies[i], n, n%2 == 0)
					r.postHeader(r.Group.Rank, n)
				}
				ranks[0].await(t, n)
				ranks[1].await(t, n)
				n++
			})
			if allocations != 0 {
				t.Errorf("a round allocates %v times", allocations)
			}
		})
	}
}

// Each rank mixes rounds that it drives to their end with rounds that it leaves to the
// goroutine, and takes back from it. A message is more than a socket holds.
func TestARankAndItsGoroutineTakeTurns(t *testing.T) {
	const bytes = 8 << 20
	ranks := newRanks(t, 0, 2*bytes, 0, 1)
	endpoints := connect(t, ranks)
	ranks[0].Alone = true
	proxies := []*Proxy{start(t, ranks[0], endpoints[0], Inline), start(t, ranks[1], endpoints[1], Inline)}
	transporttest.Must(t, transporttest.Each(2, func(i int) error {
		r, p, random := ranks[i], proxies[i], rand.New(rand.NewPCG(uint64(i), 0))
		defer p.Release()
		for n := range layout.Round(200) {
			r.address(n, bytes>>random.IntN(23))
			r.descriptor(0, n).Runs[0].To += bytes
			r.ring(n, false)
			if p.Ring(); random.IntN(2) == 0 {
				p.Release()
			}
			for start, carries := time.Now(), random.IntN(2) == 0; !r.arrived(0, n); {
				if time.Since(start) > time.Minute {
					return fmt.Errorf("round %d did not arrive", n)
				} else if !carries || !p.Progress(layout.ScopeAll, n, time.Since(start), time.Millisecond) {
					p.Release()
					time.Sleep(20 * time.Microsecond)
				}
			}
		}
		return nil
	}))
}

func TestLateMailboxOfTheNodeIsNoticed(t *testing.T) {
	for name, mode := range allModes {
		t.Run(name, func(t *testing.T) {
			ranks := newRanks(t, 0, 4096, 0, 1)
			endpoints := connect(t, ranks)
			p := start(t, ranks[0], endpoints[0], mode)
			start(t, ranks[1], endpoints[1], Notified)
			// The second round is held while the first has yet to be answered.
			for n := range layout.Round(2) {
				before := p.Bytes()
				ranks[0].ringFor(p, n, true)
				if time.Sleep(20 * time.Millisecond); p.Bytes() != before {
					t.Fatalf("round %d did not wait", n)
				}
				ranks[0].postHeader(0, n)
				ranks[1].await(t, n)
			}
		})
	}
}

func TestCloseSendsWhatHasBeenRung(t *testing.T) {
	const bytes = 32 << 20
	ranks := newRanks(t, 0, bytes, 0, 1)
	endpoints := connect(t, ranks)
	leaving, staying := start(t, ranks[0], endpoints[0], Notified), start(t, ranks[1], endpoints[1], Notified)
	ranks[0].memory[WireRegion][bytes-1] = 7
	ranks[0].address(0, bytes)
	ranks[0].ring(0, false)
	if err := leaving.Close(t.Context()); err != nil {
		t.Fatal(err)
	}
	ranks[1].await(t, 0)
	ranks[1].ring(0, false)
	if err := errors.Join(staying.Close(t.Context()), staying.Failure()); err != nil || ranks[1].memory[WireRegion][bytes-1] != 7 {
		t.Errorf("the last byte is %d, and the error is %v", ranks[1].memory[WireRegion][bytes-1], err)
	}
}

// Close would wait for ever here, if it waited for the frozen peer at all.
func TestCloseDoesNotWaitInVain(t *testing.T) {
	for name, hint := range map[string]func(*layout.ControlBlock) *uint32{
		"the peer is gone":  func(b *layout.ControlBlock) *uint32 { return &b.Gone[0] },
		"a wait has failed": func(b *layout.ControlBlock) *uint32 { return &b.Failed },
	} {
		for _, mode := range allModes {
			ranks := newRanks(t, 0, 256<<20, 0, 1)
			p := start(t, ranks[0], connectRails(t, ranks, 2)[0], mode)
			ranks[0].address(0, 256<<20)
			ranks[0].ringFor(p, 0, false)
			atomic.StoreUint32(hint(ranks[0].Group.ControlBlock.At(0)), 1<<1)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			if err := errors.Join(p.Close(ctx), ctx.Err()); err != nil {
				t.Errorf("when %s: %v", name, err)
			}
			cancel()
		}
	}
}

func TestPauseEndsWithItsContext(t *testing.T) {
	for name, afterNode := range map[string]bool{"the peer is frozen": false, "the node never posts": true} {
		t.Run(name, func(t *testing.T) {
			ranks := newRanks(t, 0, 256<<20, 0, 1)
			p := start(t, ranks[0], connect(t, ranks)[0], Notified)
			ranks[0].address(0, 256<<20)
			ranks[0].ringFor(p, 0, afterNode)
			ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
			defer cancel()
			if err := p.Pause(ctx); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("the error is %v", err)
			}
		})
	}
}

func TestRingEndsASpinningProxysSleep(t *testing.T) {
	ranks := newRanks(t, 0, 4096, 0, 1)
	p := start(t, ranks[0], connect(t, ranks)[0], Spinning)
	if err := p.Pause(t.Context()); err != nil {
		t.Fatal(err)
	}
	if p.sleeper.sleep(0); p.sleeper.sleep(time.Microsecond) {
		t.Error("a sleep was ended without a Ring")
	}
	if p.Ring(); !p.sleeper.sleep(time.Second) {
		t.Error("a Ring before the sleep did not end it")
	}
	time.AfterFunc(time.Millisecond, p.Ring)
	for start := time.Now(); !p.sleeper.sleep(time.Second); {
		if time.Since(start) > time.Minute {
			t.Fatal("a Ring during the sleep did not end it")
		}
	}
}

// coreSpy notes the cores on which an endpoint is first polled.
type coreSpy struct {
	transport.Endpoint
	cores chan []int
}

func (s coreSpy) Poll(events []transport.Event) int {
	select {
	case s.cores <- affinity.Allowed():
	default:
	}
	return s.Endpoint.Poll(events)
}

func TestASpinningProxyKeepsToItsCores(t *testing.T) {
	all := affinity.Allowed()
	if len(all) < 2 {
		t.Skip("binding needs two cores on Linux")
	}
	ranks := newRanks(t, 0, 4096, 0, 1)
	ranks[0].Cores = all[1:]
	spy := coreSpy{connect(t, ranks)[0], make(chan []int, 1)}
	start(t, ranks[0], spy, Spinning)
	if got := <-spy.cores; !slices.Equal(got, all[1:]) {
		t.Errorf("the proxy may run on the cores %v, not %v", got, all[1:])
	}
}
