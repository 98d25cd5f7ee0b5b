package round

import (
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// A masked rank may be only late, and until a recovery it can reach the slots of its node.
// So a rank says that it is about to write to others' slots, and then looks whether one of
// them has masked it. A rank that masks another says so, and then looks whether that one
// is writing. At least one of the two sees the other's word. The kernels' twin is roster.cuh.

// HasRevoked reports whether a rank of this node has masked this one. It no longer reads
// this rank's slots, and may have reused its own.
func HasRevoked(g *layout.Group, member int32) bool {
	return g.Shrinks != 0 && atomic.LoadUint32(&g.Peers.At(int(member)).Mail.At(0).Intent) == layout.Revoked
}

// excused reports whether a wait may end without a rank. One that is itself masked must not
// run ahead of a rank of its node that has yet to learn of that, and still reads its slots.
func excused(g *layout.Group, rank int) bool {
	board := g.Board.At(0)
	return board.Roster.Unheard.Has(rank) &&
		(atomic.LoadUint32(&board.Roster.Alone) == 0 || g.Peers.At(rank).Node != g.Node || board.Out.Has(rank) || HasRevoked(g, int32(rank)))
}

// Claim announces that this rank will write the rows of a round to its node's slots,
// unless it turns out to be masked. It then amends the roster so that it writes to none.
func Claim(g *layout.Group, state *layout.State) {
	announce := func(intent uint32) {
		for _, member := range g.Members.Slice(int(g.NodeSize)) {
			if !state.Roster.Unheard.Has(int(member)) {
				atomic.StoreUint32(&g.Peers.At(int(member)).Post.At(state.Next.Slot()).Intent, intent)
			}
		}
	}
	if announce(state.Next.Tag()); Heed(g, state) {
		announce(0)
		Amend(g, state)
	}
}

// Heed reports whether a rank of the node has masked this one, and if so leaves it alone on the board.
func Heed(g *layout.Group, state *layout.State) bool {
	for _, member := range g.Members.Slice(int(g.NodeSize)) {
		if state.Roster.Unheard.Has(int(member)) || !HasRevoked(g, member) {
			continue
		}
		alone := layout.Roster{Alone: 1}
		for rank := range int(g.Ranks) {
			if rank != int(g.Rank) {
				alone.Unheard.Add(rank)
			}
		}
		g.Board.At(0).Roster.Amend(&alone)
		return true
	}
	return false
}

// Amend hands the ranks that the board has struck off on to later steps. It tells those
// of this node, and notes any that is in the middle of writing.
func Amend(g *layout.Group, state *layout.State) {
	board, before := g.Board.At(0), state.Roster.Unheard
	state.Roster.Amend(&board.Roster)
	for _, member := range g.Members.Slice(int(g.NodeSize)) {
		if state.Roster.Alone != 0 || before.Has(int(member)) || !state.Roster.Unheard.Has(int(member)) {
			continue
		}
		peer := g.Peers.At(int(member))
		atomic.StoreUint32(&peer.Post.At(0).Intent, layout.Revoked)
		for slot := 0; slot < layout.Slots && !board.Dead.Has(int(member)); slot++ {
			// A rank's letter follows its rows.
			mail := peer.Mail.At(slot)
			intent, tag := atomic.LoadUint32(&mail.Intent), atomic.LoadUint32(&mail.Tag)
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
