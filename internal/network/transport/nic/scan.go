package nic

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// ScanResult is what a rank can use.
type ScanResult struct {
	// Ports are active, allowed and of one kind. There are none if the host has no RDMA NIC,
	// this container has been given none, or the settings exclude them all. Why then says
	// which.
	Ports []Port
	Why   string
	// Warnings name ports that are left out although they are up or were named.
	Warnings []string
}

// Scan finds the ports that the settings allow. It is an error if there are
// such ports and none works, or if a setting cannot be honoured.
func (s Sysfs) Scan(settings Settings) (ScanResult, error) {
	all, err := s.scan()
	if err != nil {
		return ScanResult{}, err
	}
	scan := ScanResult{Why: "the host has no RDMA NIC"}
	if slingshot, _ := os.ReadDir(filepath.Join(string(s), "class/cxi")); len(slingshot) > 0 {
		scan.Why = "the host's NICs are Slingshot, which Shunter does not support"
	}
	if settings.Disabled != "" {
		// The variable turns off InfiniBand and RoCE, and is often set beside EFA.
		if all = slices.DeleteFunc(all, func(p Port) bool { return p.Kind != EFA }); len(all) == 0 {
			return ScanResult{Why: settings.Disabled + " is set"}, nil
		}
	}
	f := settings.filter
	allowed := slices.DeleteFunc(slices.Clone(all), func(p Port) bool { return !f.allows(p) })
	if len(allowed) == 0 {
		if f.names() {
			return scan, fmt.Errorf("%s matches no RDMA port; the host has: %s", f.source, Names(all))
		}
		if len(all) > 0 {
			scan.Why = f.source + " excludes every RDMA port"
		}
		return scan, nil
	}
	if !f.names() && !slices.ContainsFunc(allowed, func(p Port) bool { return !errors.Is(p.fault, errWithheld) }) {
		scan.Why = "this container or job has been given none of the host's RDMA devices; pass it /dev/infiniband"
		return scan, nil
	}
	var faults []string
	for _, p := range allowed {
		if p.fault == nil {
			if p.GID, p.fault = s.chooseGID(p, settings); p.fault != nil {
				scan.Warnings = append(scan.Warnings, fmt.Sprintf("%v is up but not used: %v", p, p.fault))
			}
		}
		if p.fault != nil {
			faults = append(faults, fmt.Sprintf("%v: %v", p, p.fault))
		} else {
			scan.Ports = append(scan.Ports, p)
		}
	}
	if len(scan.Ports) == 0 {
		return scan, fmt.Errorf("no RDMA port can be used: %s", strings.Join(faults, "; "))
	}
	scan.Ports, scan.Why = withoutSlow(mainKind(scan.Ports), f), ""
	if f.names() {
		for _, e := range f.entries {
			// A list for the whole host also names the devices of its other containers.
			withheld := slices.ContainsFunc(allowed, func(p Port) bool { return f.matches(e, p) && errors.Is(p.fault, errWithheld) })
			if !withheld && !slices.ContainsFunc(scan.Ports, func(p Port) bool { return f.matches(e, p) }) {
				scan.Warnings = append(scan.Warnings, fmt.Sprintf("%s names %s, which is missing, down, or slower or of another kind than the ports in use", f.source, e.text))
			}
		}
	}
	return scan, nil
}

func (p Port) same(q Port) bool { return p.Device == q.Device && p.Number == q.Number }

// mainKind keeps the ports of the network that carries the job: EFA if there is
// any, else the kind with the most bandwidth. The others are for storage or
// management.
func mainKind(ports []Port) []Port {
	total := map[Kind]float64{}
	for _, p := range ports {
		total[p.Kind] += p.Gbps
	}
	kind := InfiniBand
	if total[EFA] > 0 {
		kind = EFA
	} else if total[RoCE] > total[InfiniBand] {
		kind = RoCE
	}
	return slices.DeleteFunc(ports, func(p Port) bool { return p.Kind != kind })
}

// withoutSlow leaves out the adapters that have less than half the usual port's speed in
// all, unless the filter names them. They are for management or storage, and often on
// another network. The usual speed is the one that makes up the most bandwidth.
func withoutSlow(ports []Port, f filter) (kept []Port) {
	total := map[float64]float64{}
	for _, p := range ports {
		total[p.Gbps] += p.Gbps
	}
	usual := slices.MaxFunc(ports, func(a, b Port) int {
		return cmp.Or(cmp.Compare(total[a.Gbps], total[b.Gbps]), cmp.Compare(a.Gbps, b.Gbps))
	}).Gbps
	for _, a := range groupAdapters(ports) {
		for _, p := range a.ports {
			if a.gbps >= usual/2 || f.namesExactly(p) {
				kept = append(kept, p)
			}
		}
	}
	return kept
}
