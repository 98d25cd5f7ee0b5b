package conformance

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
)

func (j job) blames(rank int) bool { return slices.Contains(j.Culprits, rank) }

// expect ends the job unless err is of the kind, blames those ranks, if any are
// given, and has all the phrases.
func (r *rank) expect(err, kind error, culprits []int, phrases ...string) {
	var failed *engine.Error
	if !errors.Is(err, kind) || !errors.As(err, &failed) {
		r.failf("wanted the error %q, got: %v", kind, err)
	}
	if culprits != nil && !slices.Equal(failed.Ranks, culprits) {
		r.failf("wanted the ranks %v blamed, got %v: %v", culprits, failed.Ranks, err)
	}
	for _, culprit := range culprits {
		phrases = append(phrases, fmt.Sprintf("rank %d (", culprit))
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			r.failf("wanted %q in the error: %v", phrase, err)
		}
	}
}

// mistake is one rank's part in a call that one of them gets wrong.
type mistake struct {
	*rank
	x       exchange
	culprit int
	guilty  bool
}

// refused makes a call that all ranks must refuse. Its outputs are poisoned on
// each rank whose host has accepted them, and on the others untouched.
func (m mistake) refused(c *call, byHost bool, phrases ...string) {
	m.expect(c.run(), engine.ErrRefused, []int{m.culprit}, phrases...)
	if byHost && m.guilty {
		m.compare(c)
	} else {
		m.verifyPoisoned(c)
	}
}

// dispatched returns a plan that can be combined.
func (m mistake) dispatched() *livePlan {
	p := m.readyPlan(m.x)
	c := m.newDispatch(p, true)
	m.must(c.run())
	m.verify(c)
	return p
}

// mistakes holds each with the exchanges that it applies to.
var mistakes = []struct {
	name           string
	bulk, decoding bool
	make           func(mistake)
}{
	{"bad id", true, true, badID},
	{"ids for a sum that is made elsewhere", false, true, func(m mistake) {
		c := m.newCombine(m.dispatched())
		if m.guilty {
			c.combine.IDs = c.p.input.span()
		}
		m.refused(c, true, "can only be dropped with late weights")
	}},
	{"short output", true, true, func(m mistake) {
		c := m.newCombine(m.dispatched())
		if m.guilty {
			c.combine.Out.Bytes--
		}
		bytes := 2 * m.x.Tokens * m.x.Hidden
		m.refused(c, true, fmt.Sprint(bytes, " bytes are needed"), fmt.Sprint(bytes-1, " were given"))
	}},
	{"no plan", true, false, func(m mistake) { m.swapPlan(engine.Plan{}, "no plan") }},
	{"another group's plan", false, true, func(m mistake) {
		other, err := engine.JoinLocal(m.ctx, engine.Settings{Size: 1, Kernels: "portable", Heap: 1, RaiseHeap: true})
		m.must(err)
		defer other[0].Close()
		foreign, err := other[0].NewPlan(m.newPlan(m.x).plan.Shape())
		m.must(err)
		m.swapPlan(foreign, "another group")
	}},
	{"the caller's reason", true, false, func(m mistake) {
		c := m.newDispatch(m.readyPlan(m.x), true)
		if !m.guilty {
			m.refused(c, true, "the tensor is on the wrong device")
			return
		}
		err := m.Refuse(m.ctx, layout.KindDispatch, errors.New("the tensor is on the wrong device"+strings.Repeat(" é", 200)), c.p.queue)
		m.expect(err, engine.ErrRefused, []int{m.culprit}, "wrong device")
		m.must(m.Sync(m.ctx, c.p.queue.Stream))
	}},
	{"over the cap", false, true, func(m mistake) {
		c := m.newDispatch(m.readyPlan(m.x), true)
		if m.guilty {
			c.tokens = c.cap + 3
		}
		m.refused(c, true, fmt.Sprint(c.cap+3, " tokens"), fmt.Sprint("the cap is ", c.cap))
	}},
	{"different caps", false, true, func(m mistake) {
		if m.guilty {
			m.x.Slack = 2
		}
		c := m.newDispatch(m.readyPlan(m.x), true)
		m.refused(c, false, fmt.Sprint("a cap of ", m.x.Tokens), fmt.Sprint("a cap of ", m.x.Tokens+2))
	}},
	{"different rows", true, false, func(m mistake) {
		p := m.readyPlan(m.x)
		if m.guilty {
			p.RowBytes += 32
		}
		m.refused(m.newDispatch(p, true), false, fmt.Sprint(m.x.RowBytes, " bytes"), fmt.Sprint(m.x.RowBytes+32, " bytes"))
	}},
	{"different types", true, true, func(m mistake) {
		p := m.dispatched()
		if p.Element = layout.ElementBF16; m.guilty {
			p.Element = layout.ElementFP16
		}
		m.refused(m.newCombine(p), false, "BF16", "FP16")
	}},
	{"weights on some ranks", false, true, func(m mistake) {
		p := m.dispatched()
		p.Weigh = !m.guilty
		m.refused(m.newCombine(p), false, "a combine with weights", "a combine with no weights")
	}},
	{"different calls", true, true, func(m mistake) {
		p := m.dispatched()
		c, other := m.newCombine(p), m.newDispatch(p, false)
		if m.guilty {
			c = other
		}
		m.refused(c, false, "a dispatch", "a combine")
		m.roundTrip(p)
	}},
	{"different plans", true, true, func(m mistake) {
		p, other := m.dispatched(), m.dispatched()
		if m.guilty {
			p = other
		}
		m.refused(m.newCombine(p), false, "the plan of round")
	}},
	{"different shared buffers", true, false, func(m mistake) {
		m.x.SharedIn = true
		p := m.dispatched()
		p.SharedIn = !m.guilty
		m.refused(m.newCombine(p), false, "shared buffer", "ordinary memory")
	}},
	{"combine before dispatch", true, false, func(m mistake) {
		m.culprit = 0
		m.refused(m.newCombine(m.readyPlan(m.x)), false, "has not been dispatched")
	}},
	{"crowded expert", false, true, func(m mistake) {
		p := m.readyPlan(m.x)
		if m.guilty {
			fill(view[int64](p.input), 1)
		}
		m.refused(m.newDispatch(p, true), false, fmt.Sprint("expert 1 ", m.x.Tokens*m.x.TopK, " times"), fmt.Sprint("cap of ", p.cap))
	}},
	{"too few rows", false, true, tooFewRows},
	{"before a good call", false, true, refusalInFlight},
}

