package bench

import (
	"context"
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// rank holds one rank's memory and the arguments of its calls.
type rank struct {
	*engine.Group
	local *localRanks
	gpu   *gpuRank

	plan engine.Plan
	// empty is a plan without tokens. Counting it is a barrier between processes.
	empty    engine.Plan
	dispatch engine.Dispatch
	combine  engine.Combine
	placing  engine.Placing
	sent     engine.Sent

	// tokens and received say which rows its buffers have, in ascending order.
	tokens, received []reference.Row
	placement        *reference.Placement
	weights          []float32
	// counts is what the latest checked dispatch counted, and wrong the first
	// mistake that a check found.
	counts []int32
	wrong  string

	spans []span
	// owned is what alloc has given, and err the first failure of an allocation.
	owned []mem.Span
	err   error
}

func (r *rank) alloc(bytes int) mem.Span {
	if r.err != nil {
		return mem.Span{}
	}
	s, err := r.Alloc(int64(bytes))
	if err != nil {
		r.err = fmt.Errorf("rank %d cannot allocate %s: %w", r.Rank(), cli.Size(float64(bytes)), err)
	}
	r.owned = append(r.owned, s)
	return s
}

// release frees the rank's memory, and leaves its group fit for another job.
func (r *rank) release(ctx context.Context) error {
	err := errors.Join(r.FreePlacer(r.placing.Placer), r.FreeShared(ctx, r.dispatch.Shared))
	for _, s := range r.owned {
		err = errors.Join(err, r.Free(s))
	}
	return err
}

// upload returns a copy of values on the rank's device.
func upload[T any](r *rank, values []T) mem.Span {
	s := r.alloc(len(mem.Bytes(values)))
	if r.err == nil {
		r.err = r.Write(s.Addr, mem.Bytes(values))
	}
	return s
}

// prepareBarrier makes the empty plan.
func (r *rank) prepareBarrier(context.Context) error {
	r.empty, r.err = r.NewPlan(plan.Shape{TopK: 1, Experts: 1})
	if r.err == nil {
		r.empty.SendTable = r.alloc(int(r.empty.SendTableBytes()))
	}
	return r.err
}

// prepareTokens allocates what does not depend on the counts.
func (r *rank) prepareTokens(ctx context.Context) error {
	c := r.local
	tokens := c.routing.Tokens(r.Rank())
	r.weights = workload.Weights(seed, r.Rank(), tokens, c.TopK)
	r.placement = c.routing.Place(r.Rank())
	r.tokens, r.received = make([]reference.Row, tokens), byPosition(r.placement.Rows)
	for token := range r.tokens {
		r.tokens[token] = reference.Row{At: token, Source: r.Rank(), Token: token}
	}
	shape := c.shape(tokens)
	if shape.Capacity && !c.Decode {
		shape.MaxRows = max(spareRoom*r.placement.Size, 1)
	}
	if r.plan, r.err = r.NewPlan(shape); r.err != nil {
		return r.err
	}
	r.plan.SendTable = r.alloc(int(r.plan.SendTableBytes()))
	bytes, scales := c.inputBytes()
	r.dispatch = engine.Dispatch{
		Route: c.capped(), Routing: engine.Routing{IDs: r.prepareIDs(ctx)},
		In: r.alloc(tokens * bytes), RowBytes: bytes,
		InScales: engine.Scales{Span: r.alloc(4 * tokens * scales)}, ScaleWords: scales,
		Counts: r.alloc(4 * len(r.placement.Counts)),
	}
	if c.Decode {
		r.dispatch.Cast = casts[c.Dtype]
	}
	if r.dispatch.Cast == layout.CastNVFP4 {
		r.dispatch.GlobalScale, r.dispatch.OutScales.Swizzled = upload(r, []float32{workload.GlobalScale}), true
	}
	r.combine = engine.Combine{Out: r.alloc(2 * tokens * c.Hidden), Hidden: c.Hidden}
	if c.LateWeights {
		r.combine.Weights = upload(r, r.weights)
	} else {
		r.dispatch.Weighted, r.dispatch.Weights = true, upload(r, r.weights)
	}
	return r.err
}

// count makes the plan of a bulk call.
func (r *rank) count(ctx context.Context) error {
	if err := r.place(r.Queue()); err != nil {
		return err
	}
	return r.Count(ctx, &r.plan, r.dispatch.Routing, r.Queue())
}

// queue returns where the rank's calls run.
func (r *rank) queue() device.Queue {
	q := r.Queue()
	q.Overlaps = r.local.Overlap
	return q
}

// prepareRows allocates the experts' side, once the plan has its sizes.
func (r *rank) prepareRows(ctx context.Context) error {
	c, d, m, rows := r.local, &r.dispatch, &r.combine, r.plan.Rows()
	bytes, scales := c.sentBytes()
	// Swizzled scales fill whole tiles.
	var spare int
	if stride := c.routing.ExpertStride; d.OutScales.Swizzled {
		spare = rows / stride * (mem.Align(stride, layout.TileRows) - stride)
	}
	if !c.Shared {
		d.Out, d.OutScales.Span, m.In = r.alloc(rows*bytes), r.alloc(4*(rows+spare)*scales), r.alloc(2*rows*c.Hidden)
		return r.prepareMetadata()
	}
	// A rank that mirrors its peers takes their buffers to be laid out as its own.
	for _, peer := range c.ranks {
		if c.mirrored() {
			rows = max(rows, peer.plan.Rows())
		}
	}
	outBytes, scaleBytes, inBytes := rows*bytes, 4*(rows+spare)*scales, 2*rows*c.Hidden
	scalesAt := mem.Align(outBytes, 256)
	inAt := mem.Align(scalesAt+scaleBytes, 256)
	shared, err := r.AllocShared(ctx, int64(inAt+inBytes))
	if err != nil {
		return err
	}
	part := func(at, bytes int) mem.Span {
		return mem.Span{Addr: shared.Span.Addr.Add(int64(at)), Bytes: int64(bytes)}
	}
	d.Shared, d.Out, d.OutScales.Span = shared, part(0, outBytes), part(scalesAt, scaleBytes)
	m.Shared, m.In = shared, part(inAt, inBytes)
	return r.prepareMetadata()
}

// prepareMetadata allocates what the experts' side has besides its rows and their scales.
func (r *rank) prepareMetadata() error {
	c, d, m, rows := r.local, &r.dispatch, &r.combine, r.plan.Rows()
	if rows != r.placement.Size && r.plan.Shape().MaxRows == 0 {
		return fmt.Errorf("the plan of rank %d has %d rows, but should have %d", r.Rank(), rows, r.placement.Size)
	}
	if stride := int64(c.routing.ExpertStride); d.Cast != layout.CastNone && !d.OutScales.Swizzled {
		_, scales := c.sentBytes()
		d.OutScales.RowStride, d.OutScales.ColumnStride, d.OutScales.ExpertStride = 1, stride, stride*int64(scales)
	}
	r.plan.RecvTable = r.alloc(int(r.plan.RecvTableBytes()))
	switch {
	case !c.ByExpert:
		d.OutIDs, d.OutWeights = r.alloc(8*rows*c.TopK), r.alloc(4*rows*c.TopK)
	case !c.LateWeights:
		d.OutWeights = r.alloc(4 * rows)
		m.RowWeights = d.OutWeights
	}
	return r.err
}
