package engine

import (
	"cmp"
	"context"
	"strings"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// call is a call with its steps. Its storage is reused.
type call struct {
	layout.Call
	schedule round.Schedule
	queue    device.Queue
	// pending is set while its receive half has yet to be started.
	pending bool
}

// routes reports whether the call's steps make its plan anew.
func (c *call) routes() bool { return c.schedule.Steps[0].Op == layout.OpRoute }

// needsFinished reports whether a pending call has a plan that this one would
// overwrite, or would dispatch again before that call has given it its name.
func (c *call) needsFinished(earlier *call) bool {
	if !earlier.pending || earlier.Plan.Head != c.Plan.Head {
		return false
	}
	return c.routes() || earlier.routes() && c.Signature().Kind == layout.KindDispatch
}

// Sent describes a call whose send half has been started.
type Sent struct {
	// Serial names the call to Receive.
	Serial uint64
	// Waves is the number of rounds that the call takes.
	Waves int
}

// begin returns the storage for the next call. The call that had it must be
// finished first, since a send follows the finish of the round two before it.
func (g *Group) begin(ctx context.Context, q device.Queue) (*call, error) {
	if g.closed {
		return nil, ErrClosed
	}
	if g.failure != nil {
		return nil, g.failure
	}
	c := &g.calls[(g.serial+1)%2]
	if err := g.finish(ctx, c, c.queue.Stream); err != nil {
		return nil, err
	}
	g.serial++
	c.Call, c.queue = layout.Call{Serial: g.serial, CallState: int32(g.serial % layout.CallStates)}, q
	return c, nil
}

// send schedules a call and starts its send half. If the caller has found a
// reason to refuse it, the call still takes its round, to tell the others.
func (g *Group) send(ctx context.Context, c *call, request round.Request, reason error) (Sent, error) {
	if reason == nil {
		reason = g.scheduler.Schedule(&c.Call, request, &c.schedule)
	}
	var refusal error
	if reason != nil {
		refusal = g.refuse(c, reason)
	}
	if c.queue.SMs = cmp.Or(c.queue.SMs, g.settings.SMs); c.queue.SMs == 0 && request.Exact {
		c.queue.SMs = defaultSMs
	}
	if earlier := &g.calls[(g.serial+1)%2]; c.Waves > 1 || c.needsFinished(earlier) {
		if err := g.finish(ctx, earlier, earlier.queue.Stream); err != nil {
			return Sent{}, err
		}
	}
	steps := c.schedule.Steps
	c.pending = c.schedule.Sent < len(steps)
	if err := g.run(ctx, c, steps[:c.schedule.Sent]); err != nil {
		return Sent{}, err
	}
	if refusal != nil && request.Split {
		g.outcomes.keep(c.Serial, c.Serial, refusal)
	}
	return Sent{Serial: c.Serial, Waves: int(c.Waves)}, cmp.Or(g.checkCall(ctx, c.Serial), refusal)
}

// refuse turns a call into one that only tells the others the reason.
func (g *Group) refuse(c *call, reason error) error {
	kind, text := c.Signature().Kind, reason.Error()
	c.Call = layout.Call{Serial: c.Serial, CallState: c.CallState}
	c.Header.Fixed.Fault.Code = layout.FaultReason
	if len(text) > layout.ReasonBytes {
		text = strings.ToValidUTF8(text[:layout.ReasonBytes-3], "") + "..."
	}
	// The kind says what was refused. The call has no outputs to poison.
	c.Signature().Kind = kind
	copy(c.Header.Reason[:], text)
	g.scheduler.Refusal(&c.Call, &c.schedule)
	return g.refusedBy(g.Rank(), kind, reason.Error())
}

func (g *Group) finish(ctx context.Context, c *call, stream device.Stream) error {
	if !c.pending {
		return nil
	}
	c.queue.Lasting = c.queue.Lasting && stream == c.queue.Stream
	c.pending, c.queue.Stream = false, stream
	return g.run(ctx, c, c.schedule.Steps[c.schedule.Sent:])
}

func (g *Group) run(ctx context.Context, c *call, steps []layout.Step) error {
	if err := g.device.Run(ctx, &c.Call, steps, c.queue); err != nil {
		g.failure = g.deviceFailure(err)
	}
	g.withdrawAbort(ctx)
	if g.charter.Kind == device.CPU {
		// The steps have run, so their refusal waits for whoever asks about this call.
		_ = g.collectRefusal()
	}
	return g.failure
}

// finishPending starts every receive half that is due, and returns the serial of the
// oldest call that had one, or that of the next call.
func (g *Group) finishPending(ctx context.Context) (oldest uint64) {
	oldest = g.serial + 1
	for _, c := range [...]*call{&g.calls[(g.serial+1)%2], &g.calls[g.serial%2]} {
		if c.pending {
			oldest = min(oldest, c.Serial)
		}
		_ = g.finish(ctx, c, c.queue.Stream) // Any failure is kept in the group.
	}
	return oldest
}

// keepFailure lets the group's failure outlast a recovery for the calls that it has
// poisoned: those from the one whose wait failed, or from the given serial if that is lower.
func (g *Group) keepFailure(first uint64) {
	if controlBlock := g.controlBlock.Load(); atomic.LoadUint32(&controlBlock.Failed) != 0 {
		first = min(first, controlBlock.Failure.Serial)
	}
	if first <= g.serial {
		g.outcomes.keep(first, g.serial, g.failure)
	}
}

// Receive starts the receive half of a split call on a stream. It does nothing
// if that has happened already: two calls at most are in flight, so a third
// finishes the first, and a call of several waves finishes all. So does a
// dispatch or count with the same plan, if either of the two routes it. Once the
// call is known to have failed, Receive returns its error every time.
func (g *Group) Receive(ctx context.Context, serial uint64, stream device.Stream) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return ErrClosed
	}
	if serial == g.serial || serial+1 == g.serial {
		if err := g.finish(ctx, &g.calls[serial%2], stream); err != nil {
			return err
		}
	}
	return g.checkCall(ctx, serial)
}

