package conformance

import (
	"testing"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// meet is a barrier that uses no round.
func (r *rank) meet() { r.must(r.Member().Agree(r.ctx, nil)) }

// inTurn has each rank make its send half only when the ranks below it have ended theirs, and then
// its receive half likewise. So a send half waits for nobody, and a receive half for no other.
var inTurn = script("halves in turn", func(r *rank, j job) {
	p := r.readyPlan(j.Plans[0])
	dispatch := r.newDispatch(p, true)
	r.must(dispatch.run())
	combine := r.newCombine(p)
	combine.combine.Split = true
	r.flush()
	for _, half := range []func() error{combine.start, combine.receive} {
		for turn := range r.Size() {
			if r.meet(); turn == r.Rank() {
				r.must(half())
				r.must(r.Sync(r.ctx, p.queue.Stream))
			}
		}
	}
	r.meet()
	r.verify(dispatch, combine)
})

func testDeferredRelays(t *testing.T, m *team, _ int) {
	for _, tree := range []plan.Tree{{Nodes: true}, {Ranks: true, Nodes: true}} {
		x := decode(m.spec)
		x.Tokens, x.Tree, x.IDsAgain = 3, tree, true
		m.mustPlay(t, job{Script: inTurn, Plans: []exchange{x.lawful()}})
	}
}

// fewOfMany makes round trips with few tokens under a cap of many waves, and counts their rounds.
var fewOfMany = script("few tokens under a cap", func(r *rank, j job) {
	before := r.waits()
	for _, x := range j.Plans {
		r.forget()
		if dispatch, combine := r.roundTrip(r.readyPlan(x)); min(dispatch.sent.Waves, combine.sent.Waves) < 2 {
			r.failf("the calls are meant to list several waves, but list %d and %d", dispatch.sent.Waves, combine.sent.Waves)
		}
	}
	if rounds := r.waits() - before; rounds != uint64(2*len(j.Plans)) {
		r.failf("%d round trips took %d rounds", len(j.Plans), rounds)
	}
})

func testSpareCap(t *testing.T, m *team, _ int) {
	x := decode(m.spec)
	x.Tokens, x.Strided, x.Tight, x.Cast, x.Hidden, x.RowBytes = 1, false, true, layout.CastNone, 8192, 16384
	x.Slack = int(max(m.heap(), 16<<20)) / 4 / x.RowBytes
	late := x
	late.Tree.Ranks = false
	m.mustPlay(t, job{Script: fewOfMany, Plans: []exchange{x.lawful(), late.lawful()}})
}

// waits returns the number of rounds that the rank has waited for.
func (r *rank) waits() uint64 {
	var totals layout.Totals
	r.must(r.Device().Record(mem.BytesOf(&totals)))
	return totals.Steps[layout.OpWait]
}
