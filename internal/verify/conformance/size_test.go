package conformance

import (
	"bytes"
	"fmt"
	"slices"
	"testing"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/reference"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// TestHeaps makes the same calls in heaps from the least up. All must give the
// reference's bytes, and so each other's.
func TestHeaps(t *testing.T) {
	onPaths(t, path.leads, func(t *testing.T, p path) {
		x := exchange{
			Seed: uint64(*seed), Tokens: by(p, 40, 24, 400), Experts: 6, TopK: 4, Skew: 1, RowBytes: 14336, Hidden: 7168,
			ByExpert: true, Weigh: true, Weighted: true, Capacity: true, Tight: true,
		}
		for i, heap := range by(p, []int64{1, 2<<20 + 12345, 5 << 20, 64 << 20}, []int64{1, 7 << 20}, []int64{1, 7 << 20, 1 << 30}) {
			t.Run(fmt.Sprint(heap), func(t *testing.T) {
				m := newTeam(t, spec{Path: p, Nodes: nodes(1, 2), Heap: heap})
				m.mustPlay(t, job{Script: inWaves, Plans: []exchange{x}, Waves: 3 - 2*i})
			})
		}
	})
}

// TestOverflow goes past row 299,594 at hidden 7168, whose offset needs 33 bits:
// first with that many tokens on one rank, and then with that many choices.
func TestOverflow(t *testing.T) {
	// It needs 9 GB of memory, and is too slow on the other paths.
	testenv.From(t, testenv.Long)
	wanted := func(p path) bool { return p.realGPU() || p.leads() && !p.GPU }
	onPaths(t, wanted, func(t *testing.T, p path) {
		// The tokens are on the first rank, and the one expert is on the second.
		byRank := exchange{Tokens: 299_600, Spread: lastEmpty, Experts: 1, TopK: 1, RowBytes: 14336, Hidden: 7168}
		byExpert := byRank
		byExpert.Tokens, byExpert.TopK, byExpert.ByExpert, byExpert.Tree = 4700, 64, true, plan.Tree{Ranks: true}
		for _, x := range []exchange{byRank, byExpert} {
			m := newTeam(t, spec{Path: p, Nodes: nodes(1, 2), Timeout: 10 * spec{Path: p}.timeout()})
			m.mustPlay(t, job{Script: overflow, Plans: []exchange{x}})
			check(t, m.close())
		}
	})
}

// overflow keeps no image of its rows, and gives the delivered ones straight back.
var overflow = script("overflow", func(r *rank, j job) {
	p := r.readyPlan(j.Plans[0])
	c, rowBytes := r.newCall(p, "overflow"), int64(p.RowBytes)
	token := func(source, token int) []uint16 { return pool().With(c.seed, p.Hidden).Token(source, token) }
	sent, err := r.Alloc(int64(p.tokens) * rowBytes)
	r.must(err)
	received, err := r.Alloc(int64(p.plan.Rows()) * rowBytes)
	r.must(err)
	r.inPieces(sent, rowBytes, true, func(i int) []byte { return mem.Bytes(token(r.Rank(), i)) })
	r.flush()
	r.barrier()

	c.dispatch = &engine.Dispatch{In: sent, Out: received, RowBytes: p.RowBytes}
	r.must(c.run())
	r.inPieces(received, rowBytes, false, func(i int) []byte {
		// With one expert, the rows lie in the order of their arrival.
		return mem.Bytes(token(p.place.Rows[i].Source, p.place.Rows[i].Token))
	})
	poisoned := bytes.Repeat([]byte{poison}, p.RowBytes)
	r.inPieces(sent, rowBytes, true, func(int) []byte { return poisoned })
	r.barrier()

	c.combine = &engine.Combine{In: received, Out: sent, Hidden: p.Hidden}
	r.must(c.run())
	want := make([]uint16, p.Hidden)
	sum := reference.Combine{Layer: &p.Layer, Rank: r.Rank(), Hidden: p.Hidden, Row: func(i, _, _ int) []uint16 { return token(r.Rank(), i) }}
	r.inPieces(sent, rowBytes, false, func(i int) []byte {
		sum.Token(want, i)
		return mem.Bytes(want)
	})
})

// inPieces writes rows to the device or compares them, a few at a time.
func (r *rank) inPieces(s mem.Span, rowBytes int64, write bool, row func(int) []byte) {
	whole := make([]byte, 1024*rowBytes)
	for at := int64(0); at < s.Bytes; at += int64(len(whole)) {
		piece, i := whole[:min(int64(len(whole)), s.Bytes-at)], int(at/rowBytes)
		if !write {
			r.must(r.Read(piece, s.Addr.Add(at)))
		}
		for data := range slices.Chunk(piece, int(rowBytes)) {
			if want := row(i); write {
				copy(data, want)
			} else if !bytes.Equal(data, want) {
				r.failf("row %d of %d: wanted %x..., got %x...", i, s.Bytes/rowBytes, want[:8], data[:8])
			}
			i++
		}
		if write {
			r.must(r.Write(s.Addr.Add(at), piece))
		}
	}
}
