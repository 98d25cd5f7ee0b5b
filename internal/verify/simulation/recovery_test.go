package simulation

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
)

// fate is what has become of a rank over all the recoveries of a history.
type fate int

const (
	member fate = iota
	dead
	// Greater values name the sides of the ranks that are alive but cut off or frozen.
	firstSide
)

// fates are those of all ranks.
type fates []fate

// update notes what has befallen a group, in which a side has that number.
func (all fates) update(g *group, side fate) {
	for _, r := range g.live {
		switch {
		case r.stopped && g.anyDied:
			all[r.number] = dead
		case r.stopped || r.side == 1:
			all[r.number] = side
		}
	}
}

// vote has every side ask whether it may go on, as a frozen one would on waking. It
// returns the one that may, if any. A side need not know of all the dead.
func (all fates) vote(w *world) (winner fate, ok bool) {
	for _, side := range slices.Compact(slices.Sorted(slices.Values(all))) {
		votes := make([]membership.Vote, len(all))
		for rank, f := range all {
			if f == side {
				votes[rank] = membership.For
			} else if f == dead && (side == member || w.oneIn(2)) {
				votes[rank] = membership.Void
			}
		}
		switch {
		case side == dead || !membership.Quorum(votes):
		case ok:
			violate("two sides go on, of ranks with the fates %v", all)
		default:
			winner, ok = side, true
		}
	}
	if !ok && slices.Max(all) < firstSide {
		violate("the survivors may not go on, though all the others are dead: %v", all)
	}
	return winner, ok
}

// regroup makes a side the members, and returns the ranks that are then lost.
func (all fates) regroup(side fate) (lost []int) {
	for rank, f := range all {
		switch f {
		case side:
			all[rank] = member
			continue
		case member:
			all[rank] = side
		default:
		}
		lost = append(lost, rank)
	}
	return lost
}

// detach ends the devices' part in the group, and returns a round beyond all that
// any has used.
func (g *group) detach() layout.Round {
	first := g.first
	for _, r := range g.live {
		next, err := r.device.Detach()
		if must(err); int32(next-first) > 0 {
			first = next
		}
	}
	return first
}
