package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/network/proxy"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// BareTime is collective, and returns how long the transport alone takes to send
// that many bytes over each of this rank's links while it receives as many. It
// overwrites the slots, so every call must have finished, on every stream.
func (g *Group) BareTime(ctx context.Context, bytesPerLink int64) (time.Duration, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	n := &g.network
	if n.choice == nil {
		return 0, errors.New("shunter: a group on one node has no transport to time")
	}
	if g.closed {
		return 0, ErrClosed
	}
	ctx, cancel := clock.WithTimeout(ctx, g.settings.Timeout)
	defer cancel()
	err := g.calls.sync(ctx, g.device.Stream())
	if err == nil && g.calls.anyPending() {
		err = errors.New("the transport cannot be timed before every call has been received")
	}
	if err := g.member.Agree(ctx, err); err != nil {
		return 0, err
	}
	sizes, err := cluster.Gather(ctx, g.member, bytesPerLink)
	if err != nil {
		return 0, err
	}
	first := 0
	for g.member.Lost(first) {
		first++
	}
	for rank, bytes := range sizes {
		if !g.member.Lost(rank) && (bytes != sizes[first] || bytes < 0) {
			return 0, fmt.Errorf("shunter: the bytes to time must be the same on all ranks and not negative, but are %d on %s and %d on %s", sizes[first], g.name(first), bytes, g.name(rank))
		}
	}
	defer n.proxy.Resume()
	if err := n.barrier(ctx, n.proxy.Pause(ctx)); err != nil {
		return 0, err
	}
	half := g.heap.WireBytes / 2
	elapsed, err := transport.Measure(ctx, n.bare, transport.Load{
		Peers: g.scheduler.Linked(g.Rank()), BytesPerPeer: bytesPerLink, WindowBytes: half,
		Src: transport.Place{Region: proxy.WireRegion}, Dst: transport.Place{Region: proxy.WireRegion, Offset: half},
	})
	if err := n.barrier(ctx, err); err != nil {
		// Writes may still be under way, and a round would take them for its own.
		g.health.failure = broken(diagnosis.CauseLink, nil, diagnosis.Position{}, err.Error()+thenRecover, err)
		return 0, g.health.failure
	}
	return elapsed, nil
}

// barrier is for ranks whose proxies are paused. All have stopped polling when it returns.
func (n *network) barrier(ctx context.Context, local error) error {
	if err := pollDuring(n.bare, func() error { return n.member.Agree(ctx, local) }); err != nil {
		return err
	}
	return n.member.Agree(ctx, nil)
}
