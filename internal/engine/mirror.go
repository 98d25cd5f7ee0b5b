package engine

import (
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// A benchmark can have the one rank of a group stand for all ranks of many equal nodes. It is rank 0,
// and every other rank has its tokens and its routing, shifted by that rank's node and index in the node.
// What it sends to the node n places ahead is therefore what it gets from the node n places behind. So
// it is its own peer: their heaps are its heap, and its messages come back to it.

// mirroredNodes returns the node of each rank that a mirrored rank stands for.
func mirroredNodes(s *Settings) []int {
	nodes := make([]int, s.Mirror.Nodes*s.Mirror.NodeSize)
	for rank := range nodes {
		nodes[rank] = rank / s.Mirror.NodeSize
	}
	return nodes
}

// borrowed is a segment that another entry of its mapping owns.
type borrowed struct{ device.Segment }

func (borrowed) Close() error { return nil }

// mirror gives the other ranks of the node this rank's segment.
func (m mapping) mirror() {
	for local := 1; local < len(m); local++ {
		m[local] = borrowed{m[0]}
	}
}

// mirrorTables has all that this rank sends come back to it.
func (h *heap) mirrorTables() {
	h.tables.Mirrored = 1
	nodes, size := h.tables.Nodes, h.tables.NodeSize
	for rank, peer := range h.peers {
		h.peers[rank].Role = (nodes-peer.Node)%nodes*size + (size-peer.Local)%size
	}
	for _, member := range h.members {
		h.peers[member].Post = h.peers[member].Mailbox
	}
	for i, link := range h.links {
		behind := int32(layout.Other(nodes-link.Node, 0))
		h.links[i].MyChannel, h.links[i].MyIndex, h.links[i].MyStaging = behind, behind, behind
	}
}
