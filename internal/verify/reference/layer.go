// Package reference says, in plain code, what a dispatch and a combine must
// give. It shares no code with the rest of the project.
//
// It needs the routing of all ranks, but asks for rows one at a time. So a rank
// can check its own results without holding the rows of the others.
package reference

import "slices"

// Tree is the order and the rounding of a combine's sum.
type Tree struct {
	// Ranks makes a term of each rank's own sum, rounded to the rows' type. The layout
	// by rank implies it. Without it, each choice is a term, in the order of the ids.
	Ranks bool
	// Nodes makes a term of each node's sum of those, rounded likewise.
	Nodes bool
	// ByLastChoice takes ranks and nodes in the order of the token's last choice
	// on each. Otherwise they ascend.
	ByLastChoice bool
}

// Layer is the routing of all ranks, and the layout of their rows. Its methods
// only read it, so ranks may share one.
type Layer struct {
	Ranks, Experts, TopK int
	// NodeOf gives each rank's node. If it is nil, there is one node.
	NodeOf []int
	// Lost has the ranks whose tokens go nowhere, and to which none go.
	Lost []int

	// IDs has, for each rank, TopK experts per token; -1 is none.
	IDs [][]int64
	// RoutingMaps, if not nil, replaces IDs. It has, for each rank, a byte per token
	// and rank. GivenCounts may then give each rank's count for each expert.
	RoutingMaps [][]byte
	GivenCounts [][]int32

	// ByExpert gives a row per (token, choice), not per (token, rank).
	ByExpert bool
	// Align rounds up each expert's first row. ExpertStride, if not 0, fixes it.
	Align, ExpertStride int
	Tree                Tree
	// Truncates, by expert, drops the rows from Room on, on every rank.
	Truncates bool
	Room      int
}

// Tokens returns the number of a rank's tokens.
func (l *Layer) Tokens(rank int) int {
	if l.RoutingMaps != nil {
		return len(l.RoutingMaps[rank]) / l.Ranks
	}
	return len(l.IDs[rank]) / l.TopK
}

// FirstExpert returns the first expert of a rank. Experts are dealt out in order,
// and a rank's last is the one before the next rank's first.
func (l *Layer) FirstExpert(rank int) int { return rank * l.Experts / l.Ranks }

// RankOf returns the rank that holds an expert, or -1 if there is no such expert.
func (l *Layer) RankOf(expert int64) int {
	if expert < 0 || expert >= int64(l.Experts) {
		return -1
	}
	rank := int(expert) * l.Ranks / l.Experts
	for l.FirstExpert(rank+1) <= int(expert) {
		rank++
	}
	return rank
}

// choices returns the number of a token's choices. A routing map's columns act as those.
func (l *Layer) choices() int {
	if l.RoutingMaps != nil {
		return l.Ranks
	}
	return l.TopK
}

// target returns the rank that a choice leads to, or -1.
func (l *Layer) target(source, token, choice int) int {
	rank := choice
	if l.RoutingMaps == nil {
		rank = l.RankOf(l.IDs[source][token*l.TopK+choice])
	} else if l.RoutingMaps[source][token*l.Ranks+choice] == 0 {
		return -1
	}
	if slices.Contains(l.Lost, rank) {
		return -1
	}
	return rank
}

func (l *Layer) nodeOf(rank int) int {
	if l.NodeOf == nil {
		return 0
	}
	return l.NodeOf[rank]
}

// DispatchLayout says where one rank's ids lead.
type DispatchLayout struct {
	// RoutingMap has a byte per token and rank: 1 if the token goes there.
	RoutingMap []byte
	// RankCounts and GroupCounts count tokens. ExpertCounts counts choices.
	RankCounts, GroupCounts, ExpertCounts []int32
}

// DispatchLayout counts a source's ids, for groups of that many consecutive ranks.
func (l *Layer) DispatchLayout(source, groupRanks int) DispatchLayout {
	tokens := l.Tokens(source)
	s := DispatchLayout{
		RoutingMap:   make([]byte, tokens*l.Ranks),
		RankCounts:   make([]int32, l.Ranks),
		GroupCounts:  make([]int32, (l.Ranks+groupRanks-1)/groupRanks),
		ExpertCounts: make([]int32, l.Experts),
	}
	for i, id := range l.IDs[source] {
		if rank := l.RankOf(id); rank >= 0 {
			s.RoutingMap[i/l.TopK*l.Ranks+rank] = 1
			s.ExpertCounts[id]++
		}
	}
	for token := range tokens {
		counted := -1
		for rank, goes := range s.RoutingMap[token*l.Ranks:][:l.Ranks] {
			s.RankCounts[rank] += int32(goes)
			if group := rank / groupRanks; goes != 0 && group != counted {
				s.GroupCounts[group]++
				counted = group
			}
		}
	}
	return s
}
