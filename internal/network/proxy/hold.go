package proxy

import (
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// This is what a round's messages can still wait for after its doorbell.

// Held returns a mailbox of this node that keeps a round from being sent although
// its doorbell has rung, or nil.
func (m *Machine) Held() *layout.Mailbox {
	if m.Rung() && m.awaited() != nil {
		return m.awaited()
	}
	if m.relaying.Round != m.next && m.relaying.Scope == layout.ScopeNode {
		mailbox, _ := m.relaying.Pending()
		return mailbox
	}
	return nil
}

// awaited returns the mailbox that holds back the next round, whose doorbell has rung, or nil.
func (m *Machine) awaited() *layout.Mailbox {
	if m.group.ControlBlock.At(0).Holds[m.next.Slot()] != layout.HoldNode {
		return nil
	}
	mailbox, _ := m.node.Pending()
	return mailbox
}

// startRelays has the device run the deferred relays that have all they need, and reports
// whether there were any.
func (m *Machine) startRelays() (started bool) {
	control := m.group.ControlBlock.At(0)
	for w := &m.relaying; w.Round != m.next; *w = (round.Wait{Group: &m.group, Scope: layout.ScopeNode, Round: w.Round + 1}) {
		slot := w.Round.Slot()
		if control.Holds[slot] != layout.HoldDeferred || m.released(w.Round) || atomic.LoadUint32(&control.Relaying[slot]) == w.Round.Tag() {
			continue
		}
		mailbox, _ := w.Pending()
		if mailbox == nil && w.Header(int(m.group.Rank)).Fixed.Signature.RelaysWeigh() {
			w.Scope = layout.ScopeRelay
			mailbox, _ = w.Pending()
		}
		// A relay reads its call's plan, which the caller may free once the group is broken.
		if mailbox != nil || control.Broken() {
			break
		}
		m.relay(w.Round)
		started = true
	}
	return started
}

// released reports whether no relay holds the rows of a cleared round back.
func (m *Machine) released(r layout.Round) bool {
	control := m.group.ControlBlock.At(0)
	return control.Holds[r.Slot()] < layout.HoldRelay || atomic.LoadUint32(&control.Relayed[r.Slot()]) == r.Tag()
}

// sendable returns how many of the bytes that are left of a link's message may be sent now.
func (m *Machine) sendable(l *link) int64 {
	if l.runs[0].Bytes > 0 || m.released(l.sending) {
		return l.left()
	}
	descriptor := m.group.SendDescriptors.At(l.index*layout.Slots + l.sending.Slot())
	rows := descriptor.Runs[0].Bytes + descriptor.Runs[1].Bytes
	for l.chunks < layout.MessageChunks && descriptor.ChunkBytes > 0 && atomic.LoadUint32(&descriptor.Released[l.chunks]) == l.sending.Tag() {
		l.chunks++
	}
	return min(int64(l.chunks)*descriptor.ChunkBytes, rows) - (rows - l.left())
}
