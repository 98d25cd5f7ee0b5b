package stalltest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/device/cuda/emulator"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/faulty"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// spec describes a group.
type spec struct {
	Device  string
	Nodes   []int
	Split   bool
	Timeout time.Duration
	First   layout.Round
	// Meshed has goroutines join as processes do, so that they have heartbeats.
	Meshed bool
	// Idle has a process rest for that long after its first layer, and then end.
	Idle time.Duration
	// Shrink has a process report its masks, and leave a trace in Traces with each.
	Shrink          bool
	Traces, Metrics string
	// Transport is tcp unless it is set.
	Transport string
}

func (s spec) settings() engine.Settings {
	settings := engine.Settings{
		Device: s.Device, NodeSizes: s.Nodes, Transport: cmp.Or(s.Transport, "tcp"), Heap: 1, RaiseHeap: true, SMs: 1,
		Timeout: s.Timeout, FirstRound: s.First, Shrink: s.Shrink, Metrics: s.Metrics, Getenv: func(string) string { return "" },
	}
	for _, size := range s.Nodes {
		settings.Size += size
	}
	if s.Device == device.CUDA {
		settings.GPU = new(0)
	}
	return settings
}

// localGroup is a group of goroutines that has run one layer.
type localGroup struct {
	ranks []*rank
	links []*faulty.Endpoint
	log   sharedLog
	// linking, if set, is called when a rank has made its links.
	linking func(rank int)
}

func join(t *testing.T, s spec) *localGroup {
	settings := s.settings()
	m := &localGroup{links: make([]*faulty.Endpoint, settings.Size)}
	settings.Log = m.log.logger()
	settings.WrapEndpoint = func(rank int, inner transport.Endpoint) transport.Endpoint {
		if m.linking != nil {
			m.linking(rank)
		}
		m.links[rank] = faulty.Wrap(inner, uint64(rank), faulty.Faults{})
		return m.links[rank]
	}
	groups := connect(t, settings, s.Meshed)
	t.Cleanup(func() { must(t, each(groups, (*engine.Group).Close)...) })
	for _, g := range groups {
		r, err := newRank(g, s)
		must(t, err)
		m.ranks = append(m.ranks, r)
	}
	must(t, each(m.ranks, func(r *rank) error { return r.layer(t.Context()) })...)
	return m
}

func connect(t *testing.T, settings engine.Settings, meshed bool) []*engine.Group {
	if !meshed {
		groups, err := engine.JoinLocal(t.Context(), settings)
		must(t, err)
		return groups
	}
	members, err := cluster.Local(t.Context(), cluster.Config{Size: settings.Size})
	must(t, err)
	groups := make([]*engine.Group, settings.Size)
	must(t, each(members, func(m *cluster.Member) (err error) {
		own := settings
		own.Rank, own.AllGather = m.Rank(), m.AllGather
		groups[own.Rank], err = engine.Join(t.Context(), own)
		return err
	})...)
	must(t, each(members, (*cluster.Member).Close)...)
	return groups
}

// stall runs f on the ranks, and checks that it does not end before the deadline.
func stall(t *testing.T, s spec, ranks []*rank, f func(*rank, context.Context) error) []outcome {
	t.Helper()
	start := time.Now()
	outcomes := each(ranks, func(r *rank) outcome { return outcomeOf(f(r, t.Context())) })
	if took := time.Since(start); took < s.Timeout {
		t.Errorf("the calls ended after %v, with a deadline of %v: %+v", took, s.Timeout, outcomes[0])
	}
	return outcomes
}

func absentRank(culprit int) func(*testing.T, spec) {
	return func(t *testing.T, s spec) {
		m := join(t, s)
		must(t, each(m.ranks, func(r *rank) error { return r.dispatch(t.Context()) })...)
		outcomes := stall(t, s, without(m.ranks, culprit), (*rank).combine)
		// The others have sent their part, so the culprit's combine may succeed if it ends
		// before the diagnosis arrives. Its next call then fails.
		err := m.ranks[culprit].combine(t.Context())
		if err == nil {
			err = m.ranks[culprit].dispatch(t.Context())
		}
		outcomes = append(outcomes, outcomeOf(err))
		if o := wantSame(t, outcomes, diagnosis.CauseAbsent, culprit); o.Round != uint32(s.First+3) || o.Step != "combine" {
			t.Errorf("the fault is placed in the wrong round: %+v", o)
		}
		wantOneWarning(t, m.log.warnings(), culprit)
	}
}

