package conformance

import (
	"fmt"
	"testing"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/sys/mem"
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

// throughIDs has the engine read ids of one size in place of a map, and write their weights back into
// another. Some ids are repeated, and some name no expert.
func throughIDs[ID int16 | int32 | int64](r *rank, p *livePlan) {
	c, tokens, experts, topK := r.newCall(p, "reading of ids"), p.Tokens, p.Experts, p.TopK
	size := int(mem.SizeOf[ID]())
	given, ids := c.buffer("Given", tokens, topK, size), c.buffer("IDs", tokens, topK, 8)
	all, weights, back := c.buffer("MapWeights", tokens, experts, 4), c.buffer("Weights", tokens, topK, 4), c.buffer("Written", tokens, experts, 4)
	for i := range view[ID](given) {
		if view[ID](given)[i] = ID(c.random.IntN(experts+2) - 1); c.random.IntN(8) == 0 {
			view[ID](given)[i] += ID(1) << (8*size - 2)
		}
	}
	for i := range view[float32](all) {
		view[float32](all)[i] = float32(i + 1)
	}
	c.succeed = func() {
		clear(view[float32](weights))
		clear(view[float32](back))
		for i, id := range view[ID](given) {
			if view[int64](ids)[i] = int64(id); id >= 0 && int(id) < experts {
				cell := i/topK*experts + int(id)
				view[float32](weights)[i] = float32(cell + 1)
				view[float32](back)[cell] += float32(cell + 1)
			}
		}
	}
	r.flush()
	m := engine.MapReading{
		Tokens: tokens, Experts: experts, TopK: topK, GivenSize: size, Given: given.span(), IDs: ids.span(), MapWeights: all.span(), Weights: weights.span(),
	}
	r.must(r.ReadMap(&m, p.queue))
	m.MapWeights = back.span()
	r.must(r.WriteMap(&m, p.queue))
	r.must(r.Sync(r.ctx, p.queue.Stream))
	r.verify(c)
}

// mapsOfExperts reads a map whose tokens have from none to top-k experts, and ids of each size. It then counts a map
// in which the culprit's last token has one more.
var mapsOfExperts = script("maps of experts", func(r *rank, j job) {
	x := j.Plans[0]
	p, sizes := r.newPlan(x), make([]int, x.Tokens)
	for token := range sizes {
		sizes[token] = x.TopK - token%(x.TopK+1)
	}
	c, _ := r.readMap(p, sizes)
	r.verify(c)
	throughIDs[int16](r, p)
	throughIDs[int32](r, p)
	throughIDs[int64](r, p)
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
		{Tokens: 5, Experts: 300, TopK: 70},
	} {
		x.RowBytes, x.Hidden = 16, 8
		m.mustPlay(t, job{Script: mapsOfExperts, Plans: []exchange{x}, Culprits: []int{i % m.ranks()}})
	}
}
