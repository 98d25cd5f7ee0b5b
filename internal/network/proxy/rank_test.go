package proxy

import (
	"sync/atomic"
	"testing"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// rank is the memory of one rank, which a test uses in the place of its device.
type rank struct {
	Config
	Topology *round.Topology
	regions  [2]transport.Region
	memory   [2][]byte
	// The group's tables point into these.
	peers       []layout.Peer
	members     []int32
	links       []layout.Link
	nodeMailbox []layout.Mailbox
}

// newRanks returns ranks on the given nodes, with wire slots of that size.
func newRanks(t testing.TB, first layout.Round, slotBytes int, nodes ...int) []*rank {
	t.Helper()
	budget := round.Budget{Topology: round.NewTopology(nodes), HostMailbox: true}
	_, controlBytes := budget.Control(0)
	ranks := make([]*rank, len(nodes))
	for self := range ranks {
		r := &rank{peers: make([]layout.Peer, len(nodes)), links: budget.Links(self), Topology: budget.Topology}
		r.regions[ControlRegion], r.memory[ControlRegion] = transporttest.Region(t, int(controlBytes))
		r.regions[WireRegion], r.memory[WireRegion] = transporttest.Region(t, layout.Slots*slotBytes)
		control, _ := budget.Control(r.regions[ControlRegion].Addr)
		r.nodeMailbox = make([]layout.Mailbox, budget.MostMembers*layout.Slots)
		for local, member := range budget.Members[nodes[self]] {
			r.members = append(r.members, int32(member))
			r.peers[member].Mailbox = mem.PtrTo(r.nodeMailbox).Add(local * layout.Slots)
		}
		r.Config = Config{Control: r.regions[ControlRegion].Addr, First: first, Group: &layout.Group{
			Rank: int32(self), Ranks: int32(len(nodes)), Node: int32(nodes[self]), Nodes: int32(budget.Nodes()),
			NodeSize: int32(len(r.members)), LinkCount: int32(len(r.links)), WireBytes: int64(slotBytes),
			Peers: mem.PtrTo(r.peers), Members: mem.PtrTo(r.members), Links: mem.PtrTo(r.links),
			ControlBlock: control.ControlBlock, LinkMailbox: control.LinkMailbox, SendDescriptors: control.SendDescriptors,
		}}
		ranks[self] = r
	}
	t.Cleanup(func() { clear(ranks) }) // This keeps the tables alive until then.
	return ranks
}

func (r *rank) descriptor(link int, n layout.Round) *layout.SendDescriptor {
	return r.Group.SendDescriptors.At(link*layout.Slots + n.Slot())
}

func (r *rank) mailbox(link int, n layout.Round) *layout.Mailbox {
	return r.Group.LinkMailbox.At(link*layout.Slots + n.Slot())
}

// arrived reports whether the message of a link has been announced.
func (r *rank) arrived(link int, n layout.Round) bool {
	return atomic.LoadUint32(&r.mailbox(link, n).Tag) == n.Tag()
}

// address has every link carry the first bytes of the round's slot.
func (r *rank) address(n layout.Round, bytes int64) {
	at := int64(n.Slot()) * r.Group.WireBytes
	for link := range r.links {
		r.descriptor(link, n).Runs = [2]layout.Run{{From: at, To: at, Bytes: bytes}}
	}
}

// ring rings the doorbell with plain stores, as a GPU does.
func (r *rank) ring(n layout.Round, afterNode bool) {
	controlBlock := r.Group.ControlBlock.At(0)
	if controlBlock.Holds[n.Slot()] = layout.HoldNone; afterNode {
		controlBlock.Holds[n.Slot()] = layout.HoldNode
	}
	atomic.StoreUint32(&controlBlock.Doorbells[n.Slot()], n.Tag())
}

// postHeader posts the header of a rank of the node to this one.
func (r *rank) postHeader(member int32, n layout.Round) {
	mailbox := r.peers[member].Mailbox.At(n.Slot())
	round.Announce(mailbox, &mailbox.Opened, n, shm.Wake)
	round.Announce(mailbox, &mailbox.Tag, n, shm.Wake)
}