func lateRank(t *testing.T, s spec) {
	const culprit = 1
	s.Timeout *= 2
	m := join(t, s)
	must(t, each(m.ranks, func(r *rank) error {
		err := r.dispatch(t.Context())
		for start := time.Now(); r.Rank() == culprit && len(m.log.warnings()) == 0 && time.Since(start) < s.Timeout; {
			time.Sleep(10 * time.Millisecond)
		}
		if r.Rank() == culprit {
			// That is long enough for a second warning, if there were one.
			time.Sleep(s.Timeout / 3)
		}
		return errors.Join(err, r.combine(t.Context()), r.layer(t.Context()))
	})...)
	wantOneWarning(t, m.log.warnings(), culprit)
}

// cutLink leaves the sender's node to be stuck a round after the receiver's.
func cutLink(from, to int) func(*testing.T, spec) {
	return func(t *testing.T, s spec) {
		m := join(t, s)
		m.links[from].Set(faulty.Faults{Cut: []faulty.Link{{Peer: to, Rail: faulty.Any}}})
		if o := wantSame(t, stall(t, s, m.ranks, (*rank).untilFailure), diagnosis.CauseLink, from, to); o.Round != uint32(s.First+2) {
			t.Errorf("the fault is placed in the wrong round: %+v", o)
		}
		wantOneWarning(t, m.log.warnings(), from, to)
	}
}

func cutLinkOfARankThatLeaves(t *testing.T, s spec) {
	m := join(t, s)
	m.links[0].Set(faulty.Faults{Cut: []faulty.Link{{Peer: 2, Rail: faulty.Any}}})
	outcomes := each(m.ranks, func(r *rank) outcome {
		defer r.Close()
		return outcomeOf(r.dispatch(t.Context()))
	})
	wantSame(t, outcomes[2:], diagnosis.CauseLink, 0, 2)
}

// differentCall has rank 0 allocate while the others dispatch. Whichever starts
// first meets its deadline first.
func differentCall(allocatorFirst bool) func(*testing.T, spec) {
	return func(t *testing.T, s spec) {
		m := join(t, s)
		wantSame(t, stall(t, s, m.ranks, func(r *rank, ctx context.Context) error {
			if (r.Rank() == 0) != allocatorFirst {
				time.Sleep(s.Timeout / 3)
			}
			if r.Rank() != 0 {
				return r.dispatch(ctx)
			}
			_, err := r.AllocShared(ctx, 64)
			return err
		}), diagnosis.CauseMismatch, 0)
	}
}

