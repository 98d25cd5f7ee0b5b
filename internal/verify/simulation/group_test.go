package simulation

import (
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/network/proxy"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/monitor"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// timeout is the deadline of a wait. It outlasts all that a group must survive.
const timeout = 12 * time.Second

// group is the ranks from one set-up or recovery until the next.
type group struct {
	*world
	*round.Scheduler
	memory *memory
	script []action
	first  layout.Round
	// ranks has nil for those that are lost, and live has the others.
	ranks, live []*rank
	// nodes has the live ranks of each node.
	nodes [][]*rank
	// running counts the ranks that are yet to end their calls.
	running int

	network
	faults
	gossip
	// troubled is set once a wait has failed or a diagnosis has been given, and shrunk once a
	// rank has been masked.
	troubled, shrunk bool
	// judged is set for each side of a partition, or else only the first, that has a diagnosis.
	judged [2]bool
	// sleeping is the rank that has overslept, if one has.
	sleeping *rank
}

// waitTime returns when a wait fails, which in a group that shrinks is after the time for a mask.
func (g *group) waitTime() time.Duration {
	if g.Shrinks {
		return timeout + monitor.DiagnosisTime
	}
	return timeout
}

// newGroup sets the ranks up in fresh memory.
func newGroup(w *world, m *memory, t *round.Topology, recoveries int, first layout.Round, layers int, shrinks bool) *group {
	g := &group{world: w, memory: m, first: first, script: drawScript(w, t, layers, shrinks), ranks: make([]*rank, t.Ranks()), nodes: make([][]*rank, t.Nodes())}
	g.Scheduler, g.network, g.gossip = drawScheduler(w, t, g.script, shrinks), drawNetwork(w), newGossip(t.Ranks())
	stride := g.Room
	if w.oneIn(3) {
		stride = round.Room{Slot: planeBytes, Wire: planeBytes, Relay: planeBytes}
		w.seen["offsets beyond 2^32"]++
	}
	m.reset()
	_, controlBytes := g.Control(0)
	for number, node := range t.Node {
		if t.Lost(number) {
			continue
		}
		r := &rank{g: g, number: number, device: m.device(number), next: first, tempo: w.tempo()}
		r.proxyTempo, r.plans = w.tempo(), map[*layer]*routed{}
		r.regions[proxy.ControlRegion], r.regions[proxy.WireRegion] = m.take(controlBytes), m.slots(g.Room.Wire, stride.Wire, 0)
		r.slots, r.mailbox = m.slots(g.Room.Slot, stride.Slot, g.Room.Relay), mem.Ptr[layout.Mailbox](m.take(int64(t.MostMembers)*layout.Slots*mem.SizeOf[layout.Mailbox]()))
		r.control, _ = g.Control(r.regions[proxy.ControlRegion])
		r.links, r.controlBlock = t.Links(number), r.control.ControlBlock.At(0)
		r.controlBlock.ActiveMask = t.ActiveMask(number, func(int) bool { return false })
		t.ChooseRelays(r.controlBlock, number, func(int) bool { return false })
		r.controlBlock.ActiveMask.Number = uint32(recoveries)
		g.ranks[number], g.live, g.nodes[node] = r, append(g.live, r), append(g.nodes[node], r)
	}
	for _, r := range g.live {
		r.fillTables(stride)
		r.connect()
		must(r.device.Start(&r.tables, first, r.wakeProxy))
		// The device is given only waits that end at once, so the real clock plays no part.
		r.tables.TimeoutNs = 0
		r.startClock()
		r.startMonitor()
		r.resume()
	}
	g.running = len(g.live)
	return g
}

// fillTables tells a rank where the memory of its node lies.
func (r *rank) fillTables(stride round.Room) {
	g, node := r.g, r.g.Node[r.number]
	r.tables = layout.Group{
		Rank: int32(r.number), Ranks: int32(g.Ranks()), Node: int32(node), Nodes: int32(g.Nodes()), NodeSize: int32(len(g.Members[node])),
		LinkCount: int32(len(r.links)), LinkRoom: int32(g.LinkRoom), TimeoutNs: int64(g.waitTime()), SlotBytes: stride.Slot, WireBytes: stride.Wire, RelayBytes: stride.Relay,
		ControlBlock: r.control.ControlBlock, LinkMailbox: r.control.LinkMailbox, SendDescriptors: r.control.SendDescriptors, Counts: r.control.Counts,
	}
	if g.Shrinks {
		r.tables.Shrinks = 1
	} else if g.OverlapBytes > 0 {
		r.tables.Streams = 1
	}
	for other, channel := range g.Channels(node) {
		bin := mem.PtrTo(r.controlBlock.Bin[:])
		p := layout.Peer{Node: int32(g.Node[other]), Local: int32(g.Local[other]), Via: int32(other), Channel: int32(channel), Mailbox: bin, Post: bin}
		if !g.Lost(other) {
			via := g.ranks[g.Via(other, node)]
			p.Via, p.Slots, p.Wire = int32(via.number), via.slots, via.regions[proxy.WireRegion]
			if channel < 0 {
				p.Mailbox, p.Post = r.mailbox.Add(g.Local[other]*layout.Slots), via.mailbox.Add(g.Local[r.number]*layout.Slots)
			} else {
				p.Post = 0
			}
		}
		r.peers = append(r.peers, p)
	}
	for _, member := range g.Members[node] {
		r.members = append(r.members, int32(member))
	}
	r.tables.Peers, r.tables.Members, r.tables.Links = mem.PtrTo(r.peers), mem.PtrTo(r.members), mem.PtrTo(r.links)
	g.FindLinkMailbox(&r.tables, func(member int) mem.Ptr[layout.Mailbox] { return g.ranks[member].control.LinkMailbox })
}

// linkMailbox returns where the headers of a linked rank arrive, by slot.
func (r *rank) linkMailbox(from int) mem.Ptr[layout.Mailbox] {
	index := slices.IndexFunc(r.links, func(l layout.Link) bool { return int(l.Rank) == from })
	return r.control.LinkMailbox.Add(index * layout.Slots)
}

// over reports whether every rank that can has ended its calls, with a diagnosis if
// one has failed.
func (g *group) over() bool {
	return g.running == 0 && g.settled()
}
