package membership

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// PhaseTime is how long a rank that is running may take over one phase of connecting.
const PhaseTime = 20 * time.Second

// A coordinator serves the requests that come to this rank.
type coordinator struct {
	node *Node
	// queue has the requests that await a decision. There is a prober while there are any.
	queue  []*client
	prober *prober
	// sessions are the attempts that it has admitted ranks to.
	sessions      []*session
	nextHeartbeat time.Duration
}

// A client is the connection of a request.
type client struct {
	Request
	node            *Node
	conn            Conn
	deadline, heard time.Duration
	closed          bool
	// part is its message in the phase in progress, or nil.
	part []byte
}

func (c *client) receive(m *Message) {
	switch c.heard = c.node.now; {
	case m.Kind == KindHeartbeat:
	// A rank sends a part only once it has the answer to its previous one.
	case m.Kind == KindPhase && len(m.Parts) == 1 && m.Parts[0] != nil && c.part == nil:
		c.part = m.Parts[0]
	default:
		c.dismiss(nil)
	}
}

func (c *client) end(Ending, error) { c.closed = true }

// dismiss ends the connection, after a last message if there is one.
func (c *client) dismiss(last *Message) {
	if !c.closed && last != nil {
		c.conn.Send(last)
	}
	c.node.close(c.conn)
	c.closed = true
}

// silent reports whether the rank is connected, and has said nothing for too long.
func (c *client) silent() bool { return !c.closed && c.node.due(c.heard+Silence) }

func (co *coordinator) enqueue(conn Conn, r Request) {
	n := co.node
	c := &client{Request: r, node: n, conn: conn, deadline: n.now + r.Wait, heard: n.now}
	n.handlers[conn], co.queue = c, append(co.queue, c)
}

func (co *coordinator) advance() {
	for _, c := range co.queue {
		if c.silent() {
			co.node.suspect(c.Rank)
			c.dismiss(nil)
		}
	}
	for co.decide() {
	}
	co.sessions = slices.DeleteFunc(co.sessions, func(s *session) bool { return !s.advance() })
	if len(co.queue)+len(co.sessions) > 0 && co.node.heartbeatDue(&co.nextHeartbeat) {
		sendAll(co.queue, heartbeat)
		for _, s := range co.sessions {
			sendAll(s.clients, heartbeat)
		}
	}
}

func sendAll(clients []*client, m *Message) {
	for _, c := range clients {
		if !c.closed {
			c.conn.Send(m)
		}
	}
}

// decide acts on what is known, and reports whether that has dealt with any request.
func (co *coordinator) decide() bool {
	if co.queue = slices.DeleteFunc(co.queue, func(c *client) bool { return c.closed }); len(co.queue) == 0 {
		if co.prober != nil {
			co.prober.stop()
			co.prober = nil
		}
		return false
	}
	k, probes := co.knowledge()
	d := k.decide()
	if err := co.prober.exhausted; err != nil {
		d = decision{refused: map[*Request]error{}}
		refuseAll(d.refused, k.requests, fmt.Errorf("%s cannot ask who is running: %w", k.view.Hosts.One(k.coordinator), err))
	}
	if co.carryOut(&k, &d) {
		return true
	}
	for _, p := range probes {
		if slices.Contains(d.resign, p.rank) {
			p.ask(d.side)
		} else {
			p.ask(nil)
		}
	}
	return false
}

