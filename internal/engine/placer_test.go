package engine

import (
	"slices"
	"testing"

	"github.com/shunter-ep/shunter/internal/protocol/placement"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

func TestReplicasTakeOverFromALostRank(t *testing.T) {
	table := (&placement.Table{Experts: 3, Ranks: [][]int{{0}, {0, 1}, {2, 0}}}).Encode()
	onEach(t, 3, func(g *Group) {
		const tokens = 30
		ids := allocWith(t, g, slices.Repeat([]int64{0, 1, 2}, tokens)...)
		out := allocWith(t, g, make([]int64, 3*tokens)...)
		install := func() Placer {
			placer, err := g.Install(t.Context(), Installation{Table: table})
			succeed(t, err)
			return placer
		}
		expect := func(placer Placer, want ...int64) {
			seats := make([]int64, 3*tokens)
			succeed(t, g.Place(&Placing{Placer: placer, Tokens: tokens, TopK: 3, IDs: ids, Out: out}, g.Queue()), g.Read(mem.Bytes(seats), out.Addr))
			if got := slices.Compact(slices.Sorted(slices.Values(seats))); g.Rank() != 1 && !slices.Equal(got, want) {
				t.Errorf("rank %d uses the seats %v, wanted %v", g.Rank(), got, want)
			}
		}
		earlier := install()
		expect(earlier, 0, 2, 3, 4, 5)
		succeed(t, g.placers.rewriteTables([]bool{false, true, false}))
		// Expert 1 has no other copy, and so keeps seat 3.
		expect(earlier, 0, 3, 4, 5)
		expect(install(), 0, 3, 4, 5)
		succeed(t, g.placers.rewriteTables(make([]bool, 3)))
		expect(earlier, 0, 2, 3, 4, 5)
	})
}
