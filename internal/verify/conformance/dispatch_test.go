package conformance

import (
	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// scales is a buffer of scale words with its strides.
type scales struct {
	engine.Scales
	buffer            *buffer
	words, expertRows int
}

// scales lays out the words of rows, of which each expert has expertRows if the
// stride between experts is fixed.
func (c *call) scales(shared bool, name string, order scaleOrder, rows, words, expertRows int) scales {
	s := scales{words: words, expertRows: expertRows}
	outer, inner := rows, words
	switch {
	case order == padded:
		inner = 2*words + 1
		s.RowStride, s.ColumnStride = int64(inner), 2
	case order == swizzled && expertRows > 0:
		outer, s.Swizzled = rows/expertRows*mem.Align(expertRows, 128), true
	case order == swizzled:
		outer, s.Swizzled = mem.Align(rows, 128), true
	case order == columnMajor && expertRows > 0:
		outer, inner = rows/expertRows*words, expertRows
		s.RowStride, s.ColumnStride, s.ExpertStride = 1, int64(inner), int64(words*inner)
	case order == columnMajor:
		outer, inner = words, mem.Align(rows, 4)
		s.RowStride, s.ColumnStride = 1, int64(inner)
	}
	if words > 0 {
		s.buffer = c.bufferIn(shared, name, outer, inner, 4)
		s.Span = s.buffer.span()
	}
	return s
}

func (s *scales) set(row int, words []uint32) {
	at, step := row*int(s.RowStride), int(s.ColumnStride)
	if s.Swizzled {
		if s.expertRows > 0 {
			row = row/s.expertRows*mem.Align(s.expertRows, 128) + row%s.expertRows
		}
		at, step = reference.SwizzledAt(row, 0, s.words), reference.SwizzledAt(0, 1, s.words)
	} else if step == 0 {
		at, step = row*s.words, 1
	} else if s.ExpertStride != 0 {
		at = row/s.expertRows*int(s.ExpertStride) + row%s.expertRows*int(s.RowStride)
	}
	for i, word := range words {
		view[uint32](s.buffer)[at+i*step] = word
	}
}

// token returns the row and the scales that a source puts into the dispatch.
func (c *call) token(source, token int) ([]uint16, []uint32) {
	p := c.p
	row := p.Values.of(pool().With(c.seed, (p.RowBytes+1)/2).Token(source, token), source*p.Tokens+token)
	words := make([]uint32, p.ScaleWords)
	copy(mem.Bytes(words), mem.Bytes(pool().With(^c.seed, 2*p.ScaleWords).Token(source, token)))
	return row, words
}

// delivered returns the row and the scales that arrive for a source's token.
func (c *call) delivered(source, token int) ([]byte, []uint32) {
	row, words := c.token(source, token)
	if c.p.Cast == layout.CastNone {
		return mem.Bytes(row)[:c.p.RowBytes], words
	}
	return workload.Cast(make([]byte, 0, len(row)), nil, row, c.p.Cast, c.globalScale(source))
}

// globalScale differs from source to source. Some make scales that are denormal, zero or saturated.
func (c *call) globalScale(source int) float32 {
	scales := [...]float32{workload.GlobalScale, 1, 0.01, 2688, -3, 0, 1e30, 1e-30}
	return scales[(c.p.Seed+uint64(source))%uint64(len(scales))]
}

func (c *call) weights(source, token int) []float32 {
	weights := make([]float32, c.TopK)
	for choice := range weights {
		weights[choice] = workload.Weight(c.seed, source, token, choice) - 0.25
	}
	return weights
}

// rowValues returns the number of weights that a delivered row has.
func (c *call) rowValues() int {
	if c.ByExpert {
		return 1
	}
	return c.TopK
}

// newDispatch prepares a dispatch. Under worst-case sizing, it routes the plan if
// route is set.
func (r *rank) newDispatch(p *livePlan, route bool) *call {
	c := r.newCall(p, "dispatch")
	c.dispatch = &engine.Dispatch{
		Route: route && p.Capacity, Routing: p.routingArgument(), RowBytes: p.RowBytes, ScaleWords: p.ScaleWords,
		Cast: p.Cast, Weighted: p.Weighted, KeepWeights: p.KeepWeights, ZeroPadding: p.ZeroPadding,
	}
	c.dispatchInputs()
	rows, counts := c.dispatchOutputs(), c.countOutputs()
	c.succeed = func() { rows.succeed(); counts.succeed() }
	c.poison = func() { rows.poison(); counts.poison() }
	return c
}

func (c *call) dispatchInputs() {
	p, d, self := c.p, c.dispatch, c.r.Rank()
	wordBytes := 1
	if p.Cast != layout.CastNone {
		wordBytes = 2
	}
	in := c.buffer("In", c.tokens, p.RowBytes/wordBytes, wordBytes)
	inScales := c.scales(false, "InScales", p.InScales, c.tokens, p.ScaleWords, 0)
	var weights *buffer
	if p.Weighted {
		weights = c.buffer("Weights", c.tokens, c.TopK, 4)
	}
	for token := range c.tokens {
		row, words := c.token(self, token)
		copy(in.want[token*p.RowBytes:], mem.Bytes(row)[:p.RowBytes])
		inScales.set(token, words)
		if p.Weighted {
			copy(view[float32](weights)[token*c.TopK:], c.weights(self, token))
		}
	}
	d.In, d.InScales, d.Weights = in.span(), inScales.Scales, weights.span()
	c.early = []*buffer{in, inScales.buffer, weights}
	if p.Cast == layout.CastNVFP4 {
		global := c.buffer("GlobalScale", 1, 1, 4)
		view[float32](global)[0] = c.globalScale(self)
		d.GlobalScale, c.early = global.span(), append(c.early, global)
	}
}

// outcomes say what some outputs hold after a success and after a failure.
type outcomes struct{ succeed, poison func() }

func (c *call) dispatchOutputs() outcomes {
	p, d, rows := c.p, c.dispatch, c.p.plan.Rows()
	if rows < c.place.Size {
		c.r.failf("the plan has room for %d rows, but %d arrive", rows, c.place.Size)
	}
	rowBytes, words := p.RowBytes, p.ScaleWords
	if p.Cast != layout.CastNone {
		rowBytes, words = layout.Formats[p.Cast].RowBytes(rowBytes/2), layout.Formats[p.Cast].ScaleWords(rowBytes/2)
	}
	c.out = c.bufferIn(p.SharedOut, "Out", rows, rowBytes, 1)
	outScales := c.scales(p.SharedOut, "OutScales", p.OutScales, rows, words, c.ExpertStride)
	ids := c.optional(!p.ByRoutingMap && !c.ByExpert, "OutIDs", rows, c.TopK, 8)
	weights := c.optional(p.Weighted, "OutWeights", rows, c.rowValues(), 4)
	origins := c.optional(true, "Origins", rows, 1, 4)
	d.Out, d.OutScales, d.OutIDs, d.OutWeights, d.Origins = c.out.span(), outScales.Scales, ids.span(), weights.span(), origins.span()
	if p.SharedOut {
		d.Shared = c.r.sharedBuffer
	}
	succeed := func() {
		fill(view[int64](ids), -1)
		for at := 0; p.ZeroPadding && at < c.place.Size; at++ {
			clear(c.out.want[at*rowBytes:][:rowBytes])
			outScales.set(at, make([]uint32, words))
			if weights != nil {
				view[float32](weights)[at] = 0
			}
		}
		var data []byte
		var scaleWords []uint32
		for i, row := range c.place.Rows {
			if last := c.place.Rows[max(i-1, 0)]; i == 0 || last.Source != row.Source || last.Token != row.Token {
				data, scaleWords = c.delivered(row.Source, row.Token)
			}
			copy(c.out.want[row.At*rowBytes:], data)
			outScales.set(row.At, scaleWords)
			for choice := 0; ids != nil && choice < c.TopK; choice++ {
				view[int64](ids)[row.At*c.TopK+choice] = c.place.LocalID(row, choice)
			}
			if weights != nil {
				copy(view[float32](weights)[row.At*c.rowValues():], c.place.Weights(nil, row, c.weights(row.Source, row.Token), p.KeepWeights))
			}
			if origins != nil {
				view[int32](origins)[row.At] = int32(row.Token)
			}
		}
	}
	poison := func() {
		fill(view[int64](ids), -1)
		for _, b := range []*buffer{c.out, outScales.buffer, weights, origins} {
			if b != nil {
				b.loose = true
			}
		}
	}
	return outcomes{succeed, poison}
}

func (c *call) countOutputs() outcomes {
	d, local, ranks := c.dispatch, len(c.place.Counts), c.Ranks
	d.SourceStride = c.random.IntN(3)
	stride := max(d.SourceStride, 1)
	counts, running := c.optional(true, "Counts", local, 1, 4), c.optional(true, "RunningCounts", local, 1, 4)
	expertEnds, spans := c.optional(true, "ExpertEnds", local, 1, 4), c.optional(!c.Truncates, "Spans", local, ranks, 8)
	sourceEnds := c.optional(true, "SourceEnds", ranks, stride, 4)
	d.Counts, d.RunningCounts, d.ExpertEnds, d.Spans, d.SourceEnds = counts.span(), running.span(), expertEnds.span(), spans.span(), sourceEnds.span()
	overflow, extents := c.optional(true, "Overflow", 1, 1, 4), c.optional(true, "Extents", local, 1, 8)
	d.Overflow, d.Extents = overflow.span(), extents.span()
	fill(view[int32](running), 0x100)
	expect := func(place *reference.Placement) {
		copy(view[int32](counts), place.Counts)
		copy(view[int32](expertEnds), place.ExpertEnds)
		copy(view[int64](spans), place.Spans)
		for expert := range view[int32](running) {
			view[int32](running)[expert] += place.Counts[expert]
		}
		for expert := range view[int64](extents) {
			align := int64(max(c.Align, 1))
			view[int64](extents)[expert] = (int64(place.Counts[expert]) + align - 1) / align * align
		}
		for source := 0; sourceEnds != nil && source < ranks; source++ {
			view[int32](sourceEnds)[source*stride] = place.SourceEnds[source]
		}
	}
	return outcomes{
		succeed: func() {
			expect(c.place)
			fill(view[int32](overflow), int32(min(len(c.place.Dropped), 1)))
		},
		poison: func() {
			fill(view[int32](overflow), 1)
			zeros := make([]int32, max(local, ranks))
			expect(&reference.Placement{Counts: zeros, ExpertEnds: zeros, SourceEnds: zeros, Spans: make([]int64, local*ranks)})
		},
	}
}
