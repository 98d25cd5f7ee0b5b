package conformance

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// graph is a captured model: a dispatch and a combine for each of some layers.
type graph struct {
	*rank
	layers []exchange
	exec   driver.GraphExec
	// calls are those of the latest replay, two for each layer.
	calls []*call
}

// prepare gives the calls new routing and rows, at the same addresses.
func (g *graph) prepare(replay int) {
	g.forget()
	g.calls = nil
	for i, x := range g.layers {
		x.Seed += uint64(replay) << 8
		x.Skew, x.Dropped = float64(replay%3), float64(replay%4)/8
		if x.Spread == equal && replay%2 == 1 {
			x.Spread = someIdle
		}
		p := g.newPlan(x)
		dispatch, combine := g.newDispatch(p, true), g.newCombine(p)
		dispatch.dispatch.Split, combine.combine.Split = i >= 2, i >= 2
		dispatch.name, combine.name = dispatch.name+" in a graph", combine.name+" in a graph"
		g.calls = append(g.calls, dispatch, combine)
	}
}

// issue makes the calls. The last two layers overlap, as two micro-batches do.
func (g *graph) issue() error {
	c := g.calls
	return errors.Join(c[0].start(), c[1].start(), c[2].start(), c[3].start(),
		c[4].start(), c[6].start(), c[4].receive(), c[5].start(), c[6].receive(), c[7].start(), c[5].receive(), c[7].receive())
}

func (r *rank) capture(layers []exchange) *graph {
	g := &graph{rank: r, layers: layers}
	g.prepare(0)
	r.flush()
	// No rank that shares this process may still allocate, or already wait.
	r.barrier()
	r.onGPU(func(gpu *driver.Context) error {
		stream := driver.Stream(r.Queue().Stream)
		r.must(gpu.BeginCapture(stream, driver.CaptureThreadLocal))
		// Calls that would wait are turned down, and harm neither the capture nor the group.
		counted, synced := r.Count(r.ctx, &g.calls[0].p.plan, engine.Routing{}, r.Queue()), r.Sync(r.ctx, r.Queue().Stream)
		issued := g.issue()
		recorded, err := gpu.EndCapture(stream)
		r.must(cmp.Or(issued, err))
		r.expect(counted, engine.ErrRefused, []int{r.Rank()}, "cannot capture")
		if !strings.Contains(fmt.Sprint(synced), "cannot capture") {
			r.failf("waiting for a stream that is being captured gave %v", synced)
		}
		g.exec, err = gpu.Instantiate(recorded)
		return errors.Join(err, gpu.DestroyGraph(recorded))
	})
	r.barrier()
	return g
}

func (g *graph) launch() error {
	g.flush()
	g.onGPU(func(gpu *driver.Context) error { return gpu.GraphLaunch(g.exec, driver.Stream(g.Queue().Stream)) })
	return g.Sync(g.ctx, g.Queue().Stream)
}

func (g *graph) destroy() {
	g.onGPU(func(gpu *driver.Context) error { return gpu.DestroyGraphExec(g.exec) })
}

