package shunter

import (
	"context"

	"github.com/shunter-ep/shunter/internal/control/cluster"
)

// Recover makes a broken group work again, and is collective among the ranks that go
// on. It takes every rank that calls it, and waits up to the timeout for those that
// are running. Those that are dead, or silent for 3 s, are [Group.Lost]. It fails
// with [CausePartition] unless its side is a majority, or half with the lowest rank,
// not counting ranks that are proven dead.
//
// If ranks are given, it waits for just those and needs no majority. That also lets
// a lost rank back in, or a new process that has an [Group.Invitation], and works on
// a group that is not broken.
//
// Ranks keep their numbers and their experts. Buffers and captured graphs stay valid,
// but no graph may run during the call, and every plan must be routed anew. After an
// error the group is broken, and Recover may be called again.
func (g *Group) Recover(ctx context.Context, ranks ...int) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	err := g.engine.Recover(ctx, cluster.RecoveryOptions{Ranks: ranks})
	if err == nil {
		// The engine has made their receive halves.
		g.splitCalls = [2]call{}
	}
	return public(err)
}

// Lost returns the ranks that the group goes on without, in ascending order. They
// send nothing, and a choice of one of their experts counts as -1.
func (g *Group) Lost() []int { return g.engine.Lost() }

// Lacking returns the tokens that chose an expert of a lost rank, in ascending order.
// ids has topK experts for each token, out of that many.
func (g *Group) Lacking(ids []int64, topK, experts int) (tokens []int) {
	return g.engine.Lacking(ids, max(topK, 1), experts)
}

// Invitation returns the Config.Invitation with which a new process can take a lost
// rank's place. Keep it as secret as the job's secret.
func (g *Group) Invitation() string { return g.engine.Invitation() }
