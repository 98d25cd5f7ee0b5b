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

// Roster says which ranks take part in rounds. The zero Roster has them all.
//
// A recovery replaces it while the device is idle. In a group that shrinks, the
// host also strikes ranks off the board's copy at any time. It then writes Struck
// first and Unheard last, and the next wait hands the sets on to later steps.
type Roster struct {
	// Number counts the recoveries. A plan serves under one number only.
	Number uint32
	// Lanes is the most that a call's geometry must have room for.
	Lanes int32
	// Shorthanded is set if Unheard has a rank, and Struck if it got there since the
	// last recovery.
	Shorthanded, Struck uint32
	// Alone is set if this rank is itself masked. A token whose plan has a choice on
	// another rank is then NaN.
	Alone uint32
	// Unheard has the ranks with which nothing is exchanged. Unreached has those of them
	// that the mask shows, and a choice of their experts counts as -1. The two differ
	// only while this rank is alone.
	Unheard, Unreached RankSet
}

// Amend adds the ranks that another roster has struck off.
func (r *Roster) Amend(by *Roster) {
	atomic.StoreUint32(&r.Struck, 1)
	atomic.StoreUint32(&r.Shorthanded, 1)
	// Whoever sees the ranks that Alone has brought must see Alone too, in either roster.
	atomic.OrUint32(&r.Alone, atomic.LoadUint32(&by.Alone))
	r.Unreached.Include(&by.Unreached)
	r.Unheard.Include(&by.Unheard)
	atomic.OrUint32(&r.Alone, atomic.LoadUint32(&by.Alone))
}

// Route names the relay that holds a source's tokens on a node, and the source's lane
// there. The zero Route names none.
type Route uint32

// RouteLaneShift is where a Route has its lane. Below it is one more than the relay's rank.
const RouteLaneShift = 16

// NewRoute returns the route through a lane of a relay.
func NewRoute(relay int, lane int32) Route { return Route(relay+1) | Route(lane)<<RouteLaneShift }

// Relay returns the relay's rank, or -1.
func (r Route) Relay() int { return int(r%(1<<RouteLaneShift)) - 1 }

// Lane returns the source's lane at the relay.
func (r Route) Lane() int32 { return int32(r >> RouteLaneShift) }

// Serves reports whether a route has a relay that is heard, and a lane that a call has room for.
func (r Route) Serves(c *Call, roster *Roster) bool {
	return r != 0 && !roster.Unheard.Has(r.Relay()) && r.Lane() < c.Geometry.Lanes
}

// HasStandbys reports whether any rank of a node may stand in for a masked relay.
func (g *Group) HasStandbys() bool { return g.Shrinks != 0 && g.Nodes > 1 }

// Source says where this node has a rank's tokens of a call, or returns false if it has none.
func (g *Group) Source(c *Call, roster *Roster, rank int) (Peer, bool) {
	peer := *g.Peers.At(rank)
	if roster.Unheard.Has(rank) {
		return peer, false
	}
	if c.Plan.Routes == 0 || peer.Lane < 0 {
		return peer, true
	}
	route := *c.Plan.Routes.At(rank)
	if !route.Serves(c, roster) {
		return peer, false
	}
	relay := g.Peers.At(route.Relay())
	peer.Via, peer.Lane, peer.Slots, peer.Wire = relay.Via, route.Lane(), relay.Slots, relay.Wire
	return peer, true
}

// OwnRoute returns the place in a call's plan of the route that this rank's tokens take into a node.
func (g *Group) OwnRoute(c *Call, node int32) *Route { return c.Plan.Routes.At(int(g.Ranks + node)) }

// AbsenceFactor spreads the ranks of an Absence over all bits.
const AbsenceFactor = 0x9E3779B1

// Absence returns a digest of the ranks of a node that a roster does not hear, which is 0 for none.
func (g *Group) Absence(roster *Roster, node int32) (digest uint32) {
	for rank, peer := range g.Peers.Slice(int(g.Ranks)) {
		if peer.Node == node && roster.Unheard.Has(rank) {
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
