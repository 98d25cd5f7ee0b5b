package engine

import (
	"context"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// Sync waits for the work on a stream, and then checks the group. If ctx ends
// first, the waits in progress fail.
func (g *Group) Sync(ctx context.Context, stream device.Stream) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.calls.sync(ctx, stream)
}

// Check returns the failure of a round that has ended. It waits for no round, only for the
// diagnosis of one that has failed. It returns a GPU's refusal once, and any other failure
// until a recovery. On the CPU only the refused call returns a refusal.
//
// Check does not wait for another goroutine's call either. It then leaves a refusal for that
// call to return, and returns what is known of any other failure.
func (g *Group) Check() error {
	for start := clock.Now(); !g.mu.TryLock(); time.Sleep(time.Millisecond) {
		var diagnosed *Error
		g.withEpoch(func() { diagnosed = g.health.monitor.diagnosed.Load() })
		switch {
		case diagnosed != nil:
			return diagnosed
		case !g.Troubled():
			return nil
		case clock.Since(start) > checkGrace:
			return g.control.undiagnosed()
		}
	}
	defer g.mu.Unlock()
	if g.closed {
		return ErrClosed
	}
	return g.calls.check(context.Background())
}

// checkGrace is how long Check, once it has something to report, waits for another call to end.
const checkGrace = 100 * time.Millisecond
