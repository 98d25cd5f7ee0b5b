package round

import (
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Wait follows the mailboxes that one wait step needs. It never blocks.
type Wait struct {
	Group *layout.Group
	Kind  layout.Kind
	Scope layout.Scope
	Round layout.Round
	// Serial and Waited are as in the call.
	Serial uint64
	Waited mem.Ptr[int64]
	// Excluded has the ranks whose headers are not to be read, once all are there.
	Excluded *layout.RankSet
	// awaited is one more than the rank that was last seen missing.
	awaited int
	// seen counts the leading senders that have arrived.
	seen int
	// shown counts the times that the wait has been shown on the control block.
	shown int64
}

// direct returns the number of ranks that are waited for as such. The links follow those.
func (w *Wait) direct() int {
	if w.Scope == layout.ScopeAll || w.Scope == layout.ScopeHeaders {
		return int(w.Group.Ranks)
	}
	return int(w.Group.NodeSize)
}

// senders returns the number of words to wait for.
func (w *Wait) senders() int {
	if w.Scope == layout.ScopeAll || w.Scope == layout.ScopeRelay {
		return w.direct() + int(w.Group.LinkCount)
	}
	return w.direct()
}

// sender returns the rank, the mailbox and the word of sender i.
func (w *Wait) sender(i int) (rank int, mailbox *layout.Mailbox, _ *uint32) {
	g := w.Group
	if link := i - w.direct(); link >= 0 {
		rank, mailbox = int(g.Links.At(link).Rank), g.LinkMailbox.At(link*layout.Slots+w.Round.Slot())
		if g.HasStandbys() && w.arrived(&mailbox.Tag) {
			rank, mailbox = w.packetOf(rank, mailbox)
		}
	} else {
		if rank = i; w.direct() < int(g.Ranks) {
			rank = int(*g.Members.At(i))
		}
		mailbox = g.Peers.At(rank).Mailbox.At(w.Round.Slot())
	}
	switch w.Scope {
	case layout.ScopeAll:
		return rank, mailbox, &mailbox.Tag
	case layout.ScopeSettled:
		return rank, mailbox, &mailbox.Settled
	default:
		return rank, mailbox, &mailbox.Opened
	}
}

func (w *Wait) arrived(word *uint32) bool { return atomic.LoadUint32(word) == w.Round.Tag() }

// lacks reports whether the wait still needs a word that a rank is to give.
func (w *Wait) lacks(rank int, word *uint32) bool {
	return !w.arrived(word) && !excused(w.Group, rank)
}

// Pending returns a word that does not yet show the round, with its mailbox, or
// nil once all do.
func (w *Wait) Pending() (*layout.Mailbox, *uint32) {
	for ; w.seen < w.senders(); w.seen++ {
		if rank, mailbox, word := w.sender(w.seen); w.lacks(rank, word) {
			w.awaited = rank + 1
			return mailbox, word
		}
	}
	return nil, nil
}

// Awaited returns the rank that Pending found missing last, or -1.
func (w *Wait) Awaited() int { return w.awaited - 1 }

// Charge adds time that has been spent waiting to every rank that is missing.
func (w *Wait) Charge(ns int64) {
	for i := w.seen; w.Waited != 0 && i < w.direct(); i++ {
		if rank, _, word := w.sender(i); w.lacks(rank, word) {
			*w.Waited.At(rank) += ns
		}
	}
}

// Hopeless returns why the wait must end although headers are pending, with the
// rank to blame if there is one, or WaitNone.
func (w *Wait) Hopeless() (layout.WaitResult, int) {
	control := w.Group.ControlBlock.At(0)
	if atomic.LoadUint32(&control.Abort) != 0 {
		return layout.WaitAborted, 0
	}
	for i := w.seen; i < w.senders(); i++ {
		// A rank is marked gone after its last header, so look in that order.
		rank, _, word := w.sender(i)
		// A header from another node needs its relay too. A link's comes directly.
		relay := rank
		if i < w.direct() {
			relay = int(w.Group.Peers.At(rank).Via)
		}
		for _, needed := range [...]int{rank, relay} {
			if control.Gone.Has(needed) && w.lacks(rank, word) {
				return layout.WaitGone, needed
			}
		}
	}
	return layout.WaitNone, 0
}

// Missing returns a bit for each rank that has not arrived.
func (w *Wait) Missing() (ranks layout.RankSet) {
	for i := w.seen; i < w.senders(); i++ {
		if rank, _, word := w.sender(i); w.lacks(rank, word) {
			ranks.Add(rank)
		}
	}
	return ranks
}

// Show keeps the control block's Stall up to date for a wait that has lasted that long.
// Hide or Fail must follow when the wait ends.
func (w *Wait) Show(ns int64) {
	if ns/layout.StallNs == w.shown {
		return
	}
	w.shown = ns / layout.StallNs
	stall := &w.Group.ControlBlock.At(0).Stall
	stall.Round, stall.Kind, stall.Scope, stall.Missing = w.Round, w.Kind, w.Scope, w.Missing()
	atomic.StoreUint32(&stall.Waiting, 1)
}

// Hide takes the wait off the control block, where it then counts as passed.
func (w *Wait) Hide() {
	if stall := &w.Group.ControlBlock.At(0).Stall; w.shown > 0 {
		atomic.StoreUint32(&stall.Waiting, 0)
		clear(stall.Missing[:])
	}
}

// Fail reports that the wait ended without all its headers. Only then does it take the wait
// off the control block, so that a status poll never finds it passed or lacking nobody.
func (w *Wait) Fail(result layout.WaitResult, rank int) {
	control := w.Group.ControlBlock.At(0)
	control.Failure = layout.Report{Result: result, Round: w.Round, Kind: w.Kind, Scope: w.Scope, Serial: w.Serial, Rank: int32(rank), Missing: w.Missing()}
	atomic.StoreUint32(&control.Failed, 1)
	atomic.StoreUint32(&control.Stall.Waiting, 0)
}

// Header returns a rank's header, which must have arrived.
func (w *Wait) Header(rank int) *layout.Header {
	return &w.Group.Peers.At(rank).Mailbox.At(w.Round.Slot()).Header
}

// Included reports whether a rank's header is among those to be read.
func (w *Wait) Included(rank int) bool { return w.Excluded == nil || !w.Excluded.Has(rank) }

func (w *Wait) lowest() (rank int) {
	for !w.Included(rank) {
		rank++
	}
	return rank
}

// Judge reads the headers of all ranks, and so finds the same on every rank: the
// lowest rank with a reason of its own to refuse, or else the lowest in another
// call than the lowest of all, or else the lowest whose plan is not ready or has a
// stray token.
func (w *Wait) Judge() (layout.WaitResult, int) {
	lowest := w.lowest()
	first := &w.Header(lowest).Fixed
	differing, unready := -1, -1
	for rank := range int(w.Group.Ranks) {
		fixed := &w.Header(rank).Fixed
		same := fixed.Signature == first.Signature && fixed.Plan == first.Plan
		switch {
		case !w.Included(rank):
		case fixed.Fault.Code == layout.FaultUndispatched || fixed.Fault.Code == layout.FaultStray && same:
			if unready < 0 {
				unready = rank
			}
		case fixed.Fault.Code != layout.FaultNone && fixed.Fault.Code != layout.FaultStray:
			return layout.WaitRefused, rank
		case differing < 0 && !same:
			differing = rank
		}
	}
	switch {
	case differing >= 0 && first.Fault.Code != layout.FaultUndispatched:
		return layout.WaitMismatch, differing
	case unready >= 0:
		return layout.WaitRefused, unready
	}
	return layout.WaitNone, 0
}

// Waves reads the headers of all ranks, and returns the waves that their tokens need. A call that
// will be refused needs one.
func (w *Wait) Waves(c *layout.Call) int32 {
	if result, _ := w.Judge(); result != layout.WaitNone {
		return 1
	}
	most, size := int64(1), int64(c.Signature().WaveTokens)
	for rank := range int(w.Group.Ranks) {
		if w.Included(rank) {
			most = max(most, w.Header(rank).Fixed.Tokens)
		}
	}
	return int32((most + size - 1) / size)
}

// Overwritten reports whether a header that had arrived has since been wiped or replaced.
// That happens to a rank that stands still while the others go on without it.
func (w *Wait) Overwritten() bool {
	for rank := range int(w.Group.Ranks) {
		if _, _, word := w.sender(rank); w.Included(rank) && !w.arrived(word) {
			return true
		}
	}
	return false
}

// Refuse reports a round that was refused, with the header that says why. An
// earlier report that the host has yet to collect is kept instead.
func (w *Wait) Refuse(c *layout.Call, result layout.WaitResult, rank int, header *layout.Header) {
	control := w.Group.ControlBlock.At(0)
	reported := atomic.LoadUint32(&control.Refusals)
	// A host that refuses a call has its error already.
	if reported != atomic.LoadUint32(&control.Collected) || c.Header.Fixed.Fault.Code == layout.FaultReason {
		return
	}
	control.Refusal = layout.Report{
		Result: result, Round: w.Round, Kind: c.Signature().Kind, Serial: c.Serial, Rank: int32(rank),
		Lowest: int32(w.lowest()), First: w.Header(w.lowest()).Fixed, Header: *header,
	}
	atomic.StoreUint32(&control.Refusals, reported+1)
}
