package membership

import (
	"math"
	"slices"
	"time"
)

const (
	// Silence is how long a rank may say nothing in a recovery before it counts as frozen.
	Silence = 3 * time.Second
	// heartbeatInterval is the time between heartbeats, and between two probes of one rank.
	heartbeatInterval = 200 * time.Millisecond
	// shortWait is how long a rank gets to answer if giving up on it too early costs little,
	// or if it has just been silent for all of Silence.
	shortWait = 250 * time.Millisecond
	// retryPause is the least time between two tries of the same thing.
	retryPause = 20 * time.Millisecond
	// Never is when a node that has nothing to do wants to be woken.
	Never = time.Duration(math.MaxInt64)
)

// Kind says what a message is for.
type Kind byte

// The kinds of message. A connection begins with KindProbe or KindRequest.
const (
	// KindProbe asks whether a rank is running, and whether it knows an epoch later than
	// Epoch. With Ranks, it also asks the rank to resign so that those ranks can go on.
	KindProbe Kind = iota + 1
	// KindStatus answers it, with Resigned, and with the rank's View if that is later.
	KindStatus
	// KindRequest has a Request, and the Ranks that its sender has just found silent.
	KindRequest
	// KindHeartbeat goes both ways on the connection of a request.
	KindHeartbeat
	// KindRedirect has the Contact of a better coordinator.
	KindRedirect
	// KindRefusal has a Refusal.
	KindRefusal
	// KindAdmission has the next View, and the Nodes of the ranks.
	KindAdmission
	// KindPhase has in Parts one rank's message for a phase or, from the coordinator, those of
	// all ranks.
	KindPhase
	// KindAbort ends an attempt because the Ranks are silent.
	KindAbort
)

// A Message passes between two nodes. It does not change once it has been sent.
type Message struct {
	Kind     Kind
	Epoch    uint64   `json:",omitempty"`
	Ranks    []int    `json:",omitempty"`
	Resigned bool     `json:",omitempty"`
	View     *View    `json:",omitempty"`
	Nodes    []int    `json:",omitempty"`
	Request  *Request `json:",omitempty"`
	Contact  *Contact `json:",omitempty"`
	Refusal  *Refusal `json:",omitempty"`
	Parts    [][]byte `json:",omitempty"`
}

var heartbeat = &Message{Kind: KindHeartbeat}

// A Conn carries messages in order. Its methods neither block nor call the node.
type Conn interface {
	Send(*Message)
	// Close ends the connection after what has been sent.
	Close()
}

// Ending says what the end of a connection shows.
type Ending byte

// The ways in which a connection ends.
const (
	// Broken says nothing about whether the peer is running.
	Broken Ending = iota
	// Rejected means that the peer hung up, or that its host refused the connection.
	Rejected
	// PeerExhausted means that the peer is running, but has no descriptor left for the
	// connection.
	PeerExhausted
	// Exhausted means that this process lacks the descriptors, ports or memory for a
	// connection.
	Exhausted
)

// A handler is the part of a node that owns a connection.
type handler interface {
	receive(*Message)
	end(Ending, error)
}

// Node is one rank's part in view changes. Its methods must not overlap. Those that take
// the time must be followed by a call of Tick at the time that Wake gives. The clock must
// not be negative, and should leave out pauses of the process.
type Node struct {
	rank, size int
	dial       func(Contact) Conn
	handlers   map[Conn]handler
	now, wake  time.Duration

	view   View
	masked func(rank int) bool
	// resigned takes away this rank's vote until it is admitted to an epoch.
	resigned bool
	// suspects has, for each rank, until when it counts as having just been silent.
	suspects []time.Duration

	coordinator coordinator
	candidate   *Candidate
	polls       []*Poll
}

// NewNode returns a node that has no epoch yet. dial begins a connection, and neither
// blocks nor calls the node.
func NewNode(rank, size int, dial func(Contact) Conn) *Node {
	n := &Node{rank: rank, size: size, dial: dial, handlers: map[Conn]handler{}, wake: Never}
	n.coordinator.node = n
	return n
}

