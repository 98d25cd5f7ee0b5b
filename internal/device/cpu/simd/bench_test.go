package simd

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Every benchmark counts the bytes read plus the bytes written, on one thread.

const (
	rowValues = 7168
	rowBytes  = 2 * rowValues
)

// rowPool deals out rows, over and over.
type rowPool struct {
	rows []mem.Addr
	at   int
}

func newRowPool(b *testing.B, bytes int) *rowPool {
	base := mem.Of(mapBytes(b, bytes))
	r := rand.New(rand.NewPCG(3, 0))
	pattern := make([]uint16, rowValues)
	for i := range pattern {
		pattern[i] = toBF16(float32(r.NormFloat64()))
	}
	p := &rowPool{}
	for i := range bytes / rowBytes {
		row := base.Add(int64(i) * rowBytes)
		copy(mem.Slice[uint16](row, rowValues), pattern)
		p.rows = append(p.rows, row)
	}
	return p
}

// reorder returns a pool of the same rows in which every ways-th row that is
// dealt continues the same run of memory. Zero ways shuffles the rows.
func (p *rowPool) reorder(ways int) *rowPool {
	order := rand.New(rand.NewPCG(4, 0)).Perm(len(p.rows))
	if ways > 0 {
		order = order[:len(order)/ways*ways]
		for i := range order {
			order[i] = i%ways*(len(order)/ways) + i/ways
		}
	}
	q := &rowPool{}
	for _, i := range order {
		q.rows = append(q.rows, p.rows[i])
	}
	return q
}

func (p *rowPool) next() mem.Addr {
	if p.at++; p.at == len(p.rows) {
		p.at = 0
	}
	return p.rows[p.at]
}

// level is where a benchmark's rows lie.
type level struct {
	in, out          *rowPool
	stream, shuffled bool
}

// pools returns the rows for a call that reads and writes so many at a time.
func (l level) pools(reads, writes int) (in, out *rowPool) {
	if l.shuffled {
		reads, writes = 0, 0
	}
	return l.in.reorder(reads), l.out.reorder(writes)
}

// eachLevel runs body on rows that fit in the second-level cache, and then on
// rows that are far larger than the last level: first in order, as in the layout
// by rank, then shuffled, which is the worst that routing can do.
func eachLevel(b *testing.B, body func(b *testing.B, l level)) {
	b.Run("cache", func(b *testing.B) { body(b, level{in: newRowPool(b, 128<<10), out: newRowPool(b, 128<<10)}) })
	in, out := newRowPool(b, 256<<20), newRowPool(b, 256<<20)
	b.Run("memory", func(b *testing.B) { body(b, level{in: in, out: out, stream: true}) })
	b.Run("shuffled", func(b *testing.B) { body(b, level{in: in, out: out, stream: true, shuffled: true}) })
}

// BenchmarkFloor is the memory's copy rate: Go's copy of one large block.
func BenchmarkFloor(b *testing.B) {
	const bytes = 256 << 20
	all := mapBytes(b, 2*bytes)
	for i := range all {
		all[i] = 1
	}
	b.SetBytes(2 * bytes)
	for b.Loop() {
		copy(all[:bytes], all[bytes:])
	}
}

func eachShape(b *testing.B, label string, body func(b *testing.B, s *Set, rows int)) {
	for _, s := range allSets(b) {
		for _, rows := range []int{1, 2, 4, 8} {
			b.Run(fmt.Sprintf("%s/%s=%d", s.Name(), label, rows), func(b *testing.B) {
				b.SetBytes(int64(rows+1) * rowBytes)
				body(b, s, rows)
			})
		}
	}
}

func BenchmarkCopy(b *testing.B) {
	eachLevel(b, func(b *testing.B, l level) {
		eachShape(b, "dsts", func(b *testing.B, s *Set, rows int) {
			in, out := l.pools(1, rows)
			dsts := make([]mem.Addr, rows)
			for b.Loop() {
				for i := range dsts {
					dsts[i] = out.next()
				}
				s.Copy(dsts, in.next(), rowBytes, l.stream)
			}
		})
	})
}

func BenchmarkSum(b *testing.B)     { benchmarkSum(b, layout.ElementBF16) }
func BenchmarkSumFP16(b *testing.B) { benchmarkSum(b, layout.ElementFP16) }
func BenchmarkSumFP32(b *testing.B) { benchmarkSum(b, layout.ElementFP32) }

// benchmarkSum sums rows of the same bytes, whatever their type.
func benchmarkSum(b *testing.B, e layout.Element) {
	eachLevel(b, func(b *testing.B, l level) {
		eachShape(b, "terms", func(b *testing.B, s *Set, rows int) {
			in, out := l.pools(rows, 1)
			terms := make([]Term, rows)
			for b.Loop() {
				for i := range terms {
					terms[i] = Term{Row: in.next(), Weight: 0.3}
				}
				s.Sum(out.next(), e, terms, rowBytes/int(e.Bytes()), l.stream)
			}
		})
	})
}

func BenchmarkCast(b *testing.B) {
	eachLevel(b, func(b *testing.B, l level) {
		for _, s := range allSets(b) {
			b.Run(s.Name(), func(b *testing.B) {
				in, out := l.pools(1, 1)
				b.SetBytes(rowBytes + rowValues + 4*rowValues/128)
				for b.Loop() {
					dst := out.next()
					s.Cast(dst, dst.Add(rowValues), in.next(), rowValues, fp8Format(false), 0)
				}
			})
		}
	})
}
