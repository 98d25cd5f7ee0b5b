package shunter

import (
	"context"
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
)

// Layout is the order of the rows that a rank receives.
type Layout int

const (
	// ByRank gives a row per token that has an expert on the rank, ordered by
	// source rank and then by token.
	ByRank Layout = iota
	// ByExpert gives a row per token and choice, ordered by expert, source rank,
	// token and choice.
	ByExpert
)

// PlanArgs describe a plan. Apart from Tokens, MaxRows, the buffers and Stream, they must be
// the same on all ranks.
type PlanArgs struct {
	// Tokens is the number of this rank's tokens, and each chooses TopK of the
	// Experts. Of R ranks, rank r holds the experts from r*Experts/R up to but not
	// including (r+1)*Experts/R.
	Tokens, TopK, Experts int
	// IDs has TopK int64 values per token. An id may repeat, and -1 is no expert.
	IDs Buffer
	// Mask routes a plan whose TopK and Experts are 0. It has a byte per token and
	// rank, which is not 0 if the token goes there. The layout must be ByRank.
	Mask Buffer
	// Placer is the one whose Place has turned the ids into seats, if any has. The ranks
	// compare it, and Experts may then be left 0.
	Placer *Placer

	Layout Layout
	// Align, by expert, starts each expert's rows at a multiple of it.
	Align int
	// ExpertStride, by expert and with a Cap, starts each expert's rows that many
	// after the previous one's. It must be at least Cap times the number of ranks.
	ExpertStride int
	// LateWeights, by expert, lets a combine take the weights at the token's own
	// rank. A row then returns for each choice, not one sum for each rank.
	LateWeights bool

	// Cap, if not 0, sizes the plan for that many tokens on every rank. Tokens, IDs
	// and Mask are then left out, since each dispatch may bring its own, and no
	// dispatch or combine makes the host wait for counts.
	Cap int
	// MaxRows, if not 0, gives the output that many rows in place of the worst case. A
	// dispatch drops the rows beyond, and says so in its Overflow. They add nothing to a
	// combine. It needs a Cap and the layout ByExpert, without ExpertStride or LateWeights,
	// and must be a multiple of Align.
	MaxRows int

	// Stream is where IDs or Mask is read. Plan waits for it.
	Stream Stream
}

// Plan says where the rows of one routing go. Many can be alive, and each can serve
// any number of dispatches and combines.
type Plan struct {
	group                *Group
	plan                 engine.Plan
	sendTable, recvTable Buffer
}

// shape returns the engine's shape. With a cap, it has room for that many tokens.
func (a *PlanArgs) shape(c *call) plan.Shape {
	s := plan.Shape{
		Tokens: a.Tokens, TopK: a.TopK, Experts: a.Experts, ByRoutingMap: a.TopK == 0 && a.Experts == 0,
		ByExpert: a.Layout == ByExpert, Align: a.Align, ExpertStride: a.ExpertStride, Capacity: a.Cap != 0, Cap: a.Cap,
		MaxRows: a.MaxRows, Truncates: a.MaxRows != 0,
	}
	if p := a.Placer; p != nil {
		if p.group != c.group || a.Experts != 0 && a.Experts != p.seats {
			c.refuse(fmt.Errorf("its Placer must be the group's, and Experts 0 or the placer's %d seats", p.seats))
		}
		s.Experts, s.ByRoutingMap, s.Placer = p.seats, false, int64(p.number)
	}
	s.Tree = plan.Tree{Ranks: !a.LateWeights, Nodes: c.group.engine.Topology().Nodes() > 1}
	switch {
	case a.Layout != ByRank && a.Layout != ByExpert:
		c.refuse(fmt.Errorf("%d is not a layout", a.Layout))
	case a.Layout == ByRank && (a.LateWeights || a.Align > 1):
		c.refuse(errors.New("LateWeights and Align need the layout ByExpert"))
	case s.Capacity && (a.Tokens != 0 || a.IDs.given() || a.Mask.given()):
		c.refuse(errors.New("a plan with a Cap is routed by its dispatch; give Tokens and IDs or Mask to that"))
	case s.Capacity:
		s.Tokens = max(min(a.Cap, MaxTokens), 0)
	}
	return s
}

// routing returns the input from which a plan is routed.
func (c *call) routing(byMap bool, ids, routingMap *Buffer) engine.Routing {
	switch {
	case byMap && ids.given():
		c.refuse(errors.New("it has IDs, but its plan's TopK and Experts are 0"))
	case !byMap && routingMap.given():
		c.refuse(errors.New("it has a Mask, which needs a plan whose TopK and Experts are 0"))
	}
	return engine.Routing{IDs: c.use("IDs", ids), Map: c.use("Mask", routingMap)}
}

// Plan is collective, and makes a plan. It returns once the ranks have exchanged
// their counts, so it cannot be captured in a graph. The plan's tables come from
// Alloc, and it does not keep IDs or Mask.
func (g *Group) Plan(ctx context.Context, a PlanArgs) (*Plan, error) {
	c := g.begin()
	defer g.end()
	p := &Plan{group: g}
	err := p.count(ctx, c, &a)
	if err == nil {
		p.recvTable, err = g.Alloc(int(p.plan.RecvTableBytes()))
	}
	if err != nil {
		if p.sendTable.block != nil {
			_ = g.free(ctx, p.sendTable.block)
		}
		return nil, err
	}
	p.plan.RecvTable = p.recvTable.span
	return p, nil
}

// count gives the plan its sizes.
func (p *Plan) count(ctx context.Context, c *call, a *PlanArgs) (err error) {
	g, shape := p.group, a.shape(c)
	routing := c.routing(shape.ByRoutingMap, &a.IDs, &a.Mask)
	if p.plan, err = g.engine.NewPlan(shape); err == nil && c.reason == nil {
		p.sendTable, err = g.Alloc(int(p.plan.SendTableBytes()))
	}
	c.refuse(err)
	p.plan.SendTable = p.sendTable.span
	counted := &p.plan
	if c.reason == nil && shape.Capacity {
		// There is nothing to count, but a count of no tokens still shows all ranks
		// whether they agree, and whether one has refused.
		shape.Tokens, shape.Capacity, shape.ExpertStride, shape.Truncates = 0, false, 0, false
		empty, err := g.engine.NewPlan(shape)
		c.refuse(err)
		empty.SendTable, counted = p.sendTable.span, &empty
	}
	if c.reason != nil {
		return c.refused(ctx, layout.KindCount, 0)
	}
	if err = g.engine.Count(ctx, counted, routing, g.queue(a.Stream)); err != nil && g.onGPU {
		// The tables are about to be freed, and a refusal must not reach the next call.
		_ = g.engine.Sync(ctx, g.queue(a.Stream).Stream)
	}
	return public(err)
}

// Rows returns the number of rows that this rank's output of a dispatch needs,
// with any gaps between experts. With a Cap, that is MaxRows or else the worst case.
func (p *Plan) Rows() int { return p.plan.Rows() }

// ExpertCounts returns how many choices each of this rank's experts has. It is
// empty for a routing map, and with a Cap, where a dispatch gives them in Counts.
func (p *Plan) ExpertCounts() []int {
	counts := make([]int, len(p.plan.ExpertCounts()))
	for expert, count := range p.plan.ExpertCounts() {
		counts[expert] = int(count)
	}
	return counts
}

// Free releases the plan's tables, as Buffer.Free does. It is not collective.
func (p *Plan) Free(ctx context.Context) error {
	if p == nil {
		return nil
	}
	if err := p.sendTable.Free(ctx); err != nil {
		return err
	}
	return p.recvTable.Free(ctx)
}
