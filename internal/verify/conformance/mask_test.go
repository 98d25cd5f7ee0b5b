package conformance

import (
	"fmt"
	"testing"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// maskBesideIDs gives a plan the mask and the counts of its ids, and then replaces
// each -1 with an expert that the mask leaves out, if there is one.
func (c *call) maskBesideIDs() {
	p, ranks := c.p, c.r.Size()
	counted, experts := p.DispatchLayout(c.r.Rank(), 1), p.routing.Experts
	p.mask, p.counts = c.buffer("the mask beside the ids", p.tokens, ranks, 1), c.buffer("ExpertCounts", experts, 1, 4)
	copy(view[byte](p.mask), counted.Mask)
	copy(view[int32](p.counts), counted.ExpertCounts)
	for i, id := range view[int64](p.input) {
		if expert := c.random.IntN(experts); id == -1 && counted.Mask[i/p.TopK*ranks+layout.OwnerOf(expert, ranks, experts)] == 0 {
			view[int64](p.input)[i] = int64(expert)
		}
	}
}

// strayTokens has a mask send the culprit's last two tokens where their ids do not lead.
var strayTokens = script("stray tokens", func(r *rank, j job) {
	m := mistake{r, j.Plans[0], j.Culprits[0], j.blames(r.Rank())}
	first := m.x.Tokens - 2
	straying := func() *livePlan {
		p := m.newPlan(m.x)
		if m.guilty {
			fill(view[int64](p.input)[first*p.TopK:], -1)
			view[byte](p.mask)[(first+1)*r.Size()-1], view[byte](p.mask)[(first+1)*r.Size()] = 1, 1
		}
		return p
	}
	p := straying()
	phrase := fmt.Sprint("its mask sends token ", first, " to a rank")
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
	small := exchange{Tokens: 5, Experts: 2 * m.ranks(), TopK: 2, RowBytes: 16, Hidden: 8, MaskBeside: true}
	capped, large := small, small
	capped.Capacity, large.Tokens = true, 1500
	for i, x := range []exchange{small, capped, large} {
		m.mustPlay(t, job{Script: strayTokens, Plans: []exchange{x}, Culprits: []int{i % m.ranks()}})
	}
}
