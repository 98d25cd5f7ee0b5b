package conformance

import (
	"context"
	"errors"
	"os"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// The ways in which culprits fail to make a call.
const (
	absent    = "absent"
	late      = "late"
	cancelled = "cancelled"
	closed    = "closed"
	killed    = "killed"
)

// stalls has some ranks miss a call. The others must name them, and from then
// on fail every call at once.
var stalls = script("stalls", func(r *rank, j job) {
	p := r.readyPlan(j.Plans[0])
	r.roundTrip(p)
	missed, next, kind := r.newCombine(p), r.newDispatch(p, true), "(combine)"
	waited := missed.buffer("Waited", r.Size(), 1, 8)
	clear(waited.want)
	if waited.loose = true; missed.combine != nil {
		missed.combine.Waited = waited.Span
	}
	r.flush()
	r.barrier()
	if j.blames(r.Rank()) && r.stayAway(j.Fault) {
		return
	}
	if j.Fault == cancelled {
		ctx, cancel := context.WithTimeout(r.ctx, 200*time.Millisecond)
		defer cancel()
		r.ctx = ctx
	}
	err := missed.run()
	switch j.Fault {
	case late:
		r.must(err)
		r.verify(missed)
		if times := view[int64](waited); !j.blames(r.Rank()) && times[j.Culprits[0]] <= times[r.Rank()] {
			r.failf("rank %d was late, but the times spent waiting are %v", j.Culprits[0], times)
		}
		return
	case absent:
		r.expect(err, engine.ErrBroken, j.Culprits, kind, "did not arrive", "SHUNTER_TIMEOUT")
	case cancelled:
		r.expect(err, engine.ErrBroken, j.Culprits, kind, "gave up")
		r.expect(err, context.DeadlineExceeded, nil)
	case closed:
		r.expect(err, engine.ErrBroken, j.Culprits, kind, "closed the group")
	case killed:
		r.expect(err, engine.ErrBroken, j.Culprits, kind, "died")
	}
	r.verifyPoisoned(missed)
	r.expect(next.run(), engine.ErrBroken, j.Culprits)
	r.expect(r.Check(), engine.ErrBroken, j.Culprits)
})

// stayAway plays a culprit's part, and reports whether that is the end of it.
func (r *rank) stayAway(fault string) bool {
	switch fault {
	case late:
		time.Sleep(700 * time.Millisecond)
		return false
	case closed:
		r.must(r.Close())
	case killed:
		// The others have then surely left the barrier.
		time.Sleep(200 * time.Millisecond)
		self, err := os.FindProcess(os.Getpid())
		r.must(err)
		r.must(self.Kill())
		time.Sleep(time.Minute)
	}
	return true
}

// closeWhileWaiting closes rank 0 during a call that no other rank makes.
var closeWhileWaiting = script("close while waiting", func(r *rank, j job) {
	p := r.readyPlan(j.Plans[0])
	c, _ := r.roundTrip(p)
	r.barrier()
	if r.Rank() != 0 {
		return
	}
	done := make(chan error)
	time.AfterFunc(300*time.Millisecond, func() { done <- r.Close() })
	err := errors.Join(c.start(), r.Sync(r.ctx, p.queue.Stream))
	r.must(<-done)
	if !errors.Is(err, engine.ErrClosed) {
		r.expect(err, engine.ErrBroken, nil, "gave up")
	}
	r.must(r.Close())
	_, allocErr := r.Alloc(1)
	for i, err := range []error{c.start(), c.receive(), r.Check(), r.Sync(r.ctx, 0), r.Count(r.ctx, &p.plan, engine.Routing{}, p.queue), allocErr} {
		if !errors.Is(err, engine.ErrClosed) {
			r.failf("call %d after Close: wanted %q, got %v", i, engine.ErrClosed, err)
		}
	}
})

func TestFailures(t *testing.T) {
	onPaths(t, path.leads, func(t *testing.T, p path) {
		// Set-up has the same deadline, and is slow on a GPU.
		short := by(p, 2*time.Second, 5*time.Second, 3*time.Second)
		one, two := nodes(1, 4), nodes(2, 2)
		for _, test := range []struct {
			name string
			spec
			fault    string
			culprits []int
		}{
			{"late", spec{Nodes: one}, late, []int{2}},
			{"deadline", spec{Nodes: one, Timeout: short}, absent, []int{1, 3}},
			{"cancelled", spec{Nodes: one}, cancelled, []int{0, 2}},
			{"closed", spec{Nodes: one}, closed, []int{3}},
			{"killed", spec{Nodes: nodes(1, 3), Processes: true}, killed, []int{1}},
			{"2x2-cancelled", spec{Nodes: two}, cancelled, []int{3}},
			{"2x2-killed", spec{Nodes: two, Processes: true}, killed, []int{0}},
		} {
			t.Run(test.name, func(t *testing.T) {
				test.Path = p
				x := decode(test.spec)
				newTeam(t, test.spec).mustPlay(t, job{Script: stalls, Plans: []exchange{x}, Fault: test.fault, Culprits: test.culprits})
			})
		}
		for name, sizes := range map[string][]int{"signal": one, "2x2-signal": two} {
			t.Run(name, func(t *testing.T) {
				if len(sizes) > 1 {
					p.needTier(t, testenv.Full, testenv.Full)
				}
				s := spec{Path: p, Nodes: sizes, Timeout: short}
				newTeam(t, s).mustPlay(t, job{Script: missingSignal, Plans: []exchange{signalled(decode(s))}, Culprits: []int{2}})
			})
		}
		t.Run("huge-token", func(t *testing.T) {
			x := exchange{Tokens: 1, Experts: 2, TopK: 1, RowBytes: layout.MaxRowBytes, ScaleWords: 1 << 16, Hidden: 1}
			newTeam(t, spec{Path: p, Nodes: nodes(1, 2), Heap: 1}).mustPlay(t, job{Script: hugeToken, Plans: []exchange{x}})
		})
		t.Run("shutdown", func(t *testing.T) { testShutdown(t, spec{Path: p, Nodes: nodes(1, 3)}) })
		t.Run("2x2-shutdown", func(t *testing.T) { testShutdown(t, spec{Path: p, Nodes: two}) })
	})
}

// testShutdown closes a group in mid-call, with memory that nobody has freed.
func testShutdown(t *testing.T, s spec) {
	x := bulk(s)
	x.SharedOut = true
	life := func() {
		m := newTeam(t, s)
		m.mustPlay(t, job{Script: closeWhileWaiting, Plans: []exchange{x}})
		check(t, m.close())
	}
	// The first life starts what the runtime and the driver keep for good.
	life()
	goroutines, files := goleak.IgnoreCurrent(), openFiles(t)
	life()
	goleak.VerifyNone(t, goroutines)
	if now := openFiles(t); now > files {
		t.Errorf("%d descriptors were open before the group joined, and %d after it closed", files, now)
	}
}

func openFiles(t *testing.T) int {
	directory, err := os.Open("/dev/fd")
	check(t, err)
	defer directory.Close()
	names, err := directory.Readdirnames(0)
	check(t, err)
	return len(names)
}