// Install begins an epoch that has this rank. masked reports whether a rank has since
// been taken out of that epoch's rounds.
func (n *Node) Install(v View, masked func(rank int) bool) {
	n.view, n.masked, n.resigned = v, masked, false
}

// View returns the epoch that was installed last.
func (n *Node) View() View { return n.view }

// Wake returns when Tick is due.
func (n *Node) Wake() time.Duration { return n.wake }

// Receive takes a message, on a connection that either end has begun. A caller may pass
// a heartbeat of its own to show that a connection which it has dialled stands.
func (n *Node) Receive(now time.Duration, conn Conn, m *Message) {
	n.now = now
	switch h := n.handlers[conn]; {
	case h != nil:
		if h.receive(m); m.Kind == KindHeartbeat {
			return // It only puts a deadline off.
		}
	case m.Kind == KindProbe:
		conn.Send(n.status(m.Epoch, m.Ranks))
		conn.Close()
		return
	case m.Kind == KindRequest && n.view.fits(n.size) && m.Request.fits(n.size):
		n.suspect(m.Ranks...)
		n.coordinator.enqueue(conn, *m.Request)
	default:
		conn.Close()
	}
	n.Tick(now)
}

// End takes note that a connection has ended, or could not be made.
func (n *Node) End(now time.Duration, conn Conn, how Ending, err error) {
	if h := n.handlers[conn]; h != nil {
		n.now = now
		n.close(conn)
		h.end(how, err)
		n.Tick(now)
	}
}

// Tick does what is due.
func (n *Node) Tick(now time.Duration) {
	n.now, n.wake = now, Never
	if n.candidate != nil {
		n.candidate.advance()
	}
	n.coordinator.advance()
	for _, p := range n.polls {
		p.advance()
	}
}

// due reports whether a time has come, and otherwise has the node woken then.
func (n *Node) due(at time.Duration) bool {
	if at > n.now {
		n.wake = min(n.wake, at)
	}
	return at <= n.now
}

// heartbeatDue reports whether heartbeats are due, and if so moves their time on.
func (n *Node) heartbeatDue(next *time.Duration) bool {
	if !n.due(*next) {
		return false
	}
	*next = n.now + heartbeatInterval
	n.due(*next)
	return true
}

func (n *Node) open(to Contact, h handler, first *Message) Conn {
	conn := n.dial(to)
	n.handlers[conn] = h
	conn.Send(first)
	return conn
}

// close does nothing for a connection that has been closed, or for nil.
func (n *Node) close(conn Conn) {
	if n.handlers[conn] != nil {
		delete(n.handlers, conn)
		conn.Close()
	}
}

// suspect notes that ranks have been silent for Silence, so that the next attempt need
// not wait as long for them again.
func (n *Node) suspect(ranks ...int) {
	if len(ranks) == 0 || !within(n.size, ranks...) {
		return
	}
	if n.suspects == nil {
		n.suspects = make([]time.Duration, n.size)
	}
	for _, rank := range ranks {
		n.suspects[rank] = n.now + Silence
	}
}

func (n *Node) suspected(rank int) bool {
	return n.suspects != nil && rank != n.rank && n.now < n.suspects[rank]
}

// status answers a probe from a rank that is counting the votes of an epoch. If this rank
// knows a later epoch, it returns that. Otherwise, unless it has a request of its own, it
// resigns in two cases: it has been masked, or the asking side has a rank that this rank's
// epoch needs. In both cases its epoch is over for it. Epoch numbers alone would not show
// that, because the two sides of a partition number their epochs independently.
func (n *Node) status(epoch uint64, side []int) *Message {
	if v := n.view; v.Epoch > epoch {
		return &Message{Kind: KindStatus, View: &v}
	}
	needed := func(rank int) bool { return n.view.Has(rank) && !n.masked(rank) }
	if n.masked != nil && !n.candidate.requesting() && within(n.size, side...) && (n.masked(n.rank) || slices.ContainsFunc(side, needed)) {
		n.resigned = true
	}
	return &Message{Kind: KindStatus, Resigned: n.resigned}
}
