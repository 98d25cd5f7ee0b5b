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
		// A wait must outlast the finding of whom to evict off at its deadline.
		t.Shrinks, t.TimeoutNs = 1, t.TimeoutNs+int64(monitor.DiagnosisTime)
	}
}

// fillTables describes the mapped heaps to the device, the proxy and the monitor.
func (g *Group) fillTables() {
	budget, self := g.scheduler.Budget, g.Rank()
	node, t := budget.Node[self], &g.tables
	control, _ := budget.Control(g.control[budget.Local[self]].Addr())
	t.ControlBlock, t.LinkMailbox, t.SendDescriptors, t.Counts = control.ControlBlock, control.LinkMailbox, control.SendDescriptors, control.Counts

	g.peers, g.members, g.links = make([]layout.Peer, budget.Ranks()), nil, budget.Links(self)
	for rank, channel := range budget.Channels(node) {
		g.peers[rank] = g.peer(rank, channel)
	}
	for _, member := range budget.Members[node] {
		g.members = append(g.members, int32(member))
	}
	t.LinkCount = int32(len(g.links))
	t.Peers, t.Members, t.Links = mem.PtrTo(g.peers), mem.PtrTo(g.members), mem.PtrTo(g.links)
	budget.FindLinkMailbox(t, func(member int) mem.Ptr[layout.Mailbox] {
		theirs, _ := budget.Control(g.control[budget.Local[member]].Addr())
		return theirs.LinkMailbox
	})
	g.controlBlock.Store(control.ControlBlock.At(0))
}

// resetControl readies the control words for the first round of an epoch. Only a
// refusal that has yet to be collected is kept.
func (g *Group) resetControl() {
	clear(g.tables.LinkMailbox.Slice(g.scheduler.LinkRoom * layout.Slots))
	none := func(int) bool { return false }
	active := g.scheduler.ActiveMask(g.rank, none)
	active.Number = uint32(g.member.Epoch())
	g.onControlBlock(func(b *layout.ControlBlock) {
		*b = layout.ControlBlock{Refusals: b.Refusals, Collected: b.Collected, Refusal: b.Refusal, ActiveMask: active}
		g.scheduler.ChooseRelays(b, g.rank, none)
		g.aborted, g.shrink.evicted, g.shrink.ousted = false, layout.RankSet{}, false
		g.showLost()
	})
}

// peer describes a rank that has the given relay channel on this node, but for the mailboxes
// of one that is on another.
func (g *Group) peer(rank, channel int) layout.Peer {
	topology, self := g.scheduler.Topology, g.Rank()
	peer := layout.Peer{Node: int32(topology.Node[rank]), Local: int32(topology.Local[rank]), Via: int32(rank), Channel: int32(channel)}
	if topology.Lost(rank) {
		peer.Mailbox = mem.PtrTo(g.tables.ControlBlock.At(0).Bin[:])
		peer.Post = peer.Mailbox
		return peer
	}
	via := topology.Via(rank, topology.Node[self])
	peer.Via, peer.Slots = int32(via), g.slots[topology.Local[via]].Addr().Add(g.heap.SlotsAt)
	if g.heap.WireBytes > 0 {
		peer.Wire = g.wire[topology.Local[via]].Addr()
	}
	if channel < 0 {
		peer.Mailbox, peer.Post = g.mailbox(rank, self), g.mailbox(self, rank)
	}
	return peer
}

// mailbox returns where the headers of one rank of the node reach another.
func (g *Group) mailbox(from, to int) mem.Ptr[layout.Mailbox] {
	segments, local := g.slots, g.scheduler.Local
	if g.scheduler.HostMailbox {
		segments = g.mailboxes
	}
	return mem.Ptr[layout.Mailbox](segments[local[to]].Addr()).Add(local[from] * layout.Slots)
}
