package nic

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// LocalRanks describes the ranks that share a set of ports.
type LocalRanks struct {
	// GPUs holds each rank's PCI bus id, or "" for a rank without a GPU.
	GPUs []string
	// Self is the index of this rank.
	Self int
}

// card is a NIC. Its ports may be separate PCI functions, and so separate devices.
type card struct {
	id    string
	ports []Port
	gbps  float64
	users int
}

// claim is one GPU's part in the deal.
type claim struct {
	gpu      string
	distance int
	nearest  []*card
	taken    []*card
}

// Assign returns the ports that one rank uses, out of those of a ScanResult. All ranks
// of the tenancy work out the same deal. If rails is positive, the rank's share is
// cut to its fastest ports, or filled up with the next nearest.
func (s Sysfs) Assign(ports []Port, settings Settings, tenancy LocalRanks, rails int) ([]Port, error) {
	var here place
	share, err := slices.Clone(ports), error(nil)
	if gpu := tenancy.GPUs[tenancy.Self]; gpu != "" {
		if here, err = s.locateGPU(gpu); err != nil {
			return nil, err
		}
		share = s.deal(ports, tenancy)
	}
	if settings.byLocalRank {
		if share, err = settings.filter.mapped(ports, tenancy.Self); err != nil {
			return nil, err
		}
	}
	if rails > 0 {
		rank := func(p Port) int {
			if slices.ContainsFunc(share, p.same) {
				return 0
			}
			return 1 + here.distance(p.place)
		}
		share = slices.SortedStableFunc(slices.Values(ports), func(a, b Port) int {
			return cmp.Or(rank(a)-rank(b), cmp.Compare(b.Gbps, a.Gbps))
		})[:min(rails, len(ports))]
	}
	slices.SortFunc(share, compare)
	return share, nil
}

// deal gives each GPU one of its nearest cards, the least used, and then hands out
// the cards that are left. A GPU never takes a farther card to avoid sharing.
func (s Sysfs) deal(ports []Port, tenancy LocalRanks) []Port {
	cards := groupCards(ports)
	var claims []*claim
	for _, gpu := range slices.Compact(slices.Sorted(slices.Values(tenancy.GPUs))) {
		if at, err := s.locateGPU(gpu); err == nil {
			claims = append(claims, newClaim(gpu, at, cards))
		}
	}
	// GPUs with less choice go first.
	slices.SortStableFunc(claims, func(a, b *claim) int { return cmp.Or(len(a.nearest)-len(b.nearest), a.distance-b.distance) })
	for round, dealt := 0, true; dealt; round++ {
		dealt = false
		for _, c := range claims {
			best := slices.MinFunc(c.nearest, func(a, b *card) int { return cmp.Or(a.users-b.users, cmp.Compare(b.gbps, a.gbps)) })
			if round == 0 || best.users == 0 {
				best.users++
				c.taken, dealt = append(c.taken, best), true
			}
		}
	}
	var share []Port
	for _, c := range claims[slices.IndexFunc(claims, func(c *claim) bool { return c.gpu == tenancy.GPUs[tenancy.Self] })].taken {
		share = append(share, c.ports...)
	}
	return share
}

func groupCards(ports []Port) []*card {
	var cards []*card
	for _, p := range ports {
		slot, _, _ := strings.Cut(p.place.address(), ".")
		if id := cmp.Or(slot, p.Device); len(cards) == 0 || cards[len(cards)-1].id != id {
			cards = append(cards, &card{id: id})
		}
		c := cards[len(cards)-1]
		c.ports, c.gbps = append(c.ports, p), c.gbps+p.Gbps
	}
	return cards
}

func newClaim(gpu string, at place, cards []*card) *claim {
	c := &claim{gpu: gpu, distance: far}
	for _, card := range cards {
		switch d := at.distance(card.ports[0].place); {
		case d < c.distance:
			c.distance, c.nearest = d, append(c.nearest[:0], card)
		case d == c.distance:
			c.nearest = append(c.nearest, card)
		}
	}
	return c
}

// mapped returns the port that NVSHMEM_HCA_PE_MAPPING gives to a local rank.
func (f filter) mapped(ports []Port, localRank int) ([]Port, error) {
	var turns []entry
	for _, e := range f.entries {
		turns = append(turns, slices.Repeat([]entry{e}, e.count)...)
	}
	e := turns[localRank%len(turns)]
	i := slices.IndexFunc(ports, func(p Port) bool { return f.matches(e, p) })
	if i < 0 {
		return nil, fmt.Errorf("%s gives %s:%d to local rank %d, but the usable ports are: %s", f.source, e.name, e.port, localRank, Names(ports))
	}
	return []Port{ports[i]}, nil
}