func rankThatGivesUp(t *testing.T, s spec) {
	s.Timeout = time.Minute
	m := join(t, s)
	must(t, each(m.ranks, func(r *rank) error { return r.dispatch(t.Context()) })...)
	outcomes := each(m.ranks[:3], func(r *rank) outcome {
		if r.Rank() != 0 {
			return outcomeOf(r.combine(t.Context()))
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		return outcomeOf(r.combine(ctx))
	})
	for rank, o := range outcomes {
		if want := []int{3, 0, 0}[rank]; o.Cause != diagnosis.CauseCancelled || len(o.Ranks) != 1 || o.Ranks[0] != want || !strings.Contains(o.Message, "gave up on rank 3 (") {
			t.Errorf("rank %d got %+v", rank, o)
		}
		wantNames(t, o.Message, 0, 3)
	}
}

type scenario struct {
	name  string
	nodes []int
	split bool
	play  func(*testing.T, spec)
}

func TestOnTheCPU(t *testing.T) {
	t.Parallel()
	all := together{T: t}
	defer all.running.Wait()
	for i, c := range []scenario{
		{"absent rank 0", []int{4}, false, absentRank(0)},
		{"absent behind relays", []int{3, 3}, false, absentRank(4)},
		{"absent behind relays that forward", []int{3, 2, 1}, true, absentRank(0)},
		{"late", []int{2, 2}, false, lateRank},
		{"cut link", []int{2, 2, 2}, false, cutLink(0, 4)},
		{"cut link from a relay", []int{3, 1}, true, cutLink(3, 2)},
		{"cut link of a rank that leaves", []int{2, 2}, false, cutLinkOfARankThatLeaves},
		{"different call", []int{2, 2}, false, differentCall(false)},
		{"different call that expires first", []int{3}, false, differentCall(true)},
		{"giving up", []int{2, 2}, false, rankThatGivesUp},
	} {
		// Rounds wrap just before, at or after the one that stalls.
		s := spec{Device: device.CPU, Nodes: c.nodes, Split: c.split, Timeout: 3 * time.Second, First: math.MaxUint32 - layout.Round(i%5)}
		all.run(c.name, func(t *testing.T) { c.play(t, s) })
	}
}

func TestWatchingASoundGroupAllocatesNothing(t *testing.T) {
	testenv.From(t, testenv.Full)
	join(t, spec{Device: device.CPU, Nodes: []int{2}, Timeout: 3 * time.Second, Meshed: true})
	// In each second, both ranks send a heartbeat and look at their control blocks. The
	// runtime allocates for itself now and then, so one second without will do.
	var counts []float64
	for len(counts) < 8 {
		if counts = append(counts, testing.AllocsPerRun(1, func() { time.Sleep(time.Second) })); counts[len(counts)-1] == 0 {
			return
		}
	}
	t.Errorf("the allocations in a second were %v", counts)
}

// gpu makes sure of a CUDA driver: the machine's, or else the emulator.
var gpu = sync.OnceValue(func() error {
	if _, err := os.Stat("/dev/nvidiactl"); err != nil {
		library, err := emulator.Build()
		if err != nil {
			return err
		}
		if err := emulator.Install(library); err != nil {
			return err
		}
	}
	return cuda.Load(true)
})

func needGPU(t *testing.T) {
	err := gpu()
	testenv.Need(t, err == nil, fmt.Sprint("neither a GPU nor its emulator: ", err))
}

func TestOnTheGPU(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	needGPU(t)
	scenarios := []scenario{
		{"absent, with the mailboxes on the device", []int{2}, false, absentRank(0)},
		{"cut link", []int{1, 1}, false, cutLink(1, 0)},
	}
	if testenv.ByTier(t, false, false, true) {
		scenarios = append(scenarios,
			scenario{"absent behind relays", []int{2, 2}, false, absentRank(3)},
			scenario{"absent behind relays that forward", []int{2, 2}, true, absentRank(0)},
			scenario{"late", []int{3}, false, lateRank},
			scenario{"giving up", []int{2, 2}, false, rankThatGivesUp})
	}
	for _, c := range scenarios {
		t.Run(c.name, func(t *testing.T) {
			c.play(t, spec{Device: device.CUDA, Nodes: c.nodes, Split: c.split, Timeout: 3 * time.Second})
		})
	}
}

func TestManyRanksOnFewCores(t *testing.T) {
	testenv.From(t, testenv.Long)
	s := spec{Device: device.CPU, Timeout: 30 * time.Second, Meshed: true}
	for range 10 {
		s.Nodes = append(s.Nodes, 16)
	}
	absentRank(77)(t, s)
}

// BenchmarkIdle reports the processor time that an idle rank uses in a second, for
// its heartbeats and its looks at the control block. It is alone in its process.
func BenchmarkIdle(b *testing.B) {
	var sum time.Duration
	for b.Loop() {
		for _, c := range launch(b, spec{Device: device.CPU, Nodes: []int{2}, Idle: 10 * time.Second}, new(sharedLog)) {
			sum += c.next().Used
		}
	}
	b.ReportMetric(float64(sum.Microseconds())/float64(2*10*b.N), "cpu-µs/s")
}
