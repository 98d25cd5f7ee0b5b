package cuda

import (
	"math"
	"testing"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

func callOf(kind layout.Kind, flags layout.Flags, tokens int32) *layout.Call {
	c := new(layout.Call)
	*c.Signature() = layout.Signature{Kind: kind, Flags: flags | layout.SumRanks, TopK: 8, RowBytes: 14336, WaveTokens: tokens}
	return c
}

func TestACallTakesTheSMsThatItsCallerCanSpare(t *testing.T) {
	const decode, bulk = 8, 4096
	for _, test := range []struct {
		share  gpuShare
		tokens int32
		queue  device.Queue
		want   int
		whole  bool
	}{
		{gpuShare{132, 1, 370e9}, bulk, device.Queue{}, 131, true},
		{gpuShare{132, 0, 0}, bulk, device.Queue{}, 131, true},
		{gpuShare{132, 1, 370e9}, bulk, device.Queue{SMs: 24}, 24, false},
		{gpuShare{132, 1, 370e9}, bulk, device.Queue{SMs: 64, Overlaps: true}, 64, false},
		{gpuShare{132, 1, 370e9}, bulk, device.Queue{Overlaps: true}, 17, false},
		{gpuShare{132, 1, 750e9}, bulk, device.Queue{Overlaps: true}, 35, false},
		{gpuShare{132, 1, 25e9}, bulk, device.Queue{Overlaps: true}, fewestSMs, false},
		{gpuShare{132, 1, 0}, bulk, device.Queue{Overlaps: true}, usualSMs, false},
		{gpuShare{132, 1, 370e9}, decode, device.Queue{Overlaps: true}, 131, true},
		{gpuShare{132, 8, 0}, bulk, device.Queue{}, usualSMs, false},
		{gpuShare{132, 2, 0}, decode, device.Queue{}, 131, true},
		{gpuShare{132, 8, 0}, decode, device.Queue{}, 33, true},
		{gpuShare{1, 32, 0}, bulk, device.Queue{}, 1, false},
		{gpuShare{132, 8, 0}, bulk, device.Queue{SMs: math.MaxInt32}, 131, true},
	} {
		if got := test.share.allot(callOf(layout.KindCombine, 0, test.tokens), 8, test.queue); got.sms != test.want || got.whole != test.whole {
			t.Errorf("%+v: got %+v", test, got)
		}
	}
}

func TestStepsThatOverlapStayWithinTheLimit(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		share := gpuShare{rapid.IntRange(1, 200).Draw(t, "sms"), rapid.IntRange(0, 9).Draw(t, "sharers"), rapid.SampledFrom([]float64{0, 1e6, 25e9, 9e11, 1e13}).Draw(t, "rate")}
		q := device.Queue{SMs: rapid.IntRange(0, 140).Draw(t, "limit"), Overlaps: rapid.Bool().Draw(t, "overlaps")}
		tokens, ranks := rapid.IntRange(1, 8192).Draw(t, "tokens"), rapid.IntRange(1, 72).Draw(t, "ranks")
		c := callOf(rapid.SampledFrom([]layout.Kind{layout.KindDispatch, layout.KindCombine}).Draw(t, "kind"), layout.ByExpert.If(rapid.Bool().Draw(t, "by expert")), int32(tokens))
		a := share.allot(c, ranks, q)
		if a.sms < 1 || a.sms > share.sms || q.SMs > 0 && a.sms > q.SMs || a.linkSMs >= a.sms || a.sms > 1 && a.linkSMs < 1 {
			t.Fatalf("got %+v", a)
		}
		c.Geometry.MapWords = int32(rapid.IntRange(0, 1).Draw(t, "maps"))
		if early := share.earlyTokens(c, ranks, tokens, a); a.linkSMs > 0 && (early < 0 || c.Geometry.MapWords != 0 && early%lanes != 0) {
			t.Fatalf("the early part has %d tokens", early)
		}
	})
}
