package conformance

import (
	"fmt"
	"testing"

	"github.com/shunter-ep/shunter/internal/engine"
)

// readMap has the engine read a map whose token i has sizes[i] experts. It returns the call
// with the ids and weights that should result, and the ids.
func (r *rank) readMap(p *livePlan, sizes []int) (*call, *buffer) {
	c, tokens, experts, topK := r.newCall(p, "reading of a map"), len(sizes), p.Experts, p.TopK
	table, ids := c.buffer("Map", tokens, experts, 1), c.buffer("IDs", tokens, topK, 8)
	var all *buffer
	weights := c.optional(true, "Weights", tokens, topK, 4)
	if weights != nil {
		all = c.buffer("MapWeights", tokens, experts, 4)
	}
	clear(view[byte](table))
	for token, size := range sizes {
		for _, expert := range c.random.Perm(experts)[:size] {
			view[byte](table)[token*experts+expert] = 1 << c.random.IntN(8)
		}
	}
	for i := range view[float32](all) {
		view[float32](all)[i] = float32(i + 1)
	}
	c.succeed = func() {
		fill(view[int64](ids), -1)
		clear(view[float32](weights))
		filled := make([]int, tokens)
		for i, chosen := range view[byte](table) {
			if token := i / experts; chosen != 0 {
				at := token*topK + filled[token]
				if view[int64](ids)[at] = int64(i % experts); weights != nil {
					view[float32](weights)[at] = float32(i + 1)
				}
				filled[token]++
			}
		}
	}
	r.flush()
	r.must(r.ReadMap(&engine.MapReading{
		Tokens: tokens, Experts: experts, TopK: topK, Map: table.span(), IDs: ids.span(), MapWeights: all.span(), Weights: weights.span(),
	}, p.queue))
	r.must(r.Sync(r.ctx, p.queue.Stream))
	return c, ids
}

// mapsOfExperts reads a map whose tokens have from none to top-k experts. It then counts one
// in which the culprit's last token has one more.
var mapsOfExperts = script("maps of experts", func(r *rank, j job) {
	x := j.Plans[0]
	p, sizes := r.newPlan(x), make([]int, x.Tokens)
	for token := range sizes {
		sizes[token] = x.TopK - token%(x.TopK+1)
	}
	c, _ := r.readMap(p, sizes)
	r.verify(c)
	if j.blames(r.Rank()) {
		sizes[x.Tokens-1] = x.TopK + 1
	}
	_, ids := r.readMap(p, sizes)
	phrase := fmt.Sprintf("sends token %d to %d experts, but top-k is %d", x.Tokens-1, x.TopK+1, x.TopK)
	r.expect(r.Count(r.ctx, &p.plan, engine.Routing{IDs: ids.span()}, p.queue), engine.ErrRefused, j.Culprits, phrase)
})

func testMapsOfExperts(t *testing.T, m *team, _ int) {
	for i, x := range []exchange{
		{Tokens: 1, Experts: 2, TopK: 1},
		{Tokens: 19, Experts: 256, TopK: 8, Unaligned: true},
		{Tokens: 9, Experts: 33, TopK: 4, Sparing: true},
		{Tokens: 5, Experts: 100, TopK: 70},
	} {
		x.RowBytes, x.Hidden = 16, 8
		m.mustPlay(t, job{Script: mapsOfExperts, Plans: []exchange{x}, Culprits: []int{i % m.ranks()}})
	}
}
