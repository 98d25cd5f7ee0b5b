package cuda

import (
	"testing"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/protocol/round/roundtest"
)

func TestAHostWaitLeavesTheControlBlockOnlyWithItsHeaders(t *testing.T) {
	for name, test := range map[string]struct {
		end           func(*round.Wait)
		gate, waiting uint32
	}{
		"arrival": {func(w *round.Wait) { roundtest.Arrive(w.Group, 1) }, layout.GateOpen, 0},
		"death":   {func(w *round.Wait) { w.Group.ControlBlock.At(0).Gone.Add(1) }, layout.GateOpen, 1},
		"timeout": {func(w *round.Wait) { w.Group.TimeoutNs = -1 }, layout.GateExpired, 1},
	} {
		w, control := roundtest.LongWait(t)
		test.end(w)
		h := hostWaiter{group: w.Group}
		if gate := h.await(w); gate != test.gate || control.Stall.Waiting != test.waiting {
			t.Errorf("after %s the gate is %d, and Waiting is %d", name, gate, control.Stall.Waiting)
		}
	}
}
