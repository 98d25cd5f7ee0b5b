package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// A GPU stands idle from a count until its dispatch, so the host spins for the counts. A thread
// that sleeps sees them a hundred microseconds later, or more.
const (
	// briefSpin is the time that a count usually takes on an idle GPU.
	briefSpin = 100 * time.Microsecond
	// CountSpin also covers the work that the caller has queued before the count.
	CountSpin = 50 * time.Millisecond
)

// Count is collective. It routes a plan with exact sizing and waits until the
// ranks have exchanged their counts, which give the plan its sizes. If the error
// is an earlier call's, the plan has them all the same, as Size then reports.
func (g *Group) Count(ctx context.Context, p *Plan, routing Routing, q device.Queue) error {
	return g.finishCount(ctx, p, g.startCount(ctx, p, routing, q))
}

// QueuesCounts reports whether the first part of a count only queues work and spins, and so waits
// for no other rank for longer than CountSpin.
func (g *Group) QueuesCounts() bool { return g.params.Kind == device.CUDA && !g.settings.Shrink }

// counting is a count between its two parts.
type counting struct {
	stream device.Stream
	// sent is set if the count has taken its round, and arrived if the counts are known to be there.
	sent, arrived bool
	err           error
}

// startCount takes the group's lock, which finishCount releases. That may run on another goroutine.
func (g *Group) startCount(ctx context.Context, p *Plan, routing Routing, q device.Queue) counting {
	g.mu.Lock()
	if !g.closed && g.device.Capturing(q.Stream) {
		// A stream that is being captured runs nothing, so there is no round in which to tell the others.
		return counting{err: g.refusedBy(g.rank, layout.KindCount, "exact sizes make the host wait, which a CUDA graph cannot capture; give the call a cap on its tokens")}
	}
	g.recoverAtSafePoint(ctx, q)
	c, err := g.calls.begin(ctx, q)
	if err != nil {
		return counting{err: err}
	}
	// The control block holds one refusal, so that of an earlier call is collected first.
	earlier := g.calls.check(ctx)
	var args checker
	request := p.bind(g, c, layout.KindCount, &args)
	if args.err == nil {
		if p.shape.Capacity {
			args.fail(errors.New("a plan with a cap is routed by its dispatch, not counted"))
		}
		p.sized, request.Route = p.shape.Capacity, true
		routing.bind(c, g.Size(), &args)
	}
	// On a GPU, a refusal that is reported from here on may belong to an earlier call. Only a
	// count that succeeds sets Counted, so that word tells the two cases apart. The host also
	// sees it several microseconds before the driver reports the stream idle.
	block := g.control.block.Load()
	atomic.StoreUint32(&block.Counted, 0)
	_, err = g.calls.send(ctx, c, request, args.err)
	arrived := err == nil && (spinForCounts(ctx, block, briefSpin) || g.maySpin() && spinForCounts(ctx, block, CountSpin-briefSpin))
	return counting{stream: q.Stream, sent: true, arrived: arrived, err: cmp.Or(earlier, err)}
}

func (g *Group) finishCount(ctx context.Context, p *Plan, c counting) error {
	defer g.mu.Unlock()
	switch {
	case !c.sent:
		return c.err
	case c.arrived:
		c.err = cmp.Or(c.err, g.calls.check(ctx))
	default:
		c.err = cmp.Or(c.err, g.calls.sync(ctx, c.stream))
	}
	block := g.control.block.Load()
	if g.health.failure != nil || atomic.LoadUint32(&block.Counted) == 0 {
		return c.err
	}
	p.size, p.sized, p.routed = block.Summary, true, true
	local := int(g.calls.latest[g.calls.serial%2].Plan.LocalExperts)
	p.counts = append(slices.Grow(p.counts[:0], local), g.heap.tables.Counts.Slice(local)...)
	return c.err
}

// maySpin reports whether the caller's core is not needed for the count itself. It may be
// needed by the proxy, by other ranks of the process, or by the host's wait for a shared GPU.
func (g *Group) maySpin() bool {
	return g.params.Kind == device.CUDA && g.heap.tables.Gated == 0 && !g.crowded()
}

// spinForCounts reports whether the counts have come within the limit. It gives up as soon as
// there is an error to report, since they may then never come.
func spinForCounts(ctx context.Context, block *layout.ControlBlock, limit time.Duration) bool {
	for start := time.Now(); atomic.LoadUint32(&block.Counted) == 0; {
		refused := atomic.LoadUint32(&block.Refusals) != atomic.LoadUint32(&block.Collected)
		if refused || block.Broken() || ctx.Err() != nil || time.Since(start) > limit {
			return false
		}
	}
	return true
}
