package round

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// expectOneWave checks that every call of a demand takes one wave, and that a split
// one leaves a receive half.
func expectOneWave(t rapid.TB, b Budget, heap int64, d Demand) {
	divided, err := b.Divide(heap)
	if err != nil {
		t.Fatal(err)
	}
	s := Scheduler{Budget: b, Room: divided.Room}
	trees := []layout.Flags{layout.SumRanks | layout.SumNodes, layout.SumNodes | layout.SumRanks.If(d.SumRanks)}
	if b.Forwards {
		trees = append(trees, layout.SumRanks, layout.SumRanks.If(d.SumRanks))
	}
	for _, tree := range trees {
		for kind, flag := range map[layout.Kind]layout.Flags{layout.KindDispatch: layout.Weighted, layout.KindCombine: layout.SumsWeights} {
			for _, split := range []bool{false, true} {
				var c layout.Call
				var out Schedule
				*c.Signature() = layout.Signature{
					Kind: kind, Flags: layout.ByExpert | tree | flag, TopK: int32(d.TopK), Experts: int32(d.Experts), RowBytes: int32(2 * d.Hidden),
				}
				err := s.Schedule(&c, Request{MostTokens: int64(d.Tokens), Split: split}, &out)
				if err != nil || c.Waves != 1 || split != (out.Sent < len(out.Steps)) {
					t.Fatalf("%+v with split %v takes %d waves in %d bytes, and sends %d of %d steps (%v)", *c.Signature(), split, c.Waves, heap, out.Sent, len(out.Steps), err)
				}
			}
		}
	}
	if tokens := b.WaveTokens(d, divided.Room); tokens < int64(d.Tokens) {
		t.Fatalf("a wave is said to hold %d tokens, not %d", tokens, d.Tokens)
	}
}

func TestADecodeWithinTheHintTakesOneWave(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		b := drawBudget(t)
		d := Demand{
			Tokens: rapid.IntRange(1, 128).Draw(t, "tokens"), Hidden: rapid.IntRange(1, 4096).Draw(t, "hidden"),
			TopK: rapid.IntRange(1, 8).Draw(t, "top-k"), Experts: rapid.IntRange(1, 512).Draw(t, "experts"), SumRanks: rapid.Bool().Draw(t, "sums"),
		}
		expectOneWave(t, b, b.Hint(d), d)
	})
}

func TestHintsAtDeepSeeksShape(t *testing.T) {
	d := Demand{Tokens: 128, Hidden: 7168, TopK: 8, Experts: 256}
	for _, nodes := range []int{1, 2, 8, 16} {
		sizes := make([]int, nodes)
		for node := range sizes {
			sizes[node] = 8
		}
		b := Budget{Topology: topologyOf(sizes...), Granule: 2 << 20, HostMailbox: nodes > 1}
		hint := b.Hint(d)
		expectOneWave(t, b, hint, d)
		if less, _ := b.Divide(hint * 9 / 10); b.WaveTokens(d, less.Room) >= int64(d.Tokens) {
			t.Errorf("on %d nodes, nine tenths of the hint of %d bytes would do", nodes, hint)
		}
		if bulk := b.Hint(Demand{Tokens: 8192, Hidden: 7168, TopK: 8, Experts: 256}); bulk != mostBulkHint {
			t.Errorf("on %d nodes, the hint for a prefill is %d bytes", nodes, bulk)
		}
		t.Log(nodes, "nodes:", hint>>20, "MiB")
	}
}
