// Package diagnosis finds why a round has stalled. It takes what every rank has sent, has
// received and is waiting for, and gives one diagnosis. That names the cause and the ranks
// at fault, but no rank that is itself only waiting.
//
// It does no I/O and reads no clock, so equal evidence gives an equal diagnosis.
package diagnosis

import (
	"iter"
	"math/bits"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// Evidence is all that is known of a group at one status poll.
type Evidence struct {
	Topology *round.Topology
	// Reports has an entry for each rank.
	Reports []StatusReport
}

// Presence says whether a rank took part in the status poll.
type Presence int

// The states of a rank.
const (
	Answered Presence = iota
	// Silent: its connections stand, but it has not answered.
	Silent
	// Closed: it has closed the group.
	Closed
	// Dead: its process ended or its connection broke.
	Dead
	// Lost: the group goes on without it, so it is neither missed nor heard.
	Lost
)

// StatusReport is what is known of one rank. For a Closed or Dead rank, the RankStatus is
// the last that it gave, if any. That of a Silent rank is ignored.
type StatusReport struct {
	Presence Presence
	RankStatus
}

// RankStatus is what a rank says of itself.
type RankStatus struct {
	// Wait is its latest wait that was long or failed.
	Wait *Wait `json:",omitempty"`
	// Timeout is the deadline of its waits.
	Timeout time.Duration

	// Unsent is the first round whose messages it has not released whole to its links. Opened is set
	// if it has released their headers. Held has the ranks that the round is kept back for.
	// These mean nothing in a group on one node.
	Unsent layout.Round
	Opened bool `json:",omitempty"`
	Held   Set  `json:",omitempty"`
	// Undelivered lists its links that owe it a message of a round that it has opened.
	Undelivered []MissingMessage `json:",omitempty"`
	// Network is the first failure that its transport has reported.
	Network string `json:",omitempty"`

	// Call names the collective call that it is in, if that is not a round.
	Call string `json:",omitempty"`
	// Unready describes the input signal that its combine has long been waiting for.
	Unready string `json:",omitempty"`
	// Device is the failure of its device.
	Device string `json:",omitempty"`
}

// Unopened returns the first round whose headers it has not released to its links.
func (s *RankStatus) Unopened() layout.Round {
	if s.Opened {
		return s.Unsent + 1
	}
	return s.Unsent
}

// MissingMessage is the first round whose message has not arrived from a rank.
type MissingMessage struct {
	Rank  int
	Round layout.Round
	// Opened is set if its header has.
	Opened bool `json:",omitempty"`
}

// Position places a wait in the order of a group's work.
type Position struct {
	Round layout.Round
	Kind  layout.Kind
	Scope layout.Scope
}

// before reports whether s comes before another position. Rounds wrap.
func (s Position) before(other Position) bool {
	if s.Round != other.Round {
		return earlier(s.Round, other.Round)
	}
	return stage(s.Scope) < stage(other.Scope)
}

func earlier(a, b layout.Round) bool { return int32(a-b) < 0 }

// stage orders the waits of one round.
func stage(scope layout.Scope) int {
	switch scope {
	case layout.ScopeNode, layout.ScopeRelay:
		return 0
	case layout.ScopeHeaders:
		return 1
	case layout.ScopeAll:
		return 2
	}
	return 3
}

// Wait is one wait of one rank.
type Wait struct {
	Position
	State State
	// Missing has the ranks whose mailboxes were not set when the wait last looked.
	Missing Set
	// Overdue is set if the wait counts as Expired but goes on, so that a group which shrinks
	// can evict the rank at fault and finish the round.
	Overdue bool `json:",omitempty"`
}

// State says how a wait stands.
type State int

// The states of a wait. From Cancelled on, its rank will send nothing more.
const (
	// Waiting: it goes on, and may yet succeed.
	Waiting State = iota
	// Passed: all its mailboxes were set in the end.
	Passed
	// Cancelled: its caller gave up.
	Cancelled
	// Expired: it reached its deadline.
	Expired
	// Hopeless: it was ended because another rank will send nothing more.
	Hopeless
)

// Set has a bit for each rank, as the sets on a layout.ControlBlock do. Words beyond its
// end count as zero.
type Set []uint32

// SetOf returns the set of the given ranks.
func SetOf(ranks ...int) Set {
	var s Set
	for _, rank := range ranks {
		s.Add(rank)
	}
	return s
}

// Add puts a rank into the set.
func (s *Set) Add(rank int) {
	for len(*s) <= rank/32 {
		*s = append(*s, 0)
	}
	(*s)[rank/32] |= 1 << (rank % 32)
}

// Has reports whether a rank is in the set.
func (s Set) Has(rank int) bool { return rank/32 < len(s) && s[rank/32]>>(rank%32)&1 != 0 }

// Below yields the ranks of the set that are below size, in ascending order.
func (s Set) Below(size int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for i, word := range s {
			for ; word != 0; word &= word - 1 {
				if rank := 32*i + bits.TrailingZeros32(word); rank >= size || !yield(rank) {
					return
				}
			}
		}
	}
}
