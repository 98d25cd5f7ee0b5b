package shunter_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"
	"weak"

	"github.com/shunter-ep/shunter"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// wantFailure returns an error unless err is of that kind, blames that rank and has
// that text.
func wantFailure(err, kind error, rank int, text string) error {
	failure, ok := errors.AsType[*shunter.Error](err)
	if !ok || !errors.Is(err, kind) || !slices.Equal(failure.Ranks, []int{rank}) || !strings.Contains(err.Error(), text) {
		return fmt.Errorf("wanted %q, for rank %d and with %q, but got %q", kind.Error(), rank, text, fmt.Sprint(err))
	}
	return nil
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("wanted an error with %q, got %v", text, err)
	}
}

func TestABadArgumentReachesAllRanks(t *testing.T) {
	onBothDevices(t, func(t *testing.T, device string) {
		stranger := join(t, shunter.Config{Size: 1, Device: device})[0]
		foreign, foreignPlan := must(stranger.Alloc(1<<16)), must(stranger.Plan(t.Context(), shunter.PlanArgs{TopK: 1, Experts: 1}))
		elsewhere, where := shunter.FromDevicePointer(4096, 1<<16), "In is GPU memory"
		if device == shunter.CUDA {
			elsewhere, where = shunter.FromSlice(make([]byte, 1<<16)), "In is host memory"
		}
		onAll(t, join(t, shunter.Config{Size: 3, Device: device}), func(ctx context.Context, g *shunter.Group) error {
			good := must(newLayer(ctx, g, variant{plan: decode}, 1, nil))
			freed, freedPlan := must(g.Alloc(1<<16)), must(g.Plan(ctx, shunter.PlanArgs{TopK: 1, Experts: 1}))
			check(errors.Join(freed.Free(ctx), freedPlan.Free(ctx), good.run(ctx)))
			for _, bad := range []struct {
				text   string
				poison func(*layer)
			}{
				{where, func(l *layer) { l.dispatch.In = elsewhere }},
				{"Out has been freed", func(l *layer) { l.dispatch.Out = freed.Slice(0, 1<<15) }},
				{"In belongs to another group", func(l *layer) { l.dispatch.In = foreign }},
				{"In is the slice [0:1000000]", func(l *layer) { l.dispatch.In = l.dispatch.In.Slice(0, 1e6) }},
				{"the address 0x0", func(l *layer) { l.dispatch.In = shunter.FromDevicePointer(0, 8) }},
				{"needed for the output rows", func(l *layer) { l.dispatch.Out = l.dispatch.Out.Slice(0, 16) }},
				{"needed for the counts", func(l *layer) { l.dispatch.Counts = shunter.FromSlice([]int32{}) }},
				{"no plan", func(l *layer) { l.p = nil }},
				{"no plan", func(l *layer) { l.p = new(shunter.Plan) }},
				{"plan has been freed", func(l *layer) { l.p = freedPlan }},
				{"plan belongs to another group", func(l *layer) { l.p = foreignPlan }},
				{"9 is not a cast", func(l *layer) { l.dispatch.Cast = 9 }},
				{"9 tokens, but the cap is 8", func(l *layer) { l.dispatch.Tokens = 9 }},
				{"neither IDs nor a Mask", func(l *layer) { l.dispatch.IDs = shunter.Buffer{} }},
				{"it has a Mask", func(l *layer) { l.dispatch.Mask = l.dispatch.IDs }},
				{"a bias has been freed", func(l *layer) { l.combine.Biases[0] = freed }},
				{"the hidden size is 0", func(l *layer) { l.combine.Hidden = 0 }},
			} {
				l := *good
				if g.Rank() == 2 {
					bad.poison(&l)
				}
				err := g.Dispatch(ctx, l.p, l.dispatch)
				if err == nil {
					err = g.Combine(ctx, l.p, l.combine)
				}
				if err := wantFailure(err, shunter.ErrRefused, 2, bad.text); err != nil {
					return err
				}
			}
			return cmp.Or(good.run(ctx), good.check())
		})
	})
}

