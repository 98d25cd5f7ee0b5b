package simulation

import (
	"errors"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/membership"
)

// program is the state of what a peer does: commits, and a recovery whenever one fails.
// It drives the node and the ledger as packages cluster and engine do.
type program struct {
	epoch  *epoch
	ledger membership.Ledger
	// applied has the changes that it has applied, and returned those of them whose call returned.
	applied, returned []membership.ID
	// idle is set while it has nothing to do, and refusal once a recovery has failed.
	idle    bool
	refusal error
	// omitted is set once some side has been admitted without it.
	omitted bool
}

// epoch is one peer's part in an epoch: its links to the others, and what it has heard.
type epoch struct {
	*peer
	view membership.View
	// members has every rank's part, or nil for those that are lost.
	members     []*epoch
	heard       []news
	left, ready bool
	gathers     uint64
}

// news is what floods an epoch.
type news struct {
	from   int
	kind   newsKind
	number uint64
	record *membership.Record
	refuse bool
}

type newsKind byte

const (
	offered newsKind = iota
	readied
	gathered
	failed
	departed
	died
)

// flood passes news on to all, unless it is known. A death loses what is still unsent.
func (e *epoch) flood(n news) {
	if e.left || slices.Contains(e.heard, n) {
		return
	}
	e.heard = append(e.heard, n)
	for _, to := range e.members {
		if to != nil && to != e && to.rank != n.from {
			e.transmit(to.peer, func() {
				if !e.dead || n.kind == died || e.oneIn(2) {
					to.do(func() { to.flood(n) })
				}
			})
		}
	}
}

func (e *epoch) has(kinds ...newsKind) bool {
	return slices.ContainsFunc(e.heard, func(n news) bool { return slices.Contains(kinds, n.kind) })
}

func (e *epoch) intact() bool {
	return !slices.ContainsFunc(e.members, func(m *epoch) bool { return m != nil && m.dead })
}

func (e *epoch) leave() {
	if e != nil {
		e.flood(news{from: e.rank, kind: departed})
		e.left = true
	}
}

func (e *epoch) participants(number uint64) []membership.Participant {
	all := make([]membership.Participant, len(e.members))
	for _, n := range e.heard {
		switch p := &all[n.from]; {
		case n.kind >= departed:
			p.Gone, p.Dead = true, p.Dead || n.kind == died
		case n.kind <= readied && n.number == number:
			if p.Offer, p.Ready = []byte("a table"), p.Ready || n.kind == readied; n.refuse {
				p.Offer = []byte("a refusal")
			}
		}
	}
	return all
}

// commit reports whether the group is still sound afterwards.
func (p *peer) commit() bool {
	e := p.epoch
	if e.has(failed) {
		return false
	}
	mine := news{from: p.rank, kind: offered, refuse: p.oneIn(40)}
	c := p.ledger.Prepare(p.clock(), timeout, &e.view, !mine.refuse)
	mine.number, p.changes[c.ID] = c.ID.Number, e.members
	e.flood(mine)
	p.reach("prepared")
	for wake := time.Duration(0); ; {
		heard := len(e.heard)
		outcome := c.Step(p.clock(), e.participants(c.ID.Number), e.has(failed))
		if c.Ready && mine.kind != readied {
			mine.kind = readied
			e.flood(mine)
			p.reach("ready")
		}
		switch outcome {
		case membership.Apply:
			p.applied, p.returned = append(p.applied, c.ID), append(p.returned, c.ID)
			p.reach("applied")
			return true
		case membership.Drop:
			p.seen["refused changes"]++
			return true
		case membership.InDoubt:
			p.reach("in doubt")
			return false
		case membership.Pending:
		}
		if c.Culprits != nil && !e.has(failed) {
			p.checkCulprits(e, c.Culprits)
			e.flood(news{from: p.rank, kind: failed})
		}
		if c.Wake != wake {
			wake = c.Wake
			p.at(wake, func() {})
		}
		p.wait(func() bool { return len(e.heard) > heard || p.clock() >= wake })
	}
}

