package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cpu"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/sys/limits"
)

func (r *rankInfo) openDevice() error {
	s, kernels := &r.settings, r.settings.Kernels
	if kernels == config.Auto {
		kernels = ""
	}
	if s.Device != device.CPU {
		options := cuda.Options{Kernels: kernels, Ordinal: s.GPU}
		for rank := range r.member.Size() {
			if rank < r.member.Rank() && r.member.Host(rank) == r.member.Host(r.member.Rank()) {
				options.Turn++
			}
			options.Crowded = options.Crowded || rank != r.member.Rank() && r.member.SameProcess(rank)
		}
		gpu, err := cuda.Open(options)
		if err == nil {
			r.device = gpu
			return nil
		}
		// A driver that could not be opened looks like none at all.
		if err = cmp.Or(limits.Probe(), err); s.Device == device.CUDA || !errors.Is(err, cuda.ErrNoGPU) {
			return err
		}
	}
	host, err := cpu.Open(kernels)
	if err == nil {
		r.device = host
	}
	return err
}

// joinGPUs is collective. It chooses the path between the GPUs of a node, and decides how
// ranks that share a GPU wait for each other. It reports whether any wait with the host's help.
func (g *Group) joinGPUs(ctx context.Context) (hostAssisted bool, _ error) {
	if g.settings.Mirror != nil {
		g.params.Paths.Peer = PathPeer
		return false, nil
	}
	p, err := newPathChooser(ctx, g.rankInfo)
	if err == nil {
		err = p.choose(ctx)
	}
	if err != nil {
		return false, err
	}
	together, others := 0, 0
	for rank, theirs := range p.gpus {
		switch {
		case theirs.UUID != p.gpus[g.rank].UUID, g.settings.InTurn && rank != g.rank:
		case g.member.SameProcess(rank):
			together++
		default:
			others++
		}
	}
	if err := g.member.Agree(ctx, cuda.CheckQueues(together)); err != nil {
		return false, err
	}
	if p.gpu.Share(together); others > 0 {
		p.warnOfIdleGPUs()
		g.assistWaits()
	}
	assisted, err := cluster.Gather(ctx, g.member, g.heap.tables.Gated != 0)
	return slices.Contains(assisted, true), err
}

// assistWaits has the host wait in place of the kernels, for a rank whose GPU runs other
// processes too. On the fabric path the host cannot read all mailboxes, so the kernels spin.
func (g *Group) assistWaits() {
	if g.params.Paths.Peer != PathFabric {
		g.heap.tables.Gated = 1
	}
}

// warnOfIdleGPUs is for a rank that shares its GPU with another process. Of the ranks on that
// GPU, the lowest warns if it sees a GPU that no rank uses.
func (p *pathChooser) warnOfIdleGPUs() {
	firstOn := func(uuid string) int {
		return slices.IndexFunc(p.gpus, func(gpu gpuInfo) bool { return gpu.UUID == uuid })
	}
	idle := slices.DeleteFunc(cuda.Visible(), func(uuid string) bool { return firstOn(uuid) >= 0 })
	if len(idle) > 0 && firstOn(p.gpus[p.rank].UUID) == p.rank {
		p.settings.Log.Warn("processes take turns on one GPU while others are idle; in PyTorch, call torch.cuda.set_device(local_rank) before making the group",
			"rank", p.rank, "gpu", p.gpu.Info().Ordinal, "idle", len(idle))
	}
}
