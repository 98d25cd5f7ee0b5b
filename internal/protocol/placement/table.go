// Package placement says which ranks hold each expert, plans that from measured
// load, and splits a replicated expert's tokens. See docs/placement.md.
//
// Every rank has the same number of seats, and a seat holds a copy of an expert
// or nothing. To a dispatch, the seats are the experts.
package placement

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// maxShare keeps the arithmetic of a split within 64 bits.
const maxShare = 1_000_000

// Table puts each expert on one or more ranks.
type Table struct {
	Experts int
	// Ranks lists the experts of each rank, in the order of its seats.
	Ranks [][]int
	// Shares has the shape of Ranks. An expert's copies get its tokens in
	// proportion to their shares. If it is nil, all are equal.
	Shares [][]int
}

// Default returns the placement of a dispatch without a table.
func Default(experts, ranks int) *Table {
	t := &Table{Experts: experts, Ranks: make([][]int, ranks)}
	for expert := range experts {
		rank := layout.OwnerOf(expert, ranks, experts)
		t.Ranks[rank] = append(t.Ranks[rank], expert)
	}
	return t
}

// SeatsPerRank returns the most experts that a rank holds.
func (t *Table) SeatsPerRank() (seats int) {
	for _, experts := range t.Ranks {
		seats = max(seats, len(experts))
	}
	return seats
}

// Padded returns the experts in all ranks' seats, with -1 for an empty one.
func (t *Table) Padded(seatsPerRank int) (seats []int) {
	for _, experts := range t.Ranks {
		seats = append(append(seats, experts...), slices.Repeat([]int{none}, seatsPerRank-len(experts))...)
	}
	return seats
}

func (t *Table) share(rank, seat int) int {
	if t.Shares == nil {
		return 1
	}
	return t.Shares[rank][seat]
}

func checkSize(experts, ranks int) error {
	switch {
	case experts < 1 || experts > layout.MaxExperts:
		return fmt.Errorf("there are %d experts, but there must be from 1 to %d", experts, layout.MaxExperts)
	case ranks < 1 || ranks > layout.MaxRanks:
		return fmt.Errorf("there are %d ranks, but there must be from 1 to %d", ranks, layout.MaxRanks)
	}
	return nil
}

// CheckSeats returns why that many ranks cannot have so many seats each, or nil.
func CheckSeats(ranks, seatsPerRank int) error {
	if seatsPerRank > layout.MaxExperts/ranks {
		return fmt.Errorf("%d ranks with room for %d experts each exceed the limit of %d in all", ranks, seatsPerRank, layout.MaxExperts)
	}
	return nil
}

// Check returns the table's first fault, or nil. The other methods need a sound table.
func (t *Table) Check() error {
	if err := checkSize(t.Experts, len(t.Ranks)); err != nil {
		return err
	}
	if err := CheckSeats(len(t.Ranks), t.SeatsPerRank()); err != nil {
		return err
	}
	holder := slices.Repeat([]int{-1}, t.Experts)
	for rank, experts := range t.Ranks {
		for _, expert := range experts {
			if expert < 0 || expert >= t.Experts {
				return fmt.Errorf("rank %d holds expert %d, but the experts are 0 to %d", rank, expert, t.Experts-1)
			}
			if holder[expert] == rank {
				return fmt.Errorf("rank %d holds expert %d twice; list it once, and raise its share if need be", rank, expert)
			}
			holder[expert] = rank
		}
	}
	return cmp.Or(checkAllPlaced(holder), t.checkShares())
}

func checkAllPlaced(holder []int) error {
	first := slices.Index(holder, -1)
	if first < 0 {
		return nil
	}
	others := len(slices.DeleteFunc(holder, func(rank int) bool { return rank >= 0 })) - 1
	if others > 0 {
		return fmt.Errorf("expert %d and %d more are on no rank; every expert needs at least one", first, others)
	}
	return fmt.Errorf("expert %d is on no rank; every expert needs at least one", first)
}

func (t *Table) checkShares() error {
	if t.Shares != nil && len(t.Shares) != len(t.Ranks) {
		return fmt.Errorf("there are %d ranks, but shares for %d", len(t.Ranks), len(t.Shares))
	}
	for rank, shares := range t.Shares {
		if len(shares) != len(t.Ranks[rank]) {
			return fmt.Errorf("rank %d has %d experts, but %d shares", rank, len(t.Ranks[rank]), len(shares))
		}
		for seat, share := range shares {
			if share < 1 || share > maxShare {
				return fmt.Errorf("rank %d has the share %d of expert %d, but a share must be from 1 to %d", rank, share, t.Ranks[rank][seat], maxShare)
			}
		}
	}
	return nil
}

// Imbalance returns the busiest rank's load over the mean, if each expert's count
// is split by the shares. It is 1 without any load.
func (t *Table) Imbalance(counts []int64) float64 {
	return max(slices.Max(t.RankShares(counts))*float64(len(t.Ranks)), 1)
}

// RankShares returns each rank's part of all the load, or zeros if there is none.
func (t *Table) RankShares(counts []int64) []float64 {
	loads := make([]float64, len(t.Ranks))
	for expert, copies := range t.copies() {
		shares := float64(sumShares(copies))
		for _, c := range copies {
			loads[c.rank] += float64(counts[expert]) * float64(c.share) / shares
		}
	}
	total := max(sum(loads), 1)
	return each(loads, func(load float64) float64 { return load / total })
}

// held is a copy of an expert.
type held struct {
	rank, seat int
	share      int64
}

// copies lists each expert's copies, by ascending rank.
func (t *Table) copies() [][]held {
	all := make([][]held, t.Experts)
	for rank, experts := range t.Ranks {
		for seat, expert := range experts {
			all[expert] = append(all[expert], held{rank, seat, int64(t.share(rank, seat))})
		}
	}
	return all
}

func sumShares(copies []held) (sum int64) {
	for _, c := range copies {
		sum += c.share
	}
	return sum
}
