package proxy

import (
	"fmt"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// inbox is the receiving half of a link.
type inbox struct {
	// oldest is the first round whose message is incomplete. The peer can be at
	// most three rounds further, so each slot has one message.
	oldest   layout.Round
	messages [layout.Slots]message
	// garbled is set once the peer has broken the protocol.
	garbled bool
}

// message is the set of the pieces that have arrived for one round.
type message struct {
	has []uint64
	// rails holds, by number, the rail that brought each.
	rails []uint8
	// count is the size of the set, and end is one more than its highest number.
	count, end int
	// total is the number of pieces, or 0 until the last has arrived.
	total int
	// leading counts the first pieces that have all arrived. It never falls, since a piece that is
	// written again has the same bytes.
	leading int
}

func newInbox(first layout.Round, pieces int) inbox {
	in := inbox{oldest: first}
	for slot := range in.messages {
		in.messages[slot].has = make([]uint64, (pieces+63)/64)
		in.messages[slot].rails = make([]uint8, pieces)
	}
	return in
}

func (s *message) complete() bool { return s.total > 0 && s.count == s.total }

// fits reports whether a piece agrees with the others on which is the last.
func (s *message) fits(p piece) bool {
	switch {
	case s.total > 0:
		return p.number < s.total && p.last == (p.number == s.total-1)
	case p.last:
		return p.number >= s.end
	}
	return true
}

// add reports whether the piece is new.
func (s *message) add(p piece, rail int) bool {
	word, bit := &s.has[p.number/64], uint64(1)<<(p.number%64)
	if *word&bit != 0 {
		return false
	}
	*word |= bit
	s.rails[p.number] = uint8(rail)
	s.count, s.end = s.count+1, max(s.end, p.number+1)
	if p.last {
		s.total = p.number + 1
	}
	return true
}

// forget takes a rail's pieces out of the messages that are incomplete, and returns which
// messages those are.
func (in *inbox) forget(rail int) incompleteSet {
	incomplete := newIncompleteSet(in.oldest)
	for ahead := range layout.Round(layout.Slots) {
		s := &in.messages[(in.oldest + ahead).Slot()]
		if s.complete() {
			continue
		}
		incomplete |= 1 << ahead
		for number, by := range s.rails {
			if word, bit := &s.has[number/64], uint64(1)<<(number%64); *word&bit != 0 && int(by) == rail {
				*word &^= bit
				s.count--
			}
		}
	}
	return incomplete
}

// announceLeading tells the device how far a message has come.
func (m *Machine) announceLeading(s *message, mailbox *layout.Mailbox, r layout.Round) {
	before := s.leading
	for s.leading < s.end && s.has[s.leading/64]>>(s.leading%64)&1 != 0 {
		s.leading++
	}
	header := &mailbox.Header.Fixed
	switch {
	case s.leading == before:
		return
	case s.leading == s.total:
		atomic.StoreUint32(&mailbox.Ready, layout.ReadyAll)
	case s.leading <= int(header.Lead):
		return
	default:
		atomic.StoreUint32(&mailbox.Ready, uint32((layout.FirstPieceBytes+int64(max(s.leading-2, 0))*int64(header.PieceBytes))>>10))
	}
	if atomic.LoadUint32(&mailbox.Opened) != r.Tag() {
		round.Announce(mailbox, &mailbox.Opened, r, m.wake)
	}
}

func (m *Machine) receive(l *link, rail int, tag transport.Tag) {
	p := m.codec.decode(tag, l.oldest)
	if l.garbled || p.round-l.oldest >= layout.Slots {
		return // It repeats a piece of a round that is over.
	}
	s := &l.messages[p.round.Slot()]
	if tag > transport.MaxTag || !s.fits(p) {
		l.garbled = true
		m.fail(l, fmt.Errorf("rank %d sent the tag %#x, which does not fit the %d pieces that it has sent for round %d", l.rank, tag, s.count, p.round))
		return
	}
	if !s.add(p, rail) {
		return
	}
	mailbox := m.group.LinkMailbox.At(l.index*layout.Slots + p.round.Slot())
	m.announceLeading(s, mailbox, p.round)
	if l.moved = true; !s.complete() {
		return
	}
	l.messageTimes.note(incoming, p.round, m.now)
	round.Announce(mailbox, &mailbox.Tag, p.round, m.wake)
	for s = &l.messages[l.oldest.Slot()]; s.complete(); s = &l.messages[l.oldest.Slot()] {
		clear(s.has)
		*s = message{has: s.has, rails: s.rails}
		l.oldest++
	}
}
