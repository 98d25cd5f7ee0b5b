package device

import (
	"context"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round/roundtest"
)

func TestAWaitThatGivesUpShowsUntilItHasFailed(t *testing.T) {
	for want, end := range map[layout.WaitResult]func(*layout.ControlBlock, context.CancelFunc){
		layout.WaitTimeout: func(*layout.ControlBlock, context.CancelFunc) {},
		layout.WaitAborted: func(_ *layout.ControlBlock, cancel context.CancelFunc) { cancel() },
		layout.WaitGone:    func(control *layout.ControlBlock, _ context.CancelFunc) { control.Gone.Add(1) },
	} {
		w, control := roundtest.LongWait(t)
		ctx, cancel := context.WithCancel(t.Context())
		end(control, cancel)
		result, rank := Await(ctx, w, layout.StallNs, nil)
		cancel()
		if result != want || control.Stall.Waiting == 0 {
			t.Errorf("a wait that should end with result %d has %d, and Waiting is %d", want, result, control.Stall.Waiting)
		}
		w.Fail(result, rank)
		if control.Failed == 0 || control.Stall.Waiting != 0 {
			t.Errorf("after result %d, Failed is %d and Waiting is %d", want, control.Failed, control.Stall.Waiting)
		}
		// A monitor that looked just before the failure still reads the stall's set.
		if !control.Stall.Missing.Has(1) || !control.Failure.Missing.Has(1) {
			t.Errorf("after result %d, the stall lacks %b and the failure %b", want, control.Stall.Missing[0], control.Failure.Missing[0])
		}
	}
}

func TestAWaitThatPassesLeavesTheControlBlock(t *testing.T) {
	w, control := roundtest.LongWait(t)
	roundtest.Arrive(w.Group, 1)
	if result, _ := Await(t.Context(), w, time.Minute, nil); result != layout.WaitNone || control.Stall.Waiting != 0 {
		t.Errorf("the result is %d, and Waiting is %d", result, control.Stall.Waiting)
	}
}
