package engine

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// callQueue schedules a rank's calls and gives their steps to the device. At most two calls
// are in flight. The group's lock guards it.
type callQueue struct {
	*rankInfo
	health *health

	// serial counts the calls, and latest holds the last two by the parity of their serials.
	serial uint64
	latest [2]call
}

func (cq *callQueue) anyPending() bool { return cq.latest[0].pending || cq.latest[1].pending }

// call is a call with its steps. Its storage is reused.
type call struct {
	layout.Call
	schedule round.Schedule
	queue    device.Queue
	// pending is set while its receive half has yet to be started.
	pending bool
	// started counts the steps that the device has been given.
	started int
}

// routes reports whether the call's steps make its plan anew.
func (c *call) routes() bool { return c.schedule.Steps[0].Op == layout.OpRoute }

// needsFinished reports whether an earlier call must be finished before this one starts. That
// is so if this call would overwrite the earlier one's plan. It is also so if this call
// dispatches a plan that the earlier one routes, since a plan gets its id in the receive half.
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

// begin returns the storage for the next call. It first finishes the call that had this
// storage, because a round may only be sent once the round two before it has finished.
func (cq *callQueue) begin(ctx context.Context, q device.Queue) (*call, error) {
	if cq.closed {
		return nil, ErrClosed
	}
	if cq.health.failure != nil {
		return nil, cq.health.failure
	}
	c := &cq.latest[(cq.serial+1)%2]
	if err := cq.finish(ctx, c, c.queue.Stream); err != nil {
		return nil, err
	}
	cq.serial++
	c.Call, c.queue = layout.Call{Serial: cq.serial, CallState: int32(cq.serial % layout.CallStates)}, q
	return c, nil
}

// send schedules a call and starts its send half. If the caller has found a
// reason to refuse it, the call still takes its round, to tell the others.
func (cq *callQueue) send(ctx context.Context, c *call, request round.Request, reason error) (Sent, error) {
	if reason == nil {
		reason = cq.scheduler.Schedule(&c.Call, request, &c.schedule)
	}
	var refusal error
	if reason != nil {
		refusal = cq.refuse(c, reason)
	}
	c.queue.SMs = cmp.Or(c.queue.SMs, cq.settings.SMs)
	if earlier := &cq.latest[(cq.serial+1)%2]; c.Waves > 1 || c.needsFinished(earlier) {
		if err := cq.finish(ctx, earlier, earlier.queue.Stream); err != nil {
			return Sent{}, err
		}
	}
	c.pending, c.started = c.schedule.Sent < len(c.schedule.Steps), 0
	if err := cq.runTo(ctx, c, c.schedule.Sent); err != nil {
		return Sent{}, err
	}
	if refusal != nil && request.Split {
		cq.health.outcomes.keep(c.Serial, c.Serial, refusal)
	}
	return Sent{Serial: c.Serial, Waves: int(c.Waves)}, cmp.Or(cq.checkCall(ctx, c.Serial), refusal)
}

// refuse turns a call into one that only tells the others the reason.
func (cq *callQueue) refuse(c *call, reason error) error {
	kind, text := c.Signature().Kind, reason.Error()
	c.Call = layout.Call{Serial: c.Serial, CallState: c.CallState}
	c.Header.Fixed.Fault.Code = layout.FaultReason
	if len(text) > layout.ReasonBytes {
		text = strings.ToValidUTF8(text[:layout.ReasonBytes-3], "") + "..."
	}
	// The kind says what was refused. The call has no outputs to poison.
	c.Signature().Kind = kind
	copy(c.Header.Reason[:], text)
	cq.scheduler.Refusal(&c.Call, &c.schedule)
	return cq.refusedBy(cq.Rank(), kind, reason.Error())
}

func (cq *callQueue) finish(ctx context.Context, c *call, stream device.Stream) error {
	if !c.pending {
		return nil
	}
	c.queue.Lasting = c.queue.Lasting && stream == c.queue.Stream
	c.pending, c.queue.Stream = false, stream
	return cq.runTo(ctx, c, len(c.schedule.Steps))
}

