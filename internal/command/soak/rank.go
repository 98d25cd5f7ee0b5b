package soak

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"slices"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/shm"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// cpuWindowBytes keeps what the CPU compares in its cache.
const cpuWindowBytes = 256 << 10

// rank runs the iterations of one rank, in memory that it allocates once.
type rank struct {
	*engine.Group
	local *localRanks
	// endpoint is nil unless the network has faults.
	endpoint *countingEndpoint

	// An iteration's buffers all lie in private, or all in shared.
	private mem.Span
	shared  *engine.Shared
	arena   arena
	// host holds the arena's image and its window.
	host  []byte
	plans [livePlans]livePlan
	found findings
	// due is the outage that this rank is to have in the iteration in progress, and dead
	// is set once it has been killed.
	due  *outage
	dead bool
}

// livePlan is a plan, with memory for the tables of any other.
type livePlan struct {
	engine.Plan
	sendTable, recvTable mem.Span
	place                *reference.Placement
}

// findEndpoint is for after each set-up or recovery, which connects the rank anew.
func (r *rank) findEndpoint() {
	if t, ok := r.local.endpoints.Load(r.Rank()); ok {
		r.endpoint = t.(*countingEndpoint)
	}
}

// allocate takes all the memory of the run and touches it, so that later use does
// not look like growth.
func (r *rank) allocate(ctx context.Context) (err error) {
	j, window := r.local.job, cpuWindowBytes
	if r.Device().Info().Kind == device.CUDA {
		window = j.smallBytes()
	}
	if r.shared, err = r.AllocShared(ctx, int64(j.smallBytes())); err != nil {
		return err
	}
	if r.host, err = shm.Private(int64(j.privateBytes() + window)); err != nil {
		return err
	}
	fill(r.host, poison)
	r.arena = arena{Group: r.Group, image: r.host[window:], window: r.host[:window]}
	if r.private, err = r.Alloc(int64(j.privateBytes())); err != nil {
		return err
	}
	var sendTable, recvTable int64
	for _, byMap := range []bool{false, true} {
		p, err := r.NewPlan(plan.Shape{
			Tokens: j.mostTokens(), Cap: j.mostTokens(), Capacity: true, TopK: mostTopK, Experts: j.mostExperts(), ByRoutingMap: byMap,
		})
		if err != nil {
			return err
		}
		sendTable, recvTable = max(sendTable, p.SendTableBytes()), max(recvTable, p.RecvTableBytes())
	}
	for i := range r.plans {
		p := &r.plans[i]
		if p.sendTable, err = r.Alloc(sendTable); err != nil {
			return err
		}
		if p.recvTable, err = r.Alloc(recvTable); err != nil {
			return err
		}
	}
	return r.Write(r.private.Addr, r.arena.image)
}

// runIteration runs an iteration. It returns the first wrong byte, if there is one.
func (r *rank) runIteration(ctx context.Context, x *iterationSpec) (wrong string, err error) {
	x = x.without(r.Lost())
	p, q := &r.plans[x.number%livePlans], r.Queue()
	if x.sms != 0 && r.local.settings.SMs == 0 {
		q.SMs = x.sms
	}
	if !x.reused {
		shape := x.shape
		shape.Tokens, p.place = x.Tokens(r.Rank()), x.Place(r.Rank())
		if p.Plan, err = r.NewPlan(shape); err != nil {
			return "", err
		}
		p.SendTable, p.RecvTable = p.sendTable, p.recvTable
	}
	if r.arena.reset(r.private); x.shared {
		r.arena.reset(r.shared.Span)
	}
	t := newIteration(x, r.Rank(), p.place, r.local.pool, &r.arena)
	if x.shared {
		t.dispatch.Shared, t.combine.Shared = r.shared, r.shared
	}
	if err := r.arena.upload(); err != nil {
		return "", err
	}
	if wrong, err = r.calls(ctx, t, p, q); err != nil {
		return wrong, err
	}
	// A GPU works meanwhile.
	t.expectDispatch()
	t.expectCombine()
	if err := r.Sync(ctx, q.Stream); err != nil {
		return "", err
	}
	if r.local.tamper != nil {
		r.local.tamper(r, t)
	}
	return r.arena.verify()
}

// calls makes the calls of an iteration, which a GPU only queues.
func (r *rank) calls(ctx context.Context, t *iteration, p *livePlan, q device.Queue) (wrong string, err error) {
	r.inject(ctx, t.number, 0)
	if !t.shape.Capacity && !t.reused {
		if err := r.Count(ctx, &p.Plan, t.dispatch.Routing, q); err != nil {
			return "", err
		}
		if p.Rows() != p.place.Size || !slices.Equal(p.ExpertCounts(), p.place.Counts) {
			wrong = fmt.Sprintf("the count found %d rows and %v per expert, but should find %d and %v", p.Rows(), p.ExpertCounts(), p.place.Size, p.place.Counts)
			return wrong, r.Refuse(ctx, layout.KindDispatch, errors.New(wrong), q)
		}
	}
	finish := func(sent engine.Sent, err error) error {
		if r.found.Waves = max(r.found.Waves, sent.Waves); err != nil || !t.split {
			return err
		}
		return r.Receive(ctx, sent.Serial, q.Stream)
	}
	if err := finish(r.Dispatch(ctx, &p.Plan, &t.dispatch, q)); err != nil {
		return "", err
	}
	r.inject(ctx, t.number, 1)
	if err := finish(r.Combine(ctx, &p.Plan, &t.combine, q)); err != nil || r.endpoint == nil {
		return "", err
	}
	err = r.Sync(ctx, q.Stream)
	r.found.LateAcks += r.endpoint.late.Load()
	r.found.ShutRails = max(r.found.ShutRails, r.endpoint.shut.Load())
	r.found.Rails = max(r.found.Rails, bits.OnesCount32(r.endpoint.rails.Load()))
	return "", err
}

func (r *rank) inject(ctx context.Context, iteration, call int) {
	if o := r.due; o != nil && o.Call == call {
		r.due = nil
		r.causeOutage(ctx, o.Kind)
	}
	for _, f := range r.local.faults {
		if f.beforeCall != nil {
			f.beforeCall(ctx, r, iteration, call)
		}
	}
}
