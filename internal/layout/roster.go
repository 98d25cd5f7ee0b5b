package layout

import "sync/atomic"

// RankSet has a bit for each rank. One goroutine may add to it while others look.
type RankSet [MaxRanks / 32]uint32

// Has reports whether a rank is in the set.
func (s *RankSet) Has(rank int) bool { return atomic.LoadUint32(&s[rank/32])>>(rank%32)&1 != 0 }

// Add puts a rank into the set.
func (s *RankSet) Add(rank int) { atomic.OrUint32(&s[rank/32], 1<<(rank%32)) }

// Include adds the ranks of another set.
func (s *RankSet) Include(other *RankSet) {
	for i := range s {
		atomic.OrUint32(&s[i], atomic.LoadUint32(&other[i]))
	}
}

// Roster says which ranks take part in rounds. The zero Roster has them all.
//
// A recovery replaces it while the device is idle. In a group that shrinks, the
// host also strikes ranks off the board's copy at any time. It then writes Struck
// first and Unheard last, and the next wait hands the sets on to later steps.
type Roster struct {
	// Number counts the recoveries. A plan serves under one number only.
	Number uint32
	// Lanes is the most that a call's geometry must have room for.
	Lanes int32
	// Shorthanded is set if either set has a rank, and Struck if it got there since the
	// last recovery.
	Shorthanded, Struck uint32
	// Unheard has the ranks whose tokens do not come here, and Unreached those to
	// which this rank's do not go. A lost rank is in both. One whose relay has
	// been struck off is in either, until a recovery replaces that relay.
	Unheard, Unreached RankSet
}

// Lost reports whether nothing at all is exchanged with a rank.
func (r *Roster) Lost(rank int) bool { return r.Unheard.Has(rank) && r.Unreached.Has(rank) }

// Amend adds the ranks that another roster has struck off.
func (r *Roster) Amend(by *Roster) {
	atomic.StoreUint32(&r.Struck, 1)
	atomic.StoreUint32(&r.Shorthanded, 1)
	r.Unreached.Include(&by.Unreached)
	r.Unheard.Include(&by.Unheard)
}
