package round_test

import (
	"testing"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/protocol/round/roundtest"
)

// Rank 0 waits. Rank 1, of its node, has sent, and relays for rank 2.
func TestAWaitEndsWhenARelayHasGone(t *testing.T) {
	g := roundtest.Group(t, 3)
	far := g.Peers.At(2)
	far.Via, far.Node, far.Channel = 1, 1, 0
	roundtest.Arrive(g, 0, 1)
	w := round.Wait{Group: g}
	if result, _ := w.Hopeless(); result != layout.WaitNone {
		t.Errorf("with every rank there, the result is %d", result)
	}
	g.ControlBlock.At(0).Gone.Add(1)
	if result, rank := w.Hopeless(); result != layout.WaitGone || rank != 1 {
		t.Errorf("without the relay, the result is %d on rank %d", result, rank)
	}
	roundtest.Arrive(g, 2)
	if result, _ := w.Hopeless(); result != layout.WaitNone {
		t.Errorf("once the header has come, the result is %d", result)
	}
}
