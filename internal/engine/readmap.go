package engine

import (
	"fmt"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// MapReading holds the arguments of Group.ReadMap, as layout.MapReading describes them.
// MapWeights and Weights may both be left out.
type MapReading struct {
	Tokens, Experts, TopK         int
	Map, IDs, MapWeights, Weights mem.Span
}

// ReadMap turns a routing map of tokens by experts into the ids of a plan. It is not
// collective, and a graph can capture it. If a token has more than TopK experts, the
// call that routes the ids is refused.
func (g *Group) ReadMap(m *MapReading, q device.Queue) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return ErrClosed
	}
	shape := plan.Shape{Tokens: m.Tokens, TopK: m.TopK, Experts: m.Experts}
	args, out := checker{shape.Check(g.Size())}, &g.mapReading
	cells, choices := int64(m.Tokens)*int64(m.Experts), int64(m.Tokens)*int64(m.TopK)
	*out = layout.MapReading{
		Tokens: int32(m.Tokens), Experts: int32(m.Experts), TopK: int32(m.TopK),
		Map: array[uint8](&args, "the map", m.Map, cells), IDs: array[int64](&args, "the ids", m.IDs, choices),
	}
	args.apart(m.Map.Addr, m.IDs.Addr, cells, 8*choices)
	if none := (mem.Span{}); m.MapWeights != none || m.Weights != none {
		out.MapWeights = array[float32](&args, "the map's weights", m.MapWeights, cells)
		out.Weights = array[float32](&args, "the weights", m.Weights, choices)
		args.apart(m.MapWeights.Addr, m.Weights.Addr, 4*cells, 4*choices)
	}
	if args.err != nil {
		return fmt.Errorf("shunter: cannot read the routing map: %w", args.err)
	}
	if m.Tokens == 0 {
		return nil
	}
	return g.device.ReadMap(out, q)
}
