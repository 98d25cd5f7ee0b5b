package proxy

import (
	"errors"
	"fmt"
	"math/bits"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// A link keeps working as long as one of its rails does. When a rail fails, each direction
// takes three steps:
//
//  1. The sender gives the rail up, writes no more pieces to that peer for now, and asks
//     the peer to shut the rail.
//  2. The receiver shuts it, so that nothing more lands from it. It forgets the pieces
//     that the rail brought for incomplete messages, and replies which messages those are.
//  3. The sender writes exactly those pieces again, over the other rails.
//
// So a message cannot become complete while a write of it is still on its way, and no
// write lands in a slot that is being read or has been reused. The source of the pieces is
// unchanged, since the sender cannot reuse a slot that the peer still waits for.
//
// A rail that loses writes without an error is found by pings, which are sent only over a
// link that is stuck. The rail is given up once the peer has answered several pings on
// another rail and none on this one. So a peer that is frozen or late loses no rail, and
// the last rail is left to the diagnosis.

const (
	// Links are checked checksPerTimeout times in a wait's deadline, within these
	// bounds. A silent rail is then replaced before the wait is worth a warning.
	checksPerTimeout = 64
	shortestCheck    = 50 * time.Millisecond
	longestCheck     = 250 * time.Millisecond
	// mostMissedPings is how many pings other rails answer before a silent rail is given up.
	mostMissedPings = 6
	// lost is the rail of a piece that must be written again.
	lost = transport.MaxRails
)

var (
	errSilent = errors.New("it carries nothing, while other rails to that rank do")
	errAsked  = errors.New("the peer has given it up")
)

// evidence says how much one end of a link has seen of a rail's failure. The end that has
// seen more logs the warning.
type evidence uint8

const (
	sawNothing evidence = iota
	sawClose
	sawSilence
	sawError
)

// railSet has a bit for each rail of a link.
type railSet uint32

func (s railSet) has(rail int) bool { return s>>rail&1 != 0 }

// failover is a link's state apart from its messages.
type failover struct {
	// broken has the rails that this end has given up. unsettled has those of them for which
	// the peer has yet to say what was lost. shut has the rails from which nothing more can
	// land here.
	broken, unsettled, shut railSet
	// due has, for each kind of notice, the rails about which one is to be sent. refused has
	// those whose notice has found no room since the last check.
	due, refused [noticeKinds]railSet
	// moved says that a piece has been sent or has arrived since the last check, and
	// answered has the rails that have answered a ping.
	moved    bool
	answered railSet

	// sentLogs has one log for each slot. They are kept only if there is more than one rail.
	sentLogs [layout.Slots]sentLog
	// toResend counts the pieces of those logs that are lost.
	toResend int
}

// health is a rail's part of the failover.
type health struct {
	missedPings int
	cause       error
	evidence    evidence
	// incomplete names the messages that were incomplete when this end shut the rail.
	incomplete incompleteSet
}

// sentLog lists the pieces of one round's message that have been written.
type sentLog struct {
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
func (m *Machine) CheckInterval() time.Duration { return m.checkInterval }

// Tick tells the machine the time, on a clock that never goes back.
func (m *Machine) Tick(now time.Duration) {
	if m.now = now; m.checkInterval == 0 || now-m.checked < m.checkInterval {
		return
	}
	m.checked = now
	for i := range m.links {
		if l := &m.links[i]; !l.down && len(l.rails) > 1 {
			m.check(l)
		}
	}
}

// check looks for a silent rail, and repeats the notices that have had no reply.
func (m *Machine) check(l *link) {
	working := l.allRails() &^ l.broken
	stuck := !l.moved && (!l.flushed(m.next) || !l.received(m.next-1)) && bits.OnesCount32(uint32(working)) > 1
	for rail := range l.rails {
		switch r := &l.rails[rail]; {
		case !stuck || l.answered.has(rail):
			r.missedPings = 0
		case l.answered&working != 0 && working.has(rail):
			if r.missedPings++; r.missedPings == mostMissedPings {
				m.giveUp(l, rail, m.describe(l, rail, errSilent), sawSilence)
			}
		}
	}
	clear(l.refused[:])
	if l.moved, l.answered = false, 0; stuck {
		m.schedule(l, ping, working)
	}
	m.schedule(l, shutRequest, l.unsettled)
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

// giveUp stops writing to a rail. What the peer has sent over it is still accepted,
// because a peer that has closed the group will not send it again.
func (m *Machine) giveUp(l *link, rail int, cause error, saw evidence) {
	if l.broken.has(rail) {
		return
	}
	r := &l.rails[rail]
	r.cause, r.evidence = cause, saw
	r.down.Store(true)
	r.failed.Store(saw >= sawSilence)
	l.writes -= r.writes
	l.broken |= 1 << rail
	l.unsettled |= 1 << rail
	l.down = l.down || l.broken == l.allRails()
	if saw >= sawSilence && l.down {
		m.record(cause)
	} else if saw >= sawSilence {
		m.railFailure.CompareAndSwap(nil, &r.cause)
	}
	m.schedule(l, shutRequest, 1<<rail)
}

func (m *Machine) schedule(l *link, kind noticeKind, rails railSet) {
	l.due[kind] |= rails
	m.noticesDue = m.noticesDue || rails != 0
}

// sendNotices sends the notices that are due, and those that found no room before.
func (m *Machine) sendNotices(l *link) {
	for kind := range noticeKinds {
		rails := l.due[kind] | l.refused[kind]
		l.due[kind], l.refused[kind] = 0, 0
		for ; rails != 0 && !l.down; rails &= rails - 1 {
			if rail := bits.TrailingZeros32(uint32(rails)); !m.sendNotice(l, notice{kind, rail, l.rails[rail].evidence, l.rails[rail].incomplete}) {
				l.refused[kind] |= 1 << rail
				m.noticesRefused = true
			}
		}
	}
}

// sendNotice reports false if some rails could carry the notice, but none has room for it.
func (m *Machine) sendNotice(l *link, n notice) bool {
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

// handleNotice takes in a notice, which may be a repeat.
func (m *Machine) handleNotice(l *link, n notice) {
	if l.down || n.rail >= len(l.rails) || len(l.rails) == 1 {
		return
	}
	switch n.kind {
	case ping:
		m.schedule(l, pong, 1<<n.rail)
	case pong:
		l.answered |= 1 << n.rail
	case shutRequest:
		if !l.shut.has(n.rail) {
			m.shutRail(l, n.rail, n.evidence)
		}
		m.schedule(l, shutReply, 1<<n.rail)
	case shutReply:
		if l.unsettled.has(n.rail) {
			m.settle(l, n.rail, n.incomplete)
		}
	}
}

// shutRail is the receiver's part, given what the peer saw of the failure.
func (m *Machine) shutRail(l *link, rail int, theirs evidence) {
	m.giveUp(l, rail, m.describe(l, rail, errAsked), sawNothing)
	r := &l.rails[rail]
	if err := m.network.Shut(l.rank, rail, errAsked); err != nil {
		m.fail(l, err)
	}
	if l.down {
		return
	}
	l.shut |= 1 << rail
	r.incomplete = l.forget(rail)
	if m.warn != nil && (r.evidence > theirs || r.evidence == theirs && int(m.group.Rank) < l.rank) {
		m.warn(l.rank, r.cause)
	}
}

// settle finds the pieces that were lost with a rail.
func (m *Machine) settle(l *link, rail int, incomplete incompleteSet) {
	l.unsettled &^= 1 << rail
	m.railFailure.CompareAndSwap(&l.rails[rail].cause, nil)
	for slot := range l.sentLogs {
		log := &l.sentLogs[slot]
		for i := range log.entries {
			if e := &log.entries[i]; int(e.rail) == rail && incomplete.has(log.round) {
				e.rail = lost
				l.toResend++
			}
		}
	}
}

// resend writes a lost piece again, and reports whether the transport took it.
func (m *Machine) resend(l *link) bool {
	for slot := range l.sentLogs {
		log := &l.sentLogs[slot]
		for number, e := range log.entries {
			if e.rail != lost {
				continue
			}
			rail := m.post(l, piece{log.round, number, e.last}, e.part)
			if rail >= 0 {
				log.entries[number].rail = uint8(rail)
				l.toResend--
			}
			return rail >= 0
		}
	}
	return false
}

// logPiece records a piece that has been written for the first time.
func (f *failover) logPiece(p piece, part layout.Run, rail int) {
	log := &f.sentLogs[p.round.Slot()]
	log.round, log.entries = p.round, append(log.entries[:p.number], entry{part, uint8(rail), p.last})
}
