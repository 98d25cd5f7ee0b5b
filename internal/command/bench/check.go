package bench

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// chunkBytes is the most that a worker takes at a time. It holds the largest row.
const chunkBytes = 4 << 20

// chunk is a run of rows that lie together in a table.
type chunk struct {
	rank  *rank
	table *table
	rows  []reference.Row
}

func (k *chunk) bytes() int { return len(k.rows) * k.table.rowBytes }

func (k *chunk) addr() mem.Addr {
	t, at := k.table, k.rows[0].At
	if t.swizzled {
		at = at / t.columns * t.expertRows()
	}
	return t.span.Addr.Add(int64(at * t.rowBytes))
}

// expertRows returns the rows for which each expert has room, in a table that has columns.
func (t *table) expertRows() int {
	if t.swizzled {
		return mem.Align(t.columns, layout.TileRows)
	}
	return t.columns
}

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

// eachChunk calls f for each chunk of every rank's tables, on all cores. On a GPU, f
// gets the worker's pinned staging; on the CPU, nil.
func (c *localRanks) eachChunk(ctx context.Context, tables func(*rank) []table, f func(*chunk, *scratch, []byte) error) error {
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

// fill writes some inputs.
func (c *localRanks) fill(ctx context.Context, inputs func(*rank) []table) error {
	c.progress.Begin("making the rows")
	return c.eachChunk(ctx, inputs, func(k *chunk, s *scratch, staging []byte) error {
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
		to := mem.Slice[byte](k.addr(), max(len(k.rows), k.table.expertRows())*k.table.rowBytes)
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
func (c *localRanks) check(ctx context.Context, op *operation) error {
	c.progress.Begin("checking " + op.name)
	for _, r := range c.ranks {
		for _, t := range op.outputs(r) {
			if c.tamper != nil {
				c.tamper(r, &t)
			}
		}
	}
	err := c.eachChunk(ctx, op.outputs, (*chunk).compare)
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
	switch columns := k.table.expertRows(); {
	case columns != 0:
		words := k.table.rowBytes / 4
		byColumn, byRow := make([]uint32, columns*words), make([]uint32, len(k.rows)*words)
		err := k.rank.Read(mem.Bytes(byColumn), k.addr())
		for i := range byRow {
			if byRow[i] = byColumn[i%words*columns+i/words]; k.table.swizzled {
				byRow[i] = byColumn[reference.SwizzledAt(i/words, i%words, words)]
			}
		}
		return mem.Bytes(byRow), err
	case staging == nil:
		return mem.Slice[byte](k.addr(), k.bytes()), nil
	}
	return staging, k.rank.Device().Copy(mem.Of(staging), k.addr(), int64(k.bytes()))
}
