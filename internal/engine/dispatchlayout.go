package engine

import (
	"fmt"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// DispatchLayout holds the arguments of Group.DispatchLayout, as layout.DispatchLayout
// describes them. GroupCounts may be left out, and GroupRanks with it.
type DispatchLayout struct {
	Tokens, TopK, Experts, GroupRanks                      int
	IDs, RoutingMap, RankCounts, GroupCounts, ExpertCounts mem.Span
}

// DispatchLayout counts the tokens that this rank's ids send to each rank and expert. It is
// not collective.
func (g *Group) DispatchLayout(s *DispatchLayout, q device.Queue) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return ErrClosed
	}
	shape, tokens, ranks := plan.Shape{Tokens: s.Tokens, TopK: s.TopK, Experts: s.Experts}, int64(s.Tokens), int64(g.Size())
	args := checker{shape.Check(g.Size())}
	out := &g.dispatchLayout
	*out = layout.DispatchLayout{
		Tokens: int32(s.Tokens), TopK: int32(s.TopK), Experts: int32(s.Experts), Ranks: int32(ranks),
		GroupRanks:   min(int64(max(s.GroupRanks, 1)), ranks),
		IDs:          array[int64](&args, "the ids", s.IDs, tokens*int64(s.TopK)),
		RoutingMap:   array[uint8](&args, "the routing map", s.RoutingMap, tokens*ranks),
		RankCounts:   array[int32](&args, "the ranks' counts", s.RankCounts, ranks),
		ExpertCounts: array[int32](&args, "the experts' counts", s.ExpertCounts, int64(s.Experts)),
	}
	out.GroupCounts = optional[int32](&args, "the groups' counts", s.GroupCounts, int64(out.Groups()))
	if args.err != nil {
		return fmt.Errorf("shunter: %w", args.err)
	}
	return g.device.DispatchLayout(out, q)
}
