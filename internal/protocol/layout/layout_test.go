package layout

import (
	"math"
	"testing"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

func TestOwnerOfUndoesFirstOf(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		ranks, n := rapid.IntRange(1, MaxRanks).Draw(t, "ranks"), rapid.IntRange(1, MaxExperts).Draw(t, "items")
		item := 0
		for rank := range ranks {
			for ; item < FirstOf(rank+1, ranks, n); item++ {
				if got := OwnerOf(item, ranks, n); got != rank {
					t.Fatalf("item %d is dealt to rank %d, but owned by %d", item, rank, got)
				}
			}
		}
		if item != n {
			t.Fatalf("%d items were dealt", item)
		}
	})
}

func TestTagsTellRoundsOfOneSlotApart(t *testing.T) {
	for _, around := range []Round{0, 1 << 31} {
		for r := around - 2*Slots; r != around+2*Slots; r++ {
			next := r + Slots
			if r.Tag() == 0 || r.Tag() == next.Tag() || r.Slot() != next.Slot() || (r+1).Slot() != (r.Slot()+1)%Slots {
				t.Errorf("round %d has slot %d and tag %#x, and round %d has %d and %#x", r, r.Slot(), r.Tag(), next, next.Slot(), next.Tag())
			}
		}
	}
}

func TestLimitsFitTheirFields(t *testing.T) {
	place := uint32(MaxTokens-1) | (MaxRanks-1)<<PlaceReturnShift | PlaceFirst
	if place&PlaceOrdinal != MaxTokens-1 || ReturnIndex(place) != MaxRanks-1 || ReturnIndex(PlaceFirst|PlaceOrdinal) != 0 {
		t.Errorf("the fields of the place %#x overlap", place)
	}
	if MaxExperts > NoExpert || MaxRanks*MaxTokens > math.MaxInt32 || MaxTokens*MaxTopK > math.MaxInt32 {
		t.Error("an expert needs more than 16 bits, or a token or a choice more than 31")
	}
}

func TestWavesCoverEveryTokenOnce(t *testing.T) {
	c := Call{Plan: Plan{Tokens: 10}}
	c.Signature().WaveTokens = 4
	for wave, want := range [][2]int{{0, 4}, {4, 8}, {8, 10}, {10, 10}} {
		if first, end := c.WaveRange(int32(wave)); [2]int{first, end} != want {
			t.Errorf("wave %d: wanted %v, got %d to %d", wave, want, first, end)
		}
	}
}

func TestAddressesHave64Bits(t *testing.T) {
	const rows, stride = 299_594, 14336
	g := Geometry{ReturnStride: stride, BlockRows: rows}
	group, scales := Group{SlotBytes: rows * stride}, Scales{RowStride: stride / 4}
	for name, got := range map[string]mem.Addr{
		"block":  mem.Addr(g.BlockBytes()),
		"ring":   g.RingRow(0, 2*rows+1, rows+1),
		"entry":  g.EntryAt(0, &Entry{Stride: stride}, rows),
		"slot":   group.Slot(&Peer{}, Slots+1),
		"scales": mem.Addr(scales.Row(rows, 0)),
	} {
		if got != rows*stride {
			t.Errorf("%s: wanted %d, got %d", name, rows*stride, got)
		}
	}
}

func TestEveryStepHasAPhase(t *testing.T) {
	if last := (Step{Op: OpWait, Scope: ScopeHeaders}).Phase(); last != Phases-1 {
		t.Errorf("the last phase is %d of %d", last, Phases)
	}
}
