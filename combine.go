package shunter

import (
	"context"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// CombineArgs are the arguments of a combine. Hidden, Element and whether there are
// weights must be the same on all ranks.
type CombineArgs struct {
	// In has a row of Hidden values wherever the dispatch put one, and Out gets a row
	// per token.
	In, Out Buffer
	Hidden  int
	// Element is the type of In, Out and Biases. It need not be that of the dispatch.
	Element Element

	// RowWeights, if given, has a float32 per row by expert, as a dispatch delivers
	// them in OutWeights. A plan with LateWeights takes Weights instead, with a
	// float32 per token and choice. A row by rank stands for several choices, so the
	// caller weights it beforehand.
	RowWeights, Weights Buffer
	// IDs, if given, needs LateWeights, and has the ids by which the plan was routed.
	// A choice whose id the caller has since set to -1 is left out of the sum. Any other
	// change makes all ranks refuse the call.
	IDs Buffer
	// Biases, if given, are rows like Out from which the sums start.
	Biases [2]Buffer

	Stream Stream
}

// Combine is collective, and sums the experts' rows for each of this rank's tokens.
// The plan must have been dispatched.
//
// Sums are in FP32 and in a fixed order, so every run and every device gives the
// same bytes. Each rank's sum is rounded to the Element before it travels, and with
// several nodes so is each node's. With LateWeights only the result is rounded.
func (g *Group) Combine(ctx context.Context, p *Plan, a CombineArgs) error {
	_, err := g.combine(ctx, p, &a, false)
	return err
}

// StartCombine makes the send half of a combine, as StartDispatch does of a
// dispatch. In and RowWeights may be changed once it has run; Weights, IDs and Biases
// are read by the receive half.
func (g *Group) StartCombine(ctx context.Context, p *Plan, a CombineArgs) (Pending, error) {
	return g.combine(ctx, p, &a, true)
}

func (g *Group) combine(ctx context.Context, p *Plan, a *CombineArgs, split bool) (Pending, error) {
	c := g.begin()
	defer g.end()
	plan := c.plan(p)
	m := engine.Combine{
		In: c.use("In", &a.In), Out: c.use("Out", &a.Out), Hidden: a.Hidden, Shared: a.In.shared(),
		RowWeights: c.use("RowWeights", &a.RowWeights), Weights: c.use("Weights", &a.Weights),
		Biases: [2]mem.Span{c.use("a bias", &a.Biases[0]), c.use("a bias", &a.Biases[1])},
		IDs:    c.use("IDs", &a.IDs), Element: c.element(a.Element), Split: split,
		Weighted: a.RowWeights.given() || a.Weights.given(),
	}
	if c.reason != nil {
		return Pending{}, c.refused(ctx, layout.KindCombine, a.Stream)
	}
	sent, err := g.engine.Combine(ctx, plan, &m, g.queue(a.Stream))
	return c.sent(ctx, a.Stream, split, sent, err)
}
