// Package round turns a call into a fixed list of steps, and holds the rules by
// which ranks signal, wait and judge each other's letters. It does no I/O and
// reads no clock: devices carry the steps out.
package round

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/layout"
)

// Topology says which ranks share a node, and so who relays for whom. Every
// rank of a group derives the same one.
type Topology struct {
	// Node and Local give each rank's node and its index there.
	Node, Local []int
	// Members lists the ranks of each node in ascending order.
	Members [][]int
	// MostMembers, MostLanes and MostLinks are maxima over the whole group, so
	// that all heaps have one layout.
	MostMembers, MostLanes, MostLinks int
}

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
		lanes := 0
		for other, theirs := range t.Members {
			if other != node {
				lanes += (len(theirs) + len(members) - 1) / len(members)
			}
		}
		t.MostLanes = max(t.MostLanes, lanes)
	}
	t.MostLinks = t.MostLanes + t.Nodes() - 1
	return t
}

// Ranks returns the size of the group.
func (t *Topology) Ranks() int { return len(t.Node) }

// Nodes returns the number of nodes.
func (t *Topology) Nodes() int { return len(t.Members) }

// Via returns the rank of a node that holds a source's tokens.
func (t *Topology) Via(source, node int) int {
	members := t.Members[node]
	return members[t.Local[source]%len(members)]
}

// Lanes returns every rank's lane at its relay on a node, and -1 for the ranks
// of that node.
func (t *Topology) Lanes(node int) []int {
	lanes, used := make([]int, t.Ranks()), make([]int, len(t.Members[node]))
	for source := range lanes {
		lanes[source] = -1
		if t.Node[source] != node {
			relay := t.Local[t.Via(source, node)]
			lanes[source] = used[relay]
			used[relay]++
		}
	}
	return lanes
}

// Linked returns the ranks with which a rank exchanges messages, ascending.
func (t *Topology) Linked(rank int) []int {
	var linked []int
	for other, node := range t.Node {
		if node != t.Node[rank] && (t.Via(other, t.Node[rank]) == rank || t.Via(rank, node) == other) {
			linked = append(linked, other)
		}
	}
	return linked
}

// Links describes a rank's links, in the order of Linked.
func (t *Topology) Links(rank int) []layout.Link {
	var links []layout.Link
	for _, other := range t.Linked(rank) {
		links = append(links, layout.Link{
			Rank: int32(other), Node: int32(t.Node[other]),
			Lane: t.lane(other, rank), MyLane: t.lane(rank, other),
		})
	}
	return links
}

// lane returns a source's lane at a rank, or -1 if that is not its relay.
func (t *Topology) lane(source, at int) int32 {
	node := t.Node[at]
	if t.Via(source, node) != at {
		return -1
	}
	var lane int32
	for earlier := range source {
		if t.Node[earlier] != node && t.Via(earlier, node) == at {
			lane++
		}
	}
	return lane
}
