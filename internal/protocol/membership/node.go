package membership

import (
	"math"
	"slices"
	"time"
)

const (
	// Silence is how long a rank may say nothing in a recovery before it counts as frozen.
	Silence = 3 * time.Second
	// interval is the time between heartbeats, and between two probes of one rank.
	interval = 200 * time.Millisecond
	// glance is how long a rank gets to answer where a mistake costs little, or where
	// it has just been silent for long enough.
	glance = 250 * time.Millisecond
	// retryPause is the least time between two tries of the same thing.
	retryPause = 20 * time.Millisecond
	// Never is when a node that has nothing to do wants to be woken.
	Never = time.Duration(math.MaxInt64)
)

// Kind says what a message is for.
type Kind byte

// The kinds of message. A connection begins with KindProbe or KindRequest.
const (
	// KindProbe asks how a rank stands towards the Epoch. With Ranks, it asks the rank to
	// resign for their sake.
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
	// KindStep has one rank's part of a step in Steps, or else the parts of all ranks.
	KindStep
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
	Steps    [][]byte `json:",omitempty"`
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
	// Broken shows nothing.
	Broken Ending = iota
	// Rejected means that the peer hung up, or that its host refused the connection.
	Rejected
	// PeerExhausted means that the peer is running, but lacks the means to take a connection.
	PeerExhausted
	// Exhausted means that this process lacks the means to make one.
	Exhausted
)

// A handler is the part of a node that owns a connection.
type handler interface {
	receive(*Message)
	end(Ending, error)
}

// Node is one rank's part in changes of members. Its methods must not overlap. Those
// that take the time must be followed by a call of Tick at the time that Wake gives.
// The clock must not be negative, and should leave out pauses of the process.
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

// beat reports whether heartbeats are due, and if so moves their time on.
func (n *Node) beat(next *time.Duration) bool {
	if !n.due(*next) {
		return false
	}
	*next = n.now + interval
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

// status answers a rank that is counting the votes of an epoch. A rank that has no later
// one, and no request of its own, gives up its vote if it has been masked, or to a side
// with a rank that its own epoch needs: that epoch is then over. Numbers alone would not
// show this, since the two sides of a partition count their epochs apart.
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
