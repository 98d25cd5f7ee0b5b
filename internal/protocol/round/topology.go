// Package round turns a call into a fixed list of steps, and holds the rules by
// which ranks signal, wait and judge each other's headers. It does no I/O and
// reads no clock: devices carry the steps out.
package round

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Topology says which ranks share a node, and so who relays for whom. Every
// rank of a group derives the same one.
type Topology struct {
	// Node and Local give each rank's node and its index there.
	Node, Local []int
	// Members lists the ranks of each node in ascending order.
	Members [][]int
	// These are maxima over the whole group, so that all heaps have one layout.
	// MostChannels is what the relays need now, WholeChannels what they need while no
	// rank is lost, and SpareChannels what they need once a node has lost one.
	MostMembers, MostChannels, WholeChannels, SpareChannels int
	// LinkRoom is the most links that a rank can be given.
	LinkRoom int
	// Standbys is set if every rank has a relay channel at all ranks of other nodes.
	Standbys bool

	// lost is nil while the group is whole. replacements then has the relays that stand
	// in for lost ones.
	lost         []bool
	replacements map[passage]int
}

// A passage is the way of a source's tokens into another node.
type passage struct{ source, node int }

// ampleLinks is the room for links in all but the largest groups. It lets a group
// of that many ranks lose any of them, and takes less than a megabyte.
const ampleLinks = 256

// NewTopology returns the topology of ranks that lie on the given nodes, which
// are numbered from 0 without gaps.
func NewTopology(nodeOfRank []int) *Topology {
	t := &Topology{Node: nodeOfRank, Local: make([]int, len(nodeOfRank))}
	t.Members = make([][]int, slices.Max(nodeOfRank)+1)
	for rank, node := range nodeOfRank {
		t.Local[rank] = len(t.Members[node])
		t.Members[node] = append(t.Members[node], rank)
		t.MostMembers = max(t.MostMembers, len(t.Members[node]))
	}
	// The first rank of a node relays for at least as many as any other, and
	// every rank has one relay per other node.
	for node, members := range t.Members {
		channels := 0
		for other, theirs := range t.Members {
			if other != node {
				channels += (len(theirs) + len(members) - 1) / len(members)
			}
		}
		far, left := t.Ranks()-len(members), max(len(members)-1, 1)
		t.WholeChannels = max(t.WholeChannels, channels)
		t.SpareChannels = max(t.SpareChannels, channels, (far+left-1)/left)
		t.LinkRoom = max(t.LinkRoom, far)
	}
	t.MostChannels = t.WholeChannels
	t.LinkRoom = min(t.LinkRoom, max(ampleLinks, t.SpareChannels+t.Nodes()-1))
	return t
}

// Without returns the topology of the same places once those ranks are lost, and
// no others. Each source of a lost relay goes to the least busy rank of that node.
func (t *Topology) Without(lost []int) *Topology {
	rest := *t
	rest.lost, rest.replacements, rest.MostChannels = make([]bool, t.Ranks()), map[passage]int{}, t.WholeChannels
	for _, rank := range lost {
		rest.lost[rank] = true
	}
	channels := make([]int, t.Ranks())
	for node, members := range t.Members {
		var orphans []int
		for source, sourceNode := range t.Node {
			switch relay := members[t.Local[source]%len(members)]; {
			case sourceNode == node || rest.lost[source]:
			case rest.lost[relay]:
				orphans = append(orphans, source)
			default:
				channels[relay]++
			}
		}
		left := slices.DeleteFunc(slices.Clone(members), rest.Lost)
		for _, source := range orphans {
			if len(left) == 0 {
				break
			}
			replacement := slices.MinFunc(left, func(a, b int) int { return channels[a] - channels[b] })
			rest.replacements[passage{source, node}] = replacement
			channels[replacement]++
			rest.MostChannels = max(rest.MostChannels, channels[replacement])
		}
	}
	return &rest
}

// Lost reports whether the group goes on without a rank.
func (t *Topology) Lost(rank int) bool { return t.lost != nil && t.lost[rank] }

// ActiveMask returns a rank's active mask, with further ranks evicted. A rank that is itself
// evicted excludes all others.
func (t *Topology) ActiveMask(self int, evicted func(rank int) bool) (r layout.ActiveMask) {
	r.Channels = int32(t.MostChannels)
	if evicted(self) {
		r.Alone = 1
	}
	for rank := range t.Node {
		masked := t.Lost(rank) || evicted(rank)
		if rank == self || !masked && r.Alone == 0 {
			continue
		}
		r.Degraded = 1
		if r.Excluded.Add(rank); masked {
			r.Unroutable.Add(rank)
		}
	}
	return r
}

