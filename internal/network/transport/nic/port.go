// Package nic finds a host's RDMA ports in sysfs and decides which of them a rank
// uses. It opens no device and needs no RDMA library.
package nic

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// Sysfs is the directory where sysfs is mounted.
type Sysfs string

// Host is the sysfs of this machine.
const Host Sysfs = "/sys"

// Kind is the network that a port belongs to. Only ports of one kind can be linked.
type Kind string

// The kinds of port that can be used.
const (
	InfiniBand Kind = "InfiniBand"
	RoCE       Kind = "RoCE"
	EFA        Kind = "EFA"
)

// Port is one port of an RDMA device.
type Port struct {
	Device string
	Number int
	Kind   Kind
	Gbps   float64
	// GID is the address to send from. It is unset for EFA.
	GID GID

	place place
	// fault says why the port cannot be used, if it cannot.
	fault error
}

// String names the port as NCCL_IB_HCA does.
func (p Port) String() string { return fmt.Sprintf("%s:%d", p.Device, p.Number) }

// Names lists ports for a message.
func Names(ports []Port) string {
	if len(ports) == 0 {
		return "none"
	}
	names := make([]string, len(ports))
	for i, p := range ports {
		names[i] = p.String()
	}
	return strings.Join(names, ", ")
}

func (s Sysfs) devices() string { return filepath.Join(string(s), "class/infiniband") }

func (s Sysfs) dir(p Port) string {
	return filepath.Join(s.devices(), p.Device, "ports", strconv.Itoa(p.Number))
}

// read returns a sysfs attribute, or "" if it cannot be read. The kernel refuses
// to show some, such as the type of an empty GID entry.
func read(path ...string) string {
	data, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(data))
}

// scan lists every port, in the order of PCI addresses, which hosts of one model
// share even when their devices' names differ.
func (s Sysfs) scan() ([]Port, error) {
	devices, err := os.ReadDir(s.devices())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("listing the RDMA devices: %w", err)
	}
	var ports []Port
	for _, device := range devices {
		numbers, err := os.ReadDir(filepath.Join(s.devices(), device.Name(), "ports"))
		if err != nil {
			return nil, fmt.Errorf("listing the ports of %s: %w", device.Name(), err)
		}
		for _, entry := range numbers {
			if number, err := strconv.Atoi(entry.Name()); err == nil {
				ports = append(ports, s.describe(device.Name(), number))
			}
		}
	}
	slices.SortFunc(ports, compare)
	return ports, nil
}

func compare(a, b Port) int {
	return cmp.Or(cmp.Compare(a.place.address(), b.place.address()), cmp.Compare(a.Device, b.Device), a.Number-b.Number)
}

func (s Sysfs) describe(device string, number int) Port {
	pci := filepath.Join(s.devices(), device, "device")
	p := Port{Device: device, Number: number, Kind: InfiniBand, place: locate(pci)}
	dir := s.dir(p)
	// The rate reads like "400 Gb/sec (4X NDR)".
	if _, err := fmt.Sscan(read(dir, "rate"), &p.Gbps); err != nil || p.Gbps <= 0 {
		p.Gbps = 1
	}
	if driver, _ := os.Readlink(filepath.Join(pci, "driver")); filepath.Base(driver) == "efa" {
		p.Kind = EFA
	} else if read(dir, "link_layer") == "Ethernet" {
		p.Kind = RoCE
	}
	if nodeType := read(s.devices(), device, "node_type"); p.Kind != EFA && !strings.HasSuffix(nodeType, ": CA") {
		p.fault = fmt.Errorf("its node type is %q, not InfiniBand, RoCE or EFA", nodeType)
	} else if state := read(dir, "state"); !strings.HasSuffix(state, ": ACTIVE") {
		p.fault = fmt.Errorf("its state is %q, not ACTIVE; check its cable and the subnet manager", state)
	}
	return p
}

// ScanResult is what a rank can use.
type ScanResult struct {
	// Ports are active, allowed and of one kind. There are none if the host has
	// no RDMA NIC or the settings exclude them all, and Why then says which.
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
	scan.Ports, scan.Why = mainKind(scan.Ports), ""
	if f.names() {
		for _, e := range f.entries {
			if !slices.ContainsFunc(scan.Ports, func(p Port) bool { return f.matches(e, p) }) {
				scan.Warnings = append(scan.Warnings, fmt.Sprintf("%s names %s, which is missing, down or of another kind than the ports in use", f.source, e.text))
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
