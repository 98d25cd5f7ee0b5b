package simulation

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// caller makes a rank's calls in the order that the engine keeps, and checks their
// results against the reference.
type caller struct {
	// made counts the calls, of which calls has the latest two by parity.
	made  int
	calls [2]*call
	tasks []task
	plans map[*layer]*routed
	// absent keeps it from making more.
	absent bool
}

type call struct {
	layout.Call
	action
	// receive is the half that is yet to be started.
	receive []layout.Step
	// relay counts its leading steps that other ranks need, and waves those that the tokens need.
	relay int
	waves int32
	// refused is set once the headers have shown a refusal. Later steps do nothing.
	refused bool
	// masks counts the ranks that its rank had masked when it was made.
	masks int
	// rounds and reads are kept by the parity of the wave.
	rounds [2]layout.Round
	reads  [2]reads
}

// routed is a rank's plan and buffers for one layer.
type routed struct {
	shape                         plan.Shape
	size                          layout.Summary
	sendTable, recvTable, experts mem.Addr
	// masks and relay channels are those of its dispatch.
	masks    int
	channels int32
}

// plan adds the next tasks, or reports that the rank has none left.
func (r *rank) plan() bool {
	g, older, newer := r.g, r.calls[r.made%2], r.calls[(r.made+1)%2]
	switch {
	case r.failed() || r.absent || r.made == len(g.script):
		r.finish(older)
		r.finish(newer)
	case g.oneIn(4) && r.finish(pick(g.world, older, newer)):
	case r.finish(older):
		// A send follows the finish of the round two before it.
	default:
		c := r.bind(g.script[r.made])
		var schedule round.Schedule
		if c.refuser == r.number {
			c.Header.Fixed.Fault.Code, c.Header.Reason = layout.FaultReason, c.reason()
			g.Refusal(&c.Call, &schedule)
		} else {
			must(g.Schedule(&c.Call, r.request(c), &schedule))
		}
		if newer != nil && (c.Waves > 1 || newer.layer == c.layer) {
			r.finish(newer)
		}
		if c.Waves > 1 {
			g.seen["waves"]++
		} else if newer != nil && newer.receive != nil {
			g.seen["two calls in flight"]++
		}
		if schedule.Sent < len(schedule.Steps) {
			c.receive, c.relay = schedule.Steps[schedule.Sent:], schedule.Relayed-schedule.Sent
		} else {
			r.startRelay(newer)
		}
		r.calls[r.made%2] = c
		r.made++
		r.start(c, schedule.Steps[:schedule.Sent])
	}
	return len(r.tasks) > 0
}

func (r *rank) start(c *call, steps []layout.Step) {
	for i, step := range steps {
		r.tasks = append(r.tasks, task{c, step, i == len(steps)-1 && c.receive == nil})
	}
}

// startRelay starts the relay of a call's receive half, which comes before any wait of a later call.
func (r *rank) startRelay(c *call) {
	if c != nil && c.receive != nil {
		r.start(c, c.receive[:c.relay])
		c.receive, c.relay = c.receive[c.relay:], 0
	}
}

// finish starts a call's receive half, and reports whether it had one left.
func (r *rank) finish(c *call) bool {
	if c == nil || c.receive == nil {
		return false
	}
	if older := r.calls[r.made%2]; older != c {
		r.startRelay(older)
	}
	steps := c.receive
	c.receive = nil
	r.start(c, steps)
	return true
}

func (r *rank) request(c *call) round.Request {
	if c.kind == layout.KindCount {
		return round.Request{Exact: true, Route: true}
	}
	capacity := c.shape.Capacity
	return round.Request{MostTokens: r.plans[c.layer].size.MostTokens, Exact: !capacity, Route: capacity && c.kind == layout.KindDispatch, Split: c.split}
}

