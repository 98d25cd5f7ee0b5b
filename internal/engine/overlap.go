package engine

import (
	"context"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// overlapBytes is the size of a wave's rows from which a local pass takes longer than the
// extra steps that hide it.
const overlapBytes = 4 << 20

// chooseOverlap decides whether calls keep their links busy during their local passes.
func (p *parameters) chooseOverlap(s *Settings, infos []peerInfo, t *round.Topology) {
	gpus, concurrent := map[string]bool{}, true
	for _, info := range infos {
		gpus[info.GPU], concurrent = true, concurrent && info.Concurrent
	}
	own := p.Kind == device.CUDA && (s.InTurn || len(gpus) == len(infos))
	always, auto := s.Overlap == config.Always, s.Overlap == config.Auto && own && concurrent
	p.Linked = own && t.Ranks() > t.Nodes()
	p.Streams = (always || auto) && t.Nodes() > 1 && t.Regular() && !s.Shrink
	if p.Linked && t.Nodes() == 1 || own && concurrent && p.Streams {
		// Such ranks share no cache, and need no waves to keep a link busy, so the fewest are the fastest.
		p.WaveBytes = 0
	}
	switch {
	case always:
		p.OverlapBytes = 1
	// Many warps watch the mailboxes during an early sum, which host memory is too slow for.
	case auto && p.Linked && !p.HostMailbox:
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
