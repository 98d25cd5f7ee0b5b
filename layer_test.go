package shunter_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/shunter-ep/shunter"
	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

const hidden, topK, experts = 200, 3, 7

// variant is one way to run a layer.
type variant struct {
	name          string
	plan          shunter.PlanArgs
	cast          shunter.Cast
	element       shunter.Element
	shared, split bool
	perNode       int
}

// words returns the length of a row in 16-bit words.
func (v variant) words() int { return hidden * reference.Element(v.element).Words() }

// layer is one rank's part in a layer, with the reference for it.
type layer struct {
	variant
	g         *shunter.Group
	reference *reference.Layer
	rows      *workload.Rows
	weights   []float32
	// kept has the ids that a combine with late weights is given.
	kept      []int64
	placement *reference.Placement

	p        *shunter.Plan
	dispatch shunter.DispatchArgs
	combine  shunter.CombineArgs
}

// newLayer gives rank 1 no tokens. With a cap, it reuses a plan that it is given.
func newLayer(ctx context.Context, g *shunter.Group, v variant, seed uint64, p *shunter.Plan) (_ *layer, err error) {
	l := &layer{variant: v, g: g, p: p, rows: workload.NewRows(seed, v.words()), reference: &reference.Layer{
		Ranks: g.Size(), Lost: g.Lost(), Experts: experts, TopK: topK, ByExpert: v.plan.Layout == shunter.ByExpert,
		Align: v.plan.Align, ExpertStride: v.plan.ExpertStride,
		Tree: reference.Tree{Ranks: !v.plan.LateWeights, Nodes: v.perNode > 0},
	}}
	for rank := range g.Size() {
		tokens := []int{5 + int(seed), 0, 3}[rank]
		l.reference.IDs = append(l.reference.IDs, workload.Routing{Seed: seed, Experts: experts, TopK: topK, Dropped: 0.1}.IDs(rank, tokens))
		l.reference.NodeOf = append(l.reference.NodeOf, rank/cmp.Or(v.perNode, g.Size()))
	}
	rank, tokens := g.Rank(), l.reference.Tokens(g.Rank())
	l.weights, l.placement = workload.Weights(seed, rank, tokens, topK), l.reference.Place(rank)
	var x, bias []uint16
	for token := range tokens {
		x, bias = append(x, l.rows.Token(rank, token)...), append(bias, l.rows.Bias(0, rank, token)...)
	}
	d, m, ids := &l.dispatch, &l.combine, upload(g, l.reference.IDs[rank])
	if v.plan.TopK, v.plan.Experts = topK, experts; v.plan.Cap > 0 {
		d.Tokens, d.IDs = tokens, ids
	} else {
		v.plan.Tokens, v.plan.IDs, l.p = tokens, ids, nil
	}
	if l.p == nil {
		if l.p, err = g.Plan(ctx, v.plan); err != nil {
			return nil, err
		}
	}
	rows := l.p.Rows()
	alloc := func(bytes int) shunter.Buffer {
		if v.shared {
			return must(g.AllocShared(ctx, bytes+32)).Slice(32, 32+bytes)
		}
		return must(g.Alloc(bytes))
	}
	d.In, d.RowBytes, d.Cast, d.Out = upload(g, x), 2*v.words(), v.cast, alloc(2*rows*v.words())
	d.Element, m.Element = v.element, v.element
	d.Counts = must(g.Alloc(4 * len(l.placement.Counts)))
	if v.cast != shunter.NoCast {
		d.OutScales.Words = must(g.Alloc(8 * rows))
	}
	returned := make([]uint16, rows*v.words())
	for _, row := range l.placement.Rows {
		copy(returned[row.At*v.words():], l.rows.Output(row.Source, row.Token, rank, row.Choice))
	}
	m.In, m.Hidden, m.Out, m.Biases[1] = alloc(2*rows*v.words()), hidden, must(g.Alloc(2*tokens*v.words())), upload(g, bias)
	switch weights := upload(g, l.weights); {
	case v.plan.LateWeights:
		if l.kept = slices.Clone(l.reference.IDs[rank]); tokens > 0 {
			l.kept[1], l.kept[topK] = -1, -1
		}
		m.Weights, m.IDs = weights, upload(g, l.kept)
	case v.plan.Layout == shunter.ByExpert:
		d.Weights, d.OutWeights = weights, must(g.Alloc(4*rows))
		m.RowWeights = d.OutWeights
	default:
		d.OutIDs = must(g.Alloc(8 * rows * topK))
	}
	return l, shunter.Write(m.In, returned)
}

