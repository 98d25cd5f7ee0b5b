package shunter

import (
	"context"
	"fmt"

	"github.com/shunter-ep/shunter/internal/engine"
)

// MapArgs are the arguments of ReadMap.
type MapArgs struct {
	// TopK is the most experts that a token has.
	Tokens, Experts, TopK int
	// Map has a byte per token and expert, which is not 0 if the token goes there. IDs
	// gets TopK int64 values per token: its experts in ascending order, and then -1.
	Map, IDs Buffer
	// MapWeights, if given, has a float32 per token and expert. Weights then gets that of
	// each id, or 0 for -1.
	MapWeights, Weights Buffer
	Stream              Stream
}

// ReadMap turns a routing map of tokens by experts into the IDs and Weights of a plan or a
// dispatch. It is not collective, and a graph can capture it. If a token has more than TopK
// experts, all ranks refuse the call that is routed by its ids.
func (g *Group) ReadMap(ctx context.Context, a MapArgs) error {
	c := g.begin()
	defer g.end()
	reading := engine.MapReading{
		Tokens: a.Tokens, Experts: a.Experts, TopK: a.TopK, Map: c.use("Map", &a.Map), IDs: c.use("IDs", &a.IDs),
		MapWeights: c.use("MapWeights", &a.MapWeights), Weights: c.use("Weights", &a.Weights),
	}
	if c.reason != nil {
		return fmt.Errorf("shunter: cannot read the routing map: %w", c.reason)
	}
	return g.result(ctx, a.Stream, g.engine.ReadMap(&reading, g.queue(a.Stream)))
}
