package cluster

import (
	"sync"

	"github.com/shunter-ep/shunter/internal/control/frame"
)

// gossip is what a rank knows of its group: each rank's status, the gossip entries, and
// the messages of the collective calls in progress. It does no I/O. The members that Local
// makes share one. A member that Join makes has its own, which its mesh keeps up to date.
type gossip struct {
	readers int // The number of members that use this gossip state.
	ranks   int // The number of ranks that are not lost.

	mu          sync.Mutex
	statuses    []status
	departures  []status      // It only grows, in the order in which ranks went.
	departed    chan struct{} // It is closed and replaced when departures grows.
	collectives map[uint64]*collective
	oldest      uint64 // Every reader has left the collectives before this one.
	entries     map[entryKey]frame.Frame
	poll        uint64        // The number of the latest status poll.
	changed     chan struct{} // It is closed and replaced as Member.LatestPoll says.
	offered     chan struct{} // It is closed as Member.Participants says, and nil if nobody has asked.
}

// A collective gathers one message, called a part, from every rank that is not lost. All
// ranks number their collectives alike, from 0.
type collective struct {
	parts    [][]byte // An entry is nil until it arrives, and never changes after.
	arrived  int
	left     int
	complete chan struct{}
}

func newGossipState(size, readers int, without []int) *gossip {
	g := &gossip{readers: readers, ranks: size - len(without), statuses: make([]status, size), departed: make(chan struct{}), collectives: map[uint64]*collective{}}
	g.entries, g.changed = map[entryKey]frame.Frame{}, make(chan struct{})
	for rank := range g.statuses {
		g.statuses[rank].rank = rank
	}
	for _, rank := range without {
		g.statuses[rank].state = lost
	}
	return g
}

// post records a rank's part, which must not be empty, and returns the collective that it
// belongs to. It returns nil if every reader has left that collective.
func (g *gossip) post(number uint64, rank int, part []byte) *collective {
	g.mu.Lock()
	defer g.mu.Unlock()
	if number < g.oldest {
		return nil
	}
	r := g.collectives[number]
	if r == nil {
		r = &collective{parts: make([][]byte, len(g.statuses)), complete: make(chan struct{})}
		g.collectives[number] = r
	}
	if r.parts[rank] == nil {
		r.parts[rank] = part
		if r.arrived++; r.arrived == g.ranks {
			close(r.complete)
		}
	}
	return r
}

// leave says that one reader is done with a collective to which it has posted.
func (g *gossip) leave(number uint64, r *collective) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if r.left++; r.left == g.readers {
		delete(g.collectives, number)
		g.oldest = number + 1
	}
}

// learn records statuses, and returns those that were not yet known. Once a rank is
// recorded as closed or dead, later statuses of it are ignored.
func (g *gossip) learn(statuses ...status) (fresh []status) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, s := range statuses {
		old := g.statuses[s.rank]
		if old.state != present || s.state == present && s.collectives <= old.collectives {
			continue
		}
		g.statuses[s.rank] = s
		fresh = append(fresh, s)
		if s.state != present {
			g.departures = append(g.departures, s)
			close(g.departed)
			g.departed = make(chan struct{})
			g.notifyChange()
			g.wakeCommits()
		}
	}
	return fresh
}

// gone returns the ranks that have gone so far, and a channel that is closed when
// another goes.
func (g *gossip) gone() ([]status, <-chan struct{}) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.departures, g.departed
}

func (g *gossip) isPresent(rank int) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.statuses[rank].state == present
}

// missing returns the ranks that hold up a collective, apart from those that have gone. A
// frozen rank in the tree also holds back the parts of the ranks below it. So a rank that
// has said that it is waiting is returned only if no other rank is missing.
func (g *gossip) missing(number uint64, r *collective) []int {
	g.mu.Lock()
	defer g.mu.Unlock()
	var silent, waiting []int
	for rank, s := range g.statuses {
		switch {
		case r.parts[rank] != nil || s.state != present:
		case s.collectives > number:
			waiting = append(waiting, rank)
		default:
			silent = append(silent, rank)
		}
	}
	if len(silent) == 0 {
		return waiting
	}
	return silent
}
