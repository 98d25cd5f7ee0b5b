package membership

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

const (
	// spareTime is how long past its timeout a rank asks again when a coordinator, or
	// one of the admitted, has gone or frozen.
	spareTime = 4*Silence + PhaseTime
	// redirectTime is how long a rank is sent to another that it cannot reach before it
	// gives up. A coordinator has found out by then if nobody can.
	redirectTime = 3 * Silence
)

// ErrUnfinished marks an attempt that has failed, where another attempt may succeed.
var ErrUnfinished = errors.New("a rank left or froze during the recovery")

// A Candidate is one rank's request for a place in the next epoch. Its caller waits until
// Attempt or Err is set. Given an Attempt, it runs the phases of connecting, installs the
// view, calls Connected, sets the epoch up, and calls Close. If the attempt is aborted or
// fails before Connected, the caller calls Retry. After Connected, it begins a new
// Candidate instead.
type Candidate struct {
	// Attempt is set from when the rank is admitted until Retry.
	Attempt *Attempt
	// Err is set once the rank cannot be admitted.
	Err error

	node     *Node
	options  Options
	nodes    []int
	invited  []Contact
	deadline time.Duration

	// queue has the ranks that are yet to be tried as the coordinator, from the time next on.
	queue []Contact
	next  time.Duration
	// conn leads to the rank peer, which is given up on if it has said nothing by expiry.
	conn                  Conn
	peer                  Contact
	expiry, nextHeartbeat time.Duration
	// answered is set once the peer has answered. patient is set if the peer gets all of
	// Silence for its first answer, and not only shortWait.
	answered, patient bool
	// redirect is where this rank has been sent, first at the time redirected.
	redirect   Contact
	redirected time.Duration
	// exhaustedSince is when this process first failed to connect for lack of descriptors,
	// ports or memory, or Never.
	exhaustedSince time.Duration
}

// An Attempt is an admission to an epoch, which has yet to be set up.
type Attempt struct {
	Coordinator Contact
	View        View
	Nodes       []int
	// Parts has every rank's message in the latest phase, once all have come.
	Parts [][]byte
	// Aborted is set if a rank has left or frozen.
	Aborted bool

	connected bool
}

// Recover asks for a place in the next epoch, for a rank that has had one. Ranks that are
// running are waited for until the timeout.
func (n *Node) Recover(now, timeout time.Duration, o Options, nodes []int) *Candidate {
	o.Ranks = slices.Compact(slices.Sorted(slices.Values(o.Ranks)))
	n.resigned = n.resigned || n.masked(n.rank)
	return n.begin(now, &Candidate{options: o, nodes: nodes, deadline: now + timeout})
}

// Join is Recover for a new process, which knows the group only by some of its ranks.
func (n *Node) Join(now, timeout time.Duration, contacts []Contact) *Candidate {
	return n.begin(now, &Candidate{invited: contacts, deadline: now + timeout})
}

func (n *Node) begin(now time.Duration, c *Candidate) *Candidate {
	n.candidate.Close()
	n.now, n.candidate, c.node, c.exhaustedSince = now, c, n, Never
	c.search(Contact{}, 0)
	n.Tick(now)
	return c
}

// SendPart sends this rank's message in a phase. It must not be nil.
func (c *Candidate) SendPart(part []byte) {
	if c.Attempt.Parts = nil; c.conn != nil {
		c.conn.Send(&Message{Kind: KindPhase, Parts: [][]byte{part}})
	}
}

// Connected says that the last phase is over.
func (c *Candidate) Connected() { c.Attempt.connected = true }

// Retry gives the attempt up, and asks again unless it is too late for that.
func (c *Candidate) Retry(now time.Duration) {
	c.node.now, c.Attempt = now, nil
	c.restart(ErrUnfinished)
	c.node.Tick(now)
}

// Close ends the candidate, whether or not it has got its place. It accepts nil.
func (c *Candidate) Close() {
	if c != nil && c.node.candidate == c {
		c.hangUp()
		c.node.candidate = nil
	}
}

// requesting reports whether the rank has a request under way. Its vote then belongs to
// the side that it is asking, so it must not resign.
func (c *Candidate) requesting() bool {
	return c != nil && (c.Attempt == nil || !c.Attempt.connected)
}

func (c *Candidate) hangUp() {
	c.node.close(c.conn)
	c.conn = nil
}

func (c *Candidate) fail(err error) {
	c.hangUp()
	c.Err = err
	c.Close()
}

// search starts over with the lowest rank, or with the one to which it was redirected.
// Ranks that have just been silent come last.
func (c *Candidate) search(redirect Contact, pause time.Duration) {
	n := c.node
	c.hangUp()
	if c.queue = slices.Clone(c.invited); c.invited == nil {
		c.queue = n.view.Contacts()
	}
	for _, contact := range slices.Clone(c.queue) {
		if n.suspected(contact.Rank) {
			c.queue = append(slices.DeleteFunc(c.queue, func(other Contact) bool { return other == contact }), contact)
		}
	}
	if redirect != (Contact{}) {
		c.queue = slices.Insert(c.queue, 0, redirect)
	}
	if redirect != c.redirect {
		c.redirect, c.redirected = redirect, n.now
	}
	c.next = n.now + pause
}

