package engine

import (
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// A status poll that finds a rank waiting reads the missing ranks later, maybe after the wait has failed.
func TestAFailedWaitStillShowsTheMissingRanks(t *testing.T) {
	for _, kind := range []string{device.CPU, device.CUDA} {
		t.Run(kind, func(t *testing.T) {
			if kind == device.CUDA {
				needEmulator(t)
			}
			groups, err := JoinLocal(t.Context(), Settings{
				Size: 2, Device: kind, Heap: 1, RaiseHeap: true, Timeout: time.Minute, Trace: "off",
				Getenv: variables(""), Log: slog.New(slog.DiscardHandler),
			})
			if err != nil {
				t.Fatal(err)
			}
			defer func() { _ = errors.Join(groups[0].Close(), groups[1].Close()) }()
			g := groups[0]
			go func() {
				for stalled := false; !stalled && t.Context().Err() == nil; time.Sleep(time.Millisecond) {
					stalled, _ = g.control.state()
				}
				_ = groups[1].Close()
			}()
			_ = g.Refuse(t.Context(), layout.KindDispatch, errors.New("any call takes a round"), g.Queue())
			if err := g.Sync(t.Context(), g.Queue().Stream); !errors.Is(err, ErrBroken) {
				t.Fatalf("a call that rank 1 never made ended with %v", err)
			}
			if stall := &g.control.block.Load().Stall; stall.Waiting != 0 || !stall.Missing.Has(1) {
				t.Errorf("Waiting is %d, and the stall lacks %b", stall.Waiting, stall.Missing[0])
			}
		})
	}
}
