package cluster

import (
	"context"
	"time"

	"github.com/shunter-ep/shunter/internal/control/frame"
	"github.com/shunter-ep/shunter/internal/control/socket"
)

// A status poll collects what the ranks know when something is wrong. Unlike a collective
// call it needs no rank in particular. Any rank may open one at any time, and each answer
// reaches every rank that is still running. Polls are numbered from 1, and ranks that open
// one at the same moment share its number.

// revisionBits are the low bits of an answer's number, which order a rank's answers to one
// poll. The poll's number lies above them.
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
	// Answer is the rank's latest answer, which must not be changed. Poll is the status poll
	// that it was for, or 0 if there is none.
	Poll   uint64
	Answer []byte
}

// LatestPoll returns the number of the latest status poll. The channel is closed when a
// poll opens, a rank's presence changes, or a gossip entry other than an answer or an
// offer arrives.
func (m *Member) LatestPoll() (poll uint64, changed <-chan struct{}) { return m.gossip.latestPoll() }

// Answer gives all ranks this one's answer to a status poll, in place of its earlier
// answer, and takes the bytes over. Answering the poll after the latest opens that poll.
// Calls must not overlap, nor go back to an earlier poll.
func (m *Member) Answer(poll uint64, answer []byte) {
	earlier := m.gossip.entry(entryKey{frame.Answer, m.rank})
	m.publish(frame.Frame{Kind: frame.Answer, Rank: m.rank, Number: max(poll<<revisionBits, earlier.Number+1), Body: answer})
}

// Peer returns what is known of a rank, this one included.
func (m *Member) Peer(rank int) Peer { return m.gossip.peer(rank) }

// Announce gives all ranks a notice, and reports whether this rank has kept it. For each
// topic, a rank keeps the first notice to arrive with the highest number.
func (m *Member) Announce(topic Topic, number uint64, body []byte) bool {
	return m.publish(frame.Frame{Kind: frame.Notice, Rank: m.rank, Number: number, Body: append([]byte{byte(topic)}, body...)})
}

// Notice returns the notice that is kept for a topic. Its number is 0 if there is none.
// The body must not be changed.
func (m *Member) Notice(topic Topic) (number uint64, body []byte) {
	f := m.gossip.entry(entryKey{frame.Notice, int(topic)})
	if f.Number == 0 {
		return 0, nil
	}
	return f.Number, f.Body[1:]
}

// Flush waits until all that this rank has to tell has left its process, so that
// it may exit, or until ctx ends.
func (m *Member) Flush(ctx context.Context) {
	for m.mesh != nil && !m.mesh.flushed() && socket.Sleep(ctx, time.Millisecond) {
	}
}

func (m *Member) publish(f frame.Frame) bool {
	if m.mesh != nil {
		return m.mesh.flood(nil, f)
	}
	return m.gossip.store(f)
}
