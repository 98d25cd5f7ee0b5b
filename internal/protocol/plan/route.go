package plan

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// Router makes the send tables of plans. It keeps scratch space between calls.
type Router struct {
	chosen []chosen
}

// chosen is a choice that goes somewhere, before it has its place in the sum.
type chosen struct {
	id, expert, rank, node, column uint16
	firstOfRank, lastOfRank        bool
	// key orders the sum: by node, then by rank, then by column, in 10 bits each,
	// as far as the tree has those levels.
	key uint32
}

const keyBits = 10

// Route fills the head, choices, counts and packed lists of the call's plan
// from its ids or routing map. A bad id goes nowhere, and the first becomes the
// plan's fault. Nor does a choice on a rank that the active mask cannot reach, or that a
// routing map beside the ids leaves out.
func (r *Router) Route(g *layout.Group, c *layout.Call, active *layout.ActiveMask) {
	signature, p := c.Signature(), &c.Plan
	head := p.Head.At(0)
	*head = layout.Head{ActiveMask: active.Number}
	counts := p.Counts.Slice(int(p.Buckets))
	clear(counts)
	for token := range int(p.Tokens) {
		choices := p.Choices.Add(token * int(signature.TopK)).Slice(int(signature.TopK))
		r.choose(g, c, active, token, choices)
		r.order(signature)
		for i := range r.chosen {
			turn, choice := r.place(g, signature, &r.chosen[i])
			choices[turn] = choice
		}
		number(g, c, token, choices[:len(r.chosen)], counts)
	}
	if c.GivenCounts != 0 {
		copy(counts, c.GivenCounts.Slice(int(signature.Experts)))
	}
	if c.RoutingMap != 0 && !signature.Has(layout.ByRoutingMap) && head.Fault.Code == layout.FaultNone {
		head.Fault = strayToken(g, c)
	}
	if signature.ExpertStride == 0 || head.Fault.Code != layout.FaultNone {
		return
	}
	for expert, count := range counts[:signature.Experts] {
		if count > signature.Cap {
			head.Fault = layout.Fault{Code: layout.FaultCrowded, Where: int32(expert), Value: int64(count)}
			return
		}
	}
}

// strayToken finds the first token that its routing map sends to a rank with none of its experts.
func strayToken(g *layout.Group, c *layout.Call) layout.Fault {
	ranks, topK, experts := int(g.Ranks), int(c.Signature().TopK), int(c.Signature().Experts)
	for token := range int(c.Plan.Tokens) {
		ids := c.IDs.Add(token * topK).Slice(topK)
		for rank, sent := range c.RoutingMap.Add(token * ranks).Slice(ranks) {
			if sent == 0 {
				continue
			}
			first, end := int64(layout.FirstOf(rank, ranks, experts)), int64(layout.FirstOf(rank+1, ranks, experts))
			if !slices.ContainsFunc(ids, func(id int64) bool { return first <= id && id < end }) {
				return layout.Fault{Code: layout.FaultStray, Where: int32(token)}
			}
		}
	}
	return layout.Fault{}
}

// ChangedID compares the ids that a combine is given with those of its plan, which
// must be sound. The fault names the first that has changed to anything but -1.
func ChangedID(c *layout.Call) (fault layout.Fault) {
	topK := int(c.Signature().TopK)
	for first := 0; first < int(c.Plan.Tokens)*topK && fault.Code == layout.FaultNone; first += topK {
		for _, choice := range c.Plan.Choices.Add(first).Slice(topK) {
			index := first + int(choice.Column)
			id := *c.IDs.At(index)
			if id != -1 && id != int64(int16(choice.ID)) && (fault.Code == layout.FaultNone || index < int(fault.Where)) {
				fault = layout.Fault{Code: layout.FaultChangedID, Where: int32(index), Value: id}
			}
		}
	}
	return fault
}

// choose collects a token's choices that go somewhere, and writes the others
// to the end of choices, the first of them last.
func (r *Router) choose(g *layout.Group, c *layout.Call, active *layout.ActiveMask, token int, choices []layout.Choice) {
	signature := c.Signature()
	r.chosen = r.chosen[:0]
	for column := range choices {
		index, expert, rank, given := token*len(choices)+column, -1, column, uint16(layout.NoExpert)
		if signature.Has(layout.ByRoutingMap) {
			if *c.RoutingMap.At(index) != 0 {
				expert = column
			}
		} else if id := *c.IDs.At(index); id >= 0 && id < int64(signature.Experts) {
			expert, given = int(id), uint16(id)
			rank = layout.OwnerOf(expert, int(g.Ranks), int(signature.Experts))
			if c.RoutingMap != 0 && *c.RoutingMap.At(token*int(g.Ranks) + rank) == 0 {
				expert = -1
			}
		} else if fault := &c.Plan.Head.At(0).Fault; id != -1 && fault.Code == layout.FaultNone {
			*fault = layout.Fault{Code: layout.FaultBadID, Where: int32(index), Value: id}
		}
		if expert < 0 || active.Degraded != 0 && active.Unroutable.Has(rank) {
			skipped := column - len(r.chosen)
			choices[len(choices)-1-skipped] = layout.Choice{ID: given, Expert: layout.NoExpert, Column: uint16(column)}
			continue
		}
		r.chosen = append(r.chosen, chosen{
			id: given, expert: uint16(expert), rank: uint16(rank), node: uint16(g.Peers.At(rank).Node), column: uint16(column),
		})
	}
}

