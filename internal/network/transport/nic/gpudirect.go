package nic

import (
	"fmt"
	"runtime"
)

// gdrLimit is how far from its NIC a GPU may be for GPUDirect.
type gdrLimit struct {
	level Level
	// source is the assignment that sets the limit, or empty if there is none.
	source string
}

func (s *Settings) readGDRLevel(e *environment) {
	text, source := e.first("NCCL_NET_GDR_LEVEL")
	if level, known := ParseLevel(text); known {
		s.gdr = gdrLimit{level, source}
	}
	if s.gdr.level >= LevelPIX {
		// A topology file is for a virtual machine whose sysfs hides the true distances.
		if file, _ := e.first("NCCL_TOPO_FILE"); file != "" {
			s.gdr = gdrLimit{}
		}
	}
	// The rows that a rank sends and those that it receives lie in one region, so neither
	// can be staged alone.
	if read := e.number(1, -2, 1, "NCCL_NET_GDR_READ"); read.value == 0 {
		s.gdr = gdrLimit{LevelLOC, read.source}
	}
}

// allows reports whether the limit takes in a NIC at that distance.
func (l gdrLimit) allows(distance Level) bool {
	switch {
	case distance == LevelPXB:
		// NCCL counts some switches as one that sysfs shows as several.
		distance = LevelPIX
	case distance == LevelPHB && runtime.GOARCH == "arm64":
		// A Grace CPU is joined to its GPU by C2C.
		distance = LevelP2C
	}
	return l.source == "" || distance <= l.level
}

// ForbidsGPUDirect returns why the settings do not let the ports reach a GPU's memory,
// or "" if they do.
func (s Sysfs) ForbidsGPUDirect(settings Settings, gpu string, ports []Port) string {
	limit := settings.gdr
	if !limit.allows(LevelPIX) {
		return limit.source + " is set"
	}
	at, _ := s.locateGPU(gpu) // Assign has reported a malformed id.
	for _, p := range ports {
		if distance := at.level(p.place); !limit.allows(distance) {
			return fmt.Sprintf("%s is set, but the path from GPU %s to %v is %v", limit.source, gpu, p, distance)
		}
	}
	return ""
}
