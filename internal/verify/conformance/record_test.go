package conformance

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/observe/trace"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// trace returns the rank's trace, which must have every round in order.
func (r *rank) trace() *trace.Trace {
	t, err := r.Trace()
	r.must(err)
	if t.Unread != "" {
		r.failf("the recorder was not read: %s", t.Unread)
	}
	for i, round := range t.Rounds {
		if round.Number != uint32(r.spec.FirstRound)+uint32(i) {
			r.failf("round %d of the trace has the number %d", i, round.Number)
		}
		for j, step := range round.Steps[1:] {
			if step.BeginNs < round.Steps[j].BeginNs {
				r.failf("the steps of round %d are out of order: %+v", round.Number, round.Steps)
			}
		}
	}
	return t
}

func (r *rank) wantSteps(round trace.Round, kind, steps string) {
	var names []string
	for _, step := range round.Steps {
		names = append(names, step.Name)
	}
	if got := strings.Join(names, " "); round.Kind != kind || got != steps {
		r.failf("round %d is a %s of %q, but should be a %s of %q", round.Number, round.Kind, got, kind, steps)
	}
}

func (r *rank) wantLoad(round trace.Round, p *livePlan) {
	if l := round.Load; l == nil || l.Experts != p.routing.Experts || l.First != p.FirstExpert(r.Rank()) || !slices.Equal(l.Rows, p.place.Counts) {
		r.failf("round %d has the load %+v, but its experts got %v", round.Number, l, p.place.Counts)
	}
}

// recorded compares the flight recorder with the calls that were made.
var recorded = script("recorded", func(r *rank, j job) {
	p := r.readyPlan(j.Plans[0])
	r.roundTrip(p)
	t := r.trace()
	if len(t.Rounds) != 3 {
		r.failf("a plan, a dispatch and a combine left %d rounds", len(t.Rounds))
	}
	r.wantSteps(t.Rounds[0], "plan", "route pack wait")
	r.wantSteps(t.Rounds[1], "dispatch", "pack wait deliver")
	if r.Topology().Nodes() == 1 {
		r.wantSteps(t.Rounds[2], "combine", "return wait sum")
	} else {
		r.wantSteps(t.Rounds[2], "combine", "return wait-node relay wait sum")
	}
	r.wantLoad(t.Rounds[1], p)
	before := int32(0)
	for source, end := range p.place.SourceEnds {
		if want := int64(end-before) * int64(p.RowBytes); t.Received[source] != want {
			r.failf("%d bytes are recorded from rank %d, but %d came", t.Received[source], source, want)
		}
		before = end
	}

	// A busy machine may make another rank later still, but not every time.
	late, named := r.Size()-1, false
	for range 4 {
		r.forget()
		dispatch := r.newDispatch(r.readyPlan(j.Plans[0]), true)
		if r.barrier(); r.Rank() == late {
			time.Sleep(150 * time.Millisecond)
		}
		r.must(dispatch.run())
		r.verify(dispatch)
		t = r.trace()
		wait := t.Rounds[len(t.Rounds)-1].Steps[1]
		// A header that the late rank relays comes no sooner than its own.
		held := wait.Last != nil && (*wait.Last == late || r.Topology().Via(*wait.Last, r.Topology().Node[r.Rank()]) == late)
		named = named || held && wait.Ns > int64(50*time.Millisecond)
	}
	if !named && r.Rank() != late {
		r.failf("no wait names rank %d, which came late", late)
	}
})

// recordedReplays checks that each replay of a graph leaves its own rounds, and
// that reading them poisons no capture.
var recordedReplays = script("recorded replays", func(r *rank, j job) {
	g := r.capture(j.Plans)
	for replay := range 2 {
		g.prepare(replay)
		r.must(g.launch())
		r.verify(g.calls...)
		t := r.trace()
		if want := (replay + 1) * len(g.calls); len(t.Rounds) != want {
			r.failf("%d replays left %d rounds, not %d", replay+1, len(t.Rounds), want)
		}
		r.wantLoad(t.Rounds[replay*len(g.calls)], g.calls[0].p)
	}
	r.barrier()
	g.destroy()

	other := driver.Stream(r.queue(&exchange{SecondStream: true}).Stream)
	r.onGPU(func(gpu *driver.Context) error {
		r.must(gpu.BeginCapture(other, driver.CaptureThreadLocal))
		r.must(r.Device().Record(make([]byte, 64)))
		empty, err := gpu.EndCapture(other)
		r.must(err)
		return gpu.DestroyGraph(empty)
	})
})

func TestRecorder(t *testing.T) {
	onPaths(t, func(p path) bool { return p.GPU || p.leads() }, func(t *testing.T, p path) {
		teams := []lineup{{name: "1x3", spec: spec{Nodes: nodes(1, 3), FirstRound: ^layout.Round(1)}}}
		if p.leads() {
			teams = append(teams, lineup{name: "2x2-processes", spec: spec{Nodes: nodes(2, 2), Processes: true}})
		}
		for _, l := range teams {
			t.Run(l.name, func(t *testing.T) {
				l.Path = p
				newTeam(t, l.spec).mustPlay(t, job{Script: recorded, Plans: []exchange{bulk(l.spec)}})
			})
		}
		if s := (spec{Path: p, Nodes: nodes(1, 2)}); p.GPU {
			t.Run("graph", func(t *testing.T) { newTeam(t, s).mustPlay(t, job{Script: recordedReplays, Plans: fourLayers(s)}) })
		}
	})
}