func (l *layer) run(ctx context.Context) error {
	if !l.split {
		return cmp.Or(l.g.Dispatch(ctx, l.p, l.dispatch), l.g.Combine(ctx, l.p, l.combine))
	}
	pending, err := l.g.StartDispatch(ctx, l.p, l.dispatch)
	if err = cmp.Or(err, pending.Finish(ctx)); err != nil {
		return err
	}
	pending, err = l.g.StartCombine(ctx, l.p, l.combine)
	return cmp.Or(err, pending.Finish(ctx))
}

func (l *layer) check() error {
	rank, d := l.g.Rank(), &l.dispatch
	sent := func(source, token int) (data []byte, scales []uint32) {
		if l.cast == shunter.NoCast {
			return mem.Bytes(l.rows.Token(source, token)), nil
		}
		scaling := map[shunter.Cast]reference.Scaling{
			shunter.CastFP8: reference.Plain, shunter.CastFP8PowerOfTwo: reference.PowerOfTwo, shunter.CastFP8UE8M0: reference.UE8M0,
		}
		return reference.Cast(nil, nil, l.rows.Token(source, token), scaling[l.cast])
	}
	data, scales := sent(0, 0)
	err := l.placement.CheckRows(download[byte](d.Out), len(data), func(source, token int) []byte {
		data, _ := sent(source, token)
		return data
	})
	err = errors.Join(err, l.placement.CheckRows(download[byte](d.OutScales.Words), 4*len(scales), func(source, token int) []byte {
		_, scales := sent(source, token)
		return mem.Bytes(scales)
	}))
	if counts := download[int32](d.Counts); !slices.Equal(counts, l.placement.Counts) {
		err = errors.Join(err, fmt.Errorf("the counts are %v, not %v", counts, l.placement.Counts))
	}
	if counts := l.p.ExpertCounts(); l.plan.Cap == 0 && fmt.Sprint(counts) != fmt.Sprint(l.placement.Counts) {
		err = errors.Join(err, fmt.Errorf("the plan's counts are %v, not %v", counts, l.placement.Counts))
	}
	for i, id := range download[int64](d.OutIDs)[:min(d.OutIDs.Len()/8, topK*len(l.placement.Rows))] {
		if want := l.placement.LocalID(l.placement.Rows[i/topK], i%topK); id != want {
			err = errors.Join(err, fmt.Errorf("id %d is %d, not %d", i, id, want))
		}
	}
	sum := reference.Combine{
		Layer: l.reference, Rank: rank, Hidden: hidden, Element: reference.Element(l.element), IDs: l.kept,
		Row:    func(token, owner, choice int) []uint16 { return l.rows.Output(rank, token, owner, choice) },
		Biases: []func(int) []uint16{func(token int) []uint16 { return l.rows.Bias(0, rank, token) }},
	}
	if l.reference.ByExpert {
		sum.Weights = l.weights
	}
	return errors.Join(err, sum.Check(download[uint16](l.combine.Out)))
}

var decode = shunter.PlanArgs{Layout: shunter.ByExpert, Cap: 8, ExpertStride: 24}

func TestLayersMatchTheReference(t *testing.T) {
	late := decode
	late.LateWeights = true
	onBothDevices(t, func(t *testing.T, device string) {
		for _, v := range []variant{
			{name: "by rank"},
			{name: "shared", shared: true},
			{name: "aligned", plan: shunter.PlanArgs{Layout: shunter.ByExpert, Align: 4}, cast: shunter.CastFP8PowerOfTwo},
			{name: "two nodes", plan: shunter.PlanArgs{Layout: shunter.ByExpert}, perNode: 2},
			{name: "FP16", element: shunter.ElementFP16, shared: true},
			{name: "FP32", element: shunter.ElementFP32, plan: shunter.PlanArgs{Layout: shunter.ByExpert}, perNode: 2},
			{name: "by rank with a cap", plan: shunter.PlanArgs{Cap: 8}},
			{name: "decode", plan: decode, cast: shunter.CastFP8, split: true},
			{name: "late weights", plan: late, cast: shunter.CastFP8UE8M0, shared: true},
		} {
			t.Run(v.name, func(t *testing.T) {
				onAll(t, join(t, shunter.Config{Size: 3, Device: device, RanksPerNode: v.perNode}), func(ctx context.Context, g *shunter.Group) error {
					var p *shunter.Plan
					for seed := range uint64(2) {
						l, err := newLayer(ctx, g, v, seed, p)
						if err != nil {
							return err
						}
						if err := cmp.Or(l.run(ctx), l.check()); err != nil {
							return err
						}
						p = l.p
					}
					return p.Free(ctx)
				})
			})
		}
	})
}

