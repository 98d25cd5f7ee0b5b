package layout

import "sync/atomic"

// RankSet has a bit for each rank. One goroutine may add to it while others look.
type RankSet [MaxRanks / 32]uint32

// Has reports whether a rank is in the set.
func (s *RankSet) Has(rank int) bool { return atomic.LoadUint32(&s[rank/32])>>(rank%32)&1 != 0 }

// Add puts a rank into the set.
func (s *RankSet) Add(rank int) { atomic.OrUint32(&s[rank/32], 1<<(rank%32)) }

// Include adds the ranks of another set.
func (s *RankSet) Include(other *RankSet) {
	for i := range s {
		atomic.OrUint32(&s[i], atomic.LoadUint32(&other[i]))
	}
}

// ActiveMask says which ranks take part in rounds. The zero ActiveMask has them all.
//
// A recovery replaces it while the device is idle. In a group that shrinks, the
// host also evicts ranks from the control block's copy at any time. It then writes Evicted
// first and Excluded last, and the next wait hands the sets on to later steps.
type ActiveMask struct {
	// Number counts the recoveries. A plan serves under one number only.
	Number uint32
	// Channels is the most that a call's geometry must have room for.
	Channels int32
	// Degraded is set if Excluded has a rank, and Evicted if it got there since the
	// last recovery.
	Degraded, Evicted uint32
	// Alone is set if this rank is itself masked. A token whose plan has a choice on
	// another rank is then NaN.
	Alone uint32
	// Excluded has the ranks with which nothing is exchanged. Unroutable has those of them
	// that the mask shows, and a choice of their experts counts as -1. The two differ
	// only while this rank is alone.
	Excluded, Unroutable RankSet
}

// Merge adds the ranks that another active mask has evicted.
func (r *ActiveMask) Merge(by *ActiveMask) {
	atomic.StoreUint32(&r.Evicted, 1)
	atomic.StoreUint32(&r.Degraded, 1)
	// Whoever sees the ranks that Alone has brought must see Alone too, in either active mask.
	atomic.OrUint32(&r.Alone, atomic.LoadUint32(&by.Alone))
	r.Unroutable.Include(&by.Unroutable)
	r.Excluded.Include(&by.Excluded)
	atomic.OrUint32(&r.Alone, atomic.LoadUint32(&by.Alone))
}

// Route names the relay that holds a source's tokens on a node, and the source's relay channel
// there. The zero Route names none.
type Route uint32

// RouteChannelShift is where a Route has its relay channel. Below it is one more than the relay's rank.
const RouteChannelShift = 16

// NewRoute returns the route through a relay channel of a relay.
func NewRoute(relay int, channel int32) Route {
	return Route(relay+1) | Route(channel)<<RouteChannelShift
}

// Relay returns the relay's rank, or -1.
func (r Route) Relay() int { return int(r%(1<<RouteChannelShift)) - 1 }

// Channel returns the source's relay channel at the relay.
func (r Route) Channel() int32 { return int32(r >> RouteChannelShift) }

// Serves reports whether a route has a relay that is not excluded, and a relay channel that a call has room for.
func (r Route) Serves(c *Call, active *ActiveMask) bool {
	return r != 0 && !active.Excluded.Has(r.Relay()) && r.Channel() < c.Geometry.Channels
}

// HasStandbys reports whether any rank of a node may stand in for a masked relay.
func (g *Group) HasStandbys() bool { return g.Shrinks != 0 && g.Nodes > 1 }

// Source says where this node has a rank's tokens of a call, or returns false if it has none.
func (g *Group) Source(c *Call, active *ActiveMask, rank int) (Peer, bool) {
	peer := *g.Peers.At(rank)
	if active.Excluded.Has(rank) {
		return peer, false
	}
	if c.Plan.Routes == 0 || peer.Channel < 0 {
		return peer, true
	}
	route := *c.Plan.Routes.At(rank)
	if !route.Serves(c, active) {
		return peer, false
	}
	relay := g.Peers.At(route.Relay())
	peer.Via, peer.Channel, peer.Slots, peer.Wire = relay.Via, route.Channel(), relay.Slots, relay.Wire
	return peer, true
}

// OwnRoute returns the place in a call's plan of the route that this rank's tokens take into a node.
func (g *Group) OwnRoute(c *Call, node int32) *Route { return c.Plan.Routes.At(int(g.Ranks + node)) }

// AbsenceFactor spreads the ranks of an Absence over all bits.
const AbsenceFactor = 0x9E3779B1

// Absence returns a digest of the ranks of a node that an active mask excludes, which is 0 for none.
func (g *Group) Absence(active *ActiveMask, node int32) (digest uint32) {
	for rank, peer := range g.Peers.Slice(int(g.Ranks)) {
		if peer.Node == node && active.Excluded.Has(rank) {
			digest = (digest + uint32(rank) + 1) * AbsenceFactor
		}
	}
	return digest
}

// Revoked is the Intent, in the first slot, of a sender that has masked the receiver. No tag has that value.
const Revoked = 1

// Writer is a rank that was masked while it wrote the rows of a round to this node's slots.
type Writer struct {
	// Found is 0 if there is none.
	Found uint32
	Rank  int32
	Round Round
}
