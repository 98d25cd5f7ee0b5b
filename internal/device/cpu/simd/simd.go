// Package simd holds the CPU's routines for rows: copy, weighted sum and the
// casts. Each comes in AVX-512, AVX2 and portable Go, and all three give
// the same bytes. No routine allocates, and none touches a byte outside the
// rows that it is given.
package simd

//go:generate go run -C _gen . -out ../kernels_amd64.s -stubs ../kernels_amd64.go -pkg simd

import (
	"fmt"
	"slices"
	"strings"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// isa is an instruction set. The routines switch on it rather than call through
// function values, because those would move their callers' slices to the heap.
type isa uint8

const (
	avx512 isa = iota
	avx2
	portable
)

// Set is the routines for one instruction set. It is safe for concurrent use.
type Set struct {
	isa   isa
	name  string
	needs string
}

// sets is ordered from the fastest to the slowest.
var sets = []Set{
	{avx512, "avx512", "an x86-64 CPU with AVX-512 F, BW, DQ and VL"},
	{avx2, "avx2", "an x86-64 CPU with AVX2 and FMA"},
	{portable, "portable", ""},
}

// Select returns the set called "avx512", "avx2" or "portable". The empty name
// selects the fastest set that this CPU runs.
func Select(name string) (*Set, error) {
	return selectFrom(name, Available())
}

func selectFrom(name string, available []string) (*Set, error) {
	if name == "" {
		name = available[0]
	}
	choices := strings.Join(available, ", ")
	i := slices.IndexFunc(sets, func(s Set) bool { return s.name == name })
	if i < 0 {
		return nil, fmt.Errorf("unknown instruction set %q: on this CPU, choose one of: %s", name, choices)
	}
	if !slices.Contains(available, name) {
		return nil, fmt.Errorf("instruction set %q needs %s: on this CPU, choose one of: %s", name, sets[i].needs, choices)
	}
	return &sets[i], nil
}

// Available returns the names of the sets that this CPU runs, fastest first.
func Available() []string {
	var names []string
	for _, s := range sets {
		if s.isa.supported() {
			names = append(names, s.name)
		}
	}
	return names
}

// Name returns the name by which Select knows s.
func (s *Set) Name() string { return s.name }

// Copy writes the bytes at src to every one of dsts, and reads them from memory
// only once. Any alignment will do, but no two of the ranges may overlap.
//
// Stream asks for stores that bypass the cache, which is faster for data that
// does not fit in it. Call Fence before telling another thread about them.
func (s *Set) Copy(dsts []mem.Addr, src mem.Addr, bytes int64, stream bool) {
	if len(dsts) > 0 && bytes > 0 {
		s.isa.copy(dsts, src, bytes, stream)
	}
}

// Fence orders this thread's earlier streaming stores before its later stores.
// Copy and Sum do not fence, so that one fence can serve many rows.
func (s *Set) Fence() { s.isa.fence() }

// maxDepth is the number of groups of a sum that can be open at once.
const maxDepth = 2

// Term is one row of a sum, with the brackets around it.
type Term struct {
	// Row is the address of the values, which is a multiple of their size.
	Row mem.Addr
	// Weight multiplies the row.
	Weight float32
	// Open is the number of groups that start before this term, and Close is
	// the number that end after it. A group's sum is rounded to the rows' type.
	Open, Close uint8
}

// Sum writes n values to dst, which is a multiple of their size. They and the rows
// are of type e, which is BF16, FP16 or FP32. Each is worked out in FP32 as follows:
//
//	acc = +0
//	for each term:
//		Open times:  push acc; acc = +0
//		acc = fma(Weight, x, acc)
//		Close times: acc = pop + e(acc)
//	dst = e(acc)
//
// Rounding is to nearest even, denormals are kept and every NaN gets all bits but
// the sign, which is how PTX defines fma.rn.f32 and cvt.rn. Sum panics if groups
// nest more than two deep, or if a term closes a group that is not open.
//
// The destination may be one of the rows, but may not overlap one otherwise.
// Stream is as for Copy.
func (s *Set) Sum(dst mem.Addr, e layout.Element, terms []Term, n int, stream bool) {
	depth := 0
	for i, t := range terms {
		depth += int(t.Open)
		if depth > maxDepth || depth < int(t.Close) {
			panic(fmt.Sprintf("simd: term %d is at depth %d and closes %d groups; the depth must stay within 0 and %d",
				i, depth, t.Close, maxDepth))
		}
		depth -= int(t.Close)
	}
	if len(terms) == 0 {
		clear(mem.Slice[byte](dst, n*int(e.Bytes())))
		return
	}
	s.isa.sum(dst, e, terms, n, stream)
}

// Cast turns the n BF16 values at src into values of a format at dst, and writes their scale
// words to scales. layout.ScaleType has the arithmetic, and says where global counts. The address
// src is a multiple of 2; dst and scales may have any alignment. Only FP8 in blocks of 128 has
// vector routines.
func (s *Set) Cast(dst, scales, src mem.Addr, n int, f layout.Format, global float32) {
	clear(mem.Slice[byte](scales, 4*f.ScaleWords(n))[f.Blocks(n)*f.ScaleBytes():])
	s.isa.cast(dst, scales, src, n, f, global)
}
