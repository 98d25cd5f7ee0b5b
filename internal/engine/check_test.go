package engine

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine/config"
)

// The timeout is an hour, so a question that waited for the call would hang the test.
func TestQuestionsAndCloseDoNotWaitForAnotherGoroutinesCall(t *testing.T) {
	for name, call := range map[string]func(context.Context, *Group) error{
		"a round":    func(ctx context.Context, g *Group) error { return countOne(ctx, g, 1, 0) },
		"a buffer":   func(ctx context.Context, g *Group) error { _, err := g.AllocShared(ctx, 64); return err },
		"a recovery": func(ctx context.Context, g *Group) error { return g.Recover(ctx, cluster.RecoveryOptions{}) },
	} {
		t.Run(name, func(t *testing.T) {
			groups, err := JoinLocal(t.Context(), Settings{
				Size: 2, Device: device.CPU, Heap: 1, RaiseHeap: true, Timeout: time.Hour, Trace: config.Off,
				Log: slog.New(slog.DiscardHandler), Getenv: variables(""),
			})
			if err != nil {
				t.Fatal(err)
			}
			defer groups[1].Close()
			g, ended := groups[0], make(chan error)
			go func() { ended <- call(t.Context(), g) }()
			for held := 0; held < 10; time.Sleep(time.Millisecond) {
				if held++; g.mu.TryLock() {
					g.mu.Unlock()
					held = 0
				}
			}
			_, traceErr := g.WriteTrace(t.TempDir())
			if err := errors.Join(g.Check(), traceErr); err != nil {
				t.Error(err)
			}
			if g.Lost() != nil || g.Lacking([]int64{0, 3}, 1, 4) != nil || g.Invitation() == "" || g.NetworkBytes() != 0 {
				t.Errorf("the group has lost %v", g.Lost())
			}
			if err := g.Close(); err != nil || <-ended == nil {
				t.Errorf("closing gave %v, or the call went on", err)
			}
		})
	}
}

func TestCheckReportsAFailureWhileAnotherGoroutineHoldsTheGroup(t *testing.T) {
	groups, err := JoinLocal(t.Context(), Settings{
		Size: 2, Device: device.CPU, Heap: 1, RaiseHeap: true, Trace: config.Off, Log: slog.New(slog.DiscardHandler), Getenv: variables(""),
	})
	if err != nil {
		t.Fatal(err)
	}
	g := groups[0]
	defer g.Close()
	if err := errors.Join(groups[1].Close(), countOne(t.Context(), g, 1, 0)); !errors.Is(err, ErrBroken) {
		t.Fatal(err)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	wantError(t, g.Check(), "rank 1")
}
