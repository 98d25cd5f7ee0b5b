package device

import (
	"context"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round/roundtest"
)

func TestAWaitThatGivesUpShowsUntilItHasFailed(t *testing.T) {
	for want, end := range map[layout.Verdict]func(*layout.Board, context.CancelFunc){
		layout.VerdictTimeout: func(*layout.Board, context.CancelFunc) {},
		layout.VerdictAborted: func(_ *layout.Board, cancel context.CancelFunc) { cancel() },
		layout.VerdictGone:    func(board *layout.Board, _ context.CancelFunc) { board.Gone.Add(1) },
	} {
		w, board := roundtest.LongWait(t)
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
	w, board := roundtest.LongWait(t)
	roundtest.Arrive(w.Group, 1)
	if verdict, _ := Await(t.Context(), w, time.Minute, nil); verdict != layout.VerdictNone || board.Stall.Waiting != 0 {
		t.Errorf("the verdict is %d, and Waiting is %d", verdict, board.Stall.Waiting)
	}
}
