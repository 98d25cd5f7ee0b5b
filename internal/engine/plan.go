package engine

import (
	"errors"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Plan says where the rows of one routing go. Its tables lie in two pieces of
// the caller's memory, on the device and aligned to 64 bytes, which the caller
// may move between calls. A Plan holds nothing else and needs no release.
type Plan struct {
	// SendTable needs SendTableBytes before the first call, and RecvTable needs RecvTableBytes
	// before the first dispatch. RecvTable begins with the arrivals.
	SendTable, RecvTable mem.Span

	group *Group
	shape plan.Shape
	size  layout.Summary
	sized bool
	// routed is set once a call has been told to route it.
	routed bool
	counts []int32
}

// Routing is the input from which a plan is made.
type Routing struct {
	// IDs has top-k int64 values per token; -1 is no expert.
	IDs mem.Span
	// Map is the routing map, with a byte per token and rank. It does not show experts, so
	// ExpertCounts may give an int32 count for each.
	//
	// A plan by rank may take both together with ids. It then drops the choices on ranks that
	// the map leaves out, and reports the given counts. A map that sends a token to a rank
	// with none of its experts is refused. In a count, that error wraps ErrMixedRouting.
	Map, ExpertCounts mem.Span
}

// NewPlan returns a plan that has no memory yet. It is not collective, so after
// an error the caller should Refuse the call for which it wanted the plan.
func (g *Group) NewPlan(shape plan.Shape) (Plan, error) {
	if err := shape.Check(g.Size()); err != nil {
		return Plan{}, err
	}
	if shape.ByExpert && !shape.Tree.Ranks && g.SingleRounding() {
		// A masked rank's rows could not be taken out of another node's sum.
		shape.Tree.Nodes = false
	}
	p := Plan{group: g, shape: shape, sized: shape.Capacity}
	if shape.Capacity {
		tables, _ := shape.Tables(&g.heap.tables, 0)
		p.size = shape.Worst(&g.heap.tables, &tables)
	}
	return p, nil
}

// RestorePlan returns a routed plan from its shape and its Size, for callers that
// keep plans outside Go. The caller then sets SendTable and RecvTable, which must have been
// filled by this rank in a group of the same topology.
func (g *Group) RestorePlan(shape plan.Shape, size layout.Summary) (Plan, error) {
	p, err := g.NewPlan(shape)
	if !shape.Capacity {
		p.size = size
	}
	p.sized, p.routed = true, true
	return p, err
}

// Size returns what Count found, or the worst case, and whether it is known.
func (p *Plan) Size() (layout.Summary, bool) { return p.size, p.sized }

// Shape returns the plan's shape.
func (p *Plan) Shape() plan.Shape { return p.shape }

// SetTokens changes the number of tokens for the next time that the plan is
// routed. SendTableBytes grows with it.
func (p *Plan) SetTokens(tokens int) {
	if tokens != p.shape.Tokens {
		p.shape.Tokens, p.routed = tokens, false
	}
}

// SendTableBytes returns the size of the tables that routing fills.
func (p *Plan) SendTableBytes() int64 {
	_, bytes := p.shape.Tables(&p.group.heap.tables, 0)
	return bytes
}

// RecvTableBytes returns the size of the tables that a dispatch fills. Like Rows
// and Arrivals, it is known after Count, or at once under worst-case sizing.
func (p *Plan) RecvTableBytes() int64 {
	tables, _ := p.shape.Tables(&p.group.heap.tables, 0)
	return plan.PlaceArrivals(&tables, p.size, 0)
}

// Rows returns the number of rows that a dispatch's output needs.
func (p *Plan) Rows() int { return int(p.size.Rows) }

// Arrivals returns the number of tokens that this rank receives, at most.
func (p *Plan) Arrivals() int { return int(p.size.Arrivals) }

// ExpertCounts returns the rows of each local expert, as Count found them. The
// caller must not change them.
func (p *Plan) ExpertCounts() []int32 { return p.counts }

// bind puts the plan and its signature in a call, and returns the call's request.
func (p *Plan) bind(g *Group, c *call, kind layout.Kind, args *checker) round.Request {
	c.Signature().Kind = kind
	switch {
	case p == nil || p.group == nil:
		args.fail(errors.New("it was given no plan"))
	case p.group != g:
		args.fail(errors.New("its plan belongs to another group"))
	case !p.sized && kind != layout.KindCount:
		args.fail(errors.New("its plan was never counted, or the count failed"))
	default:
		args.fail(p.shape.Check(g.Size()))
	}
	if args.err != nil {
		return round.Request{}
	}
	c.Header.Fixed.Signature, c.Header.Fixed.Tokens = p.shape.Signature(g.Size()), int64(p.shape.Tokens)
	c.Signature().Kind = kind
	var bytes int64
	c.Plan, bytes = p.shape.Tables(&g.heap.tables, p.SendTable.Addr)
	args.span("the plan's memory", p.SendTable, bytes, 64)
	if kind == layout.KindCount {
		return round.Request{Exact: true}
	}
	args.span("the memory for the plan's arrivals", p.RecvTable, plan.PlaceArrivals(&c.Plan, p.size, p.RecvTable.Addr), 64)
	return round.Request{MostTokens: p.size.MostTokens, Exact: !p.shape.Capacity}
}

// bind makes a call route the plan.
func (r *Routing) bind(c *call, ranks int, args *checker) {
	signature := c.Signature()
	choices := int64(c.Plan.Tokens) * int64(signature.TopK)
	if signature.Has(layout.ByRoutingMap) {
		c.RoutingMap = array[uint8](args, "the routing map", r.Map, choices)
	} else {
		c.IDs = array[int64](args, "the ids", r.IDs, choices)
		c.RoutingMap = optional[uint8](args, "the routing map", r.Map, int64(c.Plan.Tokens)*int64(ranks))
	}
	c.GivenCounts = optional[int32](args, "the experts' counts", r.ExpertCounts, int64(signature.Experts))
	if signature.Has(layout.ByExpert) && (c.RoutingMap != 0 || c.GivenCounts != 0) {
		args.fail(errors.New("rows that are grouped by expert follow from the ids alone, and take neither a routing map nor counts"))
	}
}
