package engine

import (
	"hash/crc32"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/monitor"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// fixTables fills in the part of the tables that no recovery changes.
func (h *heap) fixTables() {
	topology, t := h.scheduler.Topology, &h.tables
	node := topology.Node[h.rank]
	t.Rank, t.Ranks, t.Node, t.Nodes = int32(h.rank), int32(h.size), int32(node), int32(topology.Nodes())
	t.NodeSize, t.LinkRoom = int32(len(topology.Members[node])), int32(topology.LinkRoom)
	t.TimeoutNs, t.SlotBytes, t.WireBytes, t.RelayBytes = int64(h.settings.Timeout), h.Room.Slot, h.Room.Wire, h.Room.Relay
	if h.params.Streams {
		t.Streams = 1
	}
	t.PlanPrefix = uint64(crc32.ChecksumIEEE([]byte(h.params.Nonce))) << 33
	if h.settings.Shrink {
		// At its deadline a wait goes on for as long as the monitors need to decide which
		// ranks to evict.
		t.Shrinks, t.TimeoutNs = 1, t.TimeoutNs+int64(monitor.DiagnosisTime)
	}
}

// fillTables describes the mapped heaps to the device, the proxy and the monitor, and empties
// the mailboxes of the links.
func (h *heap) fillTables() {
	budget, self := h.scheduler.Budget, h.Rank()
	node, t := budget.Node[self], &h.tables
	control, _ := budget.Control(h.controlWords[budget.Local[self]].Addr())
	t.ControlBlock, t.LinkMailbox, t.SendDescriptors, t.Counts = control.ControlBlock, control.LinkMailbox, control.SendDescriptors, control.Counts

	h.peers, h.members, h.links = make([]layout.Peer, budget.Ranks()), nil, budget.Links(self)
	for rank, channel := range budget.Channels(node) {
		h.peers[rank] = h.peer(rank, channel)
	}
	for _, member := range budget.Members[node] {
		h.members = append(h.members, int32(member))
	}
	t.LinkCount = int32(len(h.links))
	t.Peers, t.Members, t.Links = mem.PtrTo(h.peers), mem.PtrTo(h.members), mem.PtrTo(h.links)
	budget.FindLinkMailbox(t, func(member int) mem.Ptr[layout.Mailbox] {
		words := h.controlWords[budget.Local[member]]
		if words == nil {
			return 0 // The group has no links.
		}
		theirs, _ := budget.Control(words.Addr())
		return theirs.LinkMailbox
	})
	if h.settings.Mirror != nil {
		h.mirrorTables()
	}
	clear(t.LinkMailbox.Slice(budget.LinkRoom * layout.Slots))
}

// peer describes a rank whose rows reach this node through the given relay channel. For a rank
// of another node it leaves the mailboxes out.
func (h *heap) peer(rank, channel int) layout.Peer {
	topology, self := h.scheduler.Topology, h.Rank()
	peer := layout.Peer{Node: int32(topology.Node[rank]), Local: int32(topology.Local[rank]), Via: int32(rank), Channel: int32(channel)}
	if topology.Lost(rank) {
		peer.Mailbox = mem.PtrTo(h.tables.ControlBlock.At(0).Bin[:])
		peer.Post = peer.Mailbox
		return peer
	}
	via := topology.Via(rank, topology.Node[self])
	peer.Via, peer.Slots = int32(via), h.slots[topology.Local[via]].Addr().Add(h.SlotsAt)
	if h.WireBytes > 0 {
		peer.Wire = h.wire[topology.Local[via]].Addr()
	}
	if channel < 0 {
		peer.Mailbox, peer.Post = h.mailbox(rank, self), h.mailbox(self, rank)
	}
	return peer
}

// mailbox returns where the headers of one rank of the node reach another.
func (h *heap) mailbox(from, to int) mem.Ptr[layout.Mailbox] {
	segments, local := h.slots, h.scheduler.Local
	if h.scheduler.HostMailbox {
		segments = h.mailboxes
	}
	return mem.Ptr[layout.Mailbox](segments[local[to]].Addr()).Add(local[from] * layout.Slots)
}