// swapPlan has the culprit dispatch with a plan that is not the group's.
func (m mistake) swapPlan(wrong engine.Plan, phrase string) {
	c := m.newDispatch(m.readyPlan(m.x), true)
	if m.guilty {
		c.p.plan = wrong
	}
	m.refused(c, true, phrase)
}

func badID(m mistake) {
	for i, id := range []int64{int64(m.x.Experts), -2, 1 << 32, math.MinInt64} {
		p, token, choice := m.newPlan(m.x), m.x.Tokens-2-i, i%m.x.TopK
		if ids := view[int64](p.input); m.guilty {
			// Of several, the first is reported.
			ids[token*m.x.TopK+choice], ids[len(ids)-1] = id, -7
		}
		phrase := fmt.Sprintf("token %d, choice %d has the id %d", token, choice, id)
		if p.Capacity {
			m.refused(m.newDispatch(p, true), false, phrase)
			m.refused(m.newCombine(p), false, phrase)
			continue
		}
		m.flush()
		m.expect(m.Count(m.ctx, &p.plan, p.routingArgument(), p.queue), engine.ErrRefused, []int{m.culprit}, phrase)
		_, err := m.Dispatch(m.ctx, &p.plan, &engine.Dispatch{RowBytes: 1}, p.queue)
		m.expect(cmp.Or(err, m.Sync(m.ctx, p.queue.Stream)), engine.ErrRefused, nil, "the count failed")
		m.must(m.Sync(m.ctx, p.queue.Stream))
	}
}

// changedIDs changes an id after the dispatch, in each way in which late weights' rows
// return. The plan then serves a combine with the right ids.
var changedIDs = script("changed ids", func(r *rank, j job) {
	m := mistake{r, j.Plans[0], j.Culprits[0], j.blames(r.Rank())}
	m.x.Tree, m.x.IDsAgain, m.x.Dropped, m.x.Tokens = plan.Tree{Nodes: true}, true, 0.3, 24
	for i, change := range []func(id int64) int64{
		func(id int64) int64 { return id ^ 1 },
		func(id int64) int64 { return id + 1<<32 },
		func(int64) int64 { return 0 },
		func(int64) int64 { return layout.NoExpert },
	} {
		m.x.SharedIn, m.x.SMs = i%2 == 1, []int{0, 0, 1, 1}[i]
		p := m.dispatched()
		// The last two changes give an expert to a choice that had none.
		ids := p.IDs[m.culprit]
		at := 40 + slices.IndexFunc(ids[40:], func(id int64) bool { return id == -1 == (i >= 2) })
		c := m.newCombine(p)
		c.combine.Split = i == 0
		if again := view[int64](c.idsAgain); m.guilty {
			// Of several, the first is reported.
			again[at+1], again[len(again)-1], again[at] = -7, -7, change(ids[at])
		}
		m.refused(c, false, fmt.Sprintf("token %d, choice %d has the id %d,", at/m.x.TopK, at%m.x.TopK, change(ids[at])), "dispatched with")
		c = m.newCombine(p)
		m.must(c.run())
		m.verify(c)
		m.forget()
	}
})

