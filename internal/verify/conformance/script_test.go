package conformance

import (
	"slices"
	"testing"

	"github.com/shunter-ep/shunter/internal/engine"
)

// roundTrips dispatches and combines each plan, and checks after every call.
var roundTrips = script("round trips", func(r *rank, j job) {
	for _, x := range j.Plans {
		r.forget()
		r.roundTrip(r.readyPlan(x))
	}
})

func (r *rank) roundTrip(p *livePlan) (dispatch, combine *call) {
	dispatch = r.newDispatch(p, true)
	r.must(dispatch.run())
	r.verify(dispatch)
	combine = r.newCombine(p)
	r.must(combine.run())
	r.verify(combine)
	return dispatch, combine
}

// inWaves is a round trip that must take several waves.
var inWaves = script("waves", func(r *rank, j job) {
	dispatch, combine := r.roundTrip(r.readyPlan(j.Plans[0]))
	if waves := max(dispatch.sent.Waves, combine.sent.Waves); waves < j.Waves {
		r.failf("the calls took at most %d waves, but the case is meant to need %d", waves, j.Waves)
	}
})

// move is one call of a burst.
type move struct {
	Plan int
	// Combine is ignored for a plan that has yet to be dispatched.
	Combine bool `json:",omitzero"`
	// Reroute gives a dispatch under worst-case sizing other ids and tokens, and
	// has a plan with exact sizing counted again.
	Reroute bool `json:",omitzero"`
	Split   bool `json:",omitzero"`
	// Reuse overwrites a split call's inputs before its receive half.
	Reuse bool `json:",omitzero"`
}

// bursts keeps several plans alive. It makes the calls of a burst one after the
// other, leaves receive halves as late as it can, and checks at the burst's end.
var bursts = script("bursts", func(r *rank, j job) {
	var plans []*livePlan
	for _, x := range j.Plans {
		plans = append(plans, r.readyPlan(x))
	}
	dispatched := make([]bool, len(plans))
	for i, burst := range j.Bursts {
		r.shared.forget()
		var calls []*call
		for _, m := range burst {
			calls = append(calls, r.prepare(plans[m.Plan], m, dispatched[m.Plan]))
			dispatched[m.Plan] = true
		}
		r.flush()
		r.burst(calls, burst)
		r.verify(calls...)
		moved := (i + r.Rank()) % len(plans)
		r.relocate(plans[moved], dispatched[moved])
	}
})

func (r *rank) prepare(p *livePlan, m move, dispatched bool) *call {
	if m.Combine && dispatched {
		c := r.newCombine(p)
		c.combine.Split = m.Split
		return c
	}
	if m.Reroute && p.Capacity && !p.Tight {
		x := p.exchange
		x.Seed += uint64(p.calls) << 32
		if next := r.routeOf(x); next.cap == p.cap && next.Experts == p.routing.Experts {
			p.route = next
			r.routeInputs(p)
		}
	}
	c := r.newDispatch(p, m.Reroute || !dispatched)
	c.dispatch.Split, c.recount = m.Split, m.Reroute && !p.Capacity
	return c
}

func (r *rank) burst(calls []*call, moves []move) {
	latest := map[*livePlan]*call{}
	for i, c := range calls {
		if earlier := latest[c.p]; earlier != nil {
			r.must(earlier.receive())
		}
		latest[c.p] = c
		r.must(c.start())
		if moves[i].Split && moves[i].Reuse {
			r.must(r.Sync(r.ctx, c.p.queue.Stream))
			for _, b := range c.early {
				r.overwrite(b)
			}
		}
	}
	// Ranks need not agree on the order of receive halves.
	calls = slices.Clone(calls)
	if r.Rank()%2 == 1 {
		slices.Reverse(calls)
	}
	for _, c := range calls {
		r.must(c.receive())
	}
	for p := range latest {
		r.must(r.Sync(r.ctx, p.queue.Stream))
	}
}

// relocate moves a plan's tables, as their owner may between calls. It also makes
// a routed plan anew from those.
func (r *rank) relocate(p *livePlan, routed bool) {
	r.flush()
	r.fetch([]*buffer{p.sendTable, p.recvTable})
	for _, b := range []**buffer{&p.sendTable, &p.recvTable} {
		if old := *b; old != nil {
			*b = r.tables(old.name, old.Bytes)
			copy((*b).want, old.got())
			r.overwrite(old)
		}
	}
	if size, _ := p.plan.Size(); routed {
		var err error
		p.plan, err = r.RestorePlan(p.plan.Shape(), size)
		r.must(err)
	}
	p.plan.SendTable, p.plan.RecvTable = p.sendTable.span(), p.recvTable.span()
}

// dispatchLayouts checks DispatchLayout, with some ids that are out of range.
var dispatchLayouts = script("dispatch-layouts", func(r *rank, j job) {
	x := j.Plans[0]
	x.ByRoutingMap = false
	p := r.newPlan(x)
	ids, c := view[int64](p.input), r.newCall(p, "dispatch layout")
	for i := 3; i < len(ids); i += 17 {
		ids[i] = []int64{int64(x.Experts), -2, 1 << 32}[i%3]
	}
	layer, groupRanks := p.Layer, 1+int(x.Seed)%(r.Size()+1)
	layer.IDs = [][]int64{ids}
	want := layer.DispatchLayout(0, groupRanks)
	routingMap, ranks := c.buffer("RoutingMap", p.tokens, r.Size(), 1), c.buffer("RankCounts", r.Size(), 1, 4)
	groups, experts := c.optional(true, "GroupCounts", len(want.GroupCounts), 1, 4), c.buffer("ExpertCounts", x.Experts, 1, 4)
	c.succeed = func() {
		copy(view[byte](routingMap), want.RoutingMap)
		copy(view[int32](ranks), want.RankCounts)
		copy(view[int32](groups), want.GroupCounts)
		copy(view[int32](experts), want.ExpertCounts)
	}
	r.flush()
	r.must(r.DispatchLayout(&engine.DispatchLayout{
		Tokens: p.tokens, TopK: x.TopK, Experts: x.Experts, GroupRanks: groupRanks, IDs: p.input.span(),
		RoutingMap: routingMap.span(), RankCounts: ranks.span(), GroupCounts: groups.span(), ExpertCounts: experts.span(),
	}, p.queue))
	r.must(r.Sync(r.ctx, p.queue.Stream))
	r.verify(c)
})

// allocations counts what rank 0's process allocates for a round trip.
var allocations = script("allocations", func(r *rank, j job) {
	p := r.readyPlan(j.Plans[0])
	dispatch, combine := r.roundTrip(p)
	dispatch.dispatch.Split, combine.combine.Split = p.Capacity, p.Capacity
	routing := p.routingArgument()
	roundTrip := func() {
		if !p.Capacity {
			r.must(r.Count(r.ctx, &p.plan, routing, p.queue))
		}
		for _, c := range [...]*call{dispatch, combine} {
			r.must(c.start())
			r.must(c.receive())
		}
		r.must(r.Sync(r.ctx, p.queue.Stream))
	}
	// The first and the last round trip keep the other ranks' checks out of the count.
	roundTrip()
	defer roundTrip()
	if r.Rank() != 0 {
		for range j.Repeats + 1 {
			roundTrip()
		}
	} else if n := testing.AllocsPerRun(j.Repeats, roundTrip); n != 0 {
		r.failf("a round trip allocates %v times", n)
	}
})
