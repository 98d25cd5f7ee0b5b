package layout

import "github.com/shunter-ep/shunter/internal/sys/mem"

// PlaceWarps is the number of warps in a block of the kernel that places ids.
const PlaceWarps = 8

// A choice has a point from 0 to 2^32 - 1: the sum of its rank, token and expert,
// each times one of these steps. They are the fractions of the golden ratio and
// of the roots of 2 and 3, so even a few neighbours spread evenly.
const (
	TokenStep  uint32 = 0x9E3779B9
	RankStep   uint32 = 0x6A09E667
	ExpertStep uint32 = 0xBB67AE85
)

// StrayID is added to an id that names no expert but would pass for a seat.
const StrayID = 1_000_000

// Fork is an entry of a placement table on the device. Entry e belongs to expert
// e. If its Span is 0, Target is the expert's one seat. Otherwise the entries from
// Target to Target + Span are its branches, each with a seat as its Target, and a
// choice takes the first whose Span is at least its point.
type Fork struct {
	Span   uint32
	Target int32
}

// Placing is the one argument of the kernel that turns experts' ids into seats.
// Out may be IDs. An id that names no expert becomes one that names no seat.
type Placing struct {
	Tokens, TopK, Experts, Seats int32
	Rank                         int64
	Forks                        mem.Ptr[Fork]
	IDs, Out                     mem.Ptr[int64]
}
