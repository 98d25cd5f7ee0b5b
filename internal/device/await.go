package device

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

const (
	// spinTime covers the usual skew between ranks that each have a core.
	// Beyond it, the cost of being woken is small beside the wait.
	spinTime = 50 * time.Microsecond
	// napTime bounds how late a sleeper notices that its wait is hopeless.
	napTime = 10 * time.Millisecond
)

// Progressor lets a rank on the CPU move its own messages between nodes.
type Progressor interface {
	// Progress moves messages for a wait that has lasted that long, or sleeps for up
	// to nap until there are some. It returns false if it did neither.
	Progress(scope layout.Scope, r layout.Round, waited, nap time.Duration) bool
	// Release hands the network back, at the end of a run of steps.
	Release()
}

// Await blocks until the wait has all its headers, and then returns WaitNone.
// Otherwise it returns why it gave up, and the rank to blame if there is one; the
// wait then stays on the control block until the caller calls its Fail.
// The timeout counts only the time for which this process has run.
// Senders must wake sleepers as round.Announce does. The progressor may be nil.
func Await(ctx context.Context, w *round.Wait, timeout time.Duration, progressor Progressor) (layout.WaitResult, int) {
	start := clock.Now()
	for waited := time.Duration(0); ; {
		mailbox, word := w.Pending()
		if mailbox == nil {
			w.Hide()
			return layout.WaitNone, 0
		}
		before := waited
		waited = clock.Since(start)
		w.Charge(int64(waited - before))
		if waited < spinTime {
			if progressor == nil || !progressor.Progress(w.Scope, w.Round, waited, 0) {
				runtime.Gosched()
			}
			continue
		}
		w.Show(int64(waited))
		if result, rank := w.Hopeless(); result != layout.WaitNone {
			return result, rank
		}
		if ctx.Err() != nil {
			return layout.WaitAborted, 0
		}
		if waited > timeout {
			return layout.WaitTimeout, 0
		}
		if progressor != nil && progressor.Progress(w.Scope, w.Round, waited, napTime) {
			continue
		}
		atomic.AddUint32(&mailbox.Sleepers, 1)
		if old := atomic.LoadUint32(word); old != w.Round.Tag() {
			shm.Wait(word, old, napTime)
		}
		atomic.AddUint32(&mailbox.Sleepers, ^uint32(0))
	}
}
