package bench

import (
	"cmp"
	"slices"

	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// table is a buffer of one rank, with what each of its rows should hold.
type table struct {
	name     string
	span     mem.Span
	rowBytes int
	rows     []reference.Row
	// content returns a row's bytes, which last until the scratch is used again.
	content func(*scratch, reference.Row) []byte
	// columns, if not 0, is the stride between experts whose scales lie by column, or are swizzled.
	columns  int
	swizzled bool
}

// scratch belongs to one worker.
type scratch struct {
	bytes   []byte
	words   []uint32
	values  []uint16
	weights []float32
	sent    []float32
	ids     []int64
	sum     reference.Combine
}

func byPosition(rows []reference.Row) []reference.Row {
	slices.SortFunc(rows, func(a, b reference.Row) int { return cmp.Compare(a.At, b.At) })
	return rows
}

// token returns the row and the scales that a source gives its dispatch. A quantized
// row is opaque to a call, so it is cut from the same random values.
func (c *localRanks) token(row reference.Row) (data, scales []byte) {
	size, words := c.inputBytes()
	all := mem.Bytes(c.rows.Token(c.original(row.Source), row.Token))
	return all[:size], all[size:][:4*words]
}

// delivered is token after the cast, if there is one.
func (c *localRanks) delivered(s *scratch, row reference.Row) (data, scales []byte) {
	cast := casts[c.Dtype]
	if !c.Decode || cast == layout.CastNone {
		return c.token(row)
	}
	s.bytes, s.words = workload.Cast(s.bytes[:0], s.words[:0], c.rows.Token(c.original(row.Source), row.Token)[:c.Hidden], cast, workload.GlobalScale)
	return s.bytes, mem.Bytes(s.words)
}

// output returns what an expert on a rank gives back for a source's token.
func (c *localRanks) output(source, token, rank, choice int) []uint16 {
	if c.NICRate > 0 {
		source, rank = 0, c.shifted(rank, source, -1)
	}
	return c.rows.Output(source, token, rank, choice)[:c.Hidden]
}

func first(a, _ []byte) []byte  { return a }
func second(_, b []byte) []byte { return b }

// inputs lists what the calls read, apart from ids and weights.
func (r *rank) inputs() []table { return append(r.tokenRows(), r.expertRows()...) }

func (r *rank) tokenRows() []table {
	c, d := r.local, &r.dispatch
	return []table{
		{span: d.In, rowBytes: d.RowBytes, rows: r.tokens,
			content: func(_ *scratch, row reference.Row) []byte { return first(c.token(row)) }},
		{span: d.InScales.Span, rowBytes: 4 * d.ScaleWords, rows: r.tokens,
			content: func(_ *scratch, row reference.Row) []byte { return second(c.token(row)) }},
	}
}

func (r *rank) expertRows() []table {
	c := r.local
	return []table{
		{span: r.combine.In, rowBytes: 2 * c.Hidden, rows: r.received,
			content: func(_ *scratch, row reference.Row) []byte {
				return mem.Bytes(c.output(row.Source, row.Token, r.Rank(), row.Choice))
			}},
	}
}

func (r *rank) dispatched() []table {
	c, d := r.local, &r.dispatch
	size, words := c.sentBytes()
	weights, columns := c.TopK, 0
	if c.ByExpert {
		weights = 1
	}
	if d.Cast != layout.CastNone {
		columns = c.routing.ExpertStride
	}
	return []table{
		{name: "received rows", span: d.Out, rowBytes: size, rows: r.received,
			content: func(s *scratch, row reference.Row) []byte { return first(c.delivered(s, row)) }},
		{name: "received scales", span: d.OutScales.Span, rowBytes: 4 * words, rows: r.received, columns: columns, swizzled: d.OutScales.Swizzled,
			content: func(s *scratch, row reference.Row) []byte { return second(c.delivered(s, row)) }},
		{name: "received ids", span: d.OutIDs, rowBytes: 8 * c.TopK, rows: r.received, content: r.localIDs},
		{name: "received weights", span: d.OutWeights, rowBytes: 4 * weights, rows: r.received, content: r.rowWeights},
		{name: "experts' counts", span: d.Counts, rowBytes: int(d.Counts.Bytes), rows: []reference.Row{{Token: -1}},
			content: func(*scratch, reference.Row) []byte { return mem.Bytes(r.placement.Counts) }},
	}
}

func (r *rank) localIDs(s *scratch, row reference.Row) []byte {
	s.ids = s.ids[:0]
	for choice := range r.local.TopK {
		s.ids = append(s.ids, r.placement.LocalID(row, choice))
	}
	return mem.Bytes(s.ids)
}

func (r *rank) rowWeights(s *scratch, row reference.Row) []byte {
	s.sent = s.sent[:0]
	for choice := range r.local.TopK {
		s.sent = append(s.sent, workload.Weight(seed, r.local.original(row.Source), row.Token, choice))
	}
	s.weights = r.placement.Weights(s.weights[:0], row, s.sent, false)
	return mem.Bytes(s.weights)
}

func (r *rank) combined() []table {
	c := r.local
	returned := func(token, rank, choice int) []uint16 {
		return c.output(r.Rank(), token, rank, choice)
	}
	sum := func(s *scratch, row reference.Row) []byte {
		s.sum.Layer, s.sum.Rank, s.sum.Hidden, s.sum.Row = c.routing, r.Rank(), c.Hidden, returned
		if c.ByExpert {
			s.sum.Weights = r.weights
		}
		s.values = slices.Grow(s.values[:0], c.Hidden)[:c.Hidden]
		s.sum.Token(s.values, row.Token)
		return mem.Bytes(s.values)
	}
	return []table{{name: "combined rows", span: r.combine.Out, rowBytes: 2 * c.Hidden, rows: r.tokens, content: sum}}
}
