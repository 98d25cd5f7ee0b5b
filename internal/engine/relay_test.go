package engine

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
)

// The caller may free a plan as soon as its call has failed, however late the proxy's relay starts.
func TestNoRelayRunsAfterItsCallHasFailed(t *testing.T) {
	for _, kind := range []string{"cpu", "cuda"} {
		t.Run(kind, func(t *testing.T) {
			if kind == "cuda" {
				needEmulator(t)
			}
			groups, err := JoinLocal(t.Context(), Settings{
				Size: 4, RanksPerNode: 2, Device: kind, Heap: 1, RaiseHeap: true, Getenv: variables(""), Log: slog.New(slog.DiscardHandler),
			})
			if err != nil {
				t.Fatal(err)
			}
			plans, dispatches := make([]*Plan, len(groups)), make([]Dispatch, len(groups))
			for rank, g := range groups {
				defer g.Close()
				plans[rank], dispatches[rank] = twoTokensIn(t, g, plan.Shape{Tree: plan.Tree{Nodes: true}}, [2]int64{0, 3})
			}
			succeed(t, onRanks(groups, func(g *Group) error {
				_, err := g.Dispatch(t.Context(), plans[g.Rank()], &dispatches[g.Rank()], g.Queue())
				return errors.Join(err, g.Sync(t.Context(), g.Queue().Stream))
			})...)

			// No other rank makes the combine.
			g, q := groups[0], groups[0].Queue()
			sent, err := g.Combine(t.Context(), plans[0], &Combine{In: dispatches[0].Out, Out: dispatches[0].In, Hidden: 8, Split: true}, q)
			succeed(t, err)
			ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
			defer cancel()
			var failure *Error
			if err = errors.Join(g.Receive(ctx, sent.Serial, q.Stream), g.Sync(ctx, q.Stream)); !errors.As(err, &failure) {
				t.Fatalf("the combine has ended with %v", err)
			}
			round := layout.Round(failure.Round)
			g.device.Relay(round)
			time.Sleep(200 * time.Millisecond)
			g.control.with(func(b *layout.ControlBlock) {
				if atomic.LoadUint32(&b.Relayed[round.Slot()]) == round.Tag() {
					t.Error("the relay has run")
				}
			})
		})
	}
}
