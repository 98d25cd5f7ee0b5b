package round

import (
	"testing"

	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/mem"
)

// relayed is global because a Ptr does not keep a value from moving with its stack.
var relayed struct {
	board [1]layout.Board
	mail  [3][layout.Slots]layout.Mail
	peers [3]layout.Peer
}

// Rank 0 waits. Rank 1, of its node, has sent, and relays for rank 2.
func TestAWaitEndsWhenARelayHasGone(t *testing.T) {
	for rank, peer := range []layout.Peer{{Lane: -1}, {Via: 1, Lane: -1}, {Via: 1, Node: 1}} {
		relayed.mail[rank][0].Tag = 0
		peer.Mail = mem.PtrTo(relayed.mail[rank][:])
		relayed.peers[rank] = peer
	}
	relayed.board[0] = layout.Board{}
	w := Wait{Group: &layout.Group{Ranks: 3, Peers: mem.PtrTo(relayed.peers[:]), Board: mem.PtrTo(relayed.board[:])}}
	relayed.mail[0][0].Tag, relayed.mail[1][0].Tag = w.Round.Tag(), w.Round.Tag()
	if verdict, _ := w.Hopeless(); verdict != layout.VerdictNone {
		t.Errorf("with every rank there, the verdict is %d", verdict)
	}
	relayed.board[0].Gone[0] = 1 << 1
	if verdict, rank := w.Hopeless(); verdict != layout.VerdictGone || rank != 1 {
		t.Errorf("without the relay, the verdict is %d on rank %d", verdict, rank)
	}
	relayed.mail[2][0].Tag = w.Round.Tag()
	if verdict, _ := w.Hopeless(); verdict != layout.VerdictNone {
		t.Errorf("once the letter has come, the verdict is %d", verdict)
	}
}
