package device

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/round"
	"github.com/shunter-ep/shunter/internal/shm"
)

const (
	// spinTime covers the usual skew between ranks that each have a core.
	// Beyond it, the cost of being woken is small beside the wait.
	spinTime = 50 * time.Microsecond
	// napTime bounds how late a sleeper notices that its wait is hopeless.
	napTime = 10 * time.Millisecond
)

// Await blocks until the wait has all its mail, and then returns VerdictNone.
// Otherwise it returns why it gave up, and the rank to blame if there is one.
// Senders must wake sleepers as round.Announce does.
func Await(ctx context.Context, w *round.Wait, timeout time.Duration) (layout.Verdict, int) {
	start := time.Now()
	for waited := time.Duration(0); ; {
		mail, word := w.Pending()
		if mail == nil {
			return layout.VerdictNone, 0
		}
		before := waited
		waited = time.Since(start)
		w.Charge(int64(waited - before))
		if waited < spinTime {
			runtime.Gosched()
			continue
		}
		if verdict, rank := w.Hopeless(); verdict != layout.VerdictNone {
			return verdict, rank
		}
		if ctx.Err() != nil {
			return layout.VerdictAborted, 0
		}
		if waited > timeout {
			return layout.VerdictTimeout, 0
		}
		atomic.AddUint32(&mail.Sleepers, 1)
		if old := atomic.LoadUint32(word); old != w.Round.Tag() {
			shm.Wait(word, old, napTime)
		}
		atomic.AddUint32(&mail.Sleepers, ^uint32(0))
	}
}
