package engine

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"

	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/device/cuda/nvml"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/sys/ncclenv"
)

// This file has NCCL's rules for peer access. The owners of machines on which it is slow or
// broken have usually set NCCL's variables already.

// peerLevel returns the furthest distance at which the variables allow peer access. setBy
// quotes the variable, and is empty if none gives a level.
func peerLevel(getenv func(string) string) (_ nic.Level, setBy string) {
	if getenv("NCCL_P2P_DISABLE") == "1" {
		return nic.LevelLOC, "NCCL_P2P_DISABLE=1"
	}
	if level, ok := nic.ParseLevel(getenv("NCCL_P2P_LEVEL")); ok {
		return level, "NCCL_P2P_LEVEL=" + getenv("NCCL_P2P_LEVEL")
	}
	return 0, ""
}

// cliqueName returns the name of a GPU's NVLink clique, which a variable can override in order
// to divide a rack.
func cliqueName(getenv func(string) string, clique uint32) string {
	if number, err := strconv.ParseUint(getenv("NCCL_MNNVL_CLIQUE_ID"), 0, 32); err == nil {
		clique = uint32(number)
	}
	return fmt.Sprint(clique)
}

// A gpuPair describes two different GPUs of one host.
type gpuPair struct {
	// pcie is their distance over PCIe. withoutNVLink is set only if NVML has said so.
	pcie          nic.Level
	withoutNVLink bool
	// onlyTwoOnAMD is set if the host has an AMD CPU, and the node no third GPU.
	onlyTwoOnAMD bool
}

// obstacle returns why NCCL would not use peer access between the two. If it is not known
// whether NVLink joins them, no distance counts against them, and the pattern decides.
func (g gpuPair) obstacle(getenv func(string) string) obstacle {
	level, setBy := peerLevel(getenv)
	if ncclenv.HasTopologyFile(getenv) {
		g.pcie = nic.LevelPIX // The true distance is unknown, so the nearest counts.
	}
	switch {
	case setBy != "" && (level == nic.LevelLOC || g.withoutNVLink && g.pcie > level):
		return obstacle{setBy + " forbids peer access", true}
	case setBy == "" && g.withoutNVLink && g.pcie > nic.LevelPXB && !g.onlyTwoOnAMD:
		return obstacle{Reason: fmt.Sprintf("peer access would cross a host bridge, which is often slow; to allow it, set NCCL_P2P_LEVEL=%v", g.pcie)}
	}
	return obstacle{}
}

var hasAMDCPU = sync.OnceValue(func() bool {
	text, _ := os.ReadFile("/proc/cpuinfo")
	return bytes.Contains(text, []byte("AuthenticAMD"))
})

// forbidden returns, by rank, what speaks against peer access to the GPUs of those ranks before
// it has been tried.
func (p *pathChooser) forbidden(peers []int) []obstacle {
	obstacles, own, visible := make([]obstacle, p.size), p.gpus[p.rank], cuda.Visible()
	uuids := map[string]bool{own.UUID: true}
	for _, rank := range peers {
		uuids[p.gpus[rank].UUID] = true
	}
	for _, rank := range peers {
		theirs := p.gpus[rank]
		if theirs.UUID == own.UUID {
			continue
		}
		joined, known := nvml.NVLink(own.BusID, theirs.BusID)
		pair := gpuPair{pcie: nic.Host.Level(own.BusID, theirs.BusID), withoutNVLink: known && !joined, onlyTwoOnAMD: len(uuids) == 2 && hasAMDCPU()}
		o := pair.obstacle(p.settings.Getenv)
		// A GPU that this process cannot see may still be in reach, which only mapping shows.
		if ordinal := slices.Index(visible, theirs.UUID); !o.Asked && ordinal >= 0 && !p.gpu.Reaches(ordinal) {
			o = obstacle{Reason: "the driver reports no peer access"}
		}
		obstacles[rank] = p.between(rank, o)
	}
	return obstacles
}
