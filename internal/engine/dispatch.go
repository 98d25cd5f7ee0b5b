package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Scales are the 4-byte scale words of rows. Strides count words; if all are
// zero, each row's words lie together and the rows follow each other.
type Scales struct {
	Span                    mem.Span
	RowStride, ColumnStride int64
	// ExpertStride, with a fixed stride between experts, is the distance between
	// their first rows' scales. RowStride then applies within an expert.
	ExpertStride int64
	// Swizzled, in place of strides, lays an output's words out in the tiles of layout.TileRows.
	// With a fixed stride between experts, each expert has tiles of its own.
	Swizzled bool
}

// Dispatch holds the arguments of a dispatch. RowBytes, ScaleWords, their types,
// Cast, Weighted and Shared must agree on all ranks. The zero Span leaves an output
// out, apart from Out and OutScales.
type Dispatch struct {
	// Route makes the plan anew from Routing. It needs worst-case sizing.
	Route   bool
	Routing Routing

	// In has RowBytes of any content per token, and InScales has ScaleWords.
	In                   mem.Span
	InScales             Scales
	RowBytes, ScaleWords int
	// Element and ScaleElement say what those bytes hold, for the ranks to compare.
	Element, ScaleElement layout.Element
	// Cast turns rows of BF16 without scales into one of layout.Formats. GlobalScale has the
	// float32 that a format with scales of E4M3 needs.
	Cast        layout.Cast
	GlobalScale mem.Span
	// Weighted sends Weights, which has a float32 per token and choice.
	Weighted bool
	Weights  mem.Span

	Out       mem.Span
	OutScales Scales
	// Shared is the buffer that holds Out and OutScales, if one does. The plans
	// of all ranks must then set MaxRows, or none.
	Shared *Shared
	// OutIDs, by rank, gets an int64 per row and choice: the local expert, or -1.
	OutIDs mem.Span
	// OutWeights gets a float32 per row by expert. By rank it gets one per row
	// and choice, which is 0 for other ranks' choices unless KeepWeights is set.
	OutWeights  mem.Span
	KeepWeights bool
	// ZeroPadding clears the rows, scales and weights between aligned experts.
	ZeroPadding bool
	// Origins gets an int32 per row: its token's index at the source.
	Origins mem.Span
	// These are described by layout.CountOutputs.
	Counts, RunningCounts, Extents, ExpertEnds, SourceEnds, Spans, Overflow mem.Span
	SourceStride                                                            int

	// Waited gets an int64 per rank added: the nanoseconds spent waiting for it.
	Waited mem.Span

	// Named has the flight recorder note the dispatch's loads under a Layer.
	Named bool
	Layer int

	// Split leaves the receive half to Receive. The inputs are free once the
	// send half has run.
	Split bool
}

// Dispatch is collective, and moves each token to the ranks of its experts.
func (g *Group) Dispatch(ctx context.Context, p *Plan, d *Dispatch, q device.Queue) (Sent, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if d.Route {
		g.recoverAtSafePoint(ctx, q)
	}
	c, err := g.calls.begin(ctx, q)
	if err != nil {
		return Sent{}, err
	}
	g.shrink.uncombined = min(g.shrink.uncombined+1, 2)
	var args checker
	request := p.bind(g, c, layout.KindDispatch, &args)
	if args.err == nil {
		request.Route, request.Split = d.Route, d.Split
		d.bindRouting(p, c, &args)
		d.bindRows(p, c, &args)
		d.bindExtras(p, c, &args)
	}
	sent, err := g.calls.send(ctx, c, request, args.err)
	// Scheduling may refuse a call too, which then leaves the plan's memory as it was.
	if args.err == nil && c.routes() {
		p.routed = true
	}
	return sent, err
}

func (d *Dispatch) bindRouting(p *Plan, c *call, args *checker) {
	switch {
	case d.Route && !p.shape.Capacity:
		args.fail(errors.New("only a plan with a cap can be routed by its dispatch"))
	case d.Route:
		d.Routing.bind(c, p.group.Size(), args)
	case !p.routed:
		args.fail(errors.New("its plan has no routing yet"))
	}
}

