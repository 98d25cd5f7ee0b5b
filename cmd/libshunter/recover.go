package main

import (
	"context"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// membership holds the arguments of the operations in this file.
type membership struct {
	// Ranks is host memory: an int64 for each that a recovery names, or an int32 for
	// every rank of a mirror.
	Ranks  mem.Span
	Rank   int
	Masked bool
}

func recoverGroup(ctx context.Context, g *group, a *arguments) (uint64, error) {
	var wish cluster.RecoveryOptions
	for _, rank := range mem.Slice[int64](a.Membership.Ranks.Addr, int(a.Membership.Ranks.Bytes/8)) {
		wish.Ranks = append(wish.Ranks, int(rank))
	}
	return 0, g.recovered(g.Recover(ctx, wish))
}

func cleanMask(ctx context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.recovered(g.CleanMask(ctx, a.Queue.Stream))
}

// recovered has the next failure count as news again, unless there is an error.
func (g *group) recovered(err error) error {
	if err == nil {
		g.toldBroken.Store(false)
	}
	return err
}

func mask(ctx context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.Mask(ctx, a.Membership.Rank, a.Membership.Masked, a.Queue.Stream)
}

func mirror(_ context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.Mirror(a.Membership.Ranks)
}