// Refuse takes the place of a call that the caller cannot make, so that the
// other ranks fail theirs with the same reason. It returns that failure.
func (g *Group) Refuse(ctx context.Context, kind layout.Kind, reason error, q device.Queue) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	c, err := g.begin(ctx, q)
	if err != nil {
		return err
	}
	c.Signature().Kind = kind
	_, err = g.send(ctx, c, round.Request{}, reason)
	return err
}

// Sync waits for the work on a stream, and then checks the group. If ctx ends
// first, the waits in progress fail.
func (g *Group) Sync(ctx context.Context, stream device.Stream) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.sync(ctx, stream)
}

func (g *Group) sync(ctx context.Context, stream device.Stream) error {
	if g.closed {
		return ErrClosed
	}
	if g.retired {
		return g.failure
	}
	if err := g.device.Sync(ctx, stream); err != nil && g.failure == nil {
		g.failure = g.deviceFailure(err)
	}
	g.withdrawAbort(ctx)
	return g.check(ctx)
}

// Check returns the failure of a round that has ended. It waits for no round,
// only for the diagnosis of one that has failed. It returns a GPU's refusal once,
// and any other failure for good. On the CPU a refusal goes to its own call alone.
//
// Nor does it wait for another goroutine's call. It leaves a refusal to that call,
// and returns what is known of any other failure.
func (g *Group) Check() error {
	for start := clock.Now(); !g.mu.TryLock(); time.Sleep(time.Millisecond) {
		var verdict *Error
		g.swap(func() { verdict = g.monitor.verdict.Load() })
		switch {
		case verdict != nil:
			return verdict
		case !g.Troubled():
			return nil
		case clock.Since(start) > checkGrace:
			return g.undiagnosed()
		}
	}
	defer g.mu.Unlock()
	if g.closed {
		return ErrClosed
	}
	return g.check(context.Background())
}

// checkGrace is how long Check, once it has something to report, waits for another call to end.
const checkGrace = 100 * time.Millisecond

// undiagnosed returns an error if a round has failed, without its cause.
func (g *Group) undiagnosed() (err error) {
	g.onControlBlock(func(b *layout.ControlBlock) {
		if atomic.LoadUint32(&b.Failed) != 0 {
			err = &Error{causes: []error{ErrBroken}, message: "a round has failed; the call that another thread is making returns the cause, or recovers the group"}
		}
	})
	return err
}
