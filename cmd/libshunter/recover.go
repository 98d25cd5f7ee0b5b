package main

import (
	"context"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// membership holds the arguments of the operations in this file.
type membership struct {
	// Ranks is host memory. For a recovery it has an int64 for each rank that is to go on.
	// For engine.Group.Mirror it has room for an int32 for every rank.
	Ranks  mem.Span
	Rank   int
	Masked bool
}

func recoverGroup(ctx context.Context, g *group, a *arguments) (uint64, error) {
	var options cluster.RecoveryOptions
	for _, rank := range mem.Slice[int64](a.Membership.Ranks.Addr, int(a.Membership.Ranks.Bytes/8)) {
		options.Ranks = append(options.Ranks, int(rank))
	}
	return 0, g.recovered(g.Recover(ctx, options))
}

func cleanMask(ctx context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.recovered(g.CleanMask(ctx, a.Queue.Stream))
}

// recovered takes the result of a recovery. If that succeeded, the next failure has to be
// reported to the caller anew.
func (g *group) recovered(err error) error {
	if err == nil {
		g.reportedBroken.Store(false)
	}
	return err
}

func mask(ctx context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.Mask(ctx, a.Membership.Rank, a.Membership.Masked, a.Queue.Stream)
}

func mirror(_ context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.Mirror(a.Membership.Ranks)
}
