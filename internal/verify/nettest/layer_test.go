package nettest

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

const topK = 4

// layer is one dispatch and its combine, by rank, on the CPU.
type layer struct {
	seed           uint64
	tokens, hidden int
	// decode plans in the dispatch and splits both calls, so that relays forward.
	decode bool
}

// run makes the layer's calls on one rank, and checks them against the reference.
func (l layer) run(ctx context.Context, g *engine.Group) (err error) {
	var spans []mem.Span
	defer func() {
		for _, s := range spans {
			err = cmp.Or(err, g.Free(s))
		}
	}()
	alloc := func(bytes int64) mem.Span {
		s, err := g.Alloc(max(bytes, 1))
		if err != nil {
			panic(err)
		}
		spans = append(spans, s)
		return s
	}
	self, rowBytes := g.Rank(), 2*l.hidden
	rowsOf := func(s mem.Span, n int) []uint16 { return mem.Slice[uint16](s.Addr, n*l.hidden) }

	want := &reference.Layer{Ranks: g.Size(), Experts: 4 * g.Size(), TopK: topK, NodeOf: g.Topology().Node, Lost: g.Lost(), Tree: reference.Tree{Ranks: true, Nodes: true}}
	for rank := range g.Size() {
		want.IDs = append(want.IDs, workload.Routing{Seed: l.seed, Experts: want.Experts, TopK: topK}.IDs(rank, l.tokens))
	}
	rows, place := workload.NewRows(l.seed, l.hidden), want.Place(self)
	routing, in := engine.Routing{IDs: alloc(int64(8 * topK * l.tokens))}, alloc(int64(l.tokens*rowBytes))
	copy(mem.Slice[int64](routing.IDs.Addr, topK*l.tokens), want.IDs[self])
	for token := range l.tokens {
		copy(rowsOf(in, l.tokens)[token*l.hidden:], rows.Token(self, token))
	}

	p, err := g.NewPlan(plan.Shape{
		Tokens: l.tokens, TopK: topK, Experts: want.Experts, Tree: plan.Tree{Ranks: true, Nodes: true}, Capacity: l.decode, Cap: l.tokens,
	})
	if err != nil {
		return err
	}
	if p.SendTable = alloc(p.SendTableBytes()); !l.decode {
		if err := g.Count(ctx, &p, routing, g.Queue()); err != nil {
			return err
		}
	}
	p.RecvTable = alloc(p.RecvTableBytes())
	finish := func(sent engine.Sent, err error) error {
		if err != nil {
			return err
		}
		return g.Receive(ctx, sent.Serial, 0)
	}

	experts := alloc(int64(p.Rows() * rowBytes))
	dispatch := engine.Dispatch{Route: l.decode, Routing: routing, In: in, RowBytes: rowBytes, Out: experts, Split: l.decode}
	if err := finish(g.Dispatch(ctx, &p, &dispatch, g.Queue())); err != nil {
		return err
	}
	sent := func(source, token int) []byte { return mem.Bytes(rows.Token(source, token)) }
	if err := place.CheckRows(mem.Bytes(rowsOf(experts, place.Size)), rowBytes, sent); err != nil {
		return fmt.Errorf("dispatch of %+v: %w", l, err)
	}

	for _, row := range place.Rows {
		copy(rowsOf(experts, place.Size)[row.At*l.hidden:], rows.Output(row.Source, row.Token, self, -1))
	}
	combine := engine.Combine{In: experts, Out: in, Hidden: l.hidden, Split: l.decode}
	if err := finish(g.Combine(ctx, &p, &combine, g.Queue())); err != nil {
		return err
	}
	sums := reference.Combine{Layer: want, Rank: self, Hidden: l.hidden, Row: func(token, rank, choice int) []uint16 {
		return rows.Output(self, token, rank, choice)
	}}
	if err := sums.Check(rowsOf(in, l.tokens)); err != nil {
		return fmt.Errorf("combine of %+v: %w", l, err)
	}
	return nil
}

// exercise runs layers with messages of one piece and of many, in one wave and
// in several.
func exercise(ctx context.Context, g *engine.Group) error {
	for _, l := range []layer{
		{seed: 1, tokens: 3, hidden: 24},
		{seed: 2, tokens: 16, hidden: 512, decode: true},
		{seed: 3, tokens: 300, hidden: 4096},
		{seed: 4, tokens: 48, hidden: 4096, decode: true},
	} {
		if err := l.run(ctx, g); err != nil {
			return err
		}
	}
	return nil
}

// joinLocal returns a group of goroutines on the CPU, with nodes of these sizes,
// that lasts until the test ends. Unless s says otherwise it sees no variable.
func joinLocal(t testing.TB, s engine.Settings, nodeSizes ...int) []*engine.Group {
	t.Helper()
	for _, size := range nodeSizes {
		s.Size += size
	}
	s.NodeSizes, s.Device, s.Log = nodeSizes, device.CPU, cmp.Or(s.Log, slog.New(slog.DiscardHandler))
	s.Transport, s.Timeout = cmp.Or(s.Transport, "tcp"), cmp.Or(s.Timeout, time.Minute)
	s.Heap = cmp.Or(s.Heap, 16<<20)
	if s.Getenv == nil {
		s.Getenv = func(string) string { return "" }
	}
	groups, err := engine.JoinLocal(t.Context(), s)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { must(t, each(groups, (*engine.Group).Close)) })
	return groups
}

// each runs f on all ranks at once, and returns their errors.
func each(groups []*engine.Group, f func(*engine.Group) error) []error {
	errs := make([]error, len(groups))
	var ranks sync.WaitGroup
	for rank, g := range groups {
		ranks.Go(func() { errs[rank] = f(g) })
	}
	ranks.Wait()
	return errs
}

func must(t testing.TB, errs []error) {
	t.Helper()
	for rank, err := range errs {
		if err != nil {
			t.Errorf("rank %d: %v", rank, err)
		}
	}
	if t.Failed() {
		t.FailNow()
	}
}

func exerciseAll(t *testing.T, groups []*engine.Group) {
	t.Helper()
	must(t, each(groups, func(g *engine.Group) error { return exercise(t.Context(), g) }))
}
