package cuda

import (
	"testing"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/protocol/round/roundtest"
)

func TestAKeeperLeavesTheBoardOnlyWithItsMail(t *testing.T) {
	for name, test := range map[string]struct {
		end           func(*round.Wait)
		gate, waiting uint32
	}{
		"mail":    {func(w *round.Wait) { roundtest.Arrive(w.Group, 1) }, layout.GateOpen, 0},
		"death":   {func(w *round.Wait) { w.Group.Board.At(0).Gone.Add(1) }, layout.GateOpen, 1},
		"timeout": {func(w *round.Wait) { w.Group.TimeoutNs = -1 }, layout.GateExpired, 1},
	} {
		w, board := roundtest.LongWait(t)
		test.end(w)
		k := keeper{group: w.Group}
		if gate := k.await(w); gate != test.gate || board.Stall.Waiting != test.waiting {
			t.Errorf("after %s the gate is %d, and Waiting is %d", name, gate, board.Stall.Waiting)
		}
	}
}