func TestABadPlanReachesAllRanks(t *testing.T) {
	onBothDevices(t, func(t *testing.T, device string) {
		onAll(t, join(t, shunter.Config{Size: 2, Device: device}), func(ctx context.Context, g *shunter.Group) error {
			ids := upload(g, []int64{4})
			for _, limit := range []int{0, 4} {
				for _, bad := range []struct {
					text   string
					poison func(*shunter.PlanArgs)
				}{
					{"top-k is 1025", func(a *shunter.PlanArgs) { a.TopK = shunter.MaxTopK + 1 }},
					{"7 is not a layout", func(a *shunter.PlanArgs) { a.Layout = 7 }},
					{"need the layout ByExpert", func(a *shunter.PlanArgs) { a.LateWeights = true }},
					{"a cap of 5 tokens", func(a *shunter.PlanArgs) { a.Cap = 5 }},
					{"the cap on tokens is -1", func(a *shunter.PlanArgs) { a.Cap = -1 }},
					{map[int]string{0: "has the id 4", 4: "routed by its dispatch"}[limit], func(a *shunter.PlanArgs) { a.Tokens, a.IDs = 1, ids }},
				} {
					args := shunter.PlanArgs{TopK: 1, Experts: 4, Cap: limit}
					if g.Rank() == 1 {
						bad.poison(&args)
					}
					_, err := g.Plan(ctx, args)
					if err := wantFailure(err, shunter.ErrRefused, 1, bad.text); err != nil {
						return err
					}
				}
			}
			_, err := g.Plan(ctx, shunter.PlanArgs{TopK: 1, Experts: 4})
			return err
		})
	})
}

func TestALateRankIsNamed(t *testing.T) {
	g := join(t, shunter.Config{Size: 2, Device: shunter.CPU, Timeout: 3 * time.Second})[0]
	for range 2 {
		_, err := g.Plan(t.Context(), shunter.PlanArgs{TopK: 1, Experts: 2})
		if err := wantFailure(err, shunter.ErrBroken, 1, "did not arrive"); err != nil {
			t.Fatal(err)
		}
		if e, _ := errors.AsType[*shunter.Error](err); e.Cause != shunter.CauseAbsent || e.Round != 0 || e.Step != "plan" {
			t.Errorf("got the cause %q in round %d of the step %q", e.Cause, e.Round, e.Step)
		}
	}
}

func TestAContextEndsAWait(t *testing.T) {
	g := join(t, shunter.Config{Size: 2, Device: shunter.CPU})[0]
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if _, err := g.Plan(ctx, shunter.PlanArgs{TopK: 1, Experts: 2}); !errors.Is(err, context.DeadlineExceeded) || !errors.Is(err, shunter.ErrBroken) {
		t.Fatal(err)
	}
}

func TestNothingCrashesAfterClose(t *testing.T) {
	onBothDevices(t, func(t *testing.T, device string) {
		ctx, g := t.Context(), join(t, shunter.Config{Size: 1, Device: device})[0]
		l := must(newLayer(ctx, g, variant{plan: decode, shared: true}, 1, nil))
		pending := must(g.StartDispatch(ctx, l.p, l.dispatch))
		check(g.Close())
		_, allocErr := g.Alloc(1)
		_, sharedErr := g.AllocShared(ctx, 1)
		_, planErr := g.Plan(ctx, shunter.PlanArgs{TopK: 1, Experts: 1})
		for i, err := range []error{
			allocErr, sharedErr, planErr, g.Sync(ctx, 0), l.run(ctx), g.Combine(ctx, nil, l.combine),
			shunter.Read(make([]byte, 1), l.dispatch.In), shunter.Write(l.dispatch.Out, []byte{1}),
		} {
			if !errors.Is(err, shunter.ErrClosed) {
				t.Errorf("call %d gave %v", i, err)
			}
		}
		if err := errors.Join(l.dispatch.In.Free(ctx), l.dispatch.Out.Free(ctx), l.p.Free(ctx), g.Close()); err != nil {
			t.Error(err)
		}
		if err := pending.Finish(ctx); !errors.Is(err, shunter.ErrClosed) {
			t.Errorf("Finish gave %v", err)
		}
	})
}

func TestASplitCallHoldsItsMemory(t *testing.T) {
	ctx, g := t.Context(), join(t, shunter.Config{Size: 1, Device: shunter.CPU})[0]
	l := must(newLayer(ctx, g, variant{plan: decode}, 1, nil))
	counts := make([]int32, 1024)
	alive := weak.Make(&counts[0])
	args := l.dispatch
	args.Counts = shunter.FromSlice(counts)
	pending := must(g.StartDispatch(ctx, l.p, args))
	if runtime.GC(); alive.Value() == nil {
		t.Fatal("a slice was collected before the call had written it")
	}
	wantError(t, l.dispatch.Out.Free(ctx), "Finish that call first")
	wantError(t, l.p.Free(ctx), "Finish that call first")
	wantError(t, g.Dispatch(ctx, l.p, l.dispatch), "still uses its plan's routing")
	check(errors.Join(pending.Finish(ctx), pending.Finish(ctx), shunter.Pending{}.Finish(ctx)))
	if runtime.GC(); alive.Value() != nil {
		t.Error("a finished call still holds a slice")
	}
	check(cmp.Or(l.run(ctx), l.check(), l.dispatch.Out.Free(ctx), l.p.Free(ctx)))
}

