package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cpu"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/protocol/round"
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

// shareGPUs is collective. It puts ranks whose GPUs cannot reach each other in different
// nodes, and decides how ranks that share a GPU wait for each other.
func (g *Group) shareGPUs(ctx context.Context, infos []peerInfo, budget *round.Budget) error {
	unreachable, err := g.tryPeers(ctx, infos, budget.Granule)
	if err != nil {
		return err
	}
	if err := g.member.Split(ctx, func(rank int) bool { return !unreachable[rank] }); err != nil {
		return err
	}
	mine, together := infos[g.member.Rank()], 0
	for rank, theirs := range infos {
		switch {
		case theirs.UUID != mine.UUID, g.settings.InTurn && rank != g.Rank():
		case g.member.SameProcess(rank):
			together++
		default:
			mine.SharesGPU = true
			g.heap.tables.Gated = 1
		}
	}
	if err := g.member.Agree(ctx, cuda.CheckQueues(together)); err != nil {
		return err
	}
	if gpu, ok := g.device.(*cuda.Device); ok {
		gpu.Share(together)
	}
	infos, err = cluster.Gather(ctx, g.member, mine)
	for _, theirs := range infos {
		budget.HostMailbox = budget.HostMailbox || theirs.SharesGPU
	}
	return err
}

// tryPeers is collective, and marks the ranks of this node whose GPU's memory
// this rank cannot use. Only mapping some shows that for a GPU that it cannot see.
func (g *Group) tryPeers(ctx context.Context, infos []peerInfo, bytes int64) ([]bool, error) {
	unreachable, uuid := make([]bool, len(infos)), infos[g.Rank()].UUID
	if !slices.ContainsFunc(infos, func(theirs peerInfo) bool { return theirs.UUID != uuid }) {
		return unreachable, nil
	}
	key := func(rank int) string { return fmt.Sprint(g.params.Nonce, " peer ", rank) }
	own, err := g.device.Create(key(g.Rank()), bytes, 0)
	if err == nil {
		defer own.Close()
	}
	if err := g.member.Agree(ctx, err); err != nil {
		return nil, err
	}
	var cause error
	err = g.member.Share(ctx, []*os.File{own.File()}, func(rank int, files []*os.File) error {
		if infos[rank].UUID == uuid {
			return nil
		}
		failure := errors.New("the GPUs have no peer access")
		if g.device.Reaches(infos[rank].UUID) {
			var theirs device.Segment
			if theirs, failure = g.device.Open(key(rank), files[0], bytes); failure == nil {
				return theirs.Close()
			}
		}
		unreachable[rank], cause = true, cmp.Or(cause, failure)
		return nil
	})
	if cause != nil {
		g.settings.Log.Warn("ranks of one host cannot map each other's GPU memory, so their rows go through the network",
			"rank", g.Rank(), "peer", slices.Index(unreachable, true), "reason", cause)
	}
	return unreachable, err
}