func (d *Dispatch) bindRows(p *Plan, c *call, args *checker) {
	signature, tokens, rows := c.Signature(), int64(c.Plan.Tokens), c.Plan.MaxRows
	bytes, words, align := d.RowBytes, d.ScaleWords, int64(1)
	switch {
	case bytes < 1 || bytes > layout.MaxRowBytes:
		args.fail(fmt.Errorf("a row has %d bytes, but must have from 1 to %d", bytes, layout.MaxRowBytes))
	case words < 0 || words > layout.MaxRowBytes/4:
		args.fail(fmt.Errorf("a row has %d scales, but must have from 0 to %d", words, layout.MaxRowBytes/4))
	case int(d.Cast) >= len(layout.Formats):
		args.fail(fmt.Errorf("%d is not a cast", d.Cast))
	case d.Cast != layout.CastNone && (d.Element != layout.ElementBF16 || bytes%2 != 0 || words != 0):
		args.fail(errors.New("a cast needs rows of BF16 without scales"))
	case d.InScales.Swizzled:
		args.fail(errors.New("only the output scales can be swizzled"))
	case d.Cast != layout.CastNone:
		c.Format, c.Hidden, align = layout.Formats[d.Cast].Format, int32(bytes/2), 2
		bytes, words = c.Format.RowBytes(bytes/2), c.Format.ScaleWords(bytes/2)
	}
	if c.Hidden*int32(c.Format.Bits)%8 != 0 {
		args.fail(fmt.Errorf("a cast to %s needs an even hidden size, not %d", layout.Formats[d.Cast].Name, c.Hidden))
	}
	if c.Format.Scale == layout.ScaleE4M3 {
		c.GlobalScale = array[float32](args, "the global scale", d.GlobalScale, 1)
	} else if d.GlobalScale != (mem.Span{}) {
		args.fail(errors.New("it has a global scale, but no cast that takes one"))
	}
	if args.err != nil {
		return
	}
	signature.RowBytes, signature.ScaleWords, signature.Cast = int32(bytes), int32(words), d.Cast
	if signature.Element = d.Element; d.ScaleWords > 0 {
		signature.ScaleElement = d.ScaleElement
	}
	c.In = args.span("the input rows", d.In, tokens*int64(d.RowBytes), align)
	c.Out = args.span("the output rows", d.Out, rows*int64(bytes), 1)
	args.apart(c.In, c.Out, tokens*int64(d.RowBytes), rows*int64(bytes))
	c.InScales = d.InScales.bind(args, "the input scales", tokens, int64(d.ScaleWords), 0)
	c.OutScales = d.OutScales.bind(args, "the output scales", rows, int64(words), int64(signature.ExpertStride))
	// A sender does not know another rank's room, so it would write beyond an
	// output that is smaller than the worst case.
	tight := p.shape.Capacity && p.shape.MaxRows > 0
	if d.Shared == nil || signature.Has(layout.ByExpert) || d.Cast != layout.CastNone || tight {
		return
	}
	p.group.shared.bind(c, d.Shared, args)
	header := &c.Header.Fixed
	header.RowsAt = args.within("the output rows", d.Shared, c.Out, rows*int64(bytes))
	header.ScalesAt = args.within("the output scales", d.Shared, mem.Addr(c.OutScales.Words), 4*rows*int64(words))
	if words > 0 && (c.OutScales.RowStride != int64(words) || c.OutScales.ColumnStride != 1) {
		args.fail(errors.New("scales in a shared buffer must be row-major"))
	}
}

// bind checks the scales of that many rows, of which each expert has expertRows
// if the stride between experts is fixed.
func (s *Scales) bind(args *checker, name string, rows, words, expertRows int64) layout.Scales {
	bound := layout.Scales{RowStride: s.RowStride, ColumnStride: s.ColumnStride}
	if s.RowStride == 0 && s.ColumnStride == 0 {
		bound.RowStride, bound.ColumnStride = words, 1
	}
	if rows == 0 || words == 0 {
		return layout.Scales{RowStride: words, ColumnStride: 1}
	}
	if s.Swizzled {
		return s.bindSwizzled(args, name, rows, words, expertRows)
	}
	// With larger strides, the end of the scales could overflow.
	if min(s.RowStride, s.ColumnStride, s.ExpertStride) < 0 || max(s.RowStride, s.ColumnStride, s.ExpertStride) > 1<<29 {
		args.fail(fmt.Errorf("the strides of %s must be from 0 to %d", name, 1<<29))
	}
	last := (rows-1)*bound.RowStride + (words-1)*bound.ColumnStride
	if s.ExpertStride != 0 && expertRows == 0 {
		args.fail(fmt.Errorf("%s have a stride between experts, but their rows have none", name))
	} else if s.ExpertStride != 0 {
		bound.ExpertStride = s.ExpertStride - expertRows*bound.RowStride
		last += (rows/expertRows - 1) * bound.ExpertStride
	}
	bound.Words = array[uint32](args, name, s.Span, last+1)
	return bound
}

