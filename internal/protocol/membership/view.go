package membership

import (
	"fmt"
	"slices"
	"strings"
)

// A View is one epoch of a group: the time from its first set-up, or from a recovery,
// to the next recovery. It does not change once it has been handed on.
type View struct {
	Epoch uint64
	// Lost has the ranks that the epoch goes without, and Void those of them that
	// can never be going on with another side.
	Lost, Void []int
	// Addresses and Hosts are those of the latest process to hold each rank.
	Addresses []string
	Hosts     Hosts
}

// Has reports whether a rank is part of the epoch.
func (v *View) Has(rank int) bool { return !slices.Contains(v.Lost, rank) }

func (v *View) fits(size int) bool {
	return v != nil && len(v.Addresses) == size && len(v.Hosts) == size && within(size, v.Lost...) && within(size, v.Void...)
}

func within(size int, ranks ...int) bool {
	return !slices.ContainsFunc(ranks, func(rank int) bool { return rank < 0 || rank >= size })
}

// A Contact is a rank with the address of its port.
type Contact struct {
	Rank    int
	Address string
}

// Contacts returns those of the ranks that are not void, in ascending order.
func (v *View) Contacts() (all []Contact) {
	for rank, address := range v.Addresses {
		if !slices.Contains(v.Void, rank) {
			all = append(all, Contact{rank, address})
		}
	}
	return all
}

// Options say whom a rank wants in the next epoch. The zero Options take all who
// come, and wait for those of the present epoch that are running.
type Options struct {
	// Ranks, if there are any, are waited for, and no others are taken. They need no quorum.
	Ranks []int `json:",omitempty"`
	// Skip has ranks that are not waited for.
	Skip []int `json:",omitempty"`
	// Readmit also waits for lost ranks that are running.
	Readmit bool `json:",omitempty"`
}

// Check returns why a rank of a group of that size cannot have the options, or nil.
func (o *Options) Check(self, size int) error {
	for _, rank := range o.Ranks {
		if rank < 0 || rank >= size {
			return fmt.Errorf("it names rank %d, but the ranks run from 0 to %d", rank, size-1)
		}
	}
	if len(o.Ranks) > 0 && !slices.Contains(o.Ranks, self) {
		return fmt.Errorf("it names the ranks %v, but not itself; close a rank that is not to go on", o.Ranks)
	}
	return nil
}

// Hosts holds the host of each rank, or nothing where it is not yet known.
type Hosts []string

// One names a rank and its host.
func (h Hosts) One(rank int) string {
	if h[rank] == "" {
		return fmt.Sprintf("rank %d", rank)
	}
	return fmt.Sprintf("rank %d on %s", rank, h[rank])
}

// Many names ranks, cutting a long list short.
func (h Hosts) Many(ranks []int) string {
	const most = 16
	var names []string
	for _, rank := range ranks[:min(len(ranks), most)] {
		names = append(names, h.One(rank))
	}
	if len(ranks) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names, ", "), len(ranks)-most)
	}
	return strings.Join(names, ", ")
}
