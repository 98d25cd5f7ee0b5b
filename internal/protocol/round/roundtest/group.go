// Package roundtest gives the tests of waits a group that is nothing but its control block and its mailboxes.
package roundtest

import (
	"runtime"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Group returns rank 0's view of a node of that many ranks, none of which has sent.
func Group(t testing.TB, ranks int) *layout.Group {
	g := &layout.Group{
		Ranks: int32(ranks), TimeoutNs: int64(time.Minute),
		Peers: pinned[layout.Peer](t, ranks), ControlBlock: pinned[layout.ControlBlock](t, 1),
	}
	for rank := range ranks {
		*g.Peers.At(rank) = layout.Peer{Via: int32(rank), Channel: -1, Mailbox: pinned[layout.Mailbox](t, layout.Slots)}
	}
	return g
}

// pinned returns n zero values that stay where they are until the test ends.
func pinned[T any](t testing.TB, n int) mem.Ptr[T] {
	values, pinner := make([]T, n), new(runtime.Pinner)
	pinner.Pin(&values[0])
	t.Cleanup(pinner.Unpin)
	return mem.PtrTo(values)
}

// Mailbox returns what a rank has sent in the slot of round 0.
func Mailbox(g *layout.Group, rank int) *layout.Mailbox { return g.Peers.At(rank).Mailbox.At(0) }

// Arrive makes the headers of those ranks arrive in round 0.
func Arrive(g *layout.Group, ranks ...int) {
	for _, rank := range ranks {
		Mailbox(g, rank).Tag = layout.Round(0).Tag()
	}
}

// LongWait returns a wait of rank 0 of two, which the control block shows to be lacking rank 1.
func LongWait(t testing.TB) (*round.Wait, *layout.ControlBlock) {
	w := &round.Wait{Group: Group(t, 2)}
	Arrive(w.Group, 0)
	w.Show(layout.StallNs)
	return w, w.Group.ControlBlock.At(0)
}