// train makes two commits in each epoch, and then idles until a round would fail.
func (p *peer) train() {
	for p.refusal == nil {
		// The first recovery needs no reason, so that faults can hit it when all is well.
		e, sound := p.epoch, p.commit()
		if sound && p.commit() && e.view.Epoch > 0 {
			p.idle = true
			p.wait(func() bool { return e.has(failed, departed, died) })
			p.idle = false
		}
		p.recover(membership.Options{})
	}
	p.idle = true
}

func (p *peer) recover(o membership.Options) {
	p.disturbed = p.now
	start := p.now
	for done := false; !done; {
		p.epoch.leave()
		done = p.join(p.node.Recover(p.clock(), timeout, o, make([]int, len(p.peers))))
	}
	p.checkDuration(start)
}

// join reports whether the peer has been refused, or has set the next epoch up.
func (p *peer) join(c *membership.Candidate) bool {
	defer c.Close()
	for {
		p.reach("requested")
		if p.wait(func() bool { return c.Attempt != nil || c.Err != nil }); c.Err != nil {
			p.note(p.rank, "is refused: "+c.Err.Error())
			p.refusal, p.refusals = c.Err, true
			return true
		}
		if p.connect(c) {
			c.Connected()
			return p.setUp(c.Attempt)
		}
		p.epoch.leave()
		p.seen["aborted attempts"]++
		c.Retry(p.clock())
	}
}

// connect makes the three steps of package cluster, and installs the view before the last.
func (p *peer) connect(c *membership.Candidate) bool {
	a := c.Attempt
	p.note(p.rank, "is admitted to epoch %d by rank %d", int64(a.View.Epoch), int64(a.Coordinator.Rank))
	for _, rank := range a.View.Lost {
		p.peers[rank].omitted = true
	}
	p.reach("admitted")
	e := &epoch{peer: p, view: a.View, members: make([]*epoch, len(p.peers))}
	id := len(p.epochs)
	p.epochs = append(p.epochs, e)
	for step, name := range []string{"introduced", "listening", "connected"} {
		c.SendPart([]byte{byte(id), byte(id >> 8)})
		if p.wait(func() bool { return a.Parts != nil || a.Aborted }); a.Parts == nil {
			return false
		}
		if step == 1 {
			e.view.Addresses = slices.Clone(e.view.Addresses)
			for rank, part := range a.Parts {
				if part != nil {
					e.members[rank] = p.epochs[int(part[0])|int(part[1])<<8]
					e.view.Addresses[rank] = e.members[rank].address
				}
			}
			p.install(e)
		}
		p.reach(name)
	}
	return true
}

func (p *peer) install(e *epoch) {
	p.epoch = e
	p.node.Install(e.view, func(int) bool { return false })
}

var errSetUp = errors.New("a rank has gone, or is late")

// setUp reports whether the ranks have settled their changes and all got to the end.
func (p *peer) setUp(a *membership.Attempt) bool {
	e := p.epoch
	gather := func(mine membership.Record) ([]membership.Record, error) {
		e.gathers++
		e.flood(news{from: p.rank, kind: gathered, number: e.gathers, record: &mine})
		p.reach([]string{"gathering", "accepted", "settled"}[e.gathers-1])
		var all []membership.Record
		complete := func() bool {
			all = make([]membership.Record, len(e.members))
			missing := len(all) - len(e.view.Lost)
			for _, n := range e.heard {
				if n.kind == gathered && n.number == e.gathers {
					all[n.from] = *n.record
					missing--
				}
			}
			return missing == 0
		}
		if p.waitUntil(p.clock()+timeout, func() bool { return a.Aborted || e.has(departed, died) || complete() }); a.Aborted || !complete() {
			return nil, errSetUp
		}
		return all, nil
	}
	settled, err := p.ledger.Settle(e.view.Epoch, p.rank, gather)
	if settled.Apply {
		p.note(p.rank, "applies change %d of epoch %d", int64(settled.Ended.Number), int64(settled.Ended.Epoch))
		p.applied = append(p.applied, settled.Ended)
		p.seen["changes applied by a recovery"]++
	} else if settled.Ended != (membership.ID{}) {
		p.seen["changes dropped by a recovery"]++
	}
	if err == nil {
		_, err = gather(membership.Record{})
	}
	if err != nil {
		p.seen["aborted set-ups"]++
		return false
	}
	e.ready, p.refusal = true, nil
	p.checkEpoch(e)
	p.reach("recovered")
	return true
}
