package conformance

import (
	"math"
	"testing"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/model"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// topic is a kind of test that any team can play.
type topic struct {
	name string
	test func(t *testing.T, m *team, cases int)
}

// random returns a topic of round trips whose options adjust has seen.
func random(name string, adjust func(*rapid.T, *exchange)) topic {
	return topic{name, func(t *testing.T, m *team, cases int) {
		m.property(t, cases, func(t *rapid.T) job {
			x := drawExchange(t, m.spec)
			adjust(t, &x)
			return job{Script: roundTrips, Plans: []exchange{x.fitted(m.spec)}}
		})
	}}
}

// randomBursts returns a topic of calls on several live plans.
func randomBursts(name string, split bool, adjust func(*rapid.T, *exchange)) topic {
	return topic{name, func(t *testing.T, m *team, cases int) {
		m.property(t, (cases+1)/2, func(t *rapid.T) job {
			return drawBursts(t, m.spec, func(x *exchange) { adjust(t, x) }, split)
		})
	}}
}

// fixed returns a topic of given round trips.
func fixed(name string, list func(spec) []exchange) topic {
	return topic{name, func(t *testing.T, m *team, _ int) {
		var jobs []job
		for i, x := range list(m.spec) {
			x.Seed = uint64(*seed*1000 + i)
			jobs = append(jobs, job{Script: roundTrips, Plans: []exchange{x.lawful()}})
		}
		m.mustPlay(t, jobs...)
	}}
}

// plainly takes away the options that other topics are about.
func plainly(x *exchange) {
	x.ByRoutingMap, x.Capacity, x.SharedIn, x.SharedOut, x.Unaligned, x.SumsWeights = false, false, false, false, false, false
	x.Cast, x.ScaleWords = layout.CastNone, 0
}

var topics = []topic{
	fixed("basic", basics),
	random("by-rank", func(_ *rapid.T, x *exchange) { plainly(x); x.ByExpert = false }),
	random("by-expert", func(_ *rapid.T, x *exchange) { plainly(x); x.ByExpert = true }),
	random("capacity", func(t *rapid.T, x *exchange) { plainly(x); x.Capacity, x.ByExpert = true, !seldom(t) }),
	random("routing-maps", func(t *rapid.T, x *exchange) { x.ByRoutingMap, x.TopK = true, pick(t, 2, 8, 64) }),
	random("maps-beside-ids", func(_ *rapid.T, x *exchange) { x.ByRoutingMap, x.ByExpert, x.MapBeside = false, false, true }),
	{"maps-of-experts", testMapsOfExperts},
	{"truncation", testTruncation},
	random("wide", func(t *rapid.T, x *exchange) {
		x.ByRoutingMap, x.TopK, x.Tokens = false, pick(t, 65, 130, 256), min(x.Tokens, 5)
		// Summed weights beside a row for each choice would not fit in the least heap.
		x.SumsWeights = x.SumsWeights && (x.Tree.Ranks || !x.ByExpert)
	}),
	fixed("wide-weights", func(spec) []exchange {
		x := exchange{Tokens: 3, Experts: 80, TopK: 70, RowBytes: 32, Hidden: 16, SumsWeights: true, Tree: plan.Tree{Ranks: true}}
		byExpert := x
		byExpert.ByExpert = true
		return []exchange{x, byExpert}
	}),
	{"stray-tokens", testStrayTokens},
	{"addends", testAddends},
	random("scales", func(t *rapid.T, x *exchange) { x.Cast, x.ScaleWords = layout.CastNone, pick(t, 1, 2, 23, 56, 224) }),
	random("casts", func(t *rapid.T, x *exchange) { x.Cast = pick(t, casts...) }),
	{"signals", testSignals},
	fixed("every-value", everyValue),
	fixed("trees", trees),
	fixed("types", types),
	random("dropped-choices", func(_ *rapid.T, x *exchange) {
		x.ByRoutingMap, x.ByExpert, x.Tree, x.IDsAgain = false, true, plan.Tree{Nodes: x.Tree.Nodes}, true
	}),
	random("summed-weights", func(_ *rapid.T, x *exchange) { x.ByRoutingMap, x.SumsWeights = false, true }),
	random("unaligned", func(_ *rapid.T, x *exchange) { x.Unaligned = true }),
	random("shared", func(t *rapid.T, x *exchange) {
		x.SharedIn, x.SharedOut, x.SumsWeights = true, true, false
		if x.Tree.Ranks = x.Tree.Ranks && seldom(t); !seldom(t) {
			x.Cast = layout.CastNone
		}
	}),
	random("empty", func(t *rapid.T, x *exchange) {
		x.Tokens, x.Spread, x.Dropped = pick(t, 0, 0, 1, 3), pick(t, oneSender, someEmpty), pick(t, 0, 1.0)
	}),
	random("mixed", func(*rapid.T, *exchange) {}),
	fixed("models", models),
	fixed("limits", limits),
	fixed("large", large),
	{"waves", testWaves},
	{"dispatch-layouts", func(t *testing.T, m *team, cases int) {
		m.property(t, cases, func(t *rapid.T) job {
			return job{Script: dispatchLayouts, Plans: []exchange{drawExchange(t, m.spec).fitted(m.spec)}}
		})
	}},
	randomBursts("orders", false, func(*rapid.T, *exchange) {}),
	randomBursts("split", true, func(*rapid.T, *exchange) {}),
	{"streams", func(t *testing.T, m *team, cases int) {
		randomBursts("", true, func(_ *rapid.T, x *exchange) { x.SecondStream = x.Seed%2 == 1 }).test(t, m, cases)
	}},
	{"deferred-relays", testDeferredRelays},
	{"spare-cap", testSpareCap},
	{"refusals", testRefusals},
	{"changed-ids", func(t *testing.T, m *team, _ int) {
		m.mustPlay(t, job{Script: changedIDs, Plans: []exchange{decode(m.spec)}, Culprits: []int{m.ranks() - 1}})
	}},
	{"allocations", func(t *testing.T, m *team, _ int) {
		for _, x := range []exchange{bulk(m.spec), decode(m.spec)} {
			m.mustPlay(t, job{Script: allocations, Plans: []exchange{x}, Repeats: by(m.Path, 30, 5, 30)})
		}
	}},
}

func TestCalls(t *testing.T) {
	onPaths(t, everyPath, func(t *testing.T, p path) {
		for _, l := range lineups(p) {
			t.Run(l.name, func(t *testing.T) {
				testenv.From(t, l.tier)
				l.Path = p
				if p.Emulated {
					l.cases = testenv.ByTier(t, 1, l.cases, l.cases)
				}
				m := newTeam(t, l.spec)
				// Calls into C draw on a pool, which the race detector drains on purpose.
				allocates := underRace() && (p.GPU || m.settings().Transport != "tcp")
				for _, topic := range topics {
					if l.plays(topic.name) && (topic.name != "allocations" || !allocates) {
						t.Run(topic.name, func(t *testing.T) {
							if !l.playsQuickly(topic.name) {
								p.needTier(t, testenv.Full, testenv.Quick)
							}
							topic.test(t, m, l.cases)
						})
					}
				}
			})
		}
	})
}

// bulk returns a small call as training makes them.
func bulk(s spec) exchange {
	return exchange{Tokens: 9, Experts: 4 * s.ranks(), TopK: 4, RowBytes: 512, Hidden: 256, Weighted: true, Tree: plan.Tree{Nodes: true}}
}

// decode returns a small call as serving makes them.
func decode(s spec) exchange {
	x := bulk(s)
	x.ByExpert, x.Capacity, x.Strided, x.Weigh, x.Tree.Ranks = true, true, true, true, true
	x.Cast, x.OutScales = layout.CastPlain, columnMajor
	return x
}

// basics go from the simplest call to the usual ones, a step at a time.
func basics(s spec) []exchange {
	simplest := exchange{Tokens: 1, Experts: s.ranks(), TopK: 1, RowBytes: 16, Hidden: 8}
	byExpert := bulk(s)
	byExpert.ByExpert, byExpert.Weigh, byExpert.Tree = true, true, plan.Tree{}
	summed := byExpert
	summed.Tree.Ranks = true
	// With the whole GPU, the kernel that packs also routes. The last of these has
	// no rows in its slot.
	ahead, late, pushed := decode(s), decode(s), bulk(s)
	late.Tree, late.IDsAgain = plan.Tree{Nodes: true}, true
	pushed.Capacity, pushed.SharedOut, pushed.Tokens = true, true, max(200/s.ranks(), 1)
	ahead.SMs, late.SMs, pushed.SMs = math.MaxInt32, math.MaxInt32, math.MaxInt32
	return []exchange{simplest, bulk(s), byExpert, summed, decode(s), ahead, late, pushed}
}

// everyValue casts all 65,536 BF16 values, in several kinds of company.
func everyValue(s spec) (list []exchange) {
	const hidden = 2048
	for _, cast := range casts {
		for _, kind := range []values{everyInOrder, everyAnchored, everyScattered} {
			list = append(list, exchange{
				Tokens: 1<<16/hidden/s.ranks() + 1, Experts: s.ranks(), TopK: 1, ByExpert: true,
				RowBytes: 2 * hidden, Cast: cast, Values: kind, Hidden: 8,
			})
		}
	}
	return list
}

// trees sums values whose order shows, by every tree in both layouts.
func trees(s spec) (list []exchange) {
	for bits := range 16 {
		x := exchange{
			Tokens: 7, Experts: 3 * s.ranks(), TopK: 8, Dropped: 0.1, RowBytes: 16, Hidden: 72, Values: cancelling,
			ByExpert: bits&8 != 0, Tree: plan.Tree{Ranks: bits&4 != 0, Nodes: bits&2 != 0, ByLastChoice: bits&1 != 0},
			Biases: bits % 3,
		}
		if x.lawful() != x || x.Tree.Ranks && !x.ByExpert {
			continue
		}
		other := x
		other.Weigh, other.SumsWeights, other.Biases = true, true, 3
		typed := other
		typed.Element, typed.SumsWeights, typed.Hidden = layout.ElementFP16+layout.Element(bits/2%2^bits%2), false, 72+bits/4%2
		list = append(list, x, other, typed)
	}
	return list
}

// types takes FP16 and FP32 through every fan-in: with bulk copies, in vectors and value by value.
func types(s spec) (list []exchange) {
	for i := range 12 {
		x := bulk(s)
		x.Element, x.Values = layout.ElementFP16+layout.Element(i%2), []values{special, cancelling, tiny}[i/4]
		x.ByExpert, x.Weigh, x.Biases, x.Tree = true, true, i%4, plan.Tree{Ranks: i%4 < 2 || i < 4, Nodes: i%4 < 2}
		x.Tokens, x.Hidden, x.SMs = 5, []int{1160, 520, 75}[i%3], []int{1, math.MaxInt32, 0}[i%3]
		list = append(list, x)
	}
	return list
}

// models sends each known model's rows, in turn as training and as serving do.
func models(s spec) (list []exchange) {
	for i, m := range model.All {
		x := exchange{
			Tokens: by(s.Path, 3, 2, 32), Experts: m.Experts, TopK: m.TopK, Skew: 1,
			RowBytes: 2 * m.Hidden, Hidden: m.Hidden, Weighted: true, Tree: plan.Tree{Nodes: true},
		}
		serving := x
		serving.ByExpert, serving.Capacity, serving.Tight, serving.Weigh, serving.Cast = true, true, true, true, layout.CastPowerOfTwo
		serving.Tree.Ranks = i%4 < 2
		if s.Path.realGPU() {
			list = append(list, x, serving)
		} else {
			list = append(list, []exchange{x, serving}[(i+s.ranks())%2])
		}
	}
	return list
}

// limits takes each size to its end.
func limits(s spec) []exchange {
	return []exchange{
		{Tokens: 9, Experts: layout.MaxExperts, TopK: 8, RowBytes: 32, Hidden: 16, ByExpert: true},
		{Tokens: 3, Experts: layout.MaxExperts, TopK: layout.MaxTopK, RowBytes: 32, Hidden: 16, Capacity: true, Weighted: true, SumsWeights: true},
		{Tokens: 2, Experts: 8, TopK: 1, RowBytes: 2 * 32768, Hidden: 32768},
		{Tokens: 2, Experts: 8, TopK: 1, RowBytes: 2 * 32768, Hidden: 32768, ByExpert: true, Weigh: true, Cast: layout.CastUE8M0},
		{Tokens: 5, Experts: 1, TopK: layout.MaxTopK, RowBytes: 1, Hidden: 1, ByExpert: true, Weigh: true, Tree: plan.Tree{Ranks: true}},
		{Tokens: by(s.Path, 2000, 600, 70000), Spread: uneven, Experts: 8, TopK: 2, RowBytes: 2, Hidden: 1, ByExpert: true},
	}
}

// large has enough rows to fill every pipeline of a GPU, and to pass a CPU's cache by.
func large(spec) []exchange {
	x := exchange{Tokens: 512, Experts: 256, TopK: 8, RowBytes: 14336, Hidden: 7168, Weighted: true, Tree: plan.Tree{Nodes: true}}
	byExpert := x
	byExpert.ByExpert, byExpert.Weigh, byExpert.Tree.Ranks, byExpert.RowBytes, byExpert.ScaleWords = true, true, true, 7168, 56
	serving := byExpert
	serving.Tokens, serving.Capacity, serving.Tight, serving.Tree = 128, true, true, plan.Tree{Nodes: true}
	serving.RowBytes, serving.Cast = 14336, layout.CastPlain
	return []exchange{x, byExpert, serving}
}

// testWaves makes calls that are several times the size of a slot in the least heap.
func testWaves(t *testing.T, m *team, cases int) {
	m.property(t, (cases+1)/2, func(t *rapid.T) job {
		x := drawExchange(t, m.spec)
		x.Tokens, x.Experts, x.TopK = by(m.Path, 50, 90, 300), 2*m.ranks(), pick(t, 1, 2, 3)
		x.RowBytes, x.Hidden, x.Align, x.Strided = pick(t, 14336, 14001), pick(t, 7168, 7001), min(x.Align, 8), false
		x.Hidden = x.Hidden * 2 / int(x.Element.Bytes())
		x.SharedIn, x.SharedOut, x.Values, x.Tight = false, false, ordinary, true
		j := job{Script: inWaves, Plans: []exchange{x.lawful()}}
		if m.Heap == 1 {
			j.Waves = 2
		}
		return j
	})
}
