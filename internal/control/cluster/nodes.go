package cluster

import (
	"context"
	"fmt"
	"slices"
)

// assignNodes returns each rank's node. Ranks with equal entries in reach can share memory,
// and cfg divides them further.
func assignNodes(cfg Config, reach []int) []int {
	var runs []int
	for run, n := range cfg.NodeSizes {
		runs = append(runs, slices.Repeat([]int{run}, n)...)
	}
	type key struct{ reach, run int }
	numbers := map[key]int{}
	seen := map[int]int{}
	nodes := make([]int, len(reach))
	for rank := range nodes {
		k := key{reach: reach[rank]}
		if runs != nil {
			k.run = runs[rank]
		} else if cfg.RanksPerNode > 0 {
			k.run = seen[k.reach] / cfg.RanksPerNode
			seen[k.reach]++
		}
		if _, ok := numbers[k]; !ok {
			numbers[k] = len(numbers)
		}
		nodes[rank] = numbers[k]
	}
	return nodes
}

// NodesWithin returns the node that each rank would have if ranks with equal entries in domains
// could share memory, whatever their hosts. The Config divides a domain as it does a host.
func (m *Member) NodesWithin(domains []int) []int { return assignNodes(m.cfg, domains) }

// SpanHosts replaces the nodes by a result of NodesWithin, for this epoch and all later ones.
// All ranks must do the same. They then share memory without descriptors, so they must not call
// Share, and a new process need not be on the host of its node's other ranks.
func (m *Member) SpanHosts(nodes []int) {
	m.nodes.Store(&nodes)
	m.spansHosts = true
}

// Split is collective, and divides nodes until any two ranks of a node are compatible in
// both directions. It calls compatible for each other rank of this node. In rank order,
// each rank joins the first part of its node with whose members it is compatible.
func (m *Member) Split(ctx context.Context, compatible func(rank int) bool) error {
	nodes := *m.nodes.Load()
	mine := newRankSet(len(nodes))
	for rank, node := range nodes {
		if node == nodes[m.rank] && (rank == m.rank || compatible(rank)) {
			mine.add(rank)
		}
	}
	answers, err := m.gather(ctx, opSplit, mine)
	if err != nil {
		return err
	}
	refined, err := refine(answers)
	if err != nil {
		return err
	}
	m.nodes.Store(&refined)
	return nil
}

// refine returns each rank's node, given the rankSet with which each is compatible.
func refine(answers [][]byte) ([]int, error) {
	type part struct{ members, accepted rankSet }
	var parts []part
	nodes := make([]int, len(answers))
	want := len(newRankSet(len(answers)))
	for rank, yes := range answers {
		if len(yes) != want {
			return nil, fmt.Errorf("rank %d sent a set of ranks in %d bytes, not %d", rank, len(yes), want)
		}
		node := slices.IndexFunc(parts, func(p part) bool { return p.accepted.has(rank) && p.members.within(yes) })
		if node < 0 {
			node = len(parts)
			parts = append(parts, part{newRankSet(len(answers)), slices.Clone(yes)})
		}
		parts[node].members.add(rank)
		parts[node].accepted.intersect(yes)
		nodes[rank] = node
	}
	return nodes, nil
}

// A rankSet has one bit for each rank.
type rankSet []byte

func newRankSet(size int) rankSet { return make(rankSet, (size+7)/8) }

func (s rankSet) add(rank int) { s[rank/8] |= 1 << (rank % 8) }

func (s rankSet) has(rank int) bool { return s[rank/8]&(1<<(rank%8)) != 0 }

func (s rankSet) within(other rankSet) bool {
	for i := range s {
		if s[i]&^other[i] != 0 {
			return false
		}
	}
	return true
}

func (s rankSet) intersect(other rankSet) {
	for i := range s {
		s[i] &= other[i]
	}
}
