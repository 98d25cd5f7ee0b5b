package round

import (
	"math"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Room is a number of bytes in each of a slot's two parts.
type Room struct {
	// Slot is the part that the ranks of a node exchange, and Wire the part
	// that the network reads and writes.
	Slot, Wire int64
}

// Holds reports whether r is at least as large as need in both parts.
func (r Room) Holds(need Room) bool { return r.Slot >= need.Slot && r.Wire >= need.Wire }

// lanes says how many sources a slot has room to relay for, and whether their
// blocks lie in its wire part.
type lanes struct {
	count  int
	onWire bool
}

// arrange lays out a slot for waves of that many tokens, and returns the room
// that this takes, which grows linearly with the tokens and with the lanes.
func (t *Topology) arrange(terms *layout.Terms, tokens int64, l lanes) (layout.Geometry, Room) {
	if terms.Kind == layout.KindCombine {
		return t.arrangeBlocks(terms, tokens, l)
	}
	buckets := int(terms.Experts) + t.Ranks() + 2*t.Nodes()
	g := layout.Geometry{Near: entry(terms, !terms.Has(layout.Direct)), Far: entry(terms, true), Lanes: int32(l.count)}
	g.EntriesAt = int32(mem.Align(4*int64(buckets)+mem.SizeOf[layout.Parcel](), 128))
	g.ParcelAt = g.EntriesAt - int32(mem.SizeOf[layout.Parcel]())
	g.BoxBytes = int64(g.EntriesAt) + tokens*int64(g.Far.Stride)
	g.OutAt = int64(l.count) * g.BoxBytes
	return g, Room{
		Slot: int64(g.EntriesAt) + tokens*int64(g.Near.Stride),
		Wire: g.OutAt + int64(t.Nodes()-1)*g.BoxBytes,
	}
}

// entry lays out a token's entry in a parcel, with or without its row.
func entry(terms *layout.Terms, withRow bool) layout.Entry {
	var e layout.Entry
	if withRow {
		e.ScalesAt = mem.Align(terms.RowBytes, 16)
		e.RecordAt = e.ScalesAt + 4*terms.ScaleWords
	}
	e.PlacesAt = e.RecordAt + int32(mem.SizeOf[layout.Record]())
	e.RowsAt = e.PlacesAt + 4*terms.TopK
	e.WeightsAt = e.RowsAt
	if terms.Has(layout.ByExpert) {
		e.WeightsAt += 4 * terms.TopK
	}
	e.IDsAt = e.WeightsAt
	if terms.Has(layout.Weighted) {
		e.IDsAt += 4 * terms.TopK
	}
	e.Bytes = e.IDsAt + 2*terms.TopK
	e.Stride = stride(e.Bytes)
	return e
}

// stride pads a large row to whole cache lines, and any row for bulk copies.
func stride(bytes int32) int32 {
	if bytes >= 2048 {
		return mem.Align(bytes, 64)
	}
	return mem.Align(bytes, 16)
}

func (t *Topology) arrangeBlocks(terms *layout.Terms, tokens int64, l lanes) (layout.Geometry, Room) {
	g := layout.Geometry{SideAt: mem.Align(terms.RowBytes, 16), Lanes: int32(l.count)}
	g.ReturnStride = stride(g.SideAt)
	if terms.Has(layout.Sided) {
		g.ReturnStride = stride(g.SideAt + 4*terms.TopK)
	}
	width := int64(terms.TopK)
	if terms.Has(layout.SumRanks) {
		width = min(width, int64(t.MostMembers))
	}
	g.BlockRows = int32(tokens * width)
	block, lanes, others := g.BlockBytes(), int64(l.count), int64(t.Nodes()-1)
	need := Room{Slot: block}
	if terms.Has(layout.Direct) {
		need.Slot = 0
	}
	if terms.Has(layout.Forward) {
		// The lanes' blocks are themselves the boxes that go out.
		g.BoxBytes, g.OutAt = block, others*block
		g.LanesOnWire, g.LanesAt = 1, g.OutAt
		need.Wire = g.OutAt + lanes*block
		return g, need
	}
	g.BoxBytes = tokens * int64(g.ReturnStride)
	g.OutAt = others * g.BoxBytes
	need.Wire = g.OutAt + lanes*g.BoxBytes
	if l.onWire {
		g.LanesOnWire, g.LanesAt = 1, need.Wire
		need.Wire += lanes * block
	} else {
		g.LanesAt = need.Slot
		need.Slot += lanes * block
	}
	return g, need
}

// fit returns the most tokens that a wave can have in the given room.
func (t *Topology) fit(terms *layout.Terms, room Room, l lanes) int64 {
	_, fixed := t.arrange(terms, 0, l)
	_, one := t.arrange(terms, 1, l)
	return room.times(fixed, one)
}

// fitLanes returns the most lanes that waves of that many tokens leave room for.
func (t *Topology) fitLanes(terms *layout.Terms, room Room, tokens int64, onWire bool) int {
	_, fixed := t.arrange(terms, tokens, lanes{0, onWire})
	_, one := t.arrange(terms, tokens, lanes{1, onWire})
	return int(min(room.times(fixed, one), int64(t.LinkRoom)))
}

// times returns how many things r holds, given the room that none and one take.
func (r Room) times(fixed, one Room) int64 {
	if !r.Holds(one) {
		return 0
	}
	n := int64(math.MaxInt32)
	if each := one.Slot - fixed.Slot; each > 0 {
		n = (r.Slot - fixed.Slot) / each
	}
	if each := one.Wire - fixed.Wire; each > 0 {
		n = min(n, (r.Wire-fixed.Wire)/each)
	}
	return n
}
