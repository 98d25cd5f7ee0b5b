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

// adapter is a NIC. Its ports may be separate PCI functions, and so separate devices.
type adapter struct {
	id    string
	ports []Port
	gbps  float64
	users int
}

// gpuShare is the adapters that one GPU could take, and those that it has taken.
type gpuShare struct {
	gpu      string
	distance int
	nearest  []*adapter
	taken    []*adapter
}

// Assign returns the ports that one rank uses, out of those of a ScanResult. All local
// ranks work out the same assignment. If rails is positive, the rank's share is cut to its
// fastest ports, or filled up with the next nearest.
func (s Sysfs) Assign(ports []Port, settings Settings, locals LocalRanks, rails int) ([]Port, error) {
	var here place
	share, err := slices.Clone(ports), error(nil)
	if gpu := locals.GPUs[locals.Self]; gpu != "" {
		if here, err = s.locateGPU(gpu); err != nil {
			return nil, err
		}
		share = s.distribute(ports, locals)
	}
	if settings.byLocalRank {
		if share, err = settings.filter.mapped(ports, locals.Self); err != nil {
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
	slices.SortFunc(share, func(a, b Port) int { return a.Position - b.Position })
	return share, nil
}

// FarGPUs returns a warning if some local GPUs have only NICs that are farther away than
// those of the others, as when the nearest is down. Otherwise it returns "".
func (s Sysfs) FarGPUs(ports []Port, locals LocalRanks) string {
	gpus, best := map[Level][]string{}, LevelSYS
	for _, gpu := range slices.Compact(slices.Sorted(slices.Values(locals.GPUs))) {
		if at, err := s.locateGPU(gpu); err == nil {
			nearest := LevelSYS
			for _, p := range ports {
				// Any number of PCIe switches counts as near.
				nearest = min(nearest, max(at.level(p.place), LevelPXB))
			}
			gpus[nearest], best = append(gpus[nearest], gpu), min(best, nearest)
		}
	}
	var far []string
	for level := best + 1; level <= LevelSYS; level++ {
		far = append(far, gpus[level]...)
	}
	if far == nil {
		return ""
	}
	return fmt.Sprintf("the usable NICs are farther from GPU %s than from this host's other GPUs; that can slow every round, so check for a port that is down or left out",
		strings.Join(far, " and "))
}

// distribute gives each GPU the least used of its nearest adapters, and then hands out the
// adapters that are left. A GPU never takes a farther adapter to avoid sharing.
func (s Sysfs) distribute(ports []Port, locals LocalRanks) []Port {
	adapters := groupAdapters(ports)
	var shares []*gpuShare
	for _, gpu := range slices.Compact(slices.Sorted(slices.Values(locals.GPUs))) {
		if at, err := s.locateGPU(gpu); err == nil {
			shares = append(shares, newGPUShare(gpu, at, adapters))
		}
	}
	// GPUs with less choice go first.
	slices.SortStableFunc(shares, func(a, b *gpuShare) int { return cmp.Or(len(a.nearest)-len(b.nearest), a.distance-b.distance) })
	for pass, assigned := 0, true; assigned; pass++ {
		assigned = false
		for _, c := range shares {
			best := slices.MinFunc(c.nearest, func(a, b *adapter) int { return cmp.Or(a.users-b.users, cmp.Compare(b.gbps, a.gbps)) })
			if pass == 0 || best.users == 0 {
				best.users++
				c.taken, assigned = append(c.taken, best), true
			}
		}
	}
	var share []Port
	for _, c := range shares[slices.IndexFunc(shares, func(c *gpuShare) bool { return c.gpu == locals.GPUs[locals.Self] })].taken {
		share = append(share, c.ports...)
	}
	return share
}

func groupAdapters(ports []Port) []*adapter {
	var adapters []*adapter
	for _, p := range ports {
		bus, _, _ := strings.Cut(p.place.address(), ".")
		if id := cmp.Or(bus, p.Device); len(adapters) == 0 || adapters[len(adapters)-1].id != id {
			adapters = append(adapters, &adapter{id: id})
		}
		c := adapters[len(adapters)-1]
		c.ports, c.gbps = append(c.ports, p), c.gbps+p.Gbps
	}
	return adapters
}

func newGPUShare(gpu string, at place, adapters []*adapter) *gpuShare {
	c := &gpuShare{gpu: gpu, distance: far}
	for _, adapter := range adapters {
		switch d := at.distance(adapter.ports[0].place); {
		case d < c.distance:
			c.distance, c.nearest = d, append(c.nearest[:0], adapter)
		case d == c.distance:
			c.nearest = append(c.nearest, adapter)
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
