package round

import (
	"math"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Room is a number of bytes in each of a slot's two parts, and in a relay buffer.
type Room struct {
	// Slot is the part that the ranks of a node exchange, and Wire the part
	// that the network reads and writes.
	Slot, Wire, Relay int64
}

// Holds reports whether r is at least as large as need in all parts.
func (r Room) Holds(need Room) bool { return r.atLeast(need) == r }

func (r Room) atLeast(other Room) Room {
	return Room{max(r.Slot, other.Slot), max(r.Wire, other.Wire), max(r.Relay, other.Relay)}
}

// arrange lays out a slot for waves of that many tokens, and returns the room
// that this takes, which grows linearly with the tokens and with the relay channels.
func (t *Topology) arrange(signature *layout.Signature, tokens int64, channels int) (layout.Geometry, Room) {
	if signature.Kind == layout.KindCombine {
		return t.arrangeBlocks(signature, tokens, channels)
	}
	buckets := int(signature.Experts) + t.Ranks() + 2*t.Nodes()
	g := layout.Geometry{Near: entry(signature, !signature.Has(layout.Direct)), Far: entry(signature, true), Channels: int32(channels)}
	g.EntriesAt = int32(mem.Align(4*int64(buckets)+mem.SizeOf[layout.Packet](), 128))
	g.PacketAt = g.EntriesAt - int32(mem.SizeOf[layout.Packet]())
	g.StagingBytes = int64(g.EntriesAt) + tokens*int64(g.Far.Stride)
	g.OutAt = int64(channels) * g.StagingBytes
	g.MapsAt = int64(g.EntriesAt) + tokens*int64(g.Near.Stride)
	need := Room{Slot: g.MapsAt, Wire: g.OutAt + int64(t.Nodes()-1)*g.StagingBytes}
	if ranks := int64(t.Ranks()); t.mayMap(signature) {
		need.Slot += 4*ranks + tokens*((ranks+7)/8)
	}
	return g, need
}

// mayMap reports whether a dispatch's packets have room for entry maps. Those pay where
// most entries are for other ranks than the one that reads them.
func (t *Topology) mayMap(signature *layout.Signature) bool {
	return signature.Kind == layout.KindDispatch && t.Nodes() == 1 && t.Ranks() > int(signature.TopK) && !signature.Has(layout.Direct)
}

// entry lays out a token's entry in a packet, with or without its row.
func entry(signature *layout.Signature, withRow bool) layout.Entry {
	var e layout.Entry
	if withRow {
		e.ScalesAt = mem.Align(signature.RowBytes, 16)
		e.RecordAt = e.ScalesAt + 4*signature.ScaleWords
	}
	e.PlacesAt = e.RecordAt + int32(mem.SizeOf[layout.Record]())
	e.RowsAt = e.PlacesAt + 4*signature.TopK
	e.WeightsAt = e.RowsAt
	if signature.Has(layout.ByExpert) {
		e.WeightsAt += 4 * signature.TopK
	}
	e.IDsAt = e.WeightsAt
	if signature.Has(layout.Weighted) {
		e.IDsAt += 4 * signature.TopK
	}
	e.Bytes = e.IDsAt + 2*signature.TopK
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

func (t *Topology) arrangeBlocks(signature *layout.Signature, tokens int64, channels int) (layout.Geometry, Room) {
	g := layout.Geometry{WeightsAt: mem.Align(signature.RowBytes, 16), Channels: int32(channels)}
	g.ReturnStride = stride(g.WeightsAt)
	if signature.Has(layout.SumsWeights) {
		g.ReturnStride = stride(g.WeightsAt + 4*signature.TopK)
	}
	width := int64(signature.TopK)
	if signature.Has(layout.SumRanks) {
		width = min(width, int64(t.MostMembers))
	}
	g.BlockRows = int32(tokens * width)
	block, others := g.BlockBytes(), int64(t.Nodes()-1)
	need := Room{Slot: block, Relay: int64(channels) * block}
	if signature.Has(layout.Direct) {
		need.Slot = 0
	}
	g.LeadAt = tokens * int64(g.ReturnStride)
	switch g.StagingBytes = g.LeadAt; {
	case signature.Has(layout.Forward):
		g.StagingBytes, need.Relay = block, 0
	case signature.RelaysWeigh():
		g.StagingBytes += tokens * mem.Align(4*width, 128)
	}
	g.OutAt = others * g.StagingBytes
	need.Wire = g.OutAt + int64(channels)*g.StagingBytes
	return g, need
}

// fit returns the most tokens that a wave can have in the given room.
func (t *Topology) fit(signature *layout.Signature, room Room, channels int) int64 {
	_, fixed := t.arrange(signature, 0, channels)
	_, one := t.arrange(signature, 1, channels)
	return room.times(fixed, one)
}

// fitChannels returns the most relay channels that waves of that many tokens leave room for.
func (t *Topology) fitChannels(signature *layout.Signature, room Room, tokens int64) int {
	_, fixed := t.arrange(signature, tokens, 0)
	_, one := t.arrange(signature, tokens, 1)
	return int(min(room.times(fixed, one), int64(t.LinkRoom)))
}

// times returns how many things r holds, given the room that none and one take.
func (r Room) times(fixed, one Room) int64 {
	if !r.Holds(one) {
		return 0
	}
	part := func(room, fixed, one int64) int64 {
		if one == fixed {
			return math.MaxInt32
		}
		return (room - fixed) / (one - fixed)
	}
	return min(part(r.Slot, fixed.Slot, one.Slot), part(r.Wire, fixed.Wire, one.Wire), part(r.Relay, fixed.Relay, one.Relay), math.MaxInt32)
}
