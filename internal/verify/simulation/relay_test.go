package simulation

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// These are the checks of results in a group that shrinks, and the fault of a masked rank that wakes.

// sleeper is a rank whose device and whose writes to other nodes stand still.
type sleeper struct {
	// asleep is set until the others have made that many more steps since the first mask.
	asleep    bool
	stepsLeft int
	writes    []*flight
	// dozed is set once it has missed its turn for a step.
	dozed bool
	// claimed is set between a claim and its rows, and stays so once a rank has been masked.
	claimed bool
}

// oversleep has a rank stand still between any two steps, and go on once it has been masked.
func (g *group) oversleep() {
	r := pick(g.world, g.live...)
	// Its links look broken too, and a warning about those names their other ends.
	g.cause, g.culprits, g.sleeping, g.slowed = diagnosis.CauseAbsent, []int{r.number}, r, true
	r.asleep, r.stepsLeft = true, g.IntN(3*len(g.live)*len(g.script))
	g.note(r.number, "falls asleep")
	r.end()
}

// rouse follows every step after a mask.
func (g *group) rouse() {
	r := g.sleeping
	if r == nil || !r.asleep {
		return
	}
	if r.stepsLeft--; r.stepsLeft >= 0 {
		return
	}
	r.asleep = false
	g.note(r.number, "wakes")
	g.seen["masked ranks that wake"]++
	for _, f := range r.writes {
		f.land()
	}
	if r.dozed {
		r.resume()
	}
}

// exposed reports whether a culprit may have been masked while it wrote to its node's slots.
// The others must then fail before they reuse those.
func (g *group) exposed() bool {
	return !g.anyDied && slices.ContainsFunc(g.live, func(r *rank) bool { return r.claimed && slices.Contains(g.culprits, r.number) })
}

// checkLateLanding requires that no write lands in a slot which ranks of other nodes use again.
func (f *flight) checkLateLanding() {
	g, to := f.g, f.to
	takesPart := func(r *rank) bool { return r.controlBlock.ActiveMask.Alone == 0 && !r.masked.Has(to.number) }
	for _, r := range g.live {
		if takesPart(to) && takesPart(r) && g.Node[r.number] != g.Node[to.number] && int32(r.next-f.round) > layout.Slots && to.masked.Has(f.from.number) {
			violate("a write of round %d from the masked rank %d landed on rank %d, whose slot is in use again", f.round, f.from.number, to.number)
		}
	}
}

// playExperts checks the rows that a dispatch has brought by its plan, and replaces them by the experts'.
func (r *rank) playExperts(c *call) {
	p, active := &c.Plan, &r.controlBlock.ActiveMask
	for source := range r.g.Ranks() {
		if _, ok := r.tables.Source(&c.Call, active, source); !ok || active.Alone != 0 && source != r.number {
			continue
		}
		for index := *p.Bases.At(source); index < *p.Bases.At(source + 1); index++ {
			arrival := p.Arrivals.Add(int(index * p.ArrivalWords)).Slice(int(p.ArrivalWords))
			token := int(arrival[layout.ArrivalToken] % p.Pitch)
			for choice, at := range arrival[layout.ArrivalRows:] {
				if at < 0 {
					continue
				}
				row := mem.Slice[uint16](c.Out.Add(2*int64(at)*int64(c.hidden)), c.hidden)
				if !slices.Equal(row, c.rows.Token(source, token)) {
					violate("wrong result in layer %d: rank %d has another row for token %d of rank %d", c.number, r.number, token, source)
				}
				copy(row, c.rows.Output(source, token, r.number, choice))
			}
		}
	}
}

// checkSums requires that each token is right for a mask that the rank has had during the
// combine. It may be NaN instead only if a rank has been masked since its dispatch began.
func (r *rank) checkSums(c *call, sums []uint16) {
	layer, want := *c.want, make([]uint16, c.hidden)
	sum := reference.Combine{Layer: &layer, Rank: r.number, Hidden: c.hidden, Row: func(token, rank, choice int) []uint16 {
		return c.rows.Output(r.number, token, rank, choice)
	}}
	known := r.maskOrder[:r.plans[c.layer].masks]
	interrupted := r.controlBlock.ActiveMask.Alone != 0 || slices.ContainsFunc(r.g.live, func(other *rank) bool {
		return other.side == r.side && slices.ContainsFunc(other.maskOrder, func(number int) bool { return !slices.Contains(known, number) })
	})
	for token := range layer.Tokens(r.number) {
		got, right := sums[token*c.hidden:][:c.hidden], false
		for masks := c.masks; masks <= len(r.maskOrder) && !right; masks++ {
			if layer.Lost = r.maskOrder[:masks]; slices.Contains(layer.Lost, r.number) {
				layer.Lost = slices.DeleteFunc(slices.Concat(r.g.Members...), func(number int) bool { return number == r.number })
			}
			sum.Token(want, token)
			right = slices.Equal(got, want)
		}
		switch poisoned := !slices.ContainsFunc(got, func(v uint16) bool { return v != layout.NaN }); {
		case right:
		case poisoned && (interrupted || r.lacksRoom(c)):
			r.g.seen["tokens that a loss has made NaN"]++
		default:
			violate("wrong result in layer %d: token %d of rank %d is %x, with the mask %v", c.number, token, r.number, got, r.maskOrder)
		}
	}
	for node := range r.tables.Nodes {
		if c.Plan.Routes == 0 || interrupted {
			break
		}
		if route := *r.tables.OwnRoute(&c.Call, node); route != 0 && route.Relay() != r.g.Via(r.number, int(node)) {
			r.g.seen["exact calls through a standby"]++
		}
	}
}

// lacksRoom reports whether the slots have no relay channel for a standby that the rank needs.
func (r *rank) lacksRoom(c *call) bool {
	channels := min(c.Geometry.Channels, r.plans[c.layer].channels)
	return slices.ContainsFunc(r.controlBlock.Routes[:r.tables.Nodes], func(route layout.Route) bool { return route.Channel() >= channels })
}
