package membership

import (
	"slices"
	"time"
)

// A prober keeps asking the ranks of one epoch whether they are running.
type prober struct {
	node *Node
	// newest is the latest view of which a rank has told.
	view, newest View
	probes       []probe
	// exhausted is why this process has been unable to connect for Silence, if it has.
	exhausted error
}

// A probe asks one rank. A question lasts until it has an answer or its time is up, and
// may take several tries.
type probe struct {
	*prober
	rank  int
	state peerState

	conn        Conn
	asking      bool
	began, next time.Duration
	tries       int
	// resigning is set if the latest try has asked the rank to resign.
	resigning bool
	// shortage is why the latest try could not be made, if the fault was this process's.
	shortage error
}

func newProber(n *Node, v View) *prober {
	p := &prober{node: n, view: v, newest: v, probes: make([]probe, n.size)}
	for rank := range p.probes {
		p.probes[rank] = probe{prober: p, rank: rank}
	}
	return p
}

func (p *prober) stop() {
	for rank := range p.probes {
		p.probes[rank].forget()
	}
}

// forget ends the question in progress, and drops what is known.
func (p *probe) forget() {
	if p.asking || p.state != unknown {
		p.node.close(p.conn)
		*p = probe{prober: p.prober, rank: p.rank}
	}
}

// expire ends a question whose time is up.
func (p *probe) expire() {
	limit := Silence
	if p.node.suspected(p.rank) && p.shortage == nil {
		limit = shortWait
	}
	switch {
	case !p.asking || !p.node.due(p.began+limit):
	case p.shortage != nil:
		p.exhausted = p.shortage
		p.conclude(p.state)
	default:
		p.conclude(silent)
	}
}

// ask makes a try if one is due. With a side, it asks the rank to resign.
func (p *probe) ask(side []int) {
	n := p.node
	if p.state == ended || p.conn != nil || !n.due(p.next) {
		return
	}
	if !p.asking {
		p.asking, p.began, p.tries = true, n.now, 0
		n.due(n.now + shortWait)
	}
	p.resigning = side != nil
	p.conn = n.open(Contact{p.rank, p.view.Addresses[p.rank]}, p, &Message{Kind: KindProbe, Epoch: p.view.Epoch, Ranks: side})
}

func (p *probe) conclude(s peerState) {
	p.node.close(p.conn)
	p.state, p.conn, p.asking, p.shortage, p.next = s, nil, false, nil, p.node.now+heartbeatInterval
}

func (p *probe) concludeRunning() {
	if p.resigning {
		p.conclude(unwilling)
	} else {
		p.conclude(running)
	}
}

func (p *probe) receive(m *Message) {
	if p.shortage = nil; m.Kind != KindStatus {
		return
	}
	if m.View.fits(p.node.size) && m.View.Epoch > p.newest.Epoch {
		p.newest = *m.View
	}
	if p.node.suspects != nil {
		p.node.suspects[p.rank] = 0
	}
	if m.Resigned {
		p.conclude(resigned)
	} else {
		p.concludeRunning()
	}
}

func (p *probe) end(how Ending, err error) {
	p.conn, p.shortage = nil, nil
	switch {
	case how == PeerExhausted:
		p.concludeRunning()
		return
	// One hang-up proves nothing, since the peer may have timed out while this process was
	// paused. A second one shows that the peer has ended.
	case how == Rejected && p.tries > 0:
		p.conclude(ended)
		return
	case how == Exhausted:
		p.shortage = err
	}
	p.next = p.node.now + time.Duration(min(p.tries, 10))*retryPause
	p.tries++
}

// A Poll finds out whether a side may go on within the present epoch.
//
// Ranks that are lost, masked or out of reach count against the side until a probe shows
// otherwise, and are probed only if that would decide. No answer is kept for later, since
// any side that admits a rank gives it its vote back.
type Poll struct {
	*prober
	side  []int
	votes []Vote
	// open has the ranks whose answers are awaited.
	open []int
}

// Poll begins a Poll for the ranks in side. The ranks in void have closed the group, or
// are in touch with the side and so will learn that they are masked. Those in unreached
// may have died.
func (n *Node) Poll(now time.Duration, side, void, unreached []int) *Poll {
	p := &Poll{prober: newProber(n, n.view), side: side, votes: make([]Vote, n.size)}
	atBest := make([]Vote, n.size)
	for rank := range p.votes {
		s := unknown
		if slices.Contains(side, rank) {
			s = onThisSide
		} else if slices.Contains(void, rank) {
			s = resigned
		}
		p.votes[rank] = n.view.vote(rank, s)
		outside := !n.view.Has(rank) || n.masked(rank) || slices.Contains(unreached, rank)
		if atBest[rank] = p.votes[rank]; atBest[rank] == Against && outside {
			atBest[rank], p.open = Void, append(p.open, rank)
		}
	}
	if Quorum(p.votes) || !Quorum(atBest) {
		p.open = nil
	}
	n.polls = append(n.polls, p)
	n.Tick(now)
	return p
}

func (p *Poll) advance() {
	p.open = slices.DeleteFunc(p.open, func(rank int) bool {
		probe := &p.probes[rank]
		if probe.expire(); probe.state != unknown {
			p.votes[rank] = p.view.vote(rank, probe.state)
			return true
		}
		// A rank of the epoch that has not heard that it is masked may be voting with
		// another side, so only lost ranks are asked to resign.
		if p.view.Has(rank) {
			probe.ask(nil)
		} else {
			probe.ask(p.side)
		}
		return false
	})
}

// Result reports whether the side may go on, and whether that is final.
func (p *Poll) Result() (quorum, final bool) {
	quorum = Quorum(p.votes)
	return quorum, quorum || len(p.open) == 0
}

// Close ends the poll.
func (p *Poll) Close() {
	p.stop()
	p.node.polls = slices.DeleteFunc(p.node.polls, func(other *Poll) bool { return other == p })
}
