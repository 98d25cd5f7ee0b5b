package cuda

import (
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/mem"
	"github.com/shunter-ep/shunter/internal/round"
)

// pair is global because a Ptr does not keep a value from moving with its stack.
var pair struct {
	board [1]layout.Board
	mail  [2][layout.Slots]layout.Mail
	peers [2]layout.Peer
}

func TestAKeeperLeavesTheBoardOnlyWithItsMail(t *testing.T) {
	for name, test := range map[string]struct {
		end           func(*round.Wait)
		gate, waiting uint32
	}{
		"mail":    {func(w *round.Wait) { pair.mail[1][0].Tag = w.Round.Tag() }, layout.GateOpen, 0},
		"death":   {func(*round.Wait) { pair.board[0].Gone.Add(1) }, layout.GateOpen, 1},
		"timeout": {func(w *round.Wait) { w.Group.TimeoutNs = -1 }, layout.GateExpired, 1},
	} {
		clear(pair.board[:])
		clear(pair.mail[:])
		for rank := range pair.peers {
			pair.peers[rank] = layout.Peer{Via: int32(rank), Lane: -1, Mail: mem.PtrTo(pair.mail[rank][:])}
		}
		w := &round.Wait{Group: &layout.Group{
			Ranks: 2, Peers: mem.PtrTo(pair.peers[:]), Board: mem.PtrTo(pair.board[:]), TimeoutNs: int64(time.Minute),
		}}
		pair.mail[0][0].Tag = w.Round.Tag()
		w.Show(layout.StallNs)
		test.end(w)
		k := keeper{group: w.Group}
		if gate := k.await(w); gate != test.gate || pair.board[0].Stall.Waiting != test.waiting {
			t.Errorf("after %s the gate is %d, and Waiting is %d", name, gate, pair.board[0].Stall.Waiting)
		}
	}
}
