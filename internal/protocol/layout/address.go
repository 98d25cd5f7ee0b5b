package layout

import "github.com/shunter-ep/shunter/internal/sys/mem"

// The addresses in this file have twins in the kernels' address.cuh.

// PacketOf returns the staging buffer in which this node holds a source's tokens, and
// the layout of its entries.
func (g *Group) PacketOf(c *Call, source *Peer, r Round) (mem.Addr, *Entry) {
	if source.Channel < 0 {
		return g.Slot(source, r), &c.Geometry.Near
	}
	return g.Wire(source, r).Add(int64(source.Channel) * c.Geometry.StagingBytes), &c.Geometry.Far
}

// PacketFor returns the staging buffer in which this rank packs its tokens for a node,
// and the layout of its entries.
func (g *Group) PacketFor(c *Call, node int32, r Round) (mem.Addr, *Entry) {
	self := g.Peers.At(int(g.Rank))
	if node == g.Node {
		return g.Slot(self, r), &c.Geometry.Near
	}
	return g.Wire(self, r).Add(c.Geometry.OutAt + Other(node, g.Node)*c.Geometry.StagingBytes), &c.Geometry.Far
}

// BlockOf returns the block in which this node collects a source's rows.
func (g *Group) BlockOf(c *Call, source *Peer, r Round) mem.Addr {
	if source.Channel < 0 {
		return g.Slot(source, r)
	}
	base := source.Slots.Add(Slots*g.SlotBytes + int64(r%RelayBuffers)*g.RelayBytes)
	if c.Signature().Has(Forward) {
		base = g.Wire(source, r).Add(c.Geometry.OutAt)
	}
	return base.Add(int64(source.Channel) * c.Geometry.BlockBytes())
}

// WeightAt returns the weight for a position of a block, in a staging buffer.
func (g *Geometry) WeightAt(staging mem.Addr, position uint32) *uint32 {
	return mem.At[uint32](staging.Add(g.LeadAt + 4*int64(position%uint32(g.BlockRows))))
}

// BlockBytes returns the size of a block.
func (g *Geometry) BlockBytes() int64 { return int64(g.BlockRows) * int64(g.ReturnStride) }

// RingRow returns the row at a position in a ring of that many rows.
func (g *Geometry) RingRow(ring mem.Addr, position uint32, rows int32) mem.Addr {
	return ring.Add(int64(position%uint32(rows)) * int64(g.ReturnStride))
}

// EntryAt returns entry i of the packet in a staging buffer.
func (g *Geometry) EntryAt(staging mem.Addr, e *Entry, i int) mem.Addr {
	return staging.Add(int64(g.EntriesAt) + int64(i)*int64(e.Stride))
}

// MapOf returns a rank's entry map in a staging buffer.
func (g *Geometry) MapOf(staging mem.Addr, rank int) []uint32 {
	return mem.Ptr[uint32](staging.Add(g.MapsAt)).Add(rank * int(g.MapWords)).Slice(int(g.MapWords))
}

// Row returns the address of the first scale word of a row.
func (s *Scales) Row(row, localExpert int) mem.Ptr[uint32] {
	if s.Swizzled != 0 {
		row -= localExpert * int(s.ExpertRows)
		return s.Words.Add(localExpert*int(s.ExpertStride) + row/TileRows*int(s.RowStride) + row%32*4 + row%TileRows/32)
	}
	return s.Words.Add(row*int(s.RowStride) + localExpert*int(s.ExpertStride))
}