// runTo gives the device a call's steps up to the given one. If those wait, they come after the
// relay of the call before, whose rows go first on the links.
func (cq *callQueue) runTo(ctx context.Context, c *call, end int) error {
	if earlier := &cq.latest[(c.Serial+1)%2]; !c.pending && earlier.pending && earlier.Serial < c.Serial && earlier.started < earlier.schedule.Relayed {
		if err := cq.runTo(ctx, earlier, earlier.schedule.Relayed); err != nil {
			return err
		}
	}
	steps := c.schedule.Steps[c.started:end]
	c.started = end
	if err := cq.device.Run(ctx, &c.Call, steps, c.queue); err != nil {
		cq.health.failure = cq.health.deviceFailure(err)
	}
	cq.health.afterDevice(ctx)
	if cq.params.Kind == device.CPU {
		// On the CPU the steps have already run. A refusal is kept for whoever asks about this
		// call.
		_ = cq.health.collectRefusal()
	}
	return cq.health.failure
}

// finishPending starts every receive half that is due, and returns the serial of the
// oldest call that had one, or that of the next call.
func (cq *callQueue) finishPending(ctx context.Context) (oldest uint64) {
	oldest = cq.serial + 1
	for _, c := range [...]*call{&cq.latest[(cq.serial+1)%2], &cq.latest[cq.serial%2]} {
		if c.pending {
			oldest = min(oldest, c.Serial)
		}
		_ = cq.finish(ctx, c, c.queue.Stream) // Any failure is kept in the group.
	}
	return oldest
}

// Receive starts the receive half of a split call on a stream. It does nothing if a later call
// has already done so. That happens in three cases: a third call finishes the first, since at
// most two are in flight; a call of several waves finishes all earlier ones; and a dispatch or
// count finishes an earlier call with the same plan, if either of them routes it.
//
// Once the call is known to have failed, Receive returns its error every time.
func (g *Group) Receive(ctx context.Context, serial uint64, stream device.Stream) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return ErrClosed
	}
	if serial == g.calls.serial || serial+1 == g.calls.serial {
		if err := g.calls.finish(ctx, &g.calls.latest[serial%2], stream); err != nil {
			return err
		}
	}
	return g.calls.checkCall(ctx, serial)
}

// Refuse takes the place of a call that the caller cannot make, so that the
// other ranks fail theirs with the same reason. It returns that failure.
func (g *Group) Refuse(ctx context.Context, kind layout.Kind, reason error, q device.Queue) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	c, err := g.calls.begin(ctx, q)
	if err != nil {
		return err
	}
	c.Signature().Kind = kind
	_, err = g.calls.send(ctx, c, round.Request{}, reason)
	return err
}

func (cq *callQueue) sync(ctx context.Context, stream device.Stream) error {
	if cq.closed {
		return ErrClosed
	}
	if cq.detached {
		return cq.health.failure
	}
	if cq.device.Capturing(stream) {
		return errors.New("shunter: this call waits for its stream, which a CUDA graph cannot capture; make it outside the capture")
	}
	if err := cq.device.Sync(ctx, stream); err != nil && cq.health.failure == nil {
		cq.health.failure = cq.health.deviceFailure(err)
	}
	cq.health.afterDevice(ctx)
	return cq.check(ctx)
}

// check returns the group's failure, or a refusal that no call has returned yet.
func (cq *callQueue) check(ctx context.Context) error {
	return cq.health.collect(ctx, cq.serial, cq.anyPending())
}

// checkCall returns the failure of a call, or else one that a GPU has reported for another
// call.
func (cq *callQueue) checkCall(ctx context.Context, serial uint64) error {
	// A call that is known to have failed leaves the report of another to a later check.
	if err := cq.health.outcomes.of(serial); err != nil {
		return err
	}
	return cq.health.collect(ctx, serial, cq.anyPending())
}
