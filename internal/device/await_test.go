package device

import (
	"context"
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

// longWait returns a wait of rank 0 that the board shows to be lacking rank 1.
func longWait() (*round.Wait, *layout.Board) {
	clear(pair.board[:])
	clear(pair.mail[:])
	for rank := range pair.peers {
		pair.peers[rank] = layout.Peer{Via: int32(rank), Lane: -1, Mail: mem.PtrTo(pair.mail[rank][:])}
	}
	w := &round.Wait{Group: &layout.Group{Ranks: 2, Peers: mem.PtrTo(pair.peers[:]), Board: mem.PtrTo(pair.board[:])}}
	pair.mail[0][0].Tag = w.Round.Tag()
	w.Show(layout.StallNs)
	return w, &pair.board[0]
}

func TestAWaitThatGivesUpShowsUntilItHasFailed(t *testing.T) {
	for want, end := range map[layout.Verdict]func(*layout.Board, context.CancelFunc){
		layout.VerdictTimeout: func(*layout.Board, context.CancelFunc) {},
		layout.VerdictAborted: func(_ *layout.Board, cancel context.CancelFunc) { cancel() },
		layout.VerdictGone:    func(board *layout.Board, _ context.CancelFunc) { board.Gone.Add(1) },
	} {
		w, board := longWait()
		ctx, cancel := context.WithCancel(t.Context())
		end(board, cancel)
		verdict, rank := Await(ctx, w, layout.StallNs, nil)
		cancel()
		if verdict != want || board.Stall.Waiting == 0 {
			t.Errorf("a wait that should end with verdict %d has %d, and Waiting is %d", want, verdict, board.Stall.Waiting)
		}
		w.Fail(verdict, rank)
		if board.Failed == 0 || board.Stall.Waiting != 0 {
			t.Errorf("after verdict %d, Failed is %d and Waiting is %d", want, board.Failed, board.Stall.Waiting)
		}
		// A monitor that looked just before the failure still reads the stall's set.
		if !board.Stall.Missing.Has(1) || !board.Failure.Missing.Has(1) {
			t.Errorf("after verdict %d, the stall lacks %b and the failure %b", want, board.Stall.Missing[0], board.Failure.Missing[0])
		}
	}
}

func TestAWaitThatPassesLeavesTheBoard(t *testing.T) {
	w, board := longWait()
	pair.mail[1][0].Tag = w.Round.Tag()
	if verdict, _ := Await(t.Context(), w, time.Minute, nil); verdict != layout.VerdictNone || board.Stall.Waiting != 0 {
		t.Errorf("the verdict is %d, and Waiting is %d", verdict, board.Stall.Waiting)
	}
}
