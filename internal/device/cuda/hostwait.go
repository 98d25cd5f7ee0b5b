package cuda

import (
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// hostWaiter waits on the host in a kernel's stead, and then opens the rank's gate.
// Processes take turns on a shared GPU, so a kernel that spins there only keeps
// the rank that it waits for from running.
type hostWaiter struct {
	group *layout.Group
	quit  atomic.Bool
	done  chan struct{}
}

func startHostWaiter(g *layout.Group) *hostWaiter {
	h := &hostWaiter{group: g, done: make(chan struct{})}
	go h.run()
	return h
}

// stop returns once the goroutine has ended. No gate opens after that.
func (h *hostWaiter) stop() {
	if h != nil {
		h.quit.Store(true)
		<-h.done
	}
}

// A GPU's store wakes nobody, so the host polls: without a pause at first,
// and then at a fraction of the time for which nothing has happened.
const (
	hostWaitSpin = 3 * time.Millisecond
	hostWaitNap  = 4 * time.Millisecond
)

func (h *hostWaiter) run() {
	defer close(h.done)
	gate := &h.group.ControlBlock.At(0).Gate
	for idle := time.Now(); !h.quit.Load(); pause(time.Since(idle), hostWaitSpin, hostWaitNap) {
		if atomic.LoadUint32(&gate.Armed) == 0 {
			continue
		}
		w := round.Wait{Group: h.group, Kind: gate.Kind, Scope: gate.Scope, Round: gate.Round}
		open := h.await(&w)
		atomic.StoreUint32(&gate.Awaited, uint32(w.Awaited()+1))
		atomic.StoreUint32(&gate.Armed, 0)
		atomic.StoreUint32(&gate.Open, open)
		idle = time.Now()
	}
}

// await returns how to open the gate. The kernel behind it finds out for itself
// why a wait was hopeless, so one that gives up stays on the control block for that kernel.
func (h *hostWaiter) await(w *round.Wait) uint32 {
	for start := clock.Now(); ; {
		if mailbox, _ := w.Pending(); mailbox == nil {
			w.Hide()
			return layout.GateOpen
		}
		if result, _ := w.Hopeless(); result != layout.WaitNone {
			return layout.GateOpen
		}
		waited := clock.Since(start)
		if waited > time.Duration(h.group.TimeoutNs) {
			return layout.GateExpired
		}
		w.Show(int64(waited))
		pause(waited, hostWaitSpin, hostWaitNap)
	}
}
