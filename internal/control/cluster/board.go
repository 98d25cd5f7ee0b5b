package cluster

import "sync"

// A gossip state holds what is known of a group: each rank's status, and the messages
// of the rounds in progress. It does no I/O. Members made by Local share one; a
// member made by Join has its own, which its mesh keeps up to date.
type gossip struct {
	readers int // The number of members that use this gossip state.
	ranks   int // The number of ranks that are not lost.

	mu         sync.Mutex
	statuses   []status
	departures []status      // It only grows, in the order in which ranks went.
	departed   chan struct{} // It is closed and replaced when departures grows.
	rounds     map[uint64]*round
	oldest     uint64 // Every reader has left the rounds before this one.
	bulletins  map[key]frame
	call       uint64        // The latest roll call.
	stirred    chan struct{} // It is closed and replaced as Member.LatestPoll says.
	offered    chan struct{} // It is closed as Member.Participants says, and nil if nobody has asked.
}

// A round collects one message from every rank that is not lost.
type round struct {
	parts    [][]byte // An entry is nil until it arrives, and never changes after.
	arrived  int
	left     int
	complete chan struct{}
}

func newGossipState(size, readers int, without []int) *gossip {
	b := &gossip{readers: readers, ranks: size - len(without), statuses: make([]status, size), departed: make(chan struct{}), rounds: map[uint64]*round{}}
	b.bulletins, b.stirred = map[key]frame{}, make(chan struct{})
	for rank := range b.statuses {
		b.statuses[rank].rank = rank
	}
	for _, rank := range without {
		b.statuses[rank].state = lost
	}
	return b
}

// post records rank's part, which is not empty, and returns its round. It returns
// nil if every reader has left that round.
func (b *gossip) post(number uint64, rank int, part []byte) *round {
	b.mu.Lock()
	defer b.mu.Unlock()
	if number < b.oldest {
		return nil
	}
	r := b.rounds[number]
	if r == nil {
		r = &round{parts: make([][]byte, len(b.statuses)), complete: make(chan struct{})}
		b.rounds[number] = r
	}
	if r.parts[rank] == nil {
		r.parts[rank] = part
		if r.arrived++; r.arrived == b.ranks {
			close(r.complete)
		}
	}
	return r
}

// leave says that one reader is done with a round to which it posted.
func (b *gossip) leave(number uint64, r *round) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if r.left++; r.left == b.readers {
		delete(b.rounds, number)
		b.oldest = number + 1
	}
}

// learn records news and returns the part of it that was not yet known. The first
// word on how a rank went stands.
func (b *gossip) learn(news ...status) (fresh []status) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, s := range news {
		old := b.statuses[s.rank]
		if old.state != present || s.state == present && s.rounds <= old.rounds {
			continue
		}
		b.statuses[s.rank] = s
		fresh = append(fresh, s)
		if s.state != present {
			b.departures = append(b.departures, s)
			close(b.departed)
			b.departed = make(chan struct{})
			b.stir()
			b.wakeCommits()
		}
	}
	return fresh
}

// gone returns the ranks that have gone so far, and a channel that is closed when
// another goes.
func (b *gossip) gone() ([]status, <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.departures, b.departed
}

func (b *gossip) isPresent(rank int) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.statuses[rank].state == present
}

// missing returns the ranks that hold up a round, apart from those that have gone.
// A frozen rank in the tree also holds back the parts of others, so ranks that
// have said that they are waiting are returned only if there is nobody else.
func (b *gossip) missing(number uint64, r *round) []int {
	b.mu.Lock()
	defer b.mu.Unlock()
	var silent, waiting []int
	for rank, s := range b.statuses {
		switch {
		case r.parts[rank] != nil || s.state != present:
		case s.rounds > number:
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
