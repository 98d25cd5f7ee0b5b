package cluster

import "github.com/shunter-ep/shunter/internal/control/frame"

// An entryKey names one gossip entry: an answer, a notice, a suspicion, an eviction, a
// readiness or an offer. An entry is replaced only by one with a higher number, so entries
// may arrive twice or out of order.
type entryKey struct {
	kind frame.Kind
	// index is the topic of a notice, what offerKey says, or else a rank.
	index int
}

// store records an entry, and reports whether it is new.
func (g *gossip) store(f frame.Frame) bool {
	k := entryKey{f.Kind, f.Rank}
	switch f.Kind {
	case frame.Notice:
		k.index = int(f.Body[0])
	case frame.Offer:
		k = offerKey(f.Rank, f.Number>>1)
	default:
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if f.Number <= g.entries[k].Number {
		return false
	}
	g.entries[k] = f
	if f.Kind == frame.Offer {
		g.wakeCommits()
	} else if f.Kind != frame.Answer {
		g.notifyChange()
	} else if poll := f.Number >> revisionBits; poll > g.poll {
		g.poll = poll
		g.notifyChange()
	}
	return true
}

func (g *gossip) notifyChange() {
	close(g.changed)
	g.changed = make(chan struct{})
}

func (g *gossip) latestPoll() (uint64, <-chan struct{}) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.poll, g.changed
}

func (g *gossip) entry(k entryKey) frame.Frame {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.entries[k]
}

// appendEntries encodes every entry. Notices come first, since they may say that a status
// poll is over.
func (g *gossip) appendEntries(encoded []byte) []byte {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, kind := range []frame.Kind{frame.Notice, frame.Offer, frame.Evict, frame.Readiness, frame.Suspicion, frame.Answer} {
		for k, f := range g.entries {
			if k.kind == kind {
				encoded = f.AppendTo(encoded)
			}
		}
	}
	return encoded
}

func (g *gossip) peer(rank int) Peer {
	g.mu.Lock()
	defer g.mu.Unlock()
	answer := g.entries[entryKey{frame.Answer, rank}]
	a := Peer{Poll: answer.Number >> revisionBits, Answer: answer.Body}
	switch state := g.statuses[rank].state; {
	case state == lost:
		a.Presence = Lost
	case state == dead:
		a.Presence = Dead
	case state == closed:
		a.Presence = Closed
	case saysSilent(g.entries[entryKey{frame.Suspicion, rank}].Number):
		a.Presence = Silent
	}
	return a
}

// flood records an entry and, if it is new, sends it over every link but from.
func (m *mesh) flood(from *link, f frame.Frame) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if f.Kind == frame.Suspicion && f.Rank == m.rank && saysSilent(f.Number) {
		// A rank that hears of its own silence is running again, and says so.
		from, f.Number = nil, f.Number+1
	}
	if !m.gossip.store(f) {
		return false
	}
	encoded := f.AppendTo(nil)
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
