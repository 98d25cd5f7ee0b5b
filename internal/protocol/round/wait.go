package round

import (
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Wait follows the mail that one wait step needs. It never blocks.
type Wait struct {
	Group *layout.Group
	Kind  layout.Kind
	Scope layout.Scope
	Round layout.Round
	// Serial and Waited are as in the call.
	Serial uint64
	Waited mem.Ptr[int64]
	// Unheard has the ranks whose letters are not to be read, once all are there.
	Unheard *layout.RankSet
	// awaited is one more than the rank that was last seen missing.
	awaited int
	// seen counts the leading senders that have arrived.
	seen int
	// shown counts the times that the wait has been shown on the board.
	shown int64
}

// senders returns the number of words to wait for.
func (w *Wait) senders() int {
	if w.Scope == layout.ScopeAll {
		return int(w.Group.Ranks + w.Group.LinkCount)
	}
	return int(w.Group.NodeSize)
}

// sender returns the rank, the mail and the word of sender i.
func (w *Wait) sender(i int) (int, *layout.Mail, *uint32) {
	g := w.Group
	if link := i - int(g.Ranks); link >= 0 {
		rank, mail := int(g.Links.At(link).Rank), g.LinkMail.At(link*layout.Slots+w.Round.Slot())
		if g.HasStandbys() && w.arrived(&mail.Tag) {
			rank, mail = w.parcelOf(rank, mail)
		}
		return rank, mail, &mail.Tag
	}
	if w.Scope != layout.ScopeAll {
		i = int(*g.Members.At(i))
	}
	mail := g.Peers.At(i).Mail.At(w.Round.Slot())
	if w.Scope == layout.ScopeSettled {
		return i, mail, &mail.Settled
	}
	return i, mail, &mail.Tag
}

func (w *Wait) arrived(word *uint32) bool { return atomic.LoadUint32(word) == w.Round.Tag() }

// lacks reports whether the wait still needs a word that a rank is to give.
func (w *Wait) lacks(rank int, word *uint32) bool {
	return !w.arrived(word) && !excused(w.Group, rank)
}

// Pending returns a word that does not yet show the round, with its mail, or
// nil once all do.
func (w *Wait) Pending() (*layout.Mail, *uint32) {
	for ; w.seen < w.senders(); w.seen++ {
		if rank, mail, word := w.sender(w.seen); w.lacks(rank, word) {
			w.awaited = rank + 1
			return mail, word
		}
	}
	return nil, nil
}

// Awaited returns the rank that Pending found missing last, or -1.
func (w *Wait) Awaited() int { return w.awaited - 1 }

// Charge adds time that has been spent waiting to every rank that is missing.
func (w *Wait) Charge(ns int64) {
	for i := w.seen; w.Waited != 0 && i < min(w.senders(), int(w.Group.Ranks)); i++ {
		if rank, _, word := w.sender(i); w.lacks(rank, word) {
			*w.Waited.At(rank) += ns
		}
	}
}

// Hopeless returns why the wait must end although mail is pending, with the
// rank to blame if there is one, or VerdictNone.
func (w *Wait) Hopeless() (layout.Verdict, int) {
	board := w.Group.Board.At(0)
	if atomic.LoadUint32(&board.Abort) != 0 {
		return layout.VerdictAborted, 0
	}
	for i := w.seen; i < w.senders(); i++ {
		// A rank is marked gone after its last letter, so look in that order.
		rank, _, word := w.sender(i)
		// A letter from another node needs its relay too. A link's comes directly.
		relay := rank
		if i < int(w.Group.Ranks) {
			relay = int(w.Group.Peers.At(rank).Via)
		}
		for _, needed := range [...]int{rank, relay} {
			if board.Gone.Has(needed) && w.lacks(rank, word) {
				return layout.VerdictGone, needed
			}
		}
	}
	return layout.VerdictNone, 0
}

// missing returns a bit for each rank that has not arrived.
func (w *Wait) missing() (ranks layout.RankSet) {
	for i := w.seen; i < w.senders(); i++ {
		if rank, _, word := w.sender(i); w.lacks(rank, word) {
			ranks.Add(rank)
		}
	}
	return ranks
}

// Show keeps the board's Stall up to date for a wait that has lasted that long.
// Hide or Fail must follow when the wait ends.
func (w *Wait) Show(ns int64) {
	if ns/layout.StallNs == w.shown {
		return
	}
	w.shown = ns / layout.StallNs
	stall := &w.Group.Board.At(0).Stall
	stall.Round, stall.Kind, stall.Scope, stall.Missing = w.Round, w.Kind, w.Scope, w.missing()
	atomic.StoreUint32(&stall.Waiting, 1)
}

// Hide takes the wait off the board, where it then counts as passed.
func (w *Wait) Hide() {
	if stall := &w.Group.Board.At(0).Stall; w.shown > 0 {
		atomic.StoreUint32(&stall.Waiting, 0)
		clear(stall.Missing[:])
	}
}

// Fail reports that the wait ended without its mail. Only then does it take the wait
// off the board, so that a roll call never finds it passed or lacking nobody.
func (w *Wait) Fail(verdict layout.Verdict, rank int) {
	board := w.Group.Board.At(0)
	board.Failure = layout.Report{Verdict: verdict, Round: w.Round, Kind: w.Kind, Scope: w.Scope, Serial: w.Serial, Rank: int32(rank), Missing: w.missing()}
	atomic.StoreUint32(&board.Failed, 1)
	atomic.StoreUint32(&board.Stall.Waiting, 0)
}

// Letter returns a rank's letter, which must have arrived.
func (w *Wait) Letter(rank int) *layout.Letter {
	return &w.Group.Peers.At(rank).Mail.At(w.Round.Slot()).Letter
}

// Heard reports whether a rank's letter is among those to be read.
func (w *Wait) Heard(rank int) bool { return w.Unheard == nil || !w.Unheard.Has(rank) }

func (w *Wait) lowest() (rank int) {
	for !w.Heard(rank) {
		rank++
	}
	return rank
}

// Judge reads the letters of all ranks, and so finds the same on every rank: the
// lowest rank with a reason of its own to refuse, or else the lowest in another
// call than the lowest of all, or else the lowest whose plan is not ready or has a
// stray token.
func (w *Wait) Judge() (layout.Verdict, int) {
	lowest := w.lowest()
	first := &w.Letter(lowest).Header
	differing, unready := -1, -1
	for rank := range int(w.Group.Ranks) {
		header := &w.Letter(rank).Header
		same := header.Terms == first.Terms && header.Plan == first.Plan
		switch {
		case !w.Heard(rank):
		case header.Fault.Code == layout.FaultUndispatched || header.Fault.Code == layout.FaultStray && same:
			if unready < 0 {
				unready = rank
			}
		case header.Fault.Code != layout.FaultNone && header.Fault.Code != layout.FaultStray:
			return layout.VerdictRefused, rank
		case differing < 0 && !same:
			differing = rank
		}
	}
	switch {
	case differing >= 0 && first.Fault.Code != layout.FaultUndispatched:
		return layout.VerdictMismatch, differing
	case unready >= 0:
		return layout.VerdictRefused, unready
	}
	return layout.VerdictNone, 0
}

// Overwritten reports whether a letter that had arrived has since been wiped or replaced.
// That happens to a rank that stands still while the others go on without it.
func (w *Wait) Overwritten() bool {
	for rank := range int(w.Group.Ranks) {
		if _, _, word := w.sender(rank); w.Heard(rank) && !w.arrived(word) {
			return true
		}
	}
	return false
}

// Refuse reports a round that was refused, with the letter that says why. An
// earlier report that the host has yet to collect is kept instead.
func (w *Wait) Refuse(c *layout.Call, verdict layout.Verdict, rank int, letter *layout.Letter) {
	board := w.Group.Board.At(0)
	reported := atomic.LoadUint32(&board.Refusals)
	// A host that refuses a call has its error already.
	if reported != atomic.LoadUint32(&board.Collected) || c.Letter.Header.Fault.Code == layout.FaultReason {
		return
	}
	board.Refusal = layout.Report{
		Verdict: verdict, Round: w.Round, Kind: c.Terms().Kind, Serial: c.Serial, Rank: int32(rank),
		Lowest: int32(w.lowest()), First: w.Letter(w.lowest()).Header, Letter: *letter,
	}
	atomic.StoreUint32(&board.Refusals, reported+1)
}
