package conformance

import (
	"bytes"
	"cmp"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/reference"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// verifyOrNaN checks a combine that a loss has interrupted. A token must be right for the
// mask, or else NaN, which it may be only if it chose a rank that is excusable.
func (r *rank) verifyOrNaN(excusable func(rank int) bool, c *call) {
	c.succeed()
	r.fetch(c.buffers)
	poisoned := slices.Repeat([]uint16{reference.NaN}, c.p.Hidden)
	for token := range c.tokens {
		excused := slices.ContainsFunc(c.IDs[r.Rank()][token*c.TopK:][:c.TopK], func(id int64) bool {
			return id >= 0 && excusable(c.RankOf(id))
		})
		if at := token * len(poisoned); excused && bytes.HasPrefix(c.out.got()[2*at:], mem.Bytes(poisoned)) {
			copy(view[uint16](c.out)[at:], poisoned)
		}
	}
	r.compare(c)
}

// behind returns whether a rank is on the node of a lost one, as seen from another node.
func (r *rank) behind(lost int) func(int) bool {
	node := r.Topology().Node
	return func(rank int) bool { return node[rank] == node[lost] && node[rank] != node[r.Rank()] }
}

// putOffRecovery leaves a dispatch without its combine, which keeps eager calls from recovering.
func (r *rank) putOffRecovery(x exchange) { r.must(r.newDispatch(r.readyPlan(x), true).run()) }

// pass replays a graph, or else makes its calls one after the other.
func (g *graph) pass(n int) {
	if g.prepare(n); g.exec != 0 {
		g.must(g.launch())
		return
	}
	for _, c := range g.calls {
		g.must(c.run())
	}
}

// echo returns a dispatch and a combine whose experts leave the rows as they are, wherever those lie.
func (r *rank) echo(x exchange) (dispatch, combine *call) {
	x.Cast, x.IDsAgain, x.Element, x.Hidden = layout.CastNone, false, layout.ElementBF16, x.RowBytes/2
	p := r.readyPlan(x)
	dispatch, combine = r.newDispatch(p, true), r.newCombine(p)
	combine.combine.In = dispatch.dispatch.Out
	sum := reference.Combine{Layer: &combine.Layer, Rank: r.Rank(), Hidden: x.Hidden, Row: func(token, _, _ int) []uint16 {
		row, _ := dispatch.token(r.Rank(), token)
		return row
	}}
	for token := range combine.tokens {
		sum.Weights = append(sum.Weights, combine.weights(r.Rank(), token)...)
	}
	combine.succeed = func() {
		for token := range combine.tokens {
			sum.Token(view[uint16](combine.out)[token*x.Hidden:], token)
		}
	}
	return dispatch, combine
}

// hasClosed has each teamRank whose Close has returned. Until then the driver may wait for all kernels of the
// process, and meanwhile let no other rank of it launch any. One that waits for such a rank would mask it.
var hasClosed sync.Map

type teamRank struct {
	team *layers
	rank int
}

// standsIn loses the culprits one after the other, and never recovers. Only the layer that
// meets a loss may have a NaN.
var standsIn = script("stands in", func(r *rank, j job) {
	g := r.model(j.Plans)
	r.putOffRecovery(j.Plans[0])
	for i, culprit := range j.Culprits {
		if r.Rank() == culprit && r.stayAway(j.Fault) {
			hasClosed.Store(teamRank{r.layers, culprit}, true)
			return
		}
		for ok := j.Fault != closed || !r.spec.Path.GPU; !ok; time.Sleep(time.Millisecond) {
			r.must(r.ctx.Err())
			_, ok = hasClosed.Load(teamRank{r.layers, culprit})
		}
		r.expectLoss(j.Culprits[:i+1])
		dispatch, combine := r.echo(j.Plans[0])
		r.must(cmp.Or(dispatch.run(), combine.run()))
		r.verifyOrNaN(r.behind(culprit), combine)
		for n := range 2 {
			g.pass(2*i + n)
			r.verify(g.calls...)
		}
		r.verifyLoss(slices.Sorted(slices.Values(j.Culprits[:i+1])), 0)
	}
	if g.exec != 0 {
		g.destroy()
	}
})

func TestShrinkingWithoutARecovery(t *testing.T) {
	onPaths(t, path.leads, func(t *testing.T, p path) {
		for _, test := range []struct {
			name string
			spec
			culprits []int
			emulated bool
		}{
			{"a relay and its standby", spec{Nodes: []int{3, 1}}, []int{0, 1}, true},
			{"a relay on each node", spec{Nodes: nodes(2, 2), Processes: true, FirstRound: 1<<32 - 14}, []int{2, 1}, true},
			{"a whole node", spec{Nodes: nodes(3, 2), Faulty: true}, []int{3, 2, 4}, false},
			{"the least heap", spec{Nodes: nodes(2, 3), Heap: 1}, []int{5, 0}, false},
		} {
			t.Run(test.name, func(t *testing.T) {
				if !test.emulated {
					p.needTier(t, testenv.Quick, testenv.Long)
				}
				test.Path, test.Shrink = p, true
				fault := map[bool]string{false: closed, true: killed}[test.Processes]
				newTeam(t, test.spec).mustPlay(t, job{Script: standsIn, Plans: lateWeights(test.spec), Fault: fault, Culprits: test.culprits, Repeats: 200})
			})
		}
	})
}

// waking orders the ranks of wakes, which are goroutines and can have no barrier.
var waking struct{ dispatched, sent, woken sync.WaitGroup }

// wakes masks a rank without telling it. It makes its combine four rounds late, when the
// others' rows lie in the slots that it would write to.
var wakes = script("wakes", func(r *rank, j job) {
	culprit, x := j.Culprits[0], j.Plans[0]
	// A rank that fails must not hold the others up.
	done := sync.OnceFunc(map[bool]func(){false: waking.sent.Done, true: waking.woken.Done}[r.Rank() == culprit])
	dispatched := sync.OnceFunc(waking.dispatched.Done)
	defer done()
	defer dispatched()
	r.putOffRecovery(x)
	p := r.readyPlan(x)
	r.must(r.newDispatch(p, true).run())
	dispatched()
	if waking.dispatched.Wait(); r.Rank() == culprit {
		late := r.newCombine(p)
		waking.sent.Wait()
		r.must(late.run())
		r.verifyOrNaN(func(rank int) bool { return rank != culprit }, late)
		return
	}
	r.must(r.Mask(r.ctx, culprit, true, p.queue.Stream))
	r.expectLoss(j.Culprits)
	p.routing = r.routeOf(x).routing
	first := r.newCombine(p)
	r.must(first.run())
	r.verifyOrNaN(r.behind(culprit), first)
	x.Seed++
	r.roundTrip(r.readyPlan(x))

	p = r.readyPlan(x)
	r.must(r.newDispatch(p, true).run())
	last := r.newCombine(p)
	last.combine.Split = true
	r.flush()
	r.must(cmp.Or(last.start(), r.Sync(r.ctx, p.queue.Stream)))
	done()
	waking.woken.Wait()
	r.must(cmp.Or(last.receive(), r.Sync(r.ctx, p.queue.Stream)))
	r.verify(last)
})

func TestShrinkingKeepsAMaskedRankOut(t *testing.T) {
	onPaths(t, path.leads, func(t *testing.T, p path) {
		for name, sizes := range map[string][]int{"one node": {3}, "two nodes": {2, 2}} {
			t.Run(name, func(t *testing.T) {
				s := spec{Path: p, Nodes: sizes, Shrink: true}
				waking.dispatched.Add(s.ranks())
				waking.sent.Add(s.ranks() - 1)
				waking.woken.Add(1)
				x := lateWeights(s)[0]
				x.Tokens = 8
				newTeam(t, s).mustPlay(t, job{Script: wakes, Plans: []exchange{x}, Culprits: []int{1}})
			})
		}
	})
}

func TestShrinkingChangesNoResultOfAWholeGroup(t *testing.T) {
	onPaths(t, path.leads, func(t *testing.T, p path) {
		for name, s := range map[string]spec{"the least heap": {Nodes: []int{2, 1}, Heap: 1}, "reordered": {Nodes: []int{1, 2, 2}, Faulty: true}} {
			t.Run(name, func(t *testing.T) {
				if s.Faulty {
					p.needTier(t, testenv.Quick, testenv.Long)
				}
				s.Path, s.Shrink = p, true
				large := lateWeights(s)[0]
				large.Tokens, large.RowBytes, large.Hidden = by(p, 40, 12, 40), 14336, 7168
				newTeam(t, s).mustPlay(t, job{Script: roundTrips, Plans: append(variety(s), large)})
			})
		}
	})
}
