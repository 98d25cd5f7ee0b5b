package nic

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/shunter-ep/shunter/internal/sys/affinity"
)

// place is where a device sits in the PCI tree. It is empty for a software device.
type place struct {
	// path holds the host bridge, each bridge below it, and the device.
	path []string
	numa string
}

var (
	pciNode = regexp.MustCompile(`^(pci[0-9a-f]+:[0-9a-f]+|[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])$`)
	busID   = regexp.MustCompile(`^(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])$`)
)

// locate follows a sysfs link to a device.
func locate(link string) place {
	var p place
	target, _ := filepath.EvalSymlinks(link)
	for part := range strings.SplitSeq(target, "/") {
		if pciNode.MatchString(part) {
			p.path = append(p.path, part)
		}
	}
	if numa := read(link, "numa_node"); numa != "-1" {
		p.numa = numa
	}
	return p
}

// locateGPU takes a bus id as CUDA or NVML print it: in upper or lower case, and with a
// domain of four or eight digits. A GPU that sysfs hides is far from all NICs.
func (s Sysfs) locateGPU(id string) (place, error) {
	match := busID.FindStringSubmatch(strings.ToLower(id))
	if match == nil {
		return place{}, fmt.Errorf("%q is not a PCI bus id such as 0000:3b:00.0", id)
	}
	domain, _ := strconv.ParseUint("0"+match[1], 16, 64)
	return locate(filepath.Join(string(s), "bus/pci/devices", fmt.Sprintf("%04x:%s", domain, match[2]))), nil
}

func (p place) address() string {
	if len(p.path) == 0 {
		return ""
	}
	return p.path[len(p.path)-1]
}

// Distances that leave the PCIe switches, which are beyond any count of bridges.
const (
	sameHostBridge = 100 + iota
	sameNUMANode
	far
)

// distance counts the bridges that traffic climbs from the GPU at p before it can
// turn towards nic. The way down is not counted, since some NICs have a switch of
// their own.
func (p place) distance(nic place) int {
	shared := 0
	for shared < min(len(p.path), len(nic.path)) && p.path[shared] == nic.path[shared] {
		shared++
	}
	switch {
	case shared > 1:
		return len(p.path) - shared
	case shared == 1:
		return sameHostBridge
	case p.numa != "" && p.numa == nic.numa:
		return sameNUMANode
	}
	return far
}

// Cores returns the cores of the NUMA nodes of some ports, or nil if sysfs does not say.
func (s Sysfs) Cores(ports []Port) (cores []int) {
	for _, p := range ports {
		cores = append(cores, affinity.ParseList(read(string(s), "devices/system/node", "node"+p.place.numa, "cpulist"))...)
	}
	slices.Sort(cores)
	return slices.Compact(cores)
}

// UseDataDirect notes that a port reaches GPU memory through a second PCI device, as a
// ConnectX-8 can. path is that device's, below sysfs. The port's distances are then
// measured from there.
func (s Sysfs) UseDataDirect(p *Port, path string) {
	p.DataDirect, p.place = true, locate(filepath.Join(string(s), path))
}
