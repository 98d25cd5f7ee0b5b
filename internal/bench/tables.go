package bench

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/mem"
	"github.com/shunter-ep/shunter/internal/reference"
	"github.com/shunter-ep/shunter/internal/workload"
)

// table is a buffer of one rank, with what each of its rows should hold.
type table struct {
	name     string
	span     mem.Span
	rowBytes int
	rows     []reference.Row
	// content returns a row's bytes, which last until the scratch is used again.
	content func(*scratch, reference.Row) []byte
	// columns, if not 0, is the stride between experts whose scales lie by column.
	columns int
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

// token returns the row and the scales that a source gives its dispatch. FP8 that
// is not cast is opaque to a call, so it is cut from the same random values.
func (c *crew) token(row reference.Row) (data, scales []byte) {
	size, words := c.inputBytes()
	all := mem.Bytes(c.rows.Token(row.Source, row.Token))
	return all[:size], all[size:][:4*words]
}

// delivered is token after the cast, if there is one.
func (c *crew) delivered(s *scratch, row reference.Row) (data, scales []byte) {
	if !c.Decode || !c.FP8 {
		return c.token(row)
	}
	s.bytes, s.words = reference.Cast(s.bytes[:0], s.words[:0], c.rows.Token(row.Source, row.Token)[:c.Hidden], reference.Plain)
	return s.bytes, mem.Bytes(s.words)
}

func first(a, _ []byte) []byte  { return a }
func second(_, b []byte) []byte { return b }

// inputs lists what the calls read, apart from ids and weights.
func (r *rank) inputs() []table {
	c, d := r.crew, &r.dispatch
	return []table{
		{span: d.In, rowBytes: d.RowBytes, rows: r.tokens,
			content: func(_ *scratch, row reference.Row) []byte { return first(c.token(row)) }},
		{span: d.InScales.Span, rowBytes: 4 * d.ScaleWords, rows: r.tokens,
			content: func(_ *scratch, row reference.Row) []byte { return second(c.token(row)) }},
		{span: r.combine.In, rowBytes: 2 * c.Hidden, rows: r.received,
			content: func(_ *scratch, row reference.Row) []byte {
				return mem.Bytes(c.rows.Output(row.Source, row.Token, r.Rank(), row.Choice)[:c.Hidden])
			}},
	}
}

func (r *rank) dispatched() []table {
	c, d := r.crew, &r.dispatch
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
		{name: "received scales", span: d.OutScales.Span, rowBytes: 4 * words, rows: r.received, columns: columns,
			content: func(s *scratch, row reference.Row) []byte { return second(c.delivered(s, row)) }},
		{name: "received ids", span: d.OutIDs, rowBytes: 8 * c.TopK, rows: r.received, content: r.localIDs},
		{name: "received weights", span: d.OutWeights, rowBytes: 4 * weights, rows: r.received, content: r.rowWeights},
		{name: "experts' counts", span: d.Counts, rowBytes: int(d.Counts.Bytes), rows: []reference.Row{{Token: -1}},
			content: func(*scratch, reference.Row) []byte { return mem.Bytes(r.placement.Counts) }},
	}
}

func (r *rank) localIDs(s *scratch, row reference.Row) []byte {
	s.ids = s.ids[:0]
	for choice := range r.crew.TopK {
		s.ids = append(s.ids, r.placement.LocalID(row, choice))
	}
	return mem.Bytes(s.ids)
}

func (r *rank) rowWeights(s *scratch, row reference.Row) []byte {
	s.sent = s.sent[:0]
	for choice := range r.crew.TopK {
		s.sent = append(s.sent, workload.Weight(seed, row.Source, row.Token, choice))
	}
	s.weights = r.placement.Weights(s.weights[:0], row, s.sent, false)
	return mem.Bytes(s.weights)
}

