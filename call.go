package shunter

import (
	"context"
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// mostBuffers is the most buffers that a call uses, including the two of its plan.
const mostBuffers = 12

// call collects the memory of a call, to keep it alive and from being freed, and
// the first reason to refuse the call.
type call struct {
	group   *Group
	buffers [mostBuffers]Buffer
	count   int
	reason  error
	// serial is the engine's name for a split call.
	serial uint64
}

// begin takes the group's lock, which end releases.
func (g *Group) begin() *call {
	g.mu.Lock()
	g.current.group = g
	return &g.current
}

func (g *Group) end() {
	g.current = call{}
	g.mu.Unlock()
}

func (c *call) refuse(reason error) {
	if c.reason == nil {
		c.reason = reason
	}
}

// use returns the memory of an argument.
func (c *call) use(name string, b *Buffer) mem.Span {
	var reason error
	switch {
	case !b.given():
		return mem.Span{}
	case b.invalid != nil:
		reason = b.invalid
	case b.block != nil && b.block.group != c.group:
		reason = errors.New("belongs to another group")
	case b.block != nil && b.block.freed:
		reason = errFreed
	case b.Len() > 0 && b.location == onHost && c.group.onGPU:
		reason = errors.New("is host memory, but the group is on a GPU; use Alloc and Write")
	case b.Len() > 0 && b.location == onGPU && !c.group.onGPU:
		reason = errors.New("is GPU memory, but the group is on the CPU")
	}
	if reason != nil {
		c.refuse(fmt.Errorf("%s %w", name, reason))
	}
	c.buffers[c.count] = *b
	c.count++
	if b.span == (mem.Span{}) {
		// The engine would take an empty buffer at address 0 for one that was left
		// out, and so not check that it is large enough.
		return mem.Span{Addr: 64}
	}
	return b.span
}

// mark records in each of the call's allocations that the queued call with that number uses
// it.
func (c *call) mark(number uint64) {
	for _, b := range c.buffers[:c.count] {
		if b.block != nil {
			b.block.queued.Store(number)
		}
	}
}

// plan returns the engine's plan, or nil if the call cannot use it.
func (c *call) plan(p *Plan) *engine.Plan {
	switch {
	case p == nil || p.group == nil:
		c.refuse(errors.New("it was given no plan"))
	case p.group != c.group:
		c.refuse(errors.New("its plan belongs to another group"))
	default:
		c.use("its plan", &p.sendTable)
		c.use("its plan", &p.recvTable)
		return &p.plan
	}
	return nil
}

// refused tells the other ranks why this one cannot make the call.
func (c *call) refused(ctx context.Context, kind layout.Kind, s Stream) error {
	g := c.group
	return g.result(ctx, s, g.engine.Refuse(ctx, kind, c.reason, g.queue(s)))
}

// sent returns the results of a call that the engine has started.
func (c *call) sent(ctx context.Context, s Stream, split bool, sent engine.Sent, err error) (Pending, error) {
	g := c.group
	if err = g.result(ctx, s, err); !split || sent.Serial == 0 {
		return Pending{}, err
	}
	// The engine has finished any call before the previous one.
	if g.splitCalls[1].serial != 0 {
		g.splitCalls[0] = g.splitCalls[1]
	}
	c.serial = sent.Serial
	g.splitCalls[1] = *c
	return Pending{group: g, serial: sent.Serial, stream: s}, err
}

// inFlight reports whether a split call that is not finished uses the block.
func (g *Group) inFlight(b *block) bool {
	for i := range g.splitCalls {
		split := &g.splitCalls[i]
		for j := range split.count {
			if split.buffers[j].block == b {
				return true
			}
		}
	}
	return false
}

// Pending is a split call, whose send half has been made. Two can be in flight on a
// group: the second call after one makes its receive half, unless Finish has. A call
// too large for the heap runs whole in its send half, and so waits for other ranks.
type Pending struct {
	group  *Group
	serial uint64
	stream Stream
}

// Finish makes the receive half, on the call's Stream. The outputs are valid once
// that has run. Finishing again, or finishing the zero Pending, does nothing more.
func (p Pending) Finish(ctx context.Context) error {
	g := p.group
	if g == nil {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	err := g.result(ctx, p.stream, g.engine.Receive(ctx, p.serial, g.queue(p.stream).Stream))
	for i := range g.splitCalls {
		if g.splitCalls[i].serial == p.serial {
			g.splitCalls[i].mark(g.queued.Load())
			g.splitCalls[i] = call{}
		}
	}
	return err
}
