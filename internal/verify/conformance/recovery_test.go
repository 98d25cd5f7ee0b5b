package conformance

import (
	"cmp"
	"slices"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

func (r *rank) expectLoss(ranks []int) {
	for _, rank := range ranks {
		r.lost.Add(rank)
	}
}

func (r *rank) verifyLoss(ranks []int, epoch uint64) {
	if !slices.Equal(r.Lost(), ranks) || r.Member().Epoch() != epoch {
		r.failf("wanted the ranks %v lost in epoch %d, got %v in epoch %d", ranks, epoch, r.Lost(), r.Member().Epoch())
	}
}

// replay runs a graph's calls, eagerly if there is no GPU or if asked to, and checks them.
func (g *graph) replay(n int, eagerly bool) {
	g.prepare(n)
	if g.exec == 0 || eagerly {
		g.flush()
		g.must(cmp.Or(g.issue(), g.Sync(g.ctx, g.Queue().Stream)))
	} else {
		g.must(g.launch())
	}
	g.verify(g.calls...)
}

func (r *rank) model(layers []exchange) *graph {
	if r.spec.Path.GPU {
		return r.capture(layers)
	}
	return &graph{rank: r, layers: layers}
}

// recovers loses the culprits in a combine. The others go on with the graph and the
// shared buffer that they had, and with all kinds of call.
var recovers = script("recovers", func(r *rank, j job) {
	r.needShared()
	g := r.model(fourLayers(r.spec))
	g.replay(0, false)
	r.forget()
	p := r.readyPlan(j.Plans[0])
	r.roundTrip(p)
	missed, stale := r.newCombine(p), r.newCombine(p)
	r.flush()
	r.barrier()
	if j.blames(r.Rank()) && r.stayAway(j.Fault) {
		return
	}
	r.expect(missed.run(), engine.ErrBroken, nil)
	r.doing = "the recovery"
	r.must(r.Recover(r.ctx, cluster.RecoveryOptions{}))
	r.verifyLoss(j.Culprits, 1)
	r.expectLoss(j.Culprits)
	r.expect(stale.run(), engine.ErrRefused, nil, "before the group recovered")
	r.verifyPoisoned(stale)
	g.replay(1, false)
	g.replay(2, r.Rank()%2 == 0)
	for _, x := range j.Plans {
		r.forget()
		r.roundTrip(r.readyPlan(x))
	}
	if r.barrier(); g.exec != 0 {
		g.destroy()
	}
})

// variety has each way in which rows and counts travel.
func variety(s spec) []exchange {
	var plans []exchange
	for i := range 6 {
		x := exchange{Seed: uint64(*seed<<32 + i), Tokens: by(s.Path, 40, 5, 40), Experts: 3 * s.ranks(), TopK: 5, RowBytes: 512, Hidden: 256}
		x.ByExpert, x.Capacity, x.ByRoutingMap, x.GivenCounts = i < 2, i%2 == 1, i == 2, i == 2
		x.Tree, x.SumsWeights = plan.Tree{Ranks: i != 1, Nodes: i%2 == 0}, i == 3
		x.SharedOut, x.SharedIn = i >= 4, i >= 4
		plans = append(plans, x)
	}
	return plans
}

func TestRecovery(t *testing.T) {
	onPaths(t, path.leads, func(t *testing.T, p path) {
		for _, test := range []struct {
			name string
			spec
			culprits []int
			emulated bool
		}{
			{"rank 0", spec{Nodes: nodes(1, 3)}, []int{0}, true},
			{"a relay", spec{Nodes: nodes(2, 2), FirstRound: 1<<32 - 14}, []int{2}, true},
			{"a killed relay", spec{Nodes: nodes(2, 2), Processes: true}, []int{0}, true},
			{"a killed rank of one node", spec{Nodes: nodes(1, 4), Processes: true}, []int{2}, false},
			{"a node and a relay", spec{Nodes: nodes(3, 2), Faulty: true}, []int{2, 3, 4}, false},
			{"the least heap", spec{Nodes: []int{3, 2}, Heap: 1}, []int{3}, false},
			{"all but one", spec{Nodes: []int{2, 1}}, []int{0, 2}, false},
		} {
			t.Run(test.name, func(t *testing.T) {
				if !test.emulated {
					p.needTier(t, testenv.Quick, testenv.Long)
				} else if test.Processes {
					p.needTier(t, testenv.Quick, testenv.Full)
				}
				test.Path = p
				fault := map[bool]string{false: closed, true: killed}[test.Processes]
				newTeam(t, test.spec).mustPlay(t, job{Script: recovers, Plans: variety(test.spec), Fault: fault, Culprits: test.culprits})
			})
		}
	})
}

// lateWeights are layers as DeepEP's low-latency calls make them.
func lateWeights(s spec) []exchange {
	layers := fourLayers(s)
	for i := range layers {
		layers[i].ByExpert, layers[i].Strided, layers[i].Weigh, layers[i].Weighted, layers[i].Tree = true, true, true, false, plan.Tree{}
		layers[i].IDsAgain = i != 1
	}
	return layers
}

// shrinks loses one culprit before a combine and the next before a replay. No call
// fails, and the first eager dispatch after each loss recovers the group.
var shrinks = script("shrinks", func(r *rank, j job) {
	g := r.model(j.Plans)
	g.replay(0, false)
	r.forget()
	p := r.readyPlan(j.Plans[0])
	dispatch := r.newDispatch(p, true)
	r.must(dispatch.run())
	r.barrier()
	if r.Rank() == j.Culprits[0] && r.stayAway(j.Fault) {
		return
	}
	r.expectLoss(j.Culprits[:1])
	p.routing = r.routeOf(p.exchange).routing
	combine := r.newCombine(p)
	r.must(combine.run())
	r.verifyOrNaN(r.behind(j.Culprits[0]), combine)
	r.verifyLoss(j.Culprits[:1], 0)
	g.replay(1, true)
	r.verifyLoss(j.Culprits[:1], 1)

	if r.barrier(); r.Rank() == j.Culprits[1] && r.stayAway(j.Fault) {
		return
	}
	r.expectLoss(j.Culprits)
	// Where the first layer's rows lie depends on whose relay has been lost.
	if g.pass(2); len(r.spec.Nodes) == 1 {
		r.verify(g.calls...)
	} else {
		r.verify(g.calls[2:]...)
	}
	g.replay(3, false)
	g.replay(4, true)
	g.replay(5, false)
	r.verifyLoss(slices.Sorted(slices.Values(j.Culprits)), 2)
	if r.barrier(); g.exec != 0 {
		g.destroy()
	}
})

func TestShrinking(t *testing.T) {
	onPaths(t, path.leads, func(t *testing.T, p path) {
		short := by(p, 3*time.Second, 8*time.Second, 3*time.Second)
		for _, test := range []struct {
			name string
			spec
			fault         string
			culprits      []int
			cpu, emulated testenv.Tier
		}{
			{"closed", spec{Nodes: nodes(1, 4)}, closed, []int{0, 2}, testenv.Quick, testenv.Quick},
			{"relays killed", spec{Nodes: nodes(2, 2), Processes: true}, killed, []int{2, 1}, testenv.Quick, testenv.Quick},
			{"killed", spec{Nodes: nodes(1, 4), Processes: true}, killed, []int{3, 0}, testenv.Quick, testenv.Long},
			{"absent", spec{Nodes: nodes(1, 4), Timeout: short}, absent, []int{0, 3}, testenv.Full, testenv.Long},
			{"relays absent", spec{Nodes: nodes(2, 3), Timeout: short}, absent, []int{4, 0}, testenv.Full, testenv.Long},
		} {
			t.Run(test.name, func(t *testing.T) {
				p.needTier(t, test.cpu, test.emulated)
				test.Path, test.Shrink = p, true
				newTeam(t, test.spec).mustPlay(t, job{Script: shrinks, Plans: lateWeights(test.spec), Fault: test.fault, Culprits: test.culprits, Repeats: 200})
			})
		}
	})
}