// bind gives a call its plan and its buffers.
func (r *rank) bind(a action) *call {
	memory, ids, p := r.g.memory, a.ids[r.number], r.plans[a.layer]
	tokens, rowBytes := len(ids)/a.shape.TopK, 2*int64(a.hidden)
	if p == nil {
		p = &routed{shape: a.shape}
		p.shape.Tokens = tokens
		tables, bytes := p.shape.Tables(&r.tables, 0)
		p.sendTable, p.size, r.plans[a.layer] = memory.take(bytes), p.shape.Worst(&r.tables, &tables), p
	}
	c := &call{action: a, masks: len(r.maskOrder), Call: layout.Call{CallState: int32(r.made % layout.CallStates), IDs: mem.PtrTo(ids)}}
	c.Header.Fixed.Signature, c.Header.Fixed.Tokens = a.signature(), int64(tokens)
	c.Plan, _ = p.shape.Tables(&r.tables, p.sendTable)
	switch a.kind {
	case layout.KindCount:
		r.controlBlock.Counted = 0
		return c
	case layout.KindDispatch:
		p.recvTable, p.experts = memory.take(plan.PlaceArrivals(&c.Plan, p.size, 0)), memory.take(p.size.Rows*rowBytes)
		c.In, c.Out = memory.take(int64(tokens)*rowBytes), p.experts
		for token := range tokens {
			copy(mem.Slice[uint16](c.In.Add(int64(token)*rowBytes), a.hidden), a.rows.Token(r.number, token))
		}
	default:
		c.In, c.Out, c.Hidden = p.experts, memory.take(int64(tokens)*rowBytes), int32(a.hidden)
	}
	plan.PlaceArrivals(&c.Plan, p.size, p.recvTable)
	return c
}

func (l *layer) reason() (text [layout.ReasonBytes]byte) {
	copy(text[:], mem.Bytes(pool.Token(l.refuser, l.number)))
	return text
}

// collectRefusal follows a call's first wait for all ranks.
func (r *rank) collectRefusal(c *call) {
	controlBlock, due := r.controlBlock, c.refuser >= 0 && c.refuser != r.number
	if due != (controlBlock.Refusals != controlBlock.Collected) || due && (int(controlBlock.Refusal.Rank) != c.refuser || controlBlock.Refusal.Header.Reason != c.reason()) {
		violate("wrong header on rank %d in round %d", r.number, c.rounds[0])
	}
	controlBlock.Collected, c.refused = controlBlock.Refusals, c.refuser >= 0
}

// finished checks a call's results, and plays the experts after a dispatch.
func (r *rank) finished(c *call) {
	p, self := r.plans[c.layer], r.number
	if c.kind == layout.KindDispatch {
		p.masks, p.channels = c.masks, c.Geometry.Channels
	}
	var err error
	switch sums := func() []uint16 { return mem.Slice[uint16](c.Out, p.shape.Tokens*c.hidden) }; {
	case r.failed():
		if c.kind == layout.KindCombine && slices.ContainsFunc(sums(), func(v uint16) bool { return v != layout.NaN }) {
			violate("a combine of rank %d has failed, but its rows look like results", self)
		}
		return
	case r.g.shrunk && c.kind == layout.KindDispatch:
		r.playExperts(c)
		return
	case r.g.shrunk:
		r.checkSums(c, sums())
		return
	case c.refused:
		r.g.seen["refusals"]++
		return
	case c.kind == layout.KindCount:
		if p.size = r.controlBlock.Summary; r.controlBlock.Counted == 0 || int(p.size.Rows) != c.want.Place(self).Size {
			violate("wrong result of the count of layer %d on rank %d: %+v", c.number, self, p.size)
		}
	case c.kind == layout.KindDispatch:
		place, rows := c.want.Place(self), mem.Slice[uint16](p.experts, int(p.size.Rows)*c.hidden)
		err = place.CheckRows(mem.Bytes(rows), 2*c.hidden, func(source, token int) []byte { return mem.Bytes(c.rows.Token(source, token)) })
		for i := 0; err == nil && i < len(place.Rows); i++ {
			row := place.Rows[i]
			copy(rows[row.At*c.hidden:], c.rows.Output(row.Source, row.Token, self, row.Choice))
		}
	default:
		want := reference.Combine{Layer: c.want, Rank: self, Hidden: c.hidden, Row: func(token, rank, choice int) []uint16 {
			return c.rows.Output(self, token, rank, choice)
		}}
		err = want.Check(sums())
	}
	if err != nil {
		violate("wrong result in layer %d: %v", c.number, err)
	}
	r.g.seen["exact calls"]++
}