func (s *Scales) bindSwizzled(args *checker, name string, rows, words, expertRows int64) layout.Scales {
	if s.RowStride|s.ColumnStride|s.ExpertStride != 0 {
		args.fail(fmt.Errorf("%s are swizzled, so they take no strides", name))
	}
	bound := layout.Scales{Swizzled: 1, ExpertRows: int32(expertRows), RowStride: words * layout.TileRows, ColumnStride: layout.TileRows}
	all := mem.Align(rows, layout.TileRows) * words
	if expertRows != 0 {
		bound.ExpertStride = mem.Align(expertRows, layout.TileRows) * words
		all = rows / expertRows * bound.ExpertStride
	}
	bound.Words = array[uint32](args, name, s.Span, all)
	return bound
}

func (d *Dispatch) bindExtras(p *Plan, c *call, args *checker) {
	g, signature, none := p.group, c.Signature(), mem.Span{}
	rows, topK, local := c.Plan.MaxRows, int64(signature.TopK), int64(c.Plan.LocalExperts)
	switch {
	case signature.Has(layout.ByRoutingMap) && (d.Weighted || d.OutIDs != none):
		args.fail(errors.New("a plan that is made from a routing map has neither ids nor weights"))
	case signature.Has(layout.ByExpert) && d.OutIDs != none:
		args.fail(errors.New("rows that are grouped by expert have no ids"))
	case !d.Weighted && d.OutWeights != none:
		args.fail(errors.New("it asks for weights, but sends none"))
	case d.ZeroPadding && (!signature.Has(layout.ByExpert) || signature.ExpertStride != 0):
		args.fail(errors.New("only aligned experts have padding to clear"))
	case p.shape.Truncates && d.Spans != none:
		args.fail(errors.New("an output that drops rows has no spans"))
	case d.SourceStride < 0 || d.SourceStride > layout.MaxTokens:
		args.fail(fmt.Errorf("%d is not a stride between sources", d.SourceStride))
	}
	if d.Weighted {
		signature.Flags |= layout.Weighted
		c.Weights = array[float32](args, "the weights", d.Weights, int64(c.Plan.Tokens)*topK)
	}
	c.Options = layout.KeepWeights.If(d.KeepWeights) | layout.ZeroPadding.If(d.ZeroPadding) | layout.Truncates.If(p.shape.Truncates)
	if d.Named && (d.Layer < 0 || d.Layer >= layout.MaxLayers) {
		args.fail(fmt.Errorf("its layer is %d, but must be from 0 to %d", d.Layer, layout.MaxLayers-1))
	} else if d.Named {
		c.Options |= layout.Options(d.Layer+1) << layout.LayerShift
	}
	c.OutIDs = optional[int64](args, "the output ids", d.OutIDs, rows*topK)
	c.RowWeights = optional[float32](args, "the output weights", d.OutWeights, rowValues(c))
	c.Origins = optional[int32](args, "the origins", d.Origins, rows)
	c.Waited = optional[int64](args, "the waiting times", d.Waited, int64(g.Size()))
	stride := int64(max(d.SourceStride, 1))
	c.CountOutputs = layout.CountOutputs{
		Counts:     optional[int32](args, "the counts", d.Counts, local),
		Running:    optional[int32](args, "the running counts", d.RunningCounts, local),
		Extents:    optional[int64](args, "the experts' extents", d.Extents, local),
		ExpertEnds: optional[int32](args, "the experts' ends", d.ExpertEnds, local),
		SourceEnds: optional[int32](args, "the sources' ends", d.SourceEnds, int64(g.Size()-1)*stride+1),
		Spans:      optional[int64](args, "the spans", d.Spans, local*int64(g.Size())),
		Overflow:   optional[int32](args, "the flag for overflow", d.Overflow, 1),

		SourceStride: stride,
	}
}

// rowValues returns the number of weights that the experts' rows have.
func rowValues(c *call) int64 {
	if c.Signature().Has(layout.ByExpert) {
		return c.Plan.MaxRows
	}
	return c.Plan.MaxRows * int64(c.Signature().TopK)
}