// order gives each chosen expert its key in the plan's tree.
func (r *Router) order(signature *layout.Signature) {
	for i := range r.chosen {
		me := &r.chosen[i]
		firstOfRank, lastOfRank, lastOfNode := me.column, me.column, me.column
		for _, other := range r.chosen {
			if other.node == me.node {
				lastOfNode = max(lastOfNode, other.column)
			}
			if other.rank == me.rank {
				firstOfRank, lastOfRank = min(firstOfRank, other.column), max(lastOfRank, other.column)
			}
		}
		me.firstOfRank, me.lastOfRank = firstOfRank == me.column, lastOfRank == me.column
		node, rank := me.node, me.rank
		if signature.Has(layout.ByLastChoice) {
			node, rank = lastOfNode, lastOfRank
		}
		me.key = uint32(me.column)
		if signature.Has(layout.SumRanks) {
			me.key |= uint32(rank) << keyBits
		}
		if signature.Has(layout.SumRanks) && signature.Has(layout.SumNodes) {
			me.key |= uint32(node) << (2 * keyBits)
		}
	}
}

// place returns a chosen expert's turn in the sum, and all of its choice that
// does not depend on other tokens.
func (r *Router) place(g *layout.Group, signature *layout.Signature, me *chosen) (int, layout.Choice) {
	choice := layout.Choice{
		ID: me.id, Expert: me.expert, Rank: me.rank, Node: me.node, Column: me.column,
		Marks: layout.MarkFirstOfNode | layout.MarkLastRank,
	}
	if me.firstOfRank {
		choice.Place = layout.PlaceFirst
	}
	if me.lastOfRank {
		choice.Marks |= layout.MarkLastOfRank
	}
	sumRanks, turn := signature.Has(layout.SumRanks), 0
	for _, other := range r.chosen {
		if other.key < me.key {
			turn++
		}
		if other.node != me.node {
			continue
		}
		if other.key < me.key {
			choice.Marks &^= layout.MarkFirstOfNode
		} else if other.rank != me.rank {
			choice.Marks &^= layout.MarkLastRank
		}
		if int32(other.rank) != g.Rank {
			choice.Marks |= layout.MarkNeighbour
		}
		if sumRanks && !other.firstOfRank {
			continue
		}
		// Summed rows come back in the order of the sum, so that a relay can add
		// them as they lie. Single rows lie together by rank.
		choice.Returns++
		before := other.key>>keyBits < me.key>>keyBits
		if !sumRanks {
			before = other.rank < me.rank || other.rank == me.rank && other.column < me.column
		}
		if before {
			choice.Place += 1 << layout.PlaceReturnShift
		}
	}
	return turn, choice
}

// number gives a token's choices their ordinals, and counts the token.
func number(g *layout.Group, c *layout.Call, token int, choices []layout.Choice, counts []int32) {
	signature := c.Signature()
	for i := range choices {
		choice := &choices[i]
		choice.Place |= uint32(counts[signature.RankBucket(int(choice.Rank))])
		choice.Packed = uint32(counts[signature.NodeBucket(g, int(choice.Node))])
		choice.ReturnAt = uint32(counts[signature.ReturnBucket(g, int(choice.Node))])
		if !signature.Has(layout.ByRoutingMap) {
			choice.Row = uint32(counts[choice.Expert])
			counts[choice.Expert]++
		}
	}
	for i := range choices {
		choice := &choices[i]
		if choice.Place&layout.PlaceFirst != 0 {
			counts[signature.RankBucket(int(choice.Rank))]++
		}
		if choice.Marks&layout.MarkFirstOfNode == 0 {
			continue
		}
		counts[signature.NodeBucket(g, int(choice.Node))]++
		counts[signature.ReturnBucket(g, int(choice.Node))] += int32(choice.Returns)
		if g.Nodes > 1 {
			*c.Plan.Packed.At(int(choice.Node)*int(c.Plan.Tokens) + int(choice.Packed)) = int32(token)
		}
	}
}
