package spawn

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// nodeSizes returns the ranks of each node. If perNode is 0 and the flags give
// no sizes, usual gives the size for that many nodes.
func (f *Flags) nodeSizes(perNode int, usual func(nodes int) int) ([]int, error) {
	var sizes []int
	for field := range strings.SplitSeq(cmp.Or(f.Nodes, "1"), ",") {
		n, err := strconv.Atoi(strings.TrimSpace(field))
		if err != nil || n < 1 {
			return nil, fmt.Errorf("--nodes is %q, but must be a count such as 2, or sizes such as 3,1", f.Nodes)
		}
		if n > layout.MaxRanks {
			return nil, fmt.Errorf("--nodes has %d, but the limit is %d ranks", n, layout.MaxRanks)
		}
		sizes = append(sizes, n)
	}
	switch {
	case perNode > layout.MaxRanks:
		return nil, fmt.Errorf("a node has %d ranks, but the limit is %d", perNode, layout.MaxRanks)
	case len(sizes) == 1:
		sizes = slices.Repeat([]int{cmp.Or(perNode, usual(sizes[0]))}, sizes[0])
	case f.RanksPerNode != 0:
		return nil, fmt.Errorf("--nodes %s gives each node's size; leave out --ranks-per-node", f.Nodes)
	}
	if total(sizes) > layout.MaxRanks {
		return nil, fmt.Errorf("%d nodes have %d ranks, but the limit is %d", len(sizes), total(sizes), layout.MaxRanks)
	}
	return sizes, nil
}

// SetNodes cuts the ranks into nodes of these sizes, in place of any other setting.
func SetNodes(s *engine.Settings, sizes []int) { s.RanksPerNode, s.NodeSizes = 0, sizes }

// NodeSizes counts the ranks of each node, given the node of each rank.
func NodeSizes(nodes []int) []int {
	sizes := make([]int, slices.Max(nodes)+1)
	for _, node := range nodes {
		sizes[node]++
	}
	return sizes
}

func total(sizes []int) (sum int) {
	for _, size := range sizes {
		sum += size
	}
	return sum
}
