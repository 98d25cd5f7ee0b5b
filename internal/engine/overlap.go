package engine

import (
	"context"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/engine/config"
)

// overlapBytes is the size of a wave's rows from which a local pass takes longer than the
// extra steps that hide it.
const overlapBytes = 4 << 20

// chooseOverlap decides whether calls keep a link busy during their local passes.
func (p *parameters) chooseOverlap(s *Settings, infos []peerInfo, nodes int) {
	gpus, concurrent := map[string]bool{}, true
	for _, info := range infos {
		gpus[info.GPU], concurrent = true, concurrent && info.Concurrent
	}
	p.Linked = p.Kind == device.CUDA && len(infos) > nodes && (s.InTurn || len(gpus) == len(infos))
	if p.Linked && nodes == 1 {
		// Such ranks share no cache, so the fewest waves are the fastest.
		p.WaveBytes = 0
	}
	switch {
	case s.Overlap == config.Always:
		p.OverlapBytes = 1
	// Many warps watch the mailboxes during an early sum, which host memory is too slow for.
	case s.Overlap == config.Auto && p.Linked && concurrent && !p.HostMailbox:
		p.OverlapBytes = overlapBytes
	}
}

// measureLink has a GPU find the rate of its link, if it has one and has not yet.
func (g *Group) measureLink(ctx context.Context) error {
	if gpu, ok := g.device.(*cuda.Device); ok && gpu.LinkRate() == 0 {
		return gpu.MeasureLink(ctx)
	}
	return nil
}
