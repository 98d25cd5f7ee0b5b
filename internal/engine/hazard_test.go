package engine

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// onEach joins that many ranks on the CPU, and runs f on all of them at once.
func onEach(t *testing.T, ranks int, f func(g *Group)) {
	t.Helper()
	groups, err := JoinLocal(t.Context(), Settings{
		Size: ranks, Device: "cpu", Heap: 1, RaiseHeap: true, Timeout: 20 * time.Second,
		Getenv: variables(""), Log: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		t.Fatal(err)
	}
	var running sync.WaitGroup
	for _, g := range groups {
		running.Go(func() { f(g) })
	}
	running.Wait()
	for _, g := range groups {
		succeed(t, g.Close())
	}
}

// succeed may be called on any goroutine.
func succeed(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Error(err)
	}
}

func allocWith[T any](t *testing.T, g *Group, values ...T) mem.Span {
	t.Helper()
	s, err := g.Alloc(int64(len(mem.Bytes(values))))
	succeed(t, err, g.Write(s.Addr, mem.Bytes(values)))
	return s
}

// twoTokens returns a new plan with an expert per rank, and a dispatch that routes
// two rows of 16 bytes by it. The first word of each row is its token's id plus 1.
func twoTokens(t *testing.T, g *Group, maxRows int, ids [2]int64) (*Plan, Dispatch) {
	t.Helper()
	return twoTokensIn(t, g, plan.Shape{MaxRows: maxRows}, ids)
}

// twoTokensIn is twoTokens for a shape that says more.
func twoTokensIn(t *testing.T, g *Group, shape plan.Shape, ids [2]int64) (*Plan, Dispatch) {
	t.Helper()
	shape.Tokens, shape.TopK, shape.Experts, shape.Capacity, shape.Cap = 2, 1, g.Size(), true, 2
	p, err := g.NewPlan(shape)
	succeed(t, err)
	p.SendTable, p.RecvTable = allocWith(t, g, make([]byte, p.SendTableBytes())...), allocWith(t, g, make([]byte, p.RecvTableBytes())...)
	return &p, Dispatch{
		Route: true, Routing: Routing{IDs: allocWith(t, g, ids[:]...)}, RowBytes: 16,
		In: allocWith(t, g, ids[0]+1, 0, ids[1]+1, 0), Out: allocWith(t, g, make([]byte, 16*p.Rows())...),
	}
}

func TestTooManyRowsStayOutOfASharedBuffer(t *testing.T) {
	onEach(t, 2, func(g *Group) {
		p, d := twoTokens(t, g, 1, [2]int64{0, 0})
		shared, err := g.AllocShared(t.Context(), 64)
		succeed(t, err)
		d.Shared, d.Out = shared, mem.Span{Addr: shared.Span.Addr, Bytes: 16}
		words := mem.Slice[int64](shared.Span.Addr, 8)
		clear(words)
		_, err = g.Dispatch(t.Context(), p, &d, g.Queue())
		if g.Rank() == 0 {
			wantError(t, err, "4 rows were sent to it, but its output has room for 1")
		}
		if slices.Max(words[2:]) != 0 {
			t.Errorf("rank %d was written to beyond its output: %v", g.Rank(), words)
		}
	})
}

func TestADispatchThatFitsNoSlotRoutesNothing(t *testing.T) {
	onEach(t, 1, func(g *Group) {
		p, d := twoTokens(t, g, 0, [2]int64{0, 0})
		huge := d
		huge.RowBytes = 1 << 20
		huge.In, huge.Out = allocWith(t, g, make([]byte, 2<<20)...), allocWith(t, g, make([]byte, 2<<20)...)
		_, err := g.Dispatch(t.Context(), p, &huge, g.Queue())
		wantError(t, err, "does not fit in a slot")
		d.Route = false
		_, err = g.Dispatch(t.Context(), p, &d, g.Queue())
		wantError(t, err, "its plan has no routing yet")
	})
}

