package cluster

import (
	"context"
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

// vote is how a rank counts, both within an epoch and at the muster for the next.
func (v *view) vote(rank int, s standing) Vote {
	switch {
	case s == allied:
		return For
	case s == ended || s == resigned || slices.Contains(v.Void, rank):
		return Void
	}
	return Against
}

// Quorate reports whether a side may go on within this epoch. The ranks in leaving are
// in touch with it, and so will learn that they are struck off.
//
// Ranks that are lost or struck off count against it until their doors say otherwise.
// If that would decide, it asks there until ctx ends. No answer is kept for later,
// since any side that admits a rank gives it its vote back.
func (m *Member) Quorate(ctx context.Context, side, leaving []int) bool {
	v := m.door.current()
	votes, atBest := make([]Vote, m.Size()), make([]Vote, m.Size())
	var outsiders []int
	for rank := range votes {
		s := unknown
		switch presence := m.Attendance(rank).Presence; {
		case slices.Contains(side, rank):
			s = allied
		case presence == Closed || presence == Dead:
			s = ended
		case slices.Contains(leaving, rank):
			s = resigned
		}
		votes[rank] = v.vote(rank, s)
		if atBest[rank] = votes[rank]; votes[rank] == Against && (m.Lost(rank) || m.Struck(rank) != nil) {
			atBest[rank], outsiders = Void, append(outsiders, rank)
		}
	}
	if !Quorum(votes) && Quorum(atBest) {
		for rank, s := range m.door.canvass(ctx, v, outsiders, side) {
			if votes[rank] = v.vote(rank, s); Quorum(votes) {
				break
			}
		}
	}
	return Quorum(votes)
}

// NoQuorum returns the error of a side that may not go on, given each rank's host.
func NoQuorum(votes []Vote, hosts []string) error {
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
		ErrNoQuorum, here, here+len(away), hostNames(hosts).many(away))
}
