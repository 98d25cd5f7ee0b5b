package shunter

import (
	"context"
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// Cast turns rows of BF16 into a smaller format as they are sent. Each block of values, of
// which the last may be short, gets a scale. For FP8, which is e4m3fn, a block has 128 values.
type Cast int

const (
	// NoCast sends rows as they are.
	NoCast Cast = iota
	// CastFP8 gives each block a float32: its largest magnitude over 448.
	CastFP8
	// CastFP8PowerOfTwo rounds that scale up to a power of two.
	CastFP8PowerOfTwo
	// CastFP8UE8M0 keeps only that power's exponent byte, four to a word, the first
	// block's lowest.
	CastFP8UE8M0
	// CastMXFP8 is CastFP8UE8M0 for blocks of 32 values.
	CastMXFP8
	// CastNVFP4 gives values of E2M1, two to a byte and the first in its low half. Each block of
	// 16 has a byte of E4M3, four to a word: the GlobalScale times its largest magnitude over 6.
	CastNVFP4
)

var casts = [...]layout.Cast{layout.CastNone, layout.CastPlain, layout.CastPowerOfTwo, layout.CastUE8M0, layout.CastMXFP8, layout.CastNVFP4}

// Scales are the 4-byte scale words of rows. Strides count words; if all are 0,
// each row's words lie together and the rows follow each other.
type Scales struct {
	Words                   Buffer
	RowStride, ColumnStride int
	// ExpertStride, for the output of a plan that has an ExpertStride, is the
	// distance between experts. RowStride then applies within an expert.
	ExpertStride int
	// Swizzled, in place of strides, lays an output out for Blackwell's tensor cores, as
	// [row / 128][word][row % 32][row % 128 / 32]. With an ExpertStride in the plan, each expert has such a block.
	Swizzled bool
}

func (c *call) scales(name string, s *Scales) engine.Scales {
	return engine.Scales{
		Span: c.use(name, &s.Words), RowStride: int64(s.RowStride), ColumnStride: int64(s.ColumnStride), ExpertStride: int64(s.ExpertStride),
		Swizzled: s.Swizzled,
	}
}

// DispatchArgs are the arguments of a dispatch. RowBytes, ScaleWords, Element, Cast
// and whether there are Weights must be the same on all ranks.
type DispatchArgs struct {
	// IDs or Mask, as in PlanArgs, routes a plan with a Cap anew, for that many
	// Tokens. With neither, the plan keeps its routing.
	Tokens    int
	IDs, Mask Buffer

	// In has a row of RowBytes per token, of any content, and InScales has
	// ScaleWords for each.
	In                   Buffer
	InScales             Scales
	RowBytes, ScaleWords int
	// Element says what the rows hold, so that ranks which disagree are refused. Rows of
	// any other content leave it out.
	Element Element
	// Cast needs BF16 without scales. CastNVFP4 also needs a GlobalScale of one float32.
	Cast        Cast
	GlobalScale Buffer
	// Weights, if given, has a float32 per token and choice.
	Weights Buffer

	// Out gets the plan's Rows, and OutScales their scales, if they have any.
	Out       Buffer
	OutScales Scales
	// OutIDs, if given, needs the layout ByRank. It gets an int64 per row and choice:
	// the expert's number on this rank, or -1.
	OutIDs Buffer
	// OutWeights, if given, gets a float32 per row by expert. By rank it gets one per
	// row and choice, which is 0 where the id is -1.
	OutWeights Buffer
	// Counts, if given, gets an int32 per expert of this rank: its choices.
	Counts Buffer
	// Overflow, if given, gets an int32: 1 if the plan's MaxRows has dropped rows, which
	// Counts then leaves out, and otherwise 0.
	Overflow Buffer
	// Layer, if not nil, is the number under which traces have the dispatch's loads, from
	// 0 to 1023. The plan of a dispatch to seats must then name its Placer.
	Layer *int

	Stream Stream
}

// Dispatch is collective, and moves each token to the ranks of its experts.
func (g *Group) Dispatch(ctx context.Context, p *Plan, a DispatchArgs) error {
	_, err := g.dispatch(ctx, p, &a, false)
	return err
}

// StartDispatch makes the send half of a dispatch, which does not wait for other
// ranks. The inputs may be changed once it has run. All ranks must split the same
// calls, and Finish them even after an error.
func (g *Group) StartDispatch(ctx context.Context, p *Plan, a DispatchArgs) (Pending, error) {
	return g.dispatch(ctx, p, &a, true)
}

func (g *Group) dispatch(ctx context.Context, p *Plan, a *DispatchArgs, split bool) (Pending, error) {
	c := g.begin()
	defer g.end()
	plan := c.plan(p)
	d := engine.Dispatch{
		Route: a.IDs.given() || a.Mask.given(),
		In:    c.use("In", &a.In), InScales: c.scales("InScales", &a.InScales), RowBytes: a.RowBytes, ScaleWords: a.ScaleWords,
		Weighted: a.Weights.given(), Weights: c.use("Weights", &a.Weights),
		Out: c.use("Out", &a.Out), OutScales: c.scales("OutScales", &a.OutScales), Shared: a.Out.shared(),
		OutIDs: c.use("OutIDs", &a.OutIDs), OutWeights: c.use("OutWeights", &a.OutWeights), Counts: c.use("Counts", &a.Counts),
		Overflow: c.use("Overflow", &a.Overflow), GlobalScale: c.use("GlobalScale", &a.GlobalScale), Element: c.element(a.Element), Split: split,
	}
	if a.Layer != nil {
		d.Named, d.Layer = true, *a.Layer
	}
	switch {
	case c.reason != nil:
	case a.Cast < 0 || int(a.Cast) >= len(casts):
		c.refuse(fmt.Errorf("%d is not a cast", a.Cast))
	case !d.Route && a.Tokens != 0:
		c.refuse(errors.New("it has Tokens, but neither IDs nor a Mask to route them by"))
	case d.Route && !plan.Shape().Capacity:
		c.refuse(errors.New("only a plan with a Cap can be routed anew; make another plan"))
	case d.Route && g.inFlight(p.sendTable.block):
		c.refuse(errors.New("a split call still uses its plan's routing; Finish that first, or use two plans"))
	case d.Route:
		d.Routing = c.routing(plan.Shape().ByRoutingMap, &a.IDs, &a.Mask)
	}
	if c.reason != nil {
		return Pending{}, c.refused(ctx, layout.KindDispatch, a.Stream)
	}
	if d.Cast = casts[a.Cast]; d.Route {
		plan.SetTokens(a.Tokens)
	}
	sent, err := g.engine.Dispatch(ctx, plan, &d, g.queue(a.Stream))
	return c.sent(ctx, a.Stream, split, sent, err)
}
