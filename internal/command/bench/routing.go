package bench

import (
	"fmt"

	"github.com/shunter-ep/shunter/internal/command/support/inputfile"
	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// mostTopK is more than any model has. A file with more columns holds something other than ids.
const mostTopK = 64

// read takes the ids, top-k and perhaps the number of experts from a file.
func (j *job) read(path string) error {
	table, err := inputfile.Read(path)
	if err != nil {
		return err
	}
	switch {
	case table.TopK > mostTopK:
		return fmt.Errorf("%s has %d ids per token, but the limit is %d; if it holds counts by layer and expert, give it to --loads", path, table.TopK, mostTopK)
	case j.TopK != 0 && j.TopK != table.TopK:
		return fmt.Errorf("%s has %d ids per token, but --topk is %d; leave it out", path, table.TopK, j.TopK)
	}
	j.File, j.TopK = table.IDs, table.TopK
	given := j.Experts
	if j.Experts, err = table.Experts(path, given, false); given == 0 && j.Table != nil {
		j.Experts = max(j.Experts, j.Table.Experts)
	}
	return err
}

// fileIDs returns a rank's share of the routing file.
func (j *job) fileIDs(rank int) []int64 {
	ranks, tokens := len(j.Nodes), len(j.File)/j.TopK
	return j.File[layout.FirstOf(rank, ranks, tokens)*j.TopK : layout.FirstOf(rank+1, ranks, tokens)*j.TopK]
}

// nodeExperts lists the experts of each node, and gives the shortest list's length.
func (j *job) nodeExperts() (experts [][]int64, fewest int) {
	experts = make([][]int64, j.nodes())
	for expert := range j.Experts {
		node := j.Nodes[layout.OwnerOf(expert, len(j.Nodes), j.Experts)]
		experts[node] = append(experts[node], int64(expert))
	}
	fewest = j.Experts
	for _, list := range experts {
		fewest = min(fewest, len(list))
	}
	return experts, fewest
}

// ids returns the experts that a rank's tokens choose.
func (j *job) ids(rank int) []int64 {
	if j.original(rank) != rank {
		return j.shiftedIDs(rank)
	}
	if j.File != nil {
		return j.fileIDs(rank)
	}
	if j.Odds != nil {
		return workload.DrawIDs(seed, j.Odds, j.TopK, rank, j.Tokens)
	}
	if !j.grouped() {
		return workload.Routing{Seed: seed, Experts: j.Experts, TopK: j.TopK}.IDs(rank, j.Tokens)
	}
	// The generator's groups are equal, and nodes need not be. So it draws from
	// as many experts as the smallest node has, and each token shifts that window.
	experts, fewest := j.nodeExperts()
	ids := workload.Routing{
		Seed: seed, Experts: fewest * len(experts), TopK: j.TopK, Groups: len(experts), GroupsPerToken: j.TopKGroups,
	}.IDs(rank, j.Tokens)
	for i, id := range ids {
		list := experts[int(id)/fewest]
		ids[i] = list[(int(id)%fewest+i/j.TopK)%len(list)]
	}
	return ids
}

// layer returns the routing of all ranks, as the reference takes it.
func (j *job) layer() *reference.Layer {
	shape := j.shape(0)
	l := &reference.Layer{
		Ranks: len(j.Nodes), Experts: j.seats(), TopK: j.TopK, NodeOf: j.Nodes, IDs: make([][]int64, len(j.Nodes)),
		ByExpert: j.ByExpert, ExpertStride: shape.ExpertStride, Tree: reference.Tree(shape.Tree),
	}
	_ = spawn.Each(l.Ranks, func(rank int) error {
		l.IDs[rank] = j.seatIDs(rank)
		return nil
	})
	return l
}
