package nic

import (
	"fmt"
	"runtime"

	"github.com/shunter-ep/shunter/internal/sys/ncclenv"
)

// gdrLimit is how far from its NIC a GPU may be for GPUDirect.
type gdrLimit struct {
	level Level
	// source is the assignment that sets the limit, or empty for NCCL's default, which is P2C.
	source string
}

func (s *Settings) readGDRLevel(e *environment) {
	text, source := e.first("NCCL_NET_GDR_LEVEL")
	if level, known := ParseLevel(text); known {
		s.gdr = gdrLimit{level, source}
	}
	if s.gdr.allows(LevelPIX) && ncclenv.HasTopologyFile(e.getenv) {
		s.gdr.level = LevelSYS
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
	return distance <= l.level || l.source == "" && distance <= LevelP2C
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
		switch distance := at.level(p.place); {
		case limit.allows(distance):
		case limit.source != "":
			return fmt.Sprintf("%s is set, but the path from GPU %s to %v is %v", limit.source, gpu, p, distance)
		case p.Kind != EFA && at.address() != "" && p.place.address() != "":
			// The default counts only a distance that is known. AWS's plug-in brings NCCL its own
			// topology files, so with EFA sysfs may not have it.
			return fmt.Sprintf("GPUDirect from GPU %s to %v would cross a host bridge, which is often slow; to allow it, set NCCL_NET_GDR_LEVEL=%v", gpu, p, distance)
		}
	}
	return ""
}