// replays replays a graph with changing routing. Now and then eager calls come
// between, or some ranks make eagerly the calls that the others replay.
var replays = script("replays", func(r *rank, j job) {
	g := r.capture(j.Plans)
	for replay := range j.Repeats {
		g.prepare(replay)
		if replay%16 == 2 && r.Rank()%2 == 0 {
			r.flush()
			r.must(cmp.Or(g.issue(), r.Sync(r.ctx, r.Queue().Stream)))
		} else {
			r.must(g.launch())
		}
		r.verify(g.calls...)
		if replay%16 == 1 {
			// Three rounds shift the slots that the next replay uses.
			r.roundTrip(r.readyPlan(bulk(r.spec)))
		}
	}

	// A bad id poisons its own layer of its own replay, and nothing else.
	g.prepare(j.Repeats)
	culprit := r.Size() - 1
	if r.Rank() == culprit {
		view[int64](g.calls[2].p.input)[1] = 1 << 20
	}
	r.expect(g.launch(), engine.ErrRefused, []int{culprit}, "token 0, choice 1 has the id 1048576")
	r.verifyPoisoned(g.calls[2:4]...)
	r.verify(append(g.calls[:2:2], g.calls[4:]...)...)

	// So does an id that changes between a dispatch and its combine.
	g.prepare(j.Repeats + 1)
	if r.Rank() == culprit {
		view[int64](g.calls[5].idsAgain)[2] = 1 << 20
	}
	r.expect(g.launch(), engine.ErrRefused, []int{culprit}, "token 0, choice 2 has the id 1048576", "dispatched with")
	r.verifyPoisoned(g.calls[5])
	r.verify(append(g.calls[:5:5], g.calls[6:]...)...)
	g.prepare(j.Repeats + 2)
	r.must(g.launch())
	r.verify(g.calls...)
	r.barrier()
	g.destroy()
})

// stalledReplay has one rank miss a replay. Later replays must fail as well.
var stalledReplay = script("a stalled replay", func(r *rank, j job) {
	g := r.capture(j.Plans)
	for replay := 0; replay < 2 && !j.blames(r.Rank()); replay++ {
		g.prepare(replay)
		r.expect(g.launch(), engine.ErrBroken, j.Culprits, "did not arrive")
		r.verifyPoisoned(g.calls...)
	}
	g.destroy()
})

// fourLayers differ in their layouts, casts and trees.
func fourLayers(s spec) []exchange {
	base := exchange{Tokens: by(s.Path, 0, 3, 8), Experts: 4 * s.ranks(), TopK: 4, RowBytes: 512, Hidden: 256, Capacity: true}
	layers := []exchange{base, base, base, base}
	for i := range layers {
		x := &layers[i]
		x.Seed, x.ByExpert, x.Weigh, x.Weighted = uint64(*seed<<32+i), i != 1, i != 1, i != 2
		x.Strided, x.Tree = i%2 == 0, plan.Tree{Ranks: i != 2, Nodes: true}
		x.Cast = []layout.Cast{layout.CastPlain, layout.CastNone, layout.CastNVFP4, layout.CastNone}[i]
	}
	layers[1].Element, layers[3].Element = layout.ElementFP32, layout.ElementFP16
	layers[2].IDsAgain, layers[2].Signalled, layers[3].Spread = true, true, lastEmpty
	return layers
}

func TestGraphs(t *testing.T) {
	onPaths(t, func(p path) bool { return p.GPU }, func(t *testing.T, p path) {
		teams := []lineup{{name: "1x4", spec: spec{Nodes: nodes(1, 4)}, cases: by(p, 0, 3, 40)}}
		if many := by(p, 0, 1, 1000); p.leads() {
			teams = append(teams,
				lineup{name: "1x8-processes", spec: spec{Nodes: nodes(1, 8), Processes: true}, cases: many},
				lineup{name: "2x4-processes", spec: spec{Nodes: nodes(2, 4), Processes: true}, cases: many})
			t.Run("deadline", func(t *testing.T) {
				p.needTier(t, testenv.Full, testenv.Full)
				s := spec{Path: p, Nodes: nodes(1, 3), Timeout: by(p, 0, 5*time.Second, 3*time.Second)}
				newTeam(t, s).mustPlay(t, job{Script: stalledReplay, Plans: fourLayers(s), Culprits: []int{1}})
			})
		}
		for _, l := range teams {
			t.Run(l.name, func(t *testing.T) {
				if l.Processes {
					p.needTier(t, testenv.Quick, testenv.Full)
				}
				l.Path = p
				newTeam(t, l.spec).mustPlay(t, job{Script: replays, Plans: fourLayers(l.spec), Repeats: scaled(l.cases)})
			})
		}
	})
}