func TestAPlanIsNotRoutedUnderAPendingCall(t *testing.T) {
	onEach(t, 2, func(g *Group) {
		ctx, q, own := t.Context(), g.Queue(), int64(g.Rank())
		p, first := twoTokens(t, g, 0, [2]int64{1 - own, 1 - own})
		_, next := twoTokens(t, g, 0, [2]int64{-1, own})
		_, err := g.Dispatch(ctx, p, &first, q)
		succeed(t, err)
		const one = 0x3F80
		m := Combine{In: allocWith(t, g, slices.Repeat([]uint16{one}, 4)...), Out: allocWith[uint16](t, g, 0, 0), Hidden: 1, Split: true}
		sent, err := g.Combine(ctx, p, &m, q)
		succeed(t, err)
		_, err = g.Dispatch(ctx, p, &next, q)
		succeed(t, err, g.Receive(ctx, sent.Serial, q.Stream))
		if sums := mem.Slice[uint16](m.Out.Addr, 2); sums[0] != one || sums[1] != one {
			t.Errorf("rank %d summed %x by the next routing", g.Rank(), sums)
		}
	})
}

// A plan gets its id in the receive half of its first call. Ranks that had
// and had not come so far would otherwise seem to use different plans.
func TestAPlanCanBeUsedAgainBeforeItsFirstReceive(t *testing.T) {
	onEach(t, 2, func(g *Group) {
		ctx, q := t.Context(), g.Queue()
		p, first := twoTokens(t, g, 0, [2]int64{0, 1})
		_, again := twoTokens(t, g, 0, [2]int64{0, 1})
		first.Split, again.Route = true, false
		sent, err := g.Dispatch(ctx, p, &first, q)
		if succeed(t, err); g.Rank() == 0 {
			succeed(t, g.Receive(ctx, sent.Serial, q.Stream))
		}
		_, err = g.Dispatch(ctx, p, &again, q)
		succeed(t, err, g.Receive(ctx, sent.Serial, q.Stream))
		if rows, want := mem.Slice[int64](again.Out.Addr, 4), int64(g.Rank()+1); rows[0] != want || rows[2] != want {
			t.Errorf("rank %d got %v", g.Rank(), rows)
		}
	})
}

// blockedGPU stands in for a GPU whose stream is held by a wait for an absent rank.
type blockedGPU struct {
	device.Device
	abort   *uint32
	copying chan struct{}
}

func (d blockedGPU) Copy(_, _ mem.Addr, _ int64) error {
	close(d.copying)
	for start := time.Now(); atomic.LoadUint32(d.abort) == 0; time.Sleep(time.Millisecond) {
		if time.Since(start) > 5*closeGrace {
			return errors.New("the wait was left to its deadline")
		}
	}
	return nil
}

func TestCloseEndsACopyBehindAQueuedWait(t *testing.T) {
	onEach(t, 1, func(g *Group) {
		stream := blockedGPU{g.device, &g.control.block.Load().Abort, make(chan struct{})}
		g.device = stream
		read := make(chan error)
		go func() { read <- g.Read(make([]byte, 1), 0) }()
		<-stream.copying
		succeed(t, g.Close(), <-read)
	})
}

// busyGPU stands in for a GPU whose stream has work, but no wait that would fail.
type busyGPU struct {
	device.Device
	abort *uint32
}

func (d busyGPU) Sync(ctx context.Context, _ device.Stream) error {
	if ctx.Err() != nil {
		atomic.StoreUint32(d.abort, 1)
	}
	return nil
}

func TestAContextThatEndedAbortsNoLaterCall(t *testing.T) {
	onEach(t, 1, func(g *Group) {
		abort := &g.control.block.Load().Abort
		g.device = busyGPU{g.device, abort}
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		if succeed(t, g.Sync(ended, 0)); atomic.LoadUint32(abort) != 0 {
			t.Error("the group seems sound, but its next long wait would be aborted")
		}
		g.control.abort()
		if succeed(t, g.Sync(ended, 0)); atomic.LoadUint32(abort) == 0 {
			t.Error("the abort of Close was withdrawn")
		}
	})
}
