package round

import (
	"slices"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// A group that shrinks must replace a masked relay while graphs replay, and so without
// a call on the host. It needs no agreement either. Every rank is linked to all ranks of
// other nodes, and has a relay channel of its own at each. A dispatch takes the first relay of a
// node that its sender has not masked, and says so in its headers. The plan keeps those
// routes, and the combine comes back the same way. If a relay is masked in between, the
// tokens that went through it are NaN.

// WithStandbys returns the topology of the same places for a group that shrinks.
func (t *Topology) WithStandbys() *Topology {
	linked := *t
	linked.Standbys = t.Nodes() > 1
	for _, members := range t.Members {
		linked.LinkRoom = max(linked.LinkRoom, t.Ranks()-len(members))
	}
	linked.SpareChannels = min(max(t.SpareChannels, 2*t.WholeChannels), linked.LinkRoom)
	return &linked
}

// turn returns how many ranks of a node a source would take as its relay before the given one.
func (t *Topology) turn(source, relay int) int {
	node := t.Node[relay]
	size := len(t.Members[node])
	return (t.Local[relay] - t.Local[t.Via(source, node)] + size) % size
}

// ChooseRelays tells a rank's device where later dispatches are to go: on each other
// node, to the first rank from its own relay on that is neither lost nor evicted.
func (t *Topology) ChooseRelays(control *layout.ControlBlock, self int, evicted func(rank int) bool) {
	for node, members := range t.Members {
		if !t.Standbys || node == t.Node[self] {
			continue
		}
		var route layout.Route
		first := t.Local[t.Via(self, node)]
		for _, relay := range slices.Concat(members[first:], members[:first]) {
			if !t.Lost(relay) && !evicted(relay) {
				route = layout.NewRoute(relay, t.channel(self, relay))
				break
			}
		}
		atomic.StoreUint32((*uint32)(&control.Routes[node]), uint32(route))
	}
}

// takeRoutes fixes the routes of a plan that is sent for the first time.
func takeRoutes(g *layout.Group, c *layout.Call) {
	for node := range g.Nodes {
		route := layout.Route(atomic.LoadUint32((*uint32)(&g.ControlBlock.At(0).Routes[node])))
		if route.Channel() >= c.Geometry.Channels {
			route = 0
		}
		*g.OwnRoute(c, node) = route
	}
}

// packetOf turns a source's header, which has come directly, into the mailbox that announces
// its packet at the relay, unless none is due. It also returns whom to report if that is
// missing. A diagnosis looks at a source's own relay by itself, but knows of no standby.
func (w *Wait) packetOf(source int, header *layout.Mailbox) (missed int, _ *layout.Mailbox) {
	g, route := w.Group, header.Header.Fixed.Route
	if excluded := &g.ControlBlock.At(0).ActiveMask.Excluded; route == 0 || excluded.Has(source) || excluded.Has(route.Relay()) {
		return source, header
	}
	if missed = route.Relay(); missed == int(g.Peers.At(source).Via) {
		missed = source
	}
	return missed, g.Peers.At(route.Relay()).LinkMailbox.At(int(route.Channel())*layout.Slots + w.Round.Slot())
}

// NoteRoutes copies the routes of other nodes' ranks from their headers to the plan.
func (w *Wait) NoteRoutes(c *layout.Call) {
	for _, link := range w.Group.Links.Slice(int(w.Group.LinkCount)) {
		route := c.Plan.Routes.At(int(link.Rank))
		if *route = 0; w.Included(int(link.Rank)) {
			*route = w.Header(int(link.Rank)).Fixed.Route
		}
	}
}

// CheckReturns clears this rank's route to each node whose rows of a combine have not
// all come. It returns false if a relay has gone without other ranks than this one does.
func (w *Wait) CheckReturns(c *layout.Call, active *layout.ActiveMask) (agreed bool) {
	g := w.Group
	agreed = true
	for node := range g.Nodes {
		var absence uint32
		if active.Degraded != 0 {
			absence = g.Absence(active, node)
		}
		if route := g.OwnRoute(c, node); !route.Serves(c, active) {
			*route = 0
		} else if w.Header(route.Relay()).Fixed.Absence != absence {
			*route, agreed = 0, false
		}
	}
	return agreed
}
