package engine

import (
	"fmt"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// MapReading holds the arguments of Group.ReadMap and Group.WriteMap, as layout.MapReading describes them.
type MapReading struct {
	Tokens, Experts, TopK, GivenSize     int
	Map, Given, IDs, MapWeights, Weights mem.Span
}

// ReadMap turns a routing map of tokens by experts into the ids of a plan. It is not
// collective, and a graph can capture it. If a token has more than TopK experts, the
// call that routes the ids is refused. MapWeights and Weights may both be left out.
func (g *Group) ReadMap(m *MapReading, q device.Queue) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return ErrClosed
	}
	none := mem.Span{}
	args, out := g.checkMap(m, m.MapWeights != none || m.Weights != none), &g.mapReading
	cells, choices := m.sizes()
	switch size := int64(m.GivenSize); size {
	case 0:
		out.Map = array[uint8](&args, "the map", m.Map, cells)
		args.apart(m.Map.Addr, m.IDs.Addr, cells, 8*choices)
	case 2, 4, 8:
		out.GivenSize, out.Given = int32(size), args.span("the given ids", m.Given, size*choices, size)
		args.apart(m.Given.Addr, m.IDs.Addr, size*choices, 8*choices)
	default:
		args.fail(fmt.Errorf("an id has %d bytes, but must have 2, 4 or 8", size))
	}
	if args.err != nil {
		return fmt.Errorf("shunter: cannot read the routing map: %w", args.err)
	}
	if m.Tokens == 0 {
		return nil
	}
	return g.device.ReadMap(out, q)
}

// WriteMap fills MapWeights from IDs and Weights. It is not collective, and a graph can capture it.
func (g *Group) WriteMap(m *MapReading, q device.Queue) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return ErrClosed
	}
	if args := g.checkMap(m, true); args.err != nil {
		return fmt.Errorf("shunter: cannot write the map of weights: %w", args.err)
	}
	if m.Tokens == 0 {
		return nil
	}
	return g.device.WriteMap(&g.mapReading, q)
}

// sizes returns the entries in a table of tokens by experts, and in one of tokens by choices.
func (m *MapReading) sizes() (cells, choices int64) {
	return int64(m.Tokens) * int64(m.Experts), int64(m.Tokens) * int64(m.TopK)
}

// checkMap puts what both conversions take into the group's mapReading.
func (g *Group) checkMap(m *MapReading, weighted bool) checker {
	shape := plan.Shape{Tokens: m.Tokens, TopK: m.TopK, Experts: m.Experts}
	args, out := checker{shape.Check(g.Size())}, &g.mapReading
	cells, choices := m.sizes()
	*out = layout.MapReading{
		Tokens: int32(m.Tokens), Experts: int32(m.Experts), TopK: int32(m.TopK), IDs: array[int64](&args, "the ids", m.IDs, choices),
	}
	if weighted {
		out.MapWeights = array[float32](&args, "the map's weights", m.MapWeights, cells)
		out.Weights = array[float32](&args, "the weights", m.Weights, choices)
		args.apart(m.MapWeights.Addr, m.Weights.Addr, 4*cells, 4*choices)
	}
	return args
}