func TestBuffers(t *testing.T) {
	ctx, g := t.Context(), join(t, shunter.Config{Size: 1, Device: shunter.CPU})[0]
	for _, b := range []shunter.Buffer{shunter.FromSlice(make([]int32, 4)), upload(g, make([]int32, 4)), must(g.AllocShared(ctx, 16))} {
		check(errors.Join(shunter.Write(b, []int32{1, 2, 3, 4}), shunter.Write(b.Slice(4, 16).Slice(4, 8), []int32{9})))
		must(shunter.View[int32](b))[0] = 7
		if got := download[int32](b); !slices.Equal(got, []int32{7, 2, 9, 4}) {
			t.Errorf("the buffer holds %v", got)
		}
		wantError(t, shunter.Write(b.Slice(4, 16), make([]int32, 4)), "16 bytes, but the buffer has only 12")
		wantError(t, shunter.Read(make([]byte, 1), b.Slice(-1, 2)), "the slice [-1:2] of a buffer of 16 bytes")
		_, err := shunter.View[int32](b.Slice(2, 6))
		wantError(t, err, "multiples of 4")
	}
	b := must(g.Alloc(8))
	check(errors.Join(b.Slice(0, 1).Free(ctx), b.Free(ctx), shunter.Buffer{}.Free(ctx)))
	wantError(t, shunter.Read(make([]byte, 1), b), "has been freed")
	_, err := shunter.View[byte](b)
	wantError(t, err, "has been freed")
	_, err = shunter.View[byte](shunter.FromDevicePointer(4096, 8))
	wantError(t, err, "GPU memory")
	wantError(t, shunter.Write(shunter.FromDevicePointer(4096, 8), []byte{1}), "device pointer")
	_, err = g.Alloc(-1)
	wantError(t, err, "-1 bytes")
}

func TestJoinReadsTheVariables(t *testing.T) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	check(listener.Close())
	t.Setenv("SHUNTER_ADDR", listener.Addr().String())
	t.Setenv("SHUNTER_KERNELS", "portable")
	t.Setenv("SHUNTER_HEAP", "8MiB")
	joined := make(chan *shunter.Group, 2)
	for rank := range 2 {
		go func() {
			joined <- must(shunter.Join(t.Context(), shunter.Config{Rank: rank, Size: 2, Timeout: 30 * time.Second}))
		}()
	}
	for _, g := range []*shunter.Group{<-joined, <-joined} {
		if d := g.Device(); d.Kind != shunter.CPU || d.Kernels != "portable" || g.HeapBytes() != 8<<20 || g.Size() != 2 {
			t.Errorf("rank %d of %d has %+v and a heap of %d", g.Rank(), g.Size(), d, g.HeapBytes())
		}
		check(g.Close())
	}
	_, err := shunter.Join(t.Context(), shunter.Config{Device: "tpu"})
	wantError(t, err, `shunter: SHUNTER_DEVICE is "tpu"`)
}

func TestTheLimitsAreTheEngines(t *testing.T) {
	got := []int{shunter.MaxRanks, shunter.MaxExperts, shunter.MaxTopK, shunter.MaxTokens, shunter.MaxRowBytes}
	if want := []int{layout.MaxRanks, layout.MaxExperts, layout.MaxTopK, layout.MaxTokens, layout.MaxRowBytes}; !slices.Equal(got, want) {
		t.Fatalf("the limits are %v, not %v", got, want)
	}
}

func TestBF16RoundsAsCombineDoes(t *testing.T) {
	for high := range uint32(1 << 16) {
		for _, low := range []uint32{0, 0x7FFF, 0x8000, 0x8001} {
			x := math.Float32frombits(high<<16 | low)
			if got, want := shunter.ToBF16(x), reference.Narrow(x); uint16(got) != want {
				t.Fatalf("%g gave %#x, not %#x", x, got, want)
			}
		}
		if got := math.Float32bits(shunter.BF16(high).Float32()); got != high<<16 {
			t.Fatalf("%#x gave %#x", high, got)
		}
	}
}
