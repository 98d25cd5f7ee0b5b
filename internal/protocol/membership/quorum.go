package membership

import (
	"fmt"
	"slices"
)

// A Vote is how a rank counts when one side of a possible partition asks whether
// it may go on.
type Vote byte

// The ways in which a rank counts.
const (
	// Against is for a rank that may be going on with another side.
	Against Vote = iota
	// For is for a rank of this side.
	For
	// Void is for a rank that no side has: it is proven dead, or has resigned.
	Void
)

// Quorum reports whether a side goes on, given the vote of every rank that the
// group ever had. It must be a majority, or half with the lowest rank that counts.
// Two sides without a common rank never both do, whatever each knows of the dead.
func Quorum(votes []Vote) bool {
	lead, tieBreak := 0, Void
	for _, vote := range votes {
		switch vote {
		case For:
			lead++
		case Against:
			lead--
		case Void:
		}
		if tieBreak == Void {
			tieBreak = vote
		}
	}
	return lead > 0 || lead == 0 && tieBreak == For
}

// vote is how a rank counts, both within an epoch and in the decision on the next.
func (v *View) vote(rank int, s peerState) Vote {
	switch {
	case s == onThisSide:
		return For
	case s == ended || s == resigned || slices.Contains(v.Void, rank):
		return Void
	}
	return Against
}

// NoQuorum returns the error of a side that may not go on, given each rank's host.
func NoQuorum(votes []Vote, hosts Hosts) error {
	var here int
	var away []int
	for rank, vote := range votes {
		switch vote {
		case For:
			here++
		case Against:
			away = append(away, rank)
		case Void:
		}
	}
	return fmt.Errorf("%w: %d of %d came, and %s may be going on as a group; mend the network and recover again, or name the ranks that are to go on",
		ErrNoQuorum, here, here+len(away), hosts.Many(away))
}
