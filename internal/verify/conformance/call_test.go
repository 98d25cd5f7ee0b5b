package conformance

import (
	"cmp"
	"fmt"
	"math/rand/v2"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// route is one routing of an exchange, as one rank sees it.
type route struct {
	*routing
	place  *reference.Placement
	tokens int
}

// livePlan is one rank's plan for an exchange.
type livePlan struct {
	exchange
	plan  engine.Plan
	queue device.Queue
	route
	// input has the ids or the routing map, and counts what a routing map cannot say.
	input, counts *buffer
	// routingMap is the one beside the ids.
	routingMap           *buffer
	sendTable, recvTable *buffer
	// calls counts those that have been prepared, each with other rows.
	calls int
}

func (r *rank) routeOf(x exchange) route {
	x.lost = r.lost
	l := r.layers.get(x, r.Topology().Node)
	return route{l, l.Place(r.Rank()), l.Tokens(r.Rank())}
}

// newPlan makes a plan and its inputs, without any call.
func (r *rank) newPlan(x exchange) *livePlan {
	if x.SharedIn || x.SharedOut {
		r.needShared()
	}
	p := &livePlan{exchange: x, queue: r.queue(&x), route: r.routeOf(x)}
	shape := plan.Shape{
		Tokens: x.Tokens, TopK: x.TopK, Experts: p.routing.Experts, ByRoutingMap: x.ByRoutingMap, ByExpert: x.ByExpert,
		Align: x.Align, ExpertStride: p.ExpertStride, Tree: x.Tree, Capacity: x.Capacity, Cap: p.cap,
	}
	if x.Truncates {
		shape.Truncates, shape.MaxRows = true, x.Room
	} else if x.Tight {
		shape.MaxRows = max(p.place.Size, 1)
	}
	r.reshape(p, shape)
	r.routeInputs(p)
	return p
}

// reshape gives a plan a shape, whose tokens are the most that it will have.
func (r *rank) reshape(p *livePlan, shape plan.Shape) {
	var err error
	p.plan, err = r.NewPlan(shape)
	r.must(err)
	if !shape.Capacity {
		p.plan.SetTokens(p.tokens)
	}
	p.sendTable = r.tables("the plan's send table", p.plan.SendTableBytes())
	p.plan.SendTable = p.sendTable.span()
	if shape.Capacity {
		r.allocAway(p)
	}
}

func (r *rank) allocAway(p *livePlan) {
	p.recvTable = r.tables("the plan's receive table", p.plan.RecvTableBytes())
	p.plan.RecvTable = p.recvTable.span()
}

func (r *rank) tables(name string, bytes int64) *buffer {
	b := r.alloc(request{name: name, rows: 1, words: int(bytes), wordBytes: 1, skew: 64})
	if b != nil {
		b.loose = true
	}
	return b
}

func (r *rank) routeInputs(p *livePlan) {
	c := r.newCall(p, "routing")
	if !p.ByRoutingMap {
		p.input = c.buffer("IDs", p.tokens, p.TopK, 8)
		copy(view[int64](p.input), p.IDs[r.Rank()])
		if p.MapBeside {
			c.mapBesideIDs()
		}
		return
	}
	p.input = c.buffer("RoutingMap", p.tokens, r.Size(), 1)
	copy(view[byte](p.input), p.RoutingMaps[r.Rank()])
	if p.GivenCounts {
		p.counts = c.buffer("the routing map's ExpertCounts", p.routing.Experts, 1, 4)
		copy(view[int32](p.counts), p.routing.GivenCounts[r.Rank()])
	}
}

func (p *livePlan) routingArgument() engine.Routing {
	if p.ByRoutingMap {
		return engine.Routing{Map: p.input.span(), ExpertCounts: p.counts.span()}
	}
	return engine.Routing{IDs: p.input.span(), Map: p.routingMap.span(), ExpertCounts: p.counts.span()}
}

// count counts a plan with exact sizing, and checks the sizes.
func (r *rank) count(p *livePlan) {
	r.doing = "count"
	r.flush()
	r.must(r.Count(r.ctx, &p.plan, p.routingArgument(), p.queue))
	const format = "%d rows, %d arrivals and the counts %v"
	want := fmt.Sprintf(format, p.place.Size, p.place.Arrivals, p.place.Counts)
	if got := fmt.Sprintf(format, p.plan.Rows(), p.plan.Arrivals(), p.plan.ExpertCounts()); got != want {
		r.failf("wanted %s, got %s", want, got)
	}
}

// readyPlan returns a plan that can be dispatched.
func (r *rank) readyPlan(x exchange) *livePlan {
	p := r.newPlan(x)
	if !x.Capacity {
		r.count(p)
		r.allocAway(p)
	}
	return p
}

// call is a dispatch or a combine with its buffers.
type call struct {
	r *rank
	p *livePlan
	route
	name   string
	seed   uint64
	random *rand.Rand

	dispatch *engine.Dispatch
	combine  *engine.Combine
	// recount has a plan with exact sizing counted again first.
	recount bool
	sent    engine.Sent

	// buffers holds all that are checked, and early the inputs that are free once
	// the send half has run.
	buffers, early         []*buffer
	out, idsAgain, signals *buffer
	// succeed and poison turn the buffers' images into what is expected of the call.
	succeed, poison func()
}

func (r *rank) newCall(p *livePlan, kind string) *call {
	p.calls++
	c := &call{r: r, p: p, route: p.route, name: fmt.Sprintf("%s of the plan with seed %d", kind, p.Seed), seed: p.Seed<<16 + uint64(p.calls)}
	// Choices that move buffers stay the same when only the seed changes.
	c.random = rand.New(rand.NewPCG(uint64(p.calls+p.Tokens+p.Hidden), uint64(r.Rank())))
	c.buffers = []*buffer{p.input, p.counts, p.routingMap, p.sendTable, p.recvTable}
	return c
}

func (c *call) buffer(name string, rows, words, wordBytes int) *buffer {
	return c.bufferIn(false, name, rows, words, wordBytes)
}

func (c *call) bufferIn(shared bool, name string, rows, words, wordBytes int) *buffer {
	q := request{name: name, rows: rows, words: words, wordBytes: wordBytes, shared: shared}
	if c.p.Unaligned && shared {
		q.skew = 16 * c.random.IntN(8)
	} else if c.p.Unaligned {
		q.skew = wordBytes * c.random.IntN(16)
	}
	b := c.r.alloc(q)
	c.buffers = append(c.buffers, b)
	return b
}

// optional returns an output that the call may leave out.
func (c *call) optional(possible bool, name string, rows, words, wordBytes int) *buffer {
	if !possible || c.p.Sparing && c.random.IntN(2) == 0 {
		return nil
	}
	return c.buffer(name, rows, words, wordBytes)
}

// start makes the call, whose buffers must have been flushed.
func (c *call) start() (err error) {
	r, p := c.r, c.p
	if c.recount {
		r.count(p)
	}
	r.doing = c.name
	if c.combine != nil {
		c.sent, err = r.Combine(r.ctx, &p.plan, c.combine, p.queue)
		return err
	}
	if c.dispatch.Route {
		p.plan.SetTokens(c.tokens)
	}
	c.sent, err = r.Dispatch(r.ctx, &p.plan, c.dispatch, p.queue)
	return err
}

func (c *call) receive() error {
	c.r.doing = c.name
	return c.r.Receive(c.r.ctx, c.sent.Serial, c.p.queue.Stream)
}

// run makes the whole call, waits for it, and returns its first failure.
func (c *call) run() error {
	c.r.flush()
	return cmp.Or(c.start(), c.receive(), c.r.Sync(c.r.ctx, c.p.queue.Stream))
}

// verify checks calls that have succeeded.
func (r *rank) verify(calls ...*call) {
	for _, c := range calls {
		c.succeed()
	}
	r.compare(calls...)
}

// verifyPoisoned checks calls that have failed.
func (r *rank) verifyPoisoned(calls ...*call) {
	for _, c := range calls {
		c.name += ", which failed"
		c.poison()
	}
	r.compare(calls...)
}

func (r *rank) compare(calls ...*call) {
	var buffers []*buffer
	for _, c := range calls {
		buffers = append(buffers, c.buffers...)
	}
	r.fetch(buffers)
	for _, c := range calls {
		var report string
		for _, b := range c.buffers {
			if text, row := b.difference(); text != "" {
				report += "\n    " + text + c.explain(b, row)
			}
		}
		if report != "" {
			r.doing = c.name
			r.failf("%d tokens, %d waves:%s", c.tokens, c.sent.Waves, report)
		}
	}
}

// explain says which token a row of the call's output belongs to.
func (c *call) explain(b *buffer, row int) string {
	if b != c.out || row < 0 {
		return ""
	}
	if c.combine != nil && c.IDs != nil {
		return fmt.Sprint("; the token's ids are ", c.IDs[c.r.Rank()][row*c.TopK:][:c.TopK])
	}
	for _, placed := range c.place.Rows {
		if c.dispatch != nil && placed.At == row {
			return fmt.Sprintf("; the first is token %d of rank %d, choice %d", placed.Token, placed.Source, placed.Choice)
		}
	}
	return ""
}
