package bench

import (
	"context"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/placement"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// baseline holds the figures of the same run without a placement table.
type baseline struct {
	Dispatch      *figures `json:"dispatch"`
	Combine       *figures `json:"combine"`
	RankImbalance float64  `json:"rank_imbalance"`
}

// checkTable refuses a table that was not made for the job.
func (j *job) checkTable(path string) error {
	switch t := j.Table; {
	case t == nil:
	case t.Experts != j.Experts:
		return fmt.Errorf("%s is for %d experts, but the run has %d; plan it with --experts %[3]d", path, t.Experts, j.Experts)
	case len(t.Ranks) != len(j.Nodes):
		return fmt.Errorf("%s is for %d ranks, but the run has %d; set --ranks-per-node and --nodes to match", path, len(t.Ranks), len(j.Nodes))
	}
	return nil
}

// unplaced returns the job without its table.
func (j *job) unplaced() *job {
	plain := *j
	plain.Table = nil
	return &plain
}

// seats returns what a plan takes for its experts.
func (j *job) seats() int {
	if j.Table == nil {
		return j.Experts
	}
	return len(j.Nodes) * j.Table.SeatsPerRank()
}

func (j *job) localSeats(rank int) int {
	return layout.FirstOf(rank+1, len(j.Nodes), j.seats()) - layout.FirstOf(rank, len(j.Nodes), j.seats())
}

// seatIDs returns the seats that a rank's tokens go to.
func (j *job) seatIDs(rank int) []int64 {
	if j.Table == nil {
		return j.ids(rank)
	}
	return j.Table.Seats(placement.View{Rank: rank, SeatsPerRank: j.Table.SeatsPerRank(), Nodes: j.Nodes}, j.TopK, j.ids(rank))
}

// expertCounts adds up the counts of each rank's seats by expert.
func (j *job) expertCounts(seats [][]int32) []int32 {
	if j.Table == nil {
		return slices.Concat(seats...)
	}
	counts := make([]int32, j.Experts)
	for rank, experts := range j.Table.Ranks {
		for seat, expert := range experts {
			counts[expert] += seats[rank][seat]
		}
	}
	return counts
}

// prepareIDs returns the memory from which the rank's plan is routed. With a table,
// only place fills it.
func (r *rank) prepareIDs(ctx context.Context) mem.Span {
	c := r.local
	if c.Table == nil {
		return upload(r, c.routing.IDs[r.Rank()])
	}
	ids := c.ids(r.Rank())
	r.placing = engine.Placing{Tokens: len(ids) / c.TopK, TopK: c.TopK, IDs: upload(r, ids), Out: r.alloc(8 * len(ids))}
	r.placing.Placer, r.err = r.Install(ctx, engine.Installation{Table: c.Table.Encode(), Reason: r.err})
	return r.placing.Out
}

// place turns the rank's ids into seats, if there is a table.
func (r *rank) place(q device.Queue) error {
	if r.local.Table == nil {
		return nil
	}
	return r.Place(&r.placing, q)
}