// Ranks returns the size of the group.
func (t *Topology) Ranks() int { return len(t.Node) }

// Nodes returns the number of nodes.
func (t *Topology) Nodes() int { return len(t.Members) }

// Regular reports whether the nodes have one size, and consecutive ranks.
func (t *Topology) Regular() bool {
	return slices.IsSorted(t.Node) && t.Ranks() == t.Nodes()*t.MostMembers
}

// Via returns the rank of a node that holds a source's tokens. That is a lost one
// only if the source or the whole node is lost.
func (t *Topology) Via(source, node int) int {
	members := t.Members[node]
	relay := members[t.Local[source]%len(members)]
	if t.Lost(relay) {
		if replacement, ok := t.replacements[passage{source, node}]; ok {
			return replacement
		}
	}
	return relay
}

// Channels returns every rank's relay channel at its relay on a node, and -1 for the ranks
// of that node and those that are lost.
func (t *Topology) Channels(node int) []int {
	channels, used := make([]int, t.Ranks()), make([]int, len(t.Members[node]))
	for source := range channels {
		channels[source] = -1
		if t.Node[source] != node && !t.Lost(source) {
			relay := t.Local[t.Via(source, node)]
			channels[source] = used[relay]
			used[relay]++
		}
	}
	return channels
}

// Linked returns the ranks with which a rank exchanges messages, ascending.
func (t *Topology) Linked(rank int) []int {
	var linked []int
	for other, node := range t.Node {
		if node != t.Node[rank] && !t.Lost(other) && !t.Lost(rank) && (t.Standbys || t.Via(other, t.Node[rank]) == rank || t.Via(rank, node) == other) {
			linked = append(linked, other)
		}
	}
	return linked
}

// Links describes a rank's links. Their relay channels ascend, and so do their ranks unless there are standbys.
func (t *Topology) Links(rank int) []layout.Link {
	var links []layout.Link
	for _, other := range t.Linked(rank) {
		links = append(links, layout.Link{
			Rank: int32(other), Node: int32(t.Node[other]),
			Channel: t.channel(other, rank), MyChannel: t.channel(rank, other),
			MyIndex: int32(t.LinkIndex(other, rank)), MyStaging: int32(layout.Other(int32(t.Node[rank]), int32(t.Node[other]))),
		})
	}
	if t.Standbys {
		slices.SortFunc(links, func(a, b layout.Link) int { return int(a.Channel - b.Channel) })
	}
	return links
}

// FindLinkMailbox completes a rank's tables with its relay channels and with where the headers of other
// nodes arrive, given the LinkMailbox of each rank of its node. A header is read where the
// sender's relay received it, unless there are standbys and so all come directly.
func (t *Topology) FindLinkMailbox(g *layout.Group, of func(member int) mem.Ptr[layout.Mailbox]) {
	for _, member := range t.Members[g.Node] {
		if t.Lost(member) {
			continue
		}
		mailbox := of(member)
		g.Peers.At(member).LinkMailbox = mailbox
		for link, rank := range t.Linked(member) {
			if peer := g.Peers.At(rank); !t.Standbys && int(peer.Via) == member {
				peer.Mailbox = mailbox.Add(link * layout.Slots)
			}
		}
	}
	g.ChannelCount = 0
	for i, link := range g.Links.Slice(int(g.LinkCount)) {
		if g.ChannelCount = max(g.ChannelCount, link.Channel+1); t.Standbys {
			g.Peers.At(int(link.Rank)).Mailbox = g.LinkMailbox.Add(i * layout.Slots)
		}
	}
}

// LinkIndex returns the position of the link to a peer among a rank's links.
func (t *Topology) LinkIndex(rank, peer int) int {
	if t.Standbys {
		return int(t.channel(peer, rank))
	}
	index, _ := slices.BinarySearch(t.Linked(rank), peer)
	return index
}

// channel returns a source's relay channel at a rank, or -1 if it has none. The sources for which
// the rank is the relay come first, and then those for which it would soonest stand in.
func (t *Topology) channel(source, at int) int32 {
	turn := t.turn(source, at)
	if turn > 0 && !t.Standbys {
		return -1
	}
	var channel int32
	for other, node := range t.Node {
		if node == t.Node[at] || t.Lost(other) {
			continue
		}
		if theirs := t.turn(other, at); theirs < turn || theirs == turn && other < source {
			channel++
		}
	}
	return channel
}
