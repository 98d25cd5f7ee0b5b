package round

import (
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// A masked rank may be only late, and until a recovery it can reach the slots of its node.
// So a rank says that it is about to write to others' slots, and then looks whether one of
// them has masked it. A rank that masks another says so, and then looks whether that one
// is writing. At least one of the two sees the other's word. The kernels' twin is active_mask.cuh.

// HasRevoked reports whether a rank of this node has masked this one. It no longer reads
// this rank's slots, and may have reused its own.
func HasRevoked(g *layout.Group, member int32) bool {
	return g.Shrinks != 0 && atomic.LoadUint32(&g.Peers.At(int(member)).Mailbox.At(0).Intent) == layout.Revoked
}

// excused reports whether a wait may end without a rank. One that is itself masked must not
// run ahead of a rank of its node that has yet to learn of that, and still reads its slots.
// Nor may it reuse slots that its writes to other nodes still read.
func excused(g *layout.Group, rank int) bool {
	control := g.ControlBlock.At(0)
	return control.ActiveMask.Excluded.Has(rank) &&
		(atomic.LoadUint32(&control.ActiveMask.Alone) == 0 || control.Out.Has(rank) || g.Peers.At(rank).Node == g.Node && HasRevoked(g, int32(rank)))
}

// Claim announces that this rank will write the rows of a round to its node's slots,
// unless it turns out to be masked. It then excludes all others, so that it writes to none.
func Claim(g *layout.Group, state *layout.State) {
	announce := func(intent uint32) {
		for _, member := range g.Members.Slice(int(g.NodeSize)) {
			if !state.ActiveMask.Excluded.Has(int(member)) {
				atomic.StoreUint32(&g.Peers.At(int(member)).Post.At(state.Next.Slot()).Intent, intent)
			}
		}
	}
	if announce(state.Next.Tag()); CheckRevoked(g, state) {
		announce(0)
		ApplyEvictions(g, state)
	}
}

// CheckRevoked reports whether a rank of the node has masked this one, and if so excludes all others on the control block.
func CheckRevoked(g *layout.Group, state *layout.State) bool {
	for _, member := range g.Members.Slice(int(g.NodeSize)) {
		if state.ActiveMask.Excluded.Has(int(member)) || !HasRevoked(g, member) {
			continue
		}
		alone := layout.ActiveMask{Alone: 1}
		for rank := range int(g.Ranks) {
			if rank != int(g.Rank) {
				alone.Excluded.Add(rank)
			}
		}
		g.ControlBlock.At(0).ActiveMask.Merge(&alone)
		return true
	}
	return false
}

// ApplyEvictions passes the evictions on the control block on to later steps. It tells those
// of this node, and notes any that is in the middle of writing.
func ApplyEvictions(g *layout.Group, state *layout.State) {
	control, before := g.ControlBlock.At(0), state.ActiveMask.Excluded
	state.ActiveMask.Merge(&control.ActiveMask)
	for _, member := range g.Members.Slice(int(g.NodeSize)) {
		if state.ActiveMask.Alone != 0 || before.Has(int(member)) || !state.ActiveMask.Excluded.Has(int(member)) {
			continue
		}
		peer := g.Peers.At(int(member))
		atomic.StoreUint32(&peer.Post.At(0).Intent, layout.Revoked)
		for slot := 0; slot < layout.Slots && !control.Dead.Has(int(member)); slot++ {
			// A rank's header follows its rows.
			mailbox := peer.Mailbox.At(slot)
			intent, tag := atomic.LoadUint32(&mailbox.Intent), atomic.LoadUint32(&mailbox.Tag)
			if intent > layout.Revoked && (tag == 0 || intent == tag+layout.Slots) {
				state.Writers[slot] = layout.Writer{Found: 1, Rank: member, Round: layout.Round(intent&^(layout.Slots-1)) + layout.Round(slot)}
			}
		}
	}
}

// Exposed returns a masked rank that may yet write to the slot which the end of a round
// would free for reuse, if there is one.
func Exposed(state *layout.State, r layout.Round) (rank int, ok bool) {
	writer := state.Writers[(r - 2).Slot()]
	return int(writer.Rank), writer.Found != 0 && int32(r-2-writer.Round) >= 0
}
