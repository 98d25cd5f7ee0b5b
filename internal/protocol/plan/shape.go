// Package plan works out where each row belongs. It is pure: it reads and
// writes the tables of a plan and nothing else. The GPU has a twin of Route and
// of ComputeOffsets, which fill the same tables with the same values.
package plan

import (
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Tree is the order and the rounding of a combine's sum. A token's sum starts
// from zero and its biases, adds its terms in FP32, and is rounded to the rows' type.
//
// The zero Tree adds the row of each choice in the order of the ids.
type Tree struct {
	// Ranks makes a term of each rank's own sum, rounded likewise. The layout by
	// rank has one row per rank anyway, and so implies it.
	Ranks bool
	// Nodes makes a term of each node's sum of those, rounded again. Without Ranks, it makes a term
	// of each other node's sum of its choices, by rank and then in the order of the ids. That term
	// stands in place of the node's first choice.
	Nodes bool
	// ByLastChoice takes ranks and nodes in the order of the token's last choice
	// on each. Otherwise they ascend.
	ByLastChoice bool
}

// Shape describes a plan. Apart from Tokens, MaxRows and Truncates, it must be the same
// on all ranks.
type Shape struct {
	Tokens, TopK, Experts int
	// ByRoutingMap routes by a table of tokens by ranks. TopK is then ignored, and Experts
	// may be 0.
	ByRoutingMap bool
	// ByExpert gives a row per (token, choice), grouped by expert.
	ByExpert bool
	// Align rounds up the first row of each expert; 0 means 1.
	Align int
	// ExpertStride, if not 0, starts each expert that many rows after the last.
	// It needs worst-case sizing.
	ExpertStride int
	Tree         Tree
	// Capacity sizes the plan for the worst case, so that no count is needed.
	Capacity bool
	// Cap bounds the tokens on every rank. Worst-case sizing needs it.
	Cap int
	// MaxRows is the room in the output under worst-case sizing; 0 means the
	// worst case. A dispatch that brings more fails.
	MaxRows int
	// Truncates has a dispatch drop the rows from MaxRows on instead, and MaxRows may then
	// really be 0. Such rows add nothing to a combine. It needs worst-case sizing, the layout
	// by expert without a stride, and a tree that sums on each rank.
	Truncates bool
	// Placer numbers the placement table whose seats stand for the experts, or is 0.
	Placer int64
	// Extras is only compared between ranks, and may change from call to call. See layout.Signature.
	Extras uint8
}

// Check returns why a group of that many ranks cannot use the shape, or nil.
func (s *Shape) Check(ranks int) error {
	least := 1
	if s.ByRoutingMap {
		least = 0
	}
	for _, limit := range [...]struct {
		name             string
		value, low, high int
	}{
		{"the number of tokens", s.Tokens, 0, layout.MaxTokens},
		{"top-k", s.TopK, least, layout.MaxTopK},
		{"the number of experts", s.Experts, least, layout.MaxExperts},
		{"the experts' alignment", s.Align, 0, layout.MaxTokens},
		{"the experts' stride", s.ExpertStride, 0, layout.MaxRows},
		{"the cap on tokens", s.Cap, 0, layout.MaxTokens},
		{"the room for rows", s.MaxRows, 0, layout.MaxRows},
	} {
		if limit.value < limit.low || limit.value > limit.high {
			return fmt.Errorf("%s is %d, but must be from %d to %d", limit.name, limit.value, limit.low, limit.high)
		}
	}
	mostExperts := (s.Experts + ranks - 1) / ranks
	switch {
	case s.Capacity && s.Cap == 0:
		return errors.New("a plan that is sized for the worst case needs a cap of at least 1 token")
	case s.Cap > 0 && s.Tokens > s.Cap:
		return fmt.Errorf("it has %d tokens, but the cap is %d; raise the cap on all ranks", s.Tokens, s.Cap)
	case s.ByRoutingMap && s.ByExpert:
		return errors.New("a routing map names no experts, so its rows can only be laid out by rank")
	case s.ExpertStride > 0 && (!s.ByExpert || !s.Capacity):
		return errors.New("a fixed stride between experts needs the layout by expert and a cap")
	case s.ExpertStride > 0 && s.ExpertStride < ranks*s.Cap:
		return fmt.Errorf("the experts' stride is %d rows, but %d ranks with a cap of %d can send %d", s.ExpertStride, ranks, s.Cap, ranks*s.Cap)
	case s.ExpertStride*mostExperts > layout.MaxRows:
		return fmt.Errorf("%d experts at a stride of %d make more than %d rows", mostExperts, s.ExpertStride, layout.MaxRows)
	case s.Truncates:
		return s.checkTruncation(ranks, mostExperts)
	}
	return nil
}

func (s *Shape) checkTruncation(ranks, mostExperts int) error {
	switch align := max(s.Align, 1); {
	case !s.Capacity || !s.ByExpert || !s.Tree.Ranks || s.ExpertStride > 0:
		return errors.New("an output that drops rows needs a cap and the layout by expert, and neither late weights nor a stride")
	case s.MaxRows%align != 0:
		return fmt.Errorf("the room for rows is %d, which is not a multiple of the experts' alignment, %d", s.MaxRows, align)
	// A dropped row still has a number.
	case ranks*s.Cap*s.TopK+mostExperts*align > layout.MaxRows:
		return fmt.Errorf("%d ranks with a cap of %d and top-%d can send more than %d rows; lower the cap", ranks, s.Cap, s.TopK, layout.MaxRows)
	}
	return nil
}

// Signature returns the plan's part of a call's signature.
func (s *Shape) Signature(ranks int) layout.Signature {
	t := layout.Signature{
		TopK: int32(s.TopK), Experts: int32(s.Experts), Cap: int32(s.Cap),
		Align: int32(max(s.Align, 1)), ExpertStride: int32(s.ExpertStride), Placer: layout.Short(s.Placer), Extras: s.Extras,
	}
	sumRanks := s.Tree.Ranks || !s.ByExpert
	t.Flags = layout.ByExpert.If(s.ByExpert) | layout.ByRoutingMap.If(s.ByRoutingMap) | layout.SumRanks.If(sumRanks) |
		layout.SumNodes.If(s.Tree.Nodes) | layout.ByLastChoice.If(sumRanks && s.Tree.ByLastChoice)
	if s.ByRoutingMap {
		t.TopK = int32(ranks)
	}
	return t
}

// Tables returns the plan's tables for the given address, and the bytes that
// they take there. The tables that a dispatch fills are left to PlaceArrivals.
func (s *Shape) Tables(g *layout.Group, at mem.Addr) (layout.Plan, int64) {
	rank, ranks, nodes := int(g.Rank), int(g.Ranks), int(g.Nodes)
	first := layout.FirstOf(rank, ranks, s.Experts)
	local := layout.FirstOf(rank+1, ranks, s.Experts) - first
	buckets := s.Experts + ranks + 2*nodes
	p := layout.Plan{
		Tokens: int32(s.Tokens), Pitch: layout.MaxTokens, Buckets: int32(buckets),
		FirstExpert: int32(first), LocalExperts: int32(local),
		ArrivalWords: layout.ArrivalRows, MaxRows: s.room(ranks, local),
	}
	if s.Cap > 0 {
		p.Pitch = int32(s.Cap)
	}
	choices := ranks
	if !s.ByRoutingMap {
		choices = s.TopK
		p.ArrivalWords += int32(s.TopK)
	}
	a := mem.Arena{Base: at}
	p.Head = mem.Take[layout.Head](&a, 1)
	p.Choices = mem.Take[layout.Choice](&a, s.Tokens*choices)
	p.Counts = mem.Take[int32](&a, buckets)
	if nodes > 1 {
		p.Packed = mem.Take[int32](&a, nodes*s.Tokens)
	}
	p.Scratch = mem.Take[int32](&a, min(layout.RouteBlocks, s.Tokens)*(buckets+1))
	p.Bases = mem.Take[int32](&a, ranks+1)
	p.ChannelBases = mem.Take[int32](&a, int(g.LinkRoom)+1)
	p.ExpertBases = mem.Take[int32](&a, ranks*local)
	p.Starts = mem.Take[int32](&a, local)
	p.Totals = mem.Take[int32](&a, s.Experts)
	p.Mine = mem.Take[int32](&a, s.Experts+ranks)
	if g.HasStandbys() {
		p.Routes = mem.Take[layout.Route](&a, ranks+nodes)
	}
	return p, a.Used
}

// room returns the rows that the output may have before any count.
func (s *Shape) room(ranks, localExperts int) int64 {
	rows := ranks * s.Cap
	switch {
	case !s.Capacity:
		rows = layout.MaxRows
	case s.ExpertStride > 0:
		rows = localExperts * s.ExpertStride
	case s.MaxRows > 0 || s.Truncates:
		rows = s.MaxRows
	case s.ByExpert:
		// Repeated ids can put all of a token's choices on one expert.
		align := max(s.Align, 1)
		rows = mem.Align(rows*s.TopK+localExperts*(align-1), align)
	}
	return int64(min(rows, layout.MaxRows))
}

// Worst returns what a count could find at most under worst-case sizing.
func (s *Shape) Worst(g *layout.Group, p *layout.Plan) layout.Summary {
	// A token whose rows are all dropped has arrived all the same, and is returned as zeros.
	arrivals := int64(g.Ranks) * int64(s.Cap)
	if !s.Truncates {
		arrivals = min(arrivals, p.MaxRows)
	}
	return layout.Summary{
		Rows:       p.MaxRows,
		Arrivals:   int32(arrivals),
		Relayed:    g.LinkRoom * int32(s.Cap),
		MostTokens: int64(s.Cap),
	}
}

// PlaceArrivals puts the tables that a dispatch fills at the given address,
// arrivals first, and returns the bytes that they take there.
func PlaceArrivals(p *layout.Plan, size layout.Summary, at mem.Addr) int64 {
	a := mem.Arena{Base: at}
	p.MaxRows, p.MostArrivals = size.Rows, int64(size.Arrivals)
	p.Arrivals = mem.Take[int32](&a, int(size.Arrivals)*int(p.ArrivalWords))
	p.Relayed = mem.Take[layout.Relayed](&a, int(size.Relayed))
	return a.Used
}
