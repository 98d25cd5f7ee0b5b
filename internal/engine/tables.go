package engine

import (
	"hash/crc32"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/monitor"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// fixTables fills in the part of the tables that no recovery changes.
func (g *Group) fixTables() {
	topology, t := g.scheduler.Topology, &g.tables
	node := topology.Node[g.rank]
	t.Rank, t.Ranks, t.Node, t.Nodes = int32(g.rank), int32(g.size), int32(node), int32(topology.Nodes())
	t.NodeSize, t.LinkRoom = int32(len(topology.Members[node])), int32(topology.LinkRoom)
	t.TimeoutNs, t.SlotBytes, t.WireBytes = int64(g.settings.Timeout), g.heap.Room.Slot, g.heap.Room.Wire
	t.PlanPrefix = uint64(crc32.ChecksumIEEE([]byte(g.nonce))) << 33
	if g.settings.Shrink {
		// A wait must outlast the finding of whom to strike off at its deadline.
		t.Shrinks, t.TimeoutNs = 1, t.TimeoutNs+int64(monitor.VerdictTime)
	}
}

// fillTables describes the mapped heaps to the device, the proxy and the monitor.
func (g *Group) fillTables() {
	budget, self := g.scheduler.Budget, g.Rank()
	node, t := budget.Node[self], &g.tables
	control, _ := budget.Control(g.control[budget.Local[self]].Addr())
	t.Board, t.LinkMail, t.Waybills, t.Counts = control.Board, control.LinkMail, control.Waybills, control.Counts

	g.peers, g.members, g.links = make([]layout.Peer, budget.Ranks()), nil, budget.Links(self)
	for rank, lane := range budget.Lanes(node) {
		g.peers[rank] = g.peer(rank, lane)
	}
	for _, member := range budget.Members[node] {
		g.members = append(g.members, int32(member))
	}
	t.LinkCount = int32(len(g.links))
	t.Peers, t.Members, t.Links = mem.PtrTo(g.peers), mem.PtrTo(g.members), mem.PtrTo(g.links)
	budget.FindLinkMail(t, func(member int) mem.Ptr[layout.Mail] {
		theirs, _ := budget.Control(g.control[budget.Local[member]].Addr())
		return theirs.LinkMail
	})
	g.board.Store(control.Board.At(0))
}

// resetControl readies the control words for the first round of an epoch. Only a
// refusal that has yet to be collected is kept.
func (g *Group) resetControl() {
	clear(g.tables.LinkMail.Slice(g.scheduler.LinkRoom * layout.Slots))
	none := func(int) bool { return false }
	roster := g.scheduler.Roster(g.rank, none)
	roster.Number = uint32(g.member.Epoch())
	g.onBoard(func(b *layout.Board) {
		*b = layout.Board{Refusals: b.Refusals, Collected: b.Collected, Refusal: b.Refusal, Roster: roster}
		g.scheduler.ChooseRelays(b, g.rank, none)
		g.aborted, g.shrink.struck, g.shrink.ousted = false, layout.RankSet{}, false
		g.showLost()
	})
}

// peer describes a rank that has the given lane on this node, but for the mail
// of one that is on another.
func (g *Group) peer(rank, lane int) layout.Peer {
	topology, self := g.scheduler.Topology, g.Rank()
	peer := layout.Peer{Node: int32(topology.Node[rank]), Local: int32(topology.Local[rank]), Via: int32(rank), Lane: int32(lane)}
	if topology.Lost(rank) {
		peer.Mail = mem.PtrTo(g.tables.Board.At(0).Bin[:])
		peer.Post = peer.Mail
		return peer
	}
	via := topology.Via(rank, topology.Node[self])
	peer.Via, peer.Slots = int32(via), g.slots[topology.Local[via]].Addr().Add(g.heap.SlotsAt)
	if g.heap.WireBytes > 0 {
		peer.Wire = g.wire[topology.Local[via]].Addr()
	}
	if lane < 0 {
		peer.Mail, peer.Post = g.mailbox(rank, self), g.mailbox(self, rank)
	}
	return peer
}

// mailbox returns where the letters of one rank of the node reach another.
func (g *Group) mailbox(from, to int) mem.Ptr[layout.Mail] {
	segments, local := g.slots, g.scheduler.Local
	if g.scheduler.HostMail {
		segments = g.mail
	}
	return mem.Ptr[layout.Mail](segments[local[to]].Addr()).Add(local[from] * layout.Slots)
}