func TestTheSteadyStateAllocatesNothing(t *testing.T) {
	onBothDevices(t, func(t *testing.T, device string) {
		if raced && device == shunter.CUDA {
			return // The race detector makes calls into the driver allocate.
		}
		for _, v := range []variant{{name: "bulk", shared: true}, {name: "decode", plan: decode, cast: shunter.CastFP8, split: true}} {
			const runs = 10
			onAll(t, join(t, shunter.Config{Size: 2, Device: device}), func(ctx context.Context, g *shunter.Group) error {
				l, err := newLayer(ctx, g, v, 1, nil)
				if err != nil {
					return err
				}
				step := func() { err = cmp.Or(err, l.run(ctx)) }
				step()
				if g.Rank() != 0 {
					for range runs + 1 {
						step()
					}
				} else if n := testing.AllocsPerRun(runs, step); n != 0 {
					return fmt.Errorf("%s makes %v allocations per layer", v.name, n)
				}
				return err
			})
		}
	})
}

func TestReadAndFreeFollowCallsOnTheCallersStream(t *testing.T) {
	needGPU(t)
	onAll(t, join(t, shunter.Config{Size: 2, Device: shunter.CUDA, GPU: new(0)}), func(ctx context.Context, g *shunter.Group) error {
		l := must(newLayer(ctx, g, variant{plan: decode}, 1, nil))
		cuda := must(driver.Open(must(driver.GetDevice(0))))
		check(cuda.Enter())
		stream := must(cuda.NewStream(0))
		defer func() {
			check(cuda.DestroyStream(stream))
			cuda.Leave()
			check(cuda.Close())
		}()
		l.dispatch.Stream, l.combine.Stream = shunter.Stream(stream), shunter.Stream(stream)
		// Rank 0's calls are still waiting when it frees an input and reads the outputs.
		time.Sleep(time.Duration(g.Rank()) * 100 * time.Millisecond)
		return errors.Join(l.run(ctx), l.combine.Biases[1].Free(ctx), l.check(), g.Sync(ctx, l.combine.Stream))
	})
}

func TestCallsOnAStreamCanBeCaptured(t *testing.T) {
	needGPU(t)
	groups := join(t, shunter.Config{Size: 2, Device: shunter.CUDA, GPU: new(0)})
	type rank struct {
		*layer
		cuda   *driver.Context
		stream driver.Stream
		replay driver.GraphExec
	}
	ranks := make([]rank, len(groups))
	// Making a graph can wait for the whole GPU, so none runs until all exist.
	onAll(t, groups, func(ctx context.Context, g *shunter.Group) error {
		r := &ranks[g.Rank()]
		r.layer = must(newLayer(ctx, g, variant{plan: decode, cast: shunter.CastFP8, split: true}, 1, nil))
		return nil
	})
	for i := range ranks {
		r := &ranks[i]
		r.cuda = must(driver.Open(must(driver.GetDevice(0))))
		check(r.cuda.Enter())
		r.stream = must(r.cuda.NewStream(0))
		r.dispatch.Stream, r.combine.Stream = shunter.Stream(r.stream), shunter.Stream(r.stream)
		r.dispatch.In = shunter.FromDevicePointer(r.dispatch.In.Pointer(), r.dispatch.In.Len())
		check(r.cuda.BeginCapture(r.stream, driver.CaptureThreadLocal))
		check(r.run(t.Context()))
		graph := must(r.cuda.EndCapture(r.stream))
		r.replay = must(r.cuda.Instantiate(graph))
		check(r.cuda.DestroyGraph(graph))
		r.cuda.Leave()
	}
	onAll(t, groups, func(ctx context.Context, g *shunter.Group) error {
		r := &ranks[g.Rank()]
		check(r.cuda.Enter())
		defer r.cuda.Leave()
		return cmp.Or(r.cuda.GraphLaunch(r.replay, r.stream), r.cuda.GraphLaunch(r.replay, r.stream), g.Sync(ctx, r.dispatch.Stream), r.check())
	})
	for _, r := range ranks {
		check(r.cuda.Enter())
		check(errors.Join(r.cuda.DestroyGraphExec(r.replay), r.cuda.DestroyStream(r.stream)))
		r.cuda.Leave()
		check(r.cuda.Close())
	}
}