// tooFewRows fails the dispatch of the one rank that can know, and every combine.
func tooFewRows(m mistake) {
	m.x.Strided, m.x.Tight = false, true
	p := m.newPlan(m.x)
	needed := p.Place(m.culprit).Size
	numbers := []string{fmt.Sprint(needed, " rows were sent"), fmt.Sprint("room for ", needed-1)}
	if shape := p.plan.Shape(); m.guilty {
		shape.MaxRows--
		m.reshape(p, shape)
		place := *p.place
		place.Size, place.Rows = 0, nil
		p.place = &place
	}
	if c := m.newDispatch(p, true); m.guilty {
		m.refused(c, false, numbers...)
	} else {
		m.must(c.run())
		m.verify(c)
	}
	m.refused(m.newCombine(p), false, numbers...)
}

// refusalInFlight has a bad call before a good one, with no wait between them.
// The good call is made all the same. It may report the error only on a GPU, and then
// says that it is another's. Asking for the bad call gives the error every time.
func refusalInFlight(m mistake) {
	bad, good := m.newPlan(m.x), m.newPlan(bulk(m.spec))
	if m.guilty {
		view[int64](bad.input)[0] = -5
	}
	c := m.newDispatch(bad, true)
	c.dispatch.Split = m.Rank()%2 == 0
	m.flush()
	own := cmp.Or(c.start(), c.receive())
	later := cmp.Or(m.Count(m.ctx, &good.plan, good.routingArgument(), good.queue), m.Sync(m.ctx, good.queue.Stream))
	switch {
	case own == nil && m.spec.Path.GPU:
		m.expect(later, engine.ErrRefused, []int{m.culprit}, "the id -5", "not this call, but the one made 1 call before it")
	case later != nil:
		m.failf("a sound call returned the refusal again: %v", later)
	default:
		m.expect(own, engine.ErrRefused, []int{m.culprit}, "the id -5")
	}
	for range 2 {
		m.expect(c.receive(), engine.ErrRefused, []int{m.culprit}, "the id -5")
	}
	m.verifyPoisoned(c)
	m.allocAway(good)
	m.roundTrip(good)
}

// refusals makes a mistake, and then shows that the group is still usable.
var refusals = script("refusals", func(r *rank, j job) {
	for _, m := range mistakes {
		if m.name == j.Fault {
			m.make(mistake{r, j.Plans[0], j.Culprits[0], j.blames(r.Rank())})
		}
	}
	r.must(r.Check())
	r.roundTrip(r.readyPlan(j.Plans[0]))
})

func testRefusals(t *testing.T, m *team, _ int) {
	for i, mistake := range mistakes {
		// Ranks that disagree are measured against rank 0, so that is never to blame.
		j := job{Script: refusals, Fault: mistake.name, Culprits: []int{1 + i%(m.ranks()-1)}}
		if j.Plans = []exchange{bulk(m.spec)}; mistake.bulk {
			m.mustPlay(t, j)
		}
		if j.Plans = []exchange{decode(m.spec)}; mistake.decoding {
			m.mustPlay(t, j)
		}
	}
	m.mustPlay(t, job{Script: refusedWaves, Culprits: []int{m.ranks() - 1}})
}

// refusedWaves refuses a call that would take several waves in the least heap, on
// all ranks but one, which must not leave their rounds out of step.
var refusedWaves = script("refused waves", func(r *rank, j job) {
	x := exchange{Tokens: 90, Experts: r.Size(), TopK: 1, RowBytes: 14336, Hidden: 7168}
	m := mistake{r, x, j.Culprits[0], j.blames(r.Rank())}
	c := m.newCombine(m.dispatched())
	if m.guilty {
		c.combine.Hidden = 0
	}
	m.refused(c, true, "the hidden size is 0")
	c = r.newCombine(c.p)
	r.must(c.run())
	r.verify(c)
})

// hugeToken has all ranks refuse a token that no slot holds.
var hugeToken = script("a huge token", func(r *rank, j job) {
	p := r.readyPlan(j.Plans[0])
	r.expect(r.newDispatch(p, true).run(), engine.ErrRefused, []int{r.Rank()}, "does not fit in a slot", "set SHUNTER_HEAP to at least")
	r.must(r.Sync(r.ctx, p.queue.Stream))
	r.roundTrip(r.readyPlan(bulk(r.spec)))
})
