package monitor

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// The functions here read host memory only, and take no lock, so they work while a call
// waits and whatever state the device is in.

func (m *Machine) control() *layout.ControlBlock { return m.Tables.ControlBlock.At(0) }

// status returns what this rank has sent, has received and is waiting for.
func (m *Machine) status() Status {
	s := Status{RankStatus: diagnosis.RankStatus{Timeout: m.Timeout, Device: m.device}}
	if wait, ok := LatestWait(m.Tables); ok {
		wait.Missing = slices.Clone(wait.Missing)
		if wait.State = m.stateOf(wait); m.Shrink {
			s.Dead = m.neededAndGone(wait, Dead)
		}
		if m.overdue(wait) {
			wait.State, wait.Overdue = diagnosis.Expired, true
		}
		s.Wait = &wait
	}
	if m.Tables.LinkCount > 0 {
		s.Unsent, s.Opened, s.Held = m.unsent()
		s.Undelivered = m.undelivered(s.Unopened())
	}
	if unready := &m.control().Unready; atomic.LoadUint32(&unready.Number) != 0 {
		s.Unready = fmt.Sprintf("the combine waits for signal %d, which shows %d and not %d",
			int32(atomic.LoadUint32(&unready.Number))-1, atomic.LoadUint32(&unready.Seen), atomic.LoadUint32(&unready.Wanted))
	}
	m.host.Describe(&s.RankStatus)
	return s
}

// LatestWait returns a rank's wait that failed, or else the latest that was long. Its
// Missing points into the control block.
func LatestWait(tables *layout.Group) (_ diagnosis.Wait, ok bool) {
	control := tables.ControlBlock.At(0)
	words, stall := (tables.Ranks+31)/32, &control.Stall
	waiting := atomic.LoadUint32(&stall.Waiting) != 0
	if r := &control.Failure; atomic.LoadUint32(&control.Failed) != 0 {
		wait := diagnosis.Wait{Position: diagnosis.Position{Round: r.Round, Kind: r.Kind, Scope: r.Scope}, State: diagnosis.Expired, Missing: r.Missing[:words]}
		switch r.Result {
		case layout.WaitAborted:
			wait.State = diagnosis.Cancelled
		case layout.WaitGone:
			wait.State = diagnosis.Hopeless
		}
		return wait, true
	}
	wait := diagnosis.Wait{Position: diagnosis.Position{Round: stall.Round, Kind: stall.Kind, Scope: stall.Scope}, State: diagnosis.Passed}
	if waiting {
		wait.State, wait.Missing = diagnosis.Waiting, stall.Missing[:words]
	}
	return wait, wait.Kind != 0
}

// unsent returns the first round that the proxy may not send whole yet, whether it may send the
// headers, and the ranks that keep the round back, if this rank has come to it.
func (m *Machine) unsent() (_ layout.Round, opened bool, held diagnosis.Set) {
	control, next, rung := m.control(), m.First, false
	for slot := range layout.Slots {
		if r, ok := roundOf(&control.Doorbells[slot], slot); ok && (!rung || int32(r-next) >= 0) {
			next, rung = r+1, true
		}
	}
	for r := next - 2; r != next; r++ {
		switch hold := control.Holds[r.Slot()]; {
		case !m.begun(r):
		case hold == layout.HoldNode && m.heldFor(r) != nil:
			return r, false, m.heldFor(r)
		case hold >= layout.HoldRelay && atomic.LoadUint32(&control.Relayed[r.Slot()]) != r.Tag():
			return r, true, m.heldFor(r)
		}
	}
	return next, false, nil
}

// undelivered returns the links from which a message of a round before unsent has not
// arrived.
func (m *Machine) undelivered(unsent layout.Round) (undelivered []diagnosis.MissingMessage) {
	for i, link := range m.Tables.Links.Slice(int(m.Tables.LinkCount)) {
		// No rank sends a round before it has finished the last but one.
		for r := unsent - 2; r != unsent; r++ {
			if mailbox := m.Tables.LinkMailbox.At(i*layout.Slots + r.Slot()); m.begun(r) && m.expected(int(link.Rank)) && !reached(&mailbox.Tag, r) {
				undelivered = append(undelivered, diagnosis.MissingMessage{Rank: int(link.Rank), Round: r, Opened: reached(&mailbox.Opened, r)})
				break
			}
		}
	}
	return undelivered
}

// begun reports whether this rank has rung its doorbell for a round that is at most two
// behind its latest. For those before the epoch's first round it has not.
func (m *Machine) begun(r layout.Round) bool {
	return atomic.LoadUint32(&m.control().Doorbells[r.Slot()]) != 0
}

// heldFor returns the ranks whose rows or weights for a round of a combine are missing here.
func (m *Machine) heldFor(r layout.Round) (ranks diagnosis.Set) {
	g := m.Tables
	for _, member := range g.Members.Slice(int(g.NodeSize)) {
		if m.expected(int(member)) && !reached(&g.Peers.At(int(member)).Mailbox.At(r.Slot()).Opened, r) {
			ranks.Add(int(member))
		}
	}
	for i, link := range g.Links.Slice(int(g.LinkCount)) {
		index := i*layout.Slots + r.Slot()
		if g.SendDescriptors.At(index).Header.Fixed.Signature.RelaysWeigh() && !reached(&g.LinkMailbox.At(index).Opened, r) {
			ranks.Add(int(link.Rank))
		}
	}
	return ranks
}

// expected reports whether a rank's headers are still waited for.
func (m *Machine) expected(rank int) bool { return !m.control().ActiveMask.Excluded.Has(rank) }

// roundOf returns the round whose tag is in a slot's word. ok is false if no round has
// used the slot yet.
func roundOf(word *uint32, slot int) (_ layout.Round, ok bool) {
	tag := atomic.LoadUint32(word)
	return layout.Round(tag&^(layout.Slots-1)) + layout.Round(slot), tag != 0
}

// reached reports whether a word of a round's mailbox shows that round or a later one.
func reached(word *uint32, r layout.Round) bool {
	shown, ok := roundOf(word, r.Slot())
	return ok && int32(shown-r) >= 0
}
