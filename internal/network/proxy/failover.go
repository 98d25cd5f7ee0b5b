package proxy

import (
	"errors"
	"fmt"
	"math/bits"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// A link outlives all but the last of its rails. For each direction:
//
//  1. The sender gives the rail up, writes no more pieces to that peer for now, and
//     asks it to shut the rail.
//  2. The receiver shuts it, so that nothing more lands from it. It forgets the
//     rail's pieces of the messages that are not whole, and tells which those are.
//  3. The sender writes exactly those pieces again, over the other rails.
//
// So a message cannot become whole while a write of it is still on its way, and no
// write lands in a slot that is being read or has been reused. The source is
// unchanged, since the sender cannot reuse a slot that the peer still waits for.
//
// A rail that swallows writes in silence is found by pings, which are sent only
// over a link that is stuck. The rail is given up once the peer has answered
// several times on another. A peer that is frozen or late thus loses no rail, and
// the last rail is left to the diagnosis.

const (
	// Links are checked checksPerTimeout times in a wait's deadline, within these
	// bounds. A silent rail is then replaced before the wait is worth a warning.
	checksPerTimeout = 64
	shortestCheck    = 50 * time.Millisecond
	longestCheck     = 250 * time.Millisecond
	// mostStrikes is how often other rails answer before a silent one is given up.
	mostStrikes = 6
	// lost is the rail of a piece that must be written again.
	lost = transport.MaxRails
)

var (
	errSilent = errors.New("it carries nothing, while other rails to that rank do")
	errAsked  = errors.New("the peer has given it up")
)

// insight ranks what the two ends know of a rail's failure. The one that knows
// more gives the warning.
type insight uint8

const (
	sawNothing insight = iota
	sawClose
	sawSilence
	sawError
)

// railSet has a bit for each rail of a link.
type railSet uint32

func (s railSet) has(rail int) bool { return s>>rail&1 != 0 }

// failover is a link's state apart from its messages.
type failover struct {
	// broken has the rails that this end has given up, and unsettled those of them
	// for which it has yet to learn what was lost. shut has those that it has shut.
	broken, unsettled, shut railSet
	// due has, for each kind of notice, the rails on which one is to be given, and
	// refused those on which one has found no room since the last check.
	due, refused [noticeKinds]railSet
	// moved says that a piece has been sent or has arrived since the last check, and
	// answered has the rails that have answered a ping.
	moved    bool
	answered railSet

	// ledgers are kept by slot, if there is more than one rail.
	ledgers [layout.Slots]ledger
	// owed counts their pieces that are lost.
	owed int
}

// health is a rail's part of the failover.
type health struct {
	strikes int
	cause   error
	insight insight
	// lack is what this end lacked when it shut the rail.
	lack lack
}

// ledger lists the pieces that have been written of one round's message.
type ledger struct {
	round   layout.Round
	entries []entry
}

type entry struct {
	part layout.Run
	rail uint8
	last bool
}

func (l *link) allRails() railSet { return 1<<len(l.rails) - 1 }

// CheckInterval returns how often the machine must be told the time and given its events,
// even between rounds, or 0 if no link has a rail to spare.
func (m *Machine) CheckInterval() time.Duration { return m.vigil }

// Tick tells the machine the time, on a clock that never goes back.
func (m *Machine) Tick(now time.Duration) {
	if m.now = now; m.vigil == 0 || now-m.checked < m.vigil {
		return
	}
	m.checked = now
	for i := range m.links {
		if l := &m.links[i]; !l.down && len(l.rails) > 1 {
			m.check(l)
		}
	}
}

// check looks for a silent rail, and repeats the questions that have no answer.
func (m *Machine) check(l *link) {
	working := l.allRails() &^ l.broken
	stuck := !l.moved && (!l.flushed(m.next) || !l.received(m.next-1)) && bits.OnesCount32(uint32(working)) > 1
	for rail := range l.rails {
		switch r := &l.rails[rail]; {
		case !stuck || l.answered.has(rail):
			r.strikes = 0
		case l.answered&working != 0 && working.has(rail):
			if r.strikes++; r.strikes == mostStrikes {
				m.giveUp(l, rail, m.describe(l, rail, errSilent), sawSilence)
			}
		}
	}
	clear(l.refused[:])
	if l.moved, l.answered = false, 0; stuck {
		m.schedule(l, ping, working)
	}
	m.schedule(l, ask, l.unsettled)
}

func (m *Machine) describe(l *link, rail int, cause error) error {
	return fmt.Errorf("rail %d to rank %d (%s): %w", rail, l.rank, l.rails[rail].name, cause)
}

// failRail deals with an error of the transport.
func (m *Machine) failRail(l *link, rail int, cause error) {
	switch {
	case errors.Is(cause, transport.ErrRefused) || errors.Is(cause, transport.ErrClosed):
		m.fail(l, cause) // Another rail would do no better.
	case errors.Is(cause, transport.ErrPeerClosed):
		m.giveUp(l, rail, cause, sawClose)
	default:
		m.giveUp(l, rail, cause, sawError)
	}
}

// giveUp stops writing to a rail. What the peer has sent over it may still arrive:
// a peer that has closed the group will not send it again.
func (m *Machine) giveUp(l *link, rail int, cause error, saw insight) {
	if l.broken.has(rail) {
		return
	}
	r := &l.rails[rail]
	r.cause, r.insight = cause, saw
	r.down.Store(true)
	r.failed.Store(saw >= sawSilence)
	l.writes -= r.writes
	l.broken |= 1 << rail
	l.unsettled |= 1 << rail
	l.down = l.down || l.broken == l.allRails()
	if saw >= sawSilence && l.down {
		m.record(cause)
	} else if saw >= sawSilence {
		m.ailment.CompareAndSwap(nil, &r.cause)
	}
	m.schedule(l, ask, 1<<rail)
}

func (m *Machine) schedule(l *link, kind noticeKind, rails railSet) {
	l.due[kind] |= rails
	m.noticesDue = m.noticesDue || rails != 0
}

// sendNotices gives those that are due, and tries again those that found no room.
func (m *Machine) sendNotices(l *link) {
	for kind := range noticeKinds {
		rails := l.due[kind] | l.refused[kind]
		l.due[kind], l.refused[kind] = 0, 0
		for ; rails != 0 && !l.down; rails &= rails - 1 {
			if rail := bits.TrailingZeros32(uint32(rails)); !m.give(l, notice{kind, rail, l.rails[rail].insight, l.rails[rail].lack}) {
				l.refused[kind] |= 1 << rail
				m.noticesRefused = true
			}
		}
	}
}

// give reports false if rails could carry the notice, but none has room for it.
func (m *Machine) give(l *link, n notice) bool {
	given, full := false, false
	for rail := range l.rails {
		// A ping and its answer test one rail. The others need any that works.
		if l.broken.has(rail) || n.kind <= pong && rail != n.rail {
			continue
		}
		switch err := m.network.Write(transport.Write{Peer: l.rank, Rail: rail, Tag: n.encode()}); {
		case err == nil:
			given = true
		case errors.Is(err, transport.ErrFull):
			full = true
		default:
			m.failRail(l, rail, err)
		}
	}
	return given || !full
}

// hear takes in a notice, which may be a repeat.
func (m *Machine) hear(l *link, n notice) {
	if l.down || n.rail >= len(l.rails) || len(l.rails) == 1 {
		return
	}
	switch n.kind {
	case ping:
		m.schedule(l, pong, 1<<n.rail)
	case pong:
		l.answered |= 1 << n.rail
	case ask:
		if !l.shut.has(n.rail) {
			m.shutRail(l, n.rail, n.insight)
		}
		m.schedule(l, tell, 1<<n.rail)
	case tell:
		if l.unsettled.has(n.rail) {
			m.settle(l, n.rail, n.lack)
		}
	}
}

// shutRail is the receiver's part, given what the peer saw of the failure.
func (m *Machine) shutRail(l *link, rail int, theirs insight) {
	m.giveUp(l, rail, m.describe(l, rail, errAsked), sawNothing)
	r := &l.rails[rail]
	if err := m.network.Shut(l.rank, rail, errAsked); err != nil {
		m.fail(l, err)
	}
	if l.down {
		return
	}
	l.shut |= 1 << rail
	r.lack = l.forget(rail)
	if m.warn != nil && (r.insight > theirs || r.insight == theirs && int(m.group.Rank) < l.rank) {
		m.warn(l.rank, r.cause)
	}
}

// settle finds the pieces that were lost with a rail.
func (m *Machine) settle(l *link, rail int, lack lack) {
	l.unsettled &^= 1 << rail
	m.ailment.CompareAndSwap(&l.rails[rail].cause, nil)
	for slot := range l.ledgers {
		book := &l.ledgers[slot]
		for i := range book.entries {
			if e := &book.entries[i]; int(e.rail) == rail && lack.has(book.round) {
				e.rail = lost
				l.owed++
			}
		}
	}
}

// resend writes a lost piece again, and reports whether the transport took it.
func (m *Machine) resend(l *link) bool {
	for slot := range l.ledgers {
		book := &l.ledgers[slot]
		for number, e := range book.entries {
			if e.rail != lost {
				continue
			}
			rail := m.post(l, piece{book.round, number, e.last}, e.part)
			if rail >= 0 {
				book.entries[number].rail = uint8(rail)
				l.owed--
			}
			return rail >= 0
		}
	}
	return false
}

// note enters a piece that has been written for the first time.
func (f *failover) note(p piece, part layout.Run, rail int) {
	book := &f.ledgers[p.round.Slot()]
	book.round, book.entries = p.round, append(book.entries[:p.number], entry{part, uint8(rail), p.last})
}