func (r *rank) combined() []table {
	c := r.crew
	returned := func(token, rank, choice int) []uint16 {
		return c.rows.Output(r.Rank(), token, rank, choice)[:c.Hidden]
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

// chunkBytes is the most that a worker takes at a time. It holds the largest row.
const chunkBytes = 4 << 20

// chunk is a run of rows that lie together in a table.
type chunk struct {
	rank  *rank
	table *table
	rows  []reference.Row
}

func (k *chunk) addr() mem.Addr { return k.table.span.Addr.Add(int64(k.rows[0].At * k.table.rowBytes)) }
func (k *chunk) bytes() int     { return len(k.rows) * k.table.rowBytes }

// chunks cuts up tables. Scales that lie by column make one chunk per expert.
func (r *rank) chunks(tables []table) (all []chunk) {
	for i := range tables {
		t := &tables[i]
		for rows := t.rows; len(rows) > 0 && t.span.Bytes > 0; {
			n := 1
			for n < len(rows) && rows[n].At == rows[0].At+n {
				if t.columns == 0 && (n+1)*t.rowBytes > chunkBytes || t.columns != 0 && rows[n].At%t.columns == 0 {
					break
				}
				n++
			}
			all, rows = append(all, chunk{r, t, rows[:n]}), rows[n:]
		}
	}
	return all
}

// sweep calls f for each chunk of every rank's tables, on all cores. On a GPU, f
// gets the worker's pinned staging; on the CPU, nil.
func (c *crew) sweep(ctx context.Context, tables func(*rank) []table, f func(*chunk, *scratch, []byte) error) error {
	// Taking the ranks in turn spreads the copies over their streams.
	var each [][]chunk
	var all []chunk
	for _, r := range c.ranks {
		each = append(each, r.chunks(tables(r)))
	}
	for len(each) > 0 {
		each = slices.DeleteFunc(each, func(left []chunk) bool { return len(left) == 0 })
		for i, left := range each {
			all, each[i] = append(all, left[0]), left[1:]
		}
	}
	c.progress.Expect(len(all))
	scratches := make([]scratch, c.cores)
	return c.parallel(ctx, len(all), func(worker, i int) error {
		defer c.progress.Step()
		return f(&all[i], &scratches[worker], c.gpus.staging(worker))
	})
}

// fill writes the inputs.
func (c *crew) fill(ctx context.Context) error {
	c.progress.Begin("making the rows")
	return c.sweep(ctx, (*rank).inputs, func(k *chunk, s *scratch, staging []byte) error {
		to := staging
		if staging == nil {
			to = mem.Slice[byte](k.addr(), k.bytes())
		}
		for i, row := range k.rows {
			copy(to[i*k.table.rowBytes:], k.table.content(s, row))
		}
		if staging == nil {
			return nil
		}
		return k.rank.Device().Copy(k.addr(), mem.Of(staging), int64(k.bytes()))
	})
}

// poisonByte makes no valid id or count, and no value that the workload has.
const poisonByte = 0xEE

// poison overwrites what a call is to write.
func (r *rank) poison(ctx context.Context, op *operation) error {
	tables := op.outputs(r)
	if r.gpu != nil {
		for _, t := range tables {
			if err := r.gpu.fill(t.span, poisonByte); err != nil {
				return err
			}
		}
		return r.wait(ctx)
	}
	// The gaps between experts stay untouched, and so take no memory.
	for _, k := range r.chunks(tables) {
		to := mem.Slice[byte](k.addr(), max(len(k.rows), k.table.columns)*k.table.rowBytes)
		to[0] = poisonByte
		for done := 1; done < len(to); {
			done += copy(to[done:], to[:done])
		}
	}
	return nil
}

// wrongRow is a difference from the reference.
type wrongRow struct{ text string }

func (w *wrongRow) Error() string { return w.text }

// check compares what a call wrote with the reference. A difference is noted for
// the report; the error is for a check that could not be made.
func (c *crew) check(ctx context.Context, op *operation) error {
	c.progress.Begin("checking " + op.name)
	for _, r := range c.ranks {
		for _, t := range op.outputs(r) {
			if c.tamper != nil {
				c.tamper(r, &t)
			}
		}
	}
	err := c.sweep(ctx, op.outputs, (*chunk).compare)
	if wrong := new(wrongRow); errors.As(err, &wrong) {
		c.ranks[0].wrong, err = cmp.Or(c.ranks[0].wrong, wrong.text), nil
	}
	return c.agree(ctx, err)
}

func (k *chunk) compare(s *scratch, staging []byte) error {
	t := k.table
	got, err := k.read(staging)
	if err != nil {
		return err
	}
	for i, row := range k.rows {
		have, want := got[i*t.rowBytes:][:t.rowBytes], t.content(s, row)
		if bytes.Equal(have, want) {
			continue
		}
		at, which := 0, ""
		for have[at] == want[at] {
			at++
		}
		if row.Token >= 0 {
			which = fmt.Sprintf(", row %d (token %d of rank %d)", row.At, row.Token, row.Source)
		}
		return &wrongRow{fmt.Sprintf("rank %d, %s%s, byte %d: wanted %#02x, got %#02x", k.rank.Rank(), t.name, which, at, want[at], have[at])}
	}
	return nil
}

// read returns a chunk's rows, one after another.
func (k *chunk) read(staging []byte) ([]byte, error) {
	switch columns := k.table.columns; {
	case columns != 0:
		words := k.table.rowBytes / 4
		byColumn, byRow := make([]uint32, columns*words), make([]uint32, len(k.rows)*words)
		err := k.rank.Read(mem.Bytes(byColumn), k.addr())
		for i := range byRow {
			byRow[i] = byColumn[i%words*columns+i/words]
		}
		return mem.Bytes(byRow), err
	case staging == nil:
		return mem.Slice[byte](k.addr(), k.bytes()), nil
	}
	return staging, k.rank.Device().Copy(mem.Of(staging), k.addr(), int64(k.bytes()))
}
