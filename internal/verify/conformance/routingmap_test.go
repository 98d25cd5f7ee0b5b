package conformance

import (
	"fmt"
	"testing"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// mapBesideIDs gives a plan the routing map and the counts of its ids, and then replaces
// each -1 with an expert that the routing map leaves out, if there is one.
func (c *call) mapBesideIDs() {
	p, ranks := c.p, c.r.Size()
	counted, experts := p.DispatchLayout(c.r.Rank(), 1), p.routing.Experts
	p.routingMap, p.counts = c.buffer("the routing map beside the ids", p.tokens, ranks, 1), c.buffer("ExpertCounts", experts, 1, 4)
	copy(view[byte](p.routingMap), counted.RoutingMap)
	copy(view[int32](p.counts), counted.ExpertCounts)
	for i, id := range view[int64](p.input) {
		if expert := c.random.IntN(experts); id == -1 && counted.RoutingMap[i/p.TopK*ranks+layout.OwnerOf(expert, ranks, experts)] == 0 {
			view[int64](p.input)[i] = int64(expert)
		}
	}
}

// strayTokens has a routing map send the culprit's last two tokens where their ids do not lead.
var strayTokens = script("stray tokens", func(r *rank, j job) {
	m := mistake{r, j.Plans[0], j.Culprits[0], j.blames(r.Rank())}
	first := m.x.Tokens - 2
	straying := func() *livePlan {
		p := m.newPlan(m.x)
		if m.guilty {
			fill(view[int64](p.input)[first*p.TopK:], -1)
			view[byte](p.routingMap)[(first+1)*r.Size()-1], view[byte](p.routingMap)[(first+1)*r.Size()] = 1, 1
		}
		return p
	}
	p := straying()
	phrase := fmt.Sprint("its routing map sends token ", first, " to a rank")
	if p.Capacity {
		m.refused(m.newDispatch(p, true), false, phrase)
	} else {
		m.flush()
		m.expect(m.Count(m.ctx, &p.plan, p.routingArgument(), p.queue), engine.ErrMixedRouting, j.Culprits, phrase)
		// Callers answer ErrMixedRouting with another count, which a rank with a mistake of its own would not join.
		last := r.Size() - 1
		if p = straying(); r.Rank() == last {
			view[int64](p.input)[0] = -7
		}
		m.flush()
		m.expect(m.Count(m.ctx, &p.plan, p.routingArgument(), p.queue), engine.ErrRefused, []int{last}, "the id -7")
	}
	r.roundTrip(r.readyPlan(m.x))
})

func testStrayTokens(t *testing.T, m *team, _ int) {
	small := exchange{Tokens: 5, Experts: 2 * m.ranks(), TopK: 2, RowBytes: 16, Hidden: 8, MapBeside: true}
	capped, large := small, small
	capped.Capacity, large.Tokens = true, 1500
	for i, x := range []exchange{small, capped, large} {
		m.mustPlay(t, job{Script: strayTokens, Plans: []exchange{x}, Culprits: []int{i % m.ranks()}})
	}
}
