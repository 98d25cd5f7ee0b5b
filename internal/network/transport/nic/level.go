package nic

import (
	"slices"
	"strconv"
)

// A Level is the distance between two devices, on the scale of NCCL's variables
// NCCL_P2P_LEVEL and NCCL_NET_GDR_LEVEL. A higher level is further.
type Level int

// The levels, under NCCL's names.
const (
	LevelLOC Level = iota // The same device.
	LevelNVL              // NVLink.
	LevelNVB              // NVLink through another GPU.
	LevelC2C              // The link between a Grace CPU and its GPU.
	LevelPIX              // One PCIe switch.
	LevelPXB              // Several PCIe switches, but no host bridge.
	LevelP2C              // PCIe to the CPU, and then C2C.
	LevelPXN              // NVLink to another GPU, and then its PCIe switch.
	LevelPHB              // A host bridge, within one NUMA node.
	LevelSYS              // The link between NUMA nodes.
)

var levelNames = []string{"LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS"}

func (l Level) String() string { return levelNames[l] }

// ParseLevel reads the name of a level, or one of the numbers that older versions of NCCL
// took. It returns false for any other text, which NCCL ignores.
func ParseLevel(text string) (Level, bool) {
	if level := slices.Index(levelNames, text); level >= 0 {
		return Level(level), true
	}
	number, err := strconv.ParseUint(text, 10, 32)
	numbered := [...]Level{LevelLOC, LevelPIX, LevelPXB, LevelPHB, LevelSYS}
	return numbered[min(number, uint64(len(numbered)-1))], err == nil
}

// Level returns the distance over PCIe between the devices with those bus ids. A device
// that sysfs hides is at LevelSYS from all others.
func (s Sysfs) Level(a, b string) Level {
	from, _ := s.locateGPU(a)
	to, _ := s.locateGPU(b)
	return from.level(to)
}

func (p place) level(other place) Level {
	// A switch adds two parts to the path of each device below it: its port and the device.
	switch climbed := max(p.distance(other), other.distance(p)); {
	case len(p.path) == 0 || len(other.path) == 0:
		return LevelSYS
	case climbed <= 2:
		return LevelPIX
	case climbed < sameHostBridge:
		return LevelPXB
	case climbed == sameHostBridge || p.numa == other.numa:
		return LevelPHB
	}
	return LevelSYS
}
