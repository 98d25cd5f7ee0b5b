package simulation

import (
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/membership"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// peer is a process in a history of recoveries. Its node and its ledger are the real ones.
// This file has what its host does for it: its clock, its timers and its connections.
type peer struct {
	*job
	rank    int
	address string
	node    *membership.Node
	// alarm is the time of the node's next tick, on the peer's clock.
	alarm   time.Duration
	sockets []*socket
	// arrivals has, for each peer, when the latest message from there arrives.
	arrivals map[*peer]time.Duration

	dead bool
	// side is that of a partition.
	side int
	// stops counts the reasons for which it is not running, as it has not since stoppedAt.
	// skipped is the time that its clock has left out, and backlog what waits for it.
	stops              int
	stoppedAt, skipped time.Duration
	backlog            []func()

	// The peer's program runs as a coroutine, which resumes once until reports true.
	resume func() (struct{}, bool)
	quit   func()
	yield  func(struct{}) bool
	until  func() bool
	program
}

func (j *job) newPeer(rank int) *peer {
	p := &peer{job: j, rank: rank, address: fmt.Sprint("port ", len(j.everyone)), alarm: membership.Never, arrivals: map[*peer]time.Duration{}}
	p.node = membership.NewNode(rank, len(j.peers), p.dial)
	j.peers[rank], j.everyone = p, append(j.everyone, p)
	return p
}

// ended unwinds a program whose history is over.
type ended struct{}

// start runs a program in place of the peer's last.
func (p *peer) start(program func()) {
	if p.quit != nil {
		p.quit()
	}
	p.until = func() bool { return true }
	p.resume, p.quit = iter.Pull(func(yield func(struct{}) bool) {
		defer func() {
			if cause := recover(); cause != nil && cause != (ended{}) {
				panic(cause)
			}
		}()
		p.yield = yield
		program()
		p.until = nil
	})
	p.after(p.upTo(time.Millisecond), func() { p.do(func() {}) })
}

// wait suspends the program until something is true. A fault can happen meanwhile.
func (p *peer) wait(until func() bool) {
	if p.until = until; !p.yield(struct{}{}) {
		panic(ended{})
	}
}

// waitUntil is wait with a deadline on the peer's clock, and reports whether that was kept.
func (p *peer) waitUntil(deadline time.Duration, until func() bool) bool {
	p.at(deadline, func() {})
	p.wait(func() bool { return until() || p.clock() >= deadline })
	return until()
}

func (p *peer) clock() time.Duration { return p.now - p.skipped }

// do has the peer handle an event, once it runs.
func (p *peer) do(event func()) {
	switch {
	case p.dead:
		return
	case p.stops > 0:
		p.backlog = append(p.backlog, event)
		return
	}
	event()
	for p.until != nil && p.stops == 0 && !p.dead && p.until() {
		p.resume()
	}
	if wake := p.node.Wake(); wake < p.alarm {
		p.alarm = wake
		p.at(wake, func() {
			if p.alarm == wake {
				p.alarm = membership.Never
				p.node.Tick(p.clock())
			}
		})
	}
}

// at has the peer handle an event at a time on its own clock.
func (p *peer) at(t time.Duration, event func()) {
	p.after(max(t-p.clock(), 0), func() {
		p.do(func() {
			if p.clock() < t {
				p.at(t, event)
			} else {
				event()
			}
		})
	})
}

func (p *peer) stop() {
	if p.stops++; p.stops == 1 {
		p.stoppedAt = p.now
	}
}

func (p *peer) proceed() {
	if p.stops--; p.stops > 0 {
		return
	}
	p.skipped += max(p.now-p.stoppedAt-clock.MaxStep, 0)
	backlog := p.backlog
	p.backlog = nil
	for _, event := range append(backlog, func() {}) {
		p.do(event)
	}
}

// kill ends the process. Its host hangs up on all connections.
func (p *peer) kill() {
	p.dead = true
	for _, s := range p.sockets {
		s.Close()
	}
	if e := p.epoch; e != nil && !e.left {
		e.flood(news{from: p.rank, kind: died})
	}
}

// transmit has something reach the host of another peer, after all that was sent there
// before. What a partition holds up arrives when that has healed.
func (p *peer) transmit(to *peer, arrive func()) {
	at := max(p.now+p.delay(p.tempo), to.arrivals[p])
	to.arrivals[p] = at
	p.after(at-p.now, func() {
		if p.side != to.side {
			p.held = append(p.held, arrive)
		} else {
			arrive()
		}
	})
}

// socket is one end of a connection to a peer's port.
type socket struct {
	owner *peer
	// other is nil until the handshake is over, and unsent has the messages until then.
	other  *socket
	unsent []*membership.Message
	closed bool
}

var errHungUp = errors.New("the peer has hung up")

func (p *peer) newSocket() *socket {
	s := &socket{owner: p}
	p.sockets = append(slices.DeleteFunc(p.sockets, func(s *socket) bool { return s.closed }), s)
	return s
}

func (p *peer) dial(to membership.Contact) membership.Conn {
	ours, other := p.newSocket(), p.everyone[slices.IndexFunc(p.everyone, func(q *peer) bool { return q.address == to.Address })]
	p.transmit(other, func() {
		// The host takes the connection, but only a running process answers the handshake.
		theirs := other.newSocket()
		if theirs.other = ours; other.dead {
			theirs.Close()
		}
		other.do(func() { other.transmit(p, func() { p.do(func() { ours.connect(theirs) }) }) })
	})
	return ours
}

func (s *socket) connect(other *socket) {
	if s.other = other; s.closed {
		other.closed = true
		return
	}
	s.owner.node.Receive(s.owner.clock(), s, &membership.Message{Kind: membership.KindHeartbeat})
	for _, m := range s.unsent {
		s.Send(m)
	}
}

func (s *socket) Send(m *membership.Message) {
	s.owner.resignations = s.owner.resignations || m.Resigned
	if s.other == nil {
		s.unsent = append(s.unsent, m)
	} else if !s.closed {
		s.deliver(func(to *socket) { to.owner.node.Receive(to.owner.clock(), to, m) })
	}
}

func (s *socket) Close() {
	if !s.closed && s.other != nil {
		s.deliver(func(to *socket) {
			to.closed = true
			to.owner.node.End(to.owner.clock(), to, membership.Rejected, errHungUp)
		})
	}
	s.closed = true
}

func (s *socket) deliver(event func(to *socket)) {
	to := s.other
	s.owner.transmit(to.owner, func() {
		to.owner.do(func() {
			if !to.closed {
				event(to)
			}
		})
	})
}