func (c *Candidate) late() bool { return c.node.now > c.deadline+spareTime }

func (c *Candidate) restart(cause error) {
	if c.late() {
		c.fail(cause)
	} else {
		c.search(Contact{}, retryPause)
	}
}

func (c *Candidate) advance() {
	n := c.node
	watching := c.conn != nil || c.Attempt != nil && !c.Attempt.Aborted
	if watching && n.due(c.expiry) {
		if c.answered || c.patient {
			n.suspect(c.peer.Rank)
		}
		c.lose(errors.New("it is silent"))
	}
	if c.conn == nil && c.Attempt == nil && c.Err == nil && n.due(c.next) {
		c.request()
	}
	if c.conn != nil && n.heartbeatDue(&c.nextHeartbeat) && c.answered {
		c.conn.Send(heartbeat)
	}
}

// request sends this rank's request to the next rank of the queue.
func (c *Candidate) request() {
	n := c.node
	r := &Request{Rank: n.rank, Options: c.options, Wait: c.deadline - n.now}
	if c.invited == nil {
		r.Address, r.View, r.Nodes, r.Resigned = n.view.Addresses[n.rank], n.view, c.nodes, n.resigned
	}
	m := &Message{Kind: KindRequest, Request: r}
	for rank := range n.suspects {
		if n.suspected(rank) {
			m.Ranks = append(m.Ranks, rank)
		}
	}
	// A coordinator that finds a lower rank running after all sends this one back there.
	c.peer, c.queue, c.answered, c.expiry = c.queue[0], c.queue[1:], false, n.now+shortWait
	if c.patient = c.peer == c.redirect || c.peer.Address == r.Address || r.isNew(); c.patient {
		c.expiry = n.now + Silence
	}
	c.conn, c.nextHeartbeat = n.open(c.peer, c, m), n.now+heartbeatInterval
	n.due(c.expiry)
}

// lose gives the peer up.
func (c *Candidate) lose(cause error) {
	switch c.hangUp(); {
	case c.Attempt != nil:
		c.Attempt.Aborted = true
	case c.answered:
		c.restart(fmt.Errorf("%w: %w", ErrUnfinished, cause))
	case len(c.queue) > 0:
	case c.invited != nil:
		c.fail(fmt.Errorf("no rank of the group answers (%w): check that its ranks are running and can be reached, and that SHUNTER_SECRET is theirs", cause))
	default:
		c.restart(fmt.Errorf("no rank of the group answers (%w): %w", cause, ErrUnfinished))
	}
}

func (c *Candidate) end(how Ending, err error) {
	n := c.node
	switch c.conn = nil; {
	case c.Attempt != nil && c.Attempt.connected:
		// The coordinator may have finished and closed the group. Nobody watches the other
		// ranks now, so the set-up has until the expiry.
	case how != Exhausted:
		c.lose(err)
	case n.now-c.exhaustedSince >= Silence:
		c.fail(err)
	default:
		c.exhaustedSince = min(c.exhaustedSince, n.now)
		c.search(c.redirect, heartbeatInterval)
	}
}

func (c *Candidate) receive(m *Message) {
	n, a := c.node, c.Attempt
	c.answered, c.expiry, c.exhaustedSince = true, n.now+Silence, Never
	switch {
	case m.Kind == KindHeartbeat:
	case a != nil && m.Kind == KindPhase && len(m.Parts) == n.size:
		a.Parts = m.Parts
	case a != nil:
		n.suspect(m.Ranks...)
		c.lose(nil)
	case m.Kind == KindAdmission && m.View.fits(n.size) && m.View.Has(n.rank) && len(m.Nodes) == n.size:
		c.Attempt = &Attempt{Coordinator: c.peer, View: *m.View, Nodes: m.Nodes}
	case m.Kind == KindRefusal && m.Refusal != nil:
		c.fail(m.Refusal)
	case m.Kind != KindRedirect || m.Contact == nil || !within(n.size, m.Contact.Rank):
		c.fail(fmt.Errorf("rank %d sent an unexpected message of kind %d; check that all ranks run the same version", c.peer.Rank, m.Kind))
	case c.late() || *m.Contact == c.redirect && n.now-c.redirected > redirectTime:
		c.fail(fmt.Errorf("%w: it cannot reach rank %d (%s), as other ranks can; mend the network and recover again", ErrNoQuorum, m.Contact.Rank, m.Contact.Address))
	case *m.Contact == c.redirect:
		c.search(c.redirect, retryPause)
	default:
		c.search(*m.Contact, 0)
	}
}
