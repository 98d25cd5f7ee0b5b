package bench

import (
	"cmp"
	"context"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
)

// operation is one of the calls that are timed.
type operation struct {
	name string
	// start makes the call, which on a GPU only queues it.
	start func(r *rank, ctx context.Context, q device.Queue, split bool) error
	// outputs lists what it writes.
	outputs func(r *rank) []table
	// waits is set if the host waits within the call.
	waits bool
}

var (
	dispatching = operation{name: "dispatch", start: (*rank).startDispatch, outputs: (*rank).dispatched}
	combining   = operation{name: "combine", start: (*rank).startCombine, outputs: (*rank).combined}
	planning    = operation{name: "planning", start: (*rank).startFresh, outputs: (*rank).dispatched, waits: true}
)

func (r *rank) startDispatch(ctx context.Context, q device.Queue, split bool) (err error) {
	if r.dispatch.Route {
		if err := r.place(q); err != nil {
			return err
		}
	}
	r.dispatch.Split = split
	r.sent, err = r.Dispatch(ctx, &r.plan, &r.dispatch, q)
	return err
}

func (r *rank) startCombine(ctx context.Context, q device.Queue, split bool) (err error) {
	r.combine.Split = split
	r.sent, err = r.Combine(ctx, &r.plan, &r.combine, q)
	return err
}

// startFresh plans anew, in the memory that the plan already has.
func (r *rank) startFresh(ctx context.Context, q device.Queue, split bool) error {
	if err := r.count(ctx); err != nil {
		return err
	}
	return r.startDispatch(ctx, q, split)
}

// call makes a call on the rank's own stream, and waits for it.
func (r *rank) call(ctx context.Context, op *operation) error {
	if err := op.start(r, ctx, r.queue(), false); err != nil {
		return err
	}
	return r.wait(ctx)
}

// spinTime is how long a wait polls the GPU without a pause. Sleeping would add
// tens of microseconds to a sample, which is nothing beside a longer call.
const spinTime = 50 * time.Millisecond

// wait returns as soon as the rank's stream is idle.
func (r *rank) wait(ctx context.Context) error {
	if r.gpu == nil {
		return nil
	}
	done, err := r.gpu.poll(spinTime)
	if done {
		return r.Check()
	}
	return cmp.Or(r.Sync(ctx, r.Queue().Stream), err)
}
