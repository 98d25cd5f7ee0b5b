package conformance

import (
	"cmp"
	"errors"
	"slices"
	"testing"

	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/placement"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// swapsTables captures the placing of ids once, and replays it under several tables.
var swapsTables = script("swapped tables", func(r *rank, j job) {
	const experts, topK, tokens, seatsPerRank = 10, 5, 333, 6
	table := func(n int) *placement.Table {
		counts := slices.Repeat([]int64{1}, experts)
		counts[n%experts], counts[(n+3)%experts] = 20, 7
		t, err := placement.Plan(placement.Request{Counts: counts, Ranks: r.Size(), Replicas: 3 * (n % 4), Nodes: r.Topology().Node})
		r.must(err)
		return t
	}
	ids := workload.Routing{Experts: experts, TopK: topK, Dropped: 0.1}.IDs(r.Rank(), tokens)
	copy(ids, []int64{experts, -2, 1 << 32})
	placer, err := r.Install(r.ctx, engine.Installation{Table: table(0).Encode(), SeatsPerRank: seatsPerRank})
	r.must(err)
	bytes := int64(8 * len(ids))
	both, err := r.Alloc(2 * bytes)
	r.must(err)
	r.must(r.Write(both.Addr, mem.Bytes(ids)))
	placing := engine.Placing{Placer: placer, Tokens: tokens, TopK: topK, IDs: both, Out: mem.Span{Addr: both.Addr.Add(bytes), Bytes: bytes}}

	g, stream := &graph{rank: r}, driver.Stream(r.Queue().Stream)
	r.barrier()
	r.onGPU(func(gpu *driver.Context) error {
		r.must(gpu.BeginCapture(stream, driver.CaptureThreadLocal))
		issued := r.Place(&placing, r.Queue())
		recorded, err := gpu.EndCapture(stream)
		r.must(cmp.Or(issued, err))
		g.exec, err = gpu.Instantiate(recorded)
		return errors.Join(err, gpu.DestroyGraph(recorded))
	})
	r.barrier()
	for n := range j.Repeats {
		seats := make([]int64, len(ids))
		r.must(g.launch())
		r.must(r.Read(mem.Bytes(seats), placing.Out.Addr))
		view := placement.View{Rank: r.Rank(), SeatsPerRank: seatsPerRank, Nodes: r.Topology().Node}
		if want := table(n).Seats(view, topK, ids); !slices.Equal(seats, want) {
			r.failf("table %d gave the seats %v, wanted %v", n, seats, want)
		}
		_, err = r.Install(r.ctx, engine.Installation{Placer: placer, Table: table(n + 1).Encode()})
		r.must(err)
	}
	g.destroy()
	r.must(errors.Join(r.FreePlacer(placer), r.Free(both)))
})

func TestAGraphFollowsASwappedTable(t *testing.T) {
	onPaths(t, func(p path) bool { return p.GPU }, func(t *testing.T, p path) {
		newTeam(t, spec{Path: p, Nodes: []int{3, 1}, Heap: 1}).mustPlay(t, job{Script: swapsTables, Repeats: 5})
	})
}
