package plan

import (
	"runtime"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

func TestCheck(t *testing.T) {
	const ranks = 4
	for want, change := range map[string]func(*Shape){
		"":                               func(s *Shape) { s.Tokens, s.TopK, s.Experts = 1<<20, 64, 16384 },
		"tokens is 1048577, but must be": func(s *Shape) { s.Tokens = 1<<20 + 1 },
		"tokens is -1":                   func(s *Shape) { s.Tokens = -1 },
		"top-k is 0":                     func(s *Shape) { s.TopK = 0 },
		"top-k is 1025":                  func(s *Shape) { s.TopK = 1025 },
		"experts is 16385":               func(s *Shape) { s.Experts = 16385 },
		"alignment is -1":                func(s *Shape) { s.Align = -1 },
		"needs a cap":                    func(s *Shape) { s.Capacity = true },
		"5 tokens, but the cap is 4":     func(s *Shape) { s.Cap = 4 },
		"a routing map names no experts": func(s *Shape) { s.ByRoutingMap = true },
		"needs the layout by expert and": func(s *Shape) { s.ExpertStride = 99 },
		"4 ranks with a cap of 5 can":    func(s *Shape) { s.Capacity, s.Cap, s.ExpertStride = true, 5, 19 },
		"make more than 2147483646 rows": func(s *Shape) { s.Capacity, s.Cap, s.ExpertStride = true, 5, 1<<30 },
	} {
		s := Shape{Tokens: 5, TopK: 2, Experts: 8, ByExpert: true}
		change(&s)
		if err := s.Check(ranks); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: wanted %q, got %v", s, want, err)
		}
	}
}

func TestSignatureIgnoreWhatChangesNothing(t *testing.T) {
	for _, pair := range [][2]Shape{
		{{Tokens: 1, MaxRows: 9}, {Tokens: 2}},
		{{Align: 0}, {Align: 1}},
		{{}, {Tree: Tree{Ranks: true}}},
		{{ByExpert: true}, {ByExpert: true, Tree: Tree{ByLastChoice: true}}},
		{{ByRoutingMap: true}, {ByRoutingMap: true, TopK: 3}},
	} {
		if a, b := pair[0].Signature(4), pair[1].Signature(4); a != b {
			t.Errorf("%+v and %+v would be different calls", pair[0], pair[1])
		}
	}
}

// pinned returns the address of s, which stays valid until pins are released.
func pinned[T any](pins *runtime.Pinner, s []T) mem.Ptr[T] {
	if len(s) > 0 {
		pins.Pin(&s[0])
	}
	return mem.PtrTo(s)
}

// routeAll routes every rank of one node, and lets each see the others' counts.
func routeAll(pins *runtime.Pinner, s Shape, ids [][]int64) ([]layout.Group, []layout.Call) {
	ranks := len(ids)
	groups, calls := make([]layout.Group, ranks), make([]layout.Call, ranks)
	peers, members := make([]layout.Peer, ranks), make([]int32, ranks)
	var router Router
	for rank := range ranks {
		g, c := &groups[rank], &calls[rank]
		*g = layout.Group{
			Rank: int32(rank), Ranks: int32(ranks), Nodes: 1, NodeSize: int32(ranks),
			Peers: pinned(pins, peers), Members: pinned(pins, members),
		}
		s.Tokens = len(ids[rank]) / s.TopK
		_, bytes := s.Tables(g, 0)
		c.Plan, _ = s.Tables(g, mem.Addr(pinned(pins, slices.Repeat([]int64{-1}, int(bytes/8)))))
		*c.Signature(), c.IDs = s.Signature(ranks), pinned(pins, ids[rank])
		router.Route(g, c, &layout.ActiveMask{})
		members[rank], peers[rank] = g.Rank, layout.Peer{Slots: mem.Addr(c.Plan.Counts), Local: g.Rank, Via: g.Rank, Channel: -1}
	}
	return groups, calls
}

