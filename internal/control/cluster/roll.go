package cluster

import (
	"context"
	"time"
)

// A roll call pools what the ranks know when something is amiss. Unlike a
// collective call it needs no rank in particular: any rank may open one at any
// time, and each answer reaches every rank that is still running. LatestPoll calls are
// numbered from 1, and ranks that open one at the same moment share its number.

// revisionBits are the low bits of an answer's number, which order a rank's
// answers to one roll call. The roll call's number lies above them.
const revisionBits = 16

// A Topic is a subject on which the group keeps one notice. The caller gives
// topics their meaning.
type Topic byte

// Presence says whether a rank is still there.
type Presence byte

// The states of a rank. Only Silent is ever taken back.
const (
	Present Presence = iota
	// Silent: its heartbeats have stopped, but its connections stand.
	Silent
	// Closed: it has called Close.
	Closed
	// Dead: its process ended or its connection broke.
	Dead
	// Lost: the epoch has never had it.
	Lost
)

// Peer is what is known of one rank.
type Peer struct {
	Presence Presence
	// Answer is the rank's latest, which must not be changed, and Poll is the
	// roll call that it was for, or 0 if there is none.
	Poll   uint64
	Answer []byte
}

// LatestPoll returns the number of the latest roll call. The channel is closed at the
// next roll call, other bulletin or change in a rank's presence, but not at an answer.
func (m *Member) LatestPoll() (call uint64, stirred <-chan struct{}) { return m.gossip.roll() }

// Answer gives all ranks this one's answer to a roll call, in place of its
// earlier one, and takes the bytes over. Answering the roll call after the latest
// opens it. Calls must not overlap, nor go back to an earlier roll call.
func (m *Member) Answer(call uint64, answer []byte) {
	earlier := m.gossip.bulletin(key{frameAnswer, m.rank})
	m.publish(frame{frameAnswer, m.rank, max(call<<revisionBits, earlier.number+1), answer})
}

// Peer returns what is known of a rank, this one included.
func (m *Member) Peer(rank int) Peer { return m.gossip.attendance(rank) }

// Announce gives all ranks a notice, and reports whether it is news here. On each
// rank, the first notice to arrive with the highest number stands.
func (m *Member) Announce(topic Topic, number uint64, body []byte) bool {
	return m.publish(frame{frameNotice, m.rank, number, append([]byte{byte(topic)}, body...)})
}

// Notice returns the notice that stands on a topic. Its number is 0 if there is
// none. The body must not be changed.
func (m *Member) Notice(topic Topic) (number uint64, body []byte) {
	f := m.gossip.bulletin(key{frameNotice, int(topic)})
	if f.number == 0 {
		return 0, nil
	}
	return f.number, f.body[1:]
}

// Flush waits until all that this rank has to tell has left its process, so that
// it may exit, or until ctx ends.
func (m *Member) Flush(ctx context.Context) {
	for m.mesh != nil && !m.mesh.flushed() && sleep(ctx, time.Millisecond) {
	}
}

func (m *Member) publish(f frame) bool {
	if m.mesh != nil {
		return m.mesh.flood(nil, f)
	}
	return m.gossip.pin(f)
}

// A key names a place on the gossip state that holds one bulletin: an answer, a notice,
// a pulse, a evict, a mark or an offer. A bulletin gives way only to one with a higher
// number, so they may arrive twice or out of order.
type key struct {
	kind frameKind
	// index is the topic of a notice, what offerKey says, or else a rank.
	index int
}

// pin records a bulletin, and reports whether it is news.
func (b *gossip) pin(f frame) bool {
	k := key{f.kind, f.rank}
	switch f.kind {
	case frameNotice:
		k.index = int(f.body[0])
	case frameOffer:
		k = offerKey(f.rank, f.number>>1)
	default:
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if f.number <= b.bulletins[k].number {
		return false
	}
	b.bulletins[k] = f
	if f.kind == frameOffer {
		b.wakeCommits()
	} else if f.kind != frameAnswer {
		b.stir()
	} else if call := f.number >> revisionBits; call > b.call {
		b.call = call
		b.stir()
	}
	return true
}

func (b *gossip) stir() {
	close(b.stirred)
	b.stirred = make(chan struct{})
}

func (b *gossip) roll() (uint64, <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.call, b.stirred
}

func (b *gossip) bulletin(k key) frame {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.bulletins[k]
}

// appendBulletins encodes every bulletin. Notices come first, since they may say
// that a roll call is over.
func (b *gossip) appendBulletins(encoded []byte) []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, kind := range []frameKind{frameNotice, frameOffer, frameEvict, frameMark, framePulse, frameAnswer} {
		for k, f := range b.bulletins {
			if k.kind == kind {
				encoded = f.appendTo(encoded)
			}
		}
	}
	return encoded
}

func (b *gossip) attendance(rank int) Peer {
	b.mu.Lock()
	defer b.mu.Unlock()
	answer := b.bulletins[key{frameAnswer, rank}]
	a := Peer{Poll: answer.number >> revisionBits, Answer: answer.body}
	switch state := b.statuses[rank].state; {
	case state == lost:
		a.Presence = Lost
	case state == dead:
		a.Presence = Dead
	case state == closed:
		a.Presence = Closed
	case saysSilent(b.bulletins[key{framePulse, rank}].number):
		a.Presence = Silent
	}
	return a
}

// flood records a bulletin and, if it is news, sends it over every link but from.
func (m *mesh) flood(from *link, f frame) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if f.kind == framePulse && f.rank == m.rank && saysSilent(f.number) {
		// A rank that hears of its own silence is running again, and says so.
		from, f.number = nil, f.number+1
	}
	if !m.gossip.pin(f) {
		return false
	}
	encoded := f.appendTo(nil)
	for l := range m.links {
		if l != from {
			l.send(encoded)
		}
	}
	return true
}

func (m *mesh) flushed() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	for l := range m.links {
		if l.unwritten.Load() > 0 {
			return false
		}
	}
	return true
}