// knowledge returns what the coordinator knows now. It also returns the probes of the
// ranks that have a vote and have sent no request.
func (co *coordinator) knowledge() (k knowledge, probes []*probe) {
	n := co.node
	k = knowledge{coordinator: n.rank, view: n.view, states: make([]peerState, n.size)}
	if co.prober != nil {
		k.view = co.prober.newest
	}
	for _, c := range co.queue {
		if c.overdue = n.due(c.deadline); c.View.Epoch > k.view.Epoch {
			k.view = c.View
		}
		k.requests = append(k.requests, &c.Request)
	}
	if co.prober != nil && k.view.Epoch > co.prober.view.Epoch {
		co.prober.stop()
		co.prober = nil
	}
	if co.prober == nil {
		co.prober = newProber(n, k.view)
	}
	here := make([]bool, n.size)
	for _, r := range k.requests {
		here[r.Rank] = here[r.Rank] || r.Address == k.view.Addresses[r.Rank]
	}
	for rank := range here {
		if p := &co.prober.probes[rank]; here[rank] {
			p.forget()
		} else if !slices.Contains(k.view.Void, rank) {
			p.expire()
			k.states[rank], probes = p.state, append(probes, p)
		}
	}
	return k, probes
}

// carryOut reports whether it has dealt with any request.
func (co *coordinator) carryOut(k *knowledge, d *decision) bool {
	before, s := len(co.queue), &session{node: co.node}
	co.queue = slices.DeleteFunc(co.queue, func(c *client) bool {
		switch reason := d.refused[&c.Request]; {
		case d.redirects:
			c.dismiss(&Message{Kind: KindRedirect, Contact: &Contact{d.better, k.view.Addresses[d.better]}})
		case reason != nil:
			c.dismiss(&Message{Kind: KindRefusal, Refusal: &Refusal{reason.Error(), errors.Is(reason, ErrExcluded), errors.Is(reason, ErrNoQuorum)}})
		case slices.Contains(d.admitted, &c.Request):
			s.clients = append(s.clients, c)
		default:
			return false
		}
		return true
	})
	if len(s.clients) > 0 {
		d.next.Addresses, d.next.Hosts = k.view.Addresses, k.view.Hosts
		nodes := d.admitted[slices.IndexFunc(d.admitted, func(r *Request) bool { return !r.isNew() })].Nodes
		sendAll(s.clients, &Message{Kind: KindAdmission, View: &d.next, Nodes: nodes})
		co.sessions = append(co.sessions, s)
	}
	return len(co.queue) < before
}

// A Refusal is the error of a rank that a coordinator has turned away.
type Refusal struct {
	Reason             string
	Excluded, NoQuorum bool
}

// Error returns the reason.
func (r *Refusal) Error() string { return r.Reason }

// Is matches ErrExcluded or ErrNoQuorum, if that is the reason.
func (r *Refusal) Is(target error) bool {
	return r.Excluded && target == ErrExcluded || r.NoQuorum && target == ErrNoQuorum
}

// A session is the coordinator's side of an attempt. It forwards the messages by which the
// admitted ranks connect, and then watches the ranks until they have set the epoch up.
type session struct {
	node    *Node
	clients []*client
	// deadline ends the phase in progress. It is 0 until a rank has sent its part.
	deadline time.Duration
}

// advance reports whether the session goes on.
func (s *session) advance() bool {
	var frozen []int
	var parts, open int
	abandoned := false
	for _, c := range s.clients {
		if c.silent() {
			frozen = append(frozen, c.Rank)
		}
		if c.part != nil {
			parts++
		}
		if !c.closed {
			open++
		}
		abandoned = abandoned || c.closed && c.part == nil
	}
	if parts > 0 && s.deadline == 0 {
		s.deadline = s.node.now + PhaseTime
	}
	switch {
	case parts == len(s.clients):
		all := make([][]byte, s.node.size)
		for _, c := range s.clients {
			all[c.Rank], c.part = c.part, nil
		}
		s.deadline = 0
		sendAll(s.clients, &Message{Kind: KindPhase, Parts: all})
	// Between phases, a rank that hangs up may have finished. If it has not, the others learn
	// that from their own connections to it.
	case len(frozen) > 0, parts > 0 && (abandoned || s.node.due(s.deadline)):
		s.node.suspect(frozen...)
		abort := &Message{Kind: KindAbort, Ranks: frozen}
		for _, c := range s.clients {
			c.dismiss(abort)
		}
		return false
	}
	return open > 0
}