// A source must find the row that the reference gives each of its choices.
func TestSourcesKnowTheirRows(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var pins runtime.Pinner
		defer pins.Unpin()
		s := Shape{
			TopK: rapid.IntRange(1, 9).Draw(t, "top-k"), Experts: rapid.IntRange(1, 20).Draw(t, "experts"),
			ByExpert: rapid.Bool().Draw(t, "by expert"), Align: rapid.IntRange(0, 5).Draw(t, "align"), Cap: 6,
		}
		l := reference.Layer{Ranks: rapid.IntRange(1, 5).Draw(t, "ranks"), Experts: s.Experts, TopK: s.TopK, ByExpert: s.ByExpert, Align: s.Align}
		for range l.Ranks {
			n := s.TopK * rapid.IntRange(0, s.Cap).Draw(t, "tokens")
			l.IDs = append(l.IDs, rapid.SliceOfN(rapid.Int64Range(-1, int64(s.Experts-1)), n, n).Draw(t, "ids"))
		}
		groups, calls := routeAll(&pins, s, l.IDs)
		for rank := range l.Ranks {
			g, c, want := &groups[rank], &calls[rank], l.Place(rank)
			got, roomy := ComputeOffsets(g, c, 0, &layout.ActiveMask{}), s
			roomy.Capacity = true
			tables, _ := roomy.Tables(g, 0)
			worst := roomy.Worst(g, &tables)
			if got.Rows != int64(want.Size) || int(got.Arrivals) != want.Arrivals || got.Rows > worst.Rows || got.Arrivals > worst.Arrivals {
				t.Fatalf("rank %d: wanted %d rows for %d arrivals, got %+v of at most %+v", rank, want.Size, want.Arrivals, got, worst)
			}
		}
		for rank := range l.Ranks {
			for _, row := range l.Place(rank).Rows {
				if got := rowAtSource(&calls[row.Source], rank, row); got != row.At {
					t.Fatalf("rank %d has %+v, but its source makes it row %d", rank, row, got)
				}
			}
		}
	})
}

func rowAtSource(c *layout.Call, rank int, row reference.Row) int {
	topK := int(c.Signature().TopK)
	for _, choice := range c.Plan.Choices.Add(row.Token * topK).Slice(topK) {
		if int(choice.Column) == row.Choice {
			return int(*c.Plan.Mine.At(int(choice.Expert))) + int(choice.Row)
		}
		if row.Choice < 0 && choice.Place&layout.PlaceFirst != 0 && int(choice.Rank) == rank {
			return int(*c.Plan.Mine.At(c.Signature().RankBucket(rank))) + int(choice.Place&layout.PlaceOrdinal)
		}
	}
	return -1
}

func TestChoicesLieInTheOrderOfTheSum(t *testing.T) {
	var pins runtime.Pinner
	defer pins.Unpin()
	for tree, want := range map[Tree][]uint16{
		{}:                                {0, 2, 3, 4, 1},
		{Ranks: true}:                     {2, 4, 3, 0, 1},
		{Ranks: true, ByLastChoice: true}: {0, 3, 2, 4, 1},
	} {
		_, calls := routeAll(&pins, Shape{TopK: 5, Experts: 6, ByExpert: true, Tree: tree}, [][]int64{{5, -1, 1, 2, 0}, nil, nil})
		var got []uint16
		for _, choice := range calls[0].Plan.Choices.Slice(5) {
			got = append(got, choice.Column)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%+v: wanted the columns %v, got %v", tree, want, got)
		}
	}
}

func TestFaults(t *testing.T) {
	var pins runtime.Pinner
	defer pins.Unpin()
	for _, test := range []struct {
		stride, room int
		ids          []int64
		want         layout.Fault
	}{
		{2, 0, []int64{0, 1, -1, 0}, layout.Fault{}},
		{0, 0, []int64{0, -1, 2, -2}, layout.Fault{Code: layout.FaultBadID, Where: 2, Value: 2}},
		{0, 0, []int64{1 << 32, 0}, layout.Fault{Code: layout.FaultBadID, Value: 1 << 32}},
		{2, 0, []int64{1, 1, 0, 1}, layout.Fault{Code: layout.FaultCrowded, Where: 1, Value: 3}},
		{0, 3, []int64{0, 1, 0, 1}, layout.Fault{Code: layout.FaultOverflow, Where: 3, Value: 4}},
	} {
		s := Shape{TopK: 2, Experts: 2, ByExpert: true, Capacity: true, Cap: 2, ExpertStride: test.stride, MaxRows: test.room}
		groups, calls := routeAll(&pins, s, [][]int64{test.ids})
		ComputeOffsets(&groups[0], &calls[0], 0, &layout.ActiveMask{})
		if got := calls[0].Plan.Head.At(0).Fault; got != test.want {
			t.Errorf("%v: wanted %+v, got %+v", test.ids, test.want, got)
		}
	}
}

func TestATotalBeyond32BitsOverflows(t *testing.T) {
	var pins runtime.Pinner
	defer pins.Unpin()
	groups, calls := routeAll(&pins, Shape{TopK: 1, Experts: 4, ByExpert: true}, [][]int64{{0}, {0}, {0}, {0}})
	for rank := range calls {
		*calls[rank].Plan.Counts.At(0) = 1 << 30
	}
	ComputeOffsets(&groups[0], &calls[0], 0, &layout.ActiveMask{})
	want := layout.Fault{Code: layout.FaultOverflow, Where: layout.MaxRows, Value: layout.MaxRows + 1}
	if got := calls[0].Plan.Head.At(0).Fault; got != want {
		t.Errorf("wanted %+v, got %+v", want, got)
	}
}
