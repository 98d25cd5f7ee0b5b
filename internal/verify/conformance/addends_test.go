package conformance

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// keptAddends makes two combines that are to keep their addends. The first does, and
// the second is told to sum them, which it does unless it has run in waves.
var keptAddends = script("addends", func(r *rank, j job) {
	p := r.readyPlan(j.Plans[0])
	r.must(r.newDispatch(p, true).run())
	for _, offered := range []bool{false, true} {
		c := r.newCombine(p)
		m, out, biases := c.combine, c.combine.Out, c.combine.Biases
		addends := c.buffer("the addends", p.TopK*c.tokens, p.Hidden, 2)
		m.Split, m.Addends, m.Out, m.Biases = true, p.TopK, addends.span(), [2]mem.Span{}
		r.flush()
		r.must(c.start())
		summing := false
		if offered {
			var err error
			summing, err = r.SumInstead(c.sent.Serial, out, biases)
			if r.must(err); summing != (c.sent.Waves == 1) {
				r.failf("SumInstead reports %v for a call of %d waves", summing, c.sent.Waves)
			}
		}
		r.must(c.receive())
		r.must(r.Sync(r.ctx, p.queue.Stream))
		if late, err := r.SumInstead(c.sent.Serial, out, biases); late || err != nil {
			r.failf("SumInstead reports %v and %v after the receive half", late, err)
		}
		if !summing {
			c.sumOnHost(biases, addends)
		}
		r.verify(c)
	}
})

// sumOnHost adds the addends to the biases as a caller would, and writes the call's output.
func (c *call) sumOnHost(biases [2]mem.Span, addends *buffer) {
	if c.tokens == 0 {
		return
	}
	sums := make([]float32, c.tokens*c.p.Hidden)
	for _, span := range append(biases[:], addends.span()) {
		terms := make([]uint16, span.Bytes/2)
		if len(terms) > 0 {
			c.r.must(c.r.Read(mem.Bytes(terms), span.Addr))
		}
		for i, term := range terms {
			sums[i%len(sums)] += reference.Widen(term)
		}
	}
	c.r.must(c.r.Read(addends.want, addends.span().Addr))
	rounded := make([]uint16, len(sums))
	for i, sum := range sums {
		rounded[i] = reference.Narrow(sum)
	}
	c.r.must(c.r.Write(c.out.span().Addr, mem.Bytes(rounded)))
}

func testAddends(t *testing.T, m *team, cases int) {
	m.property(t, cases, func(t *rapid.T) job {
		x := drawExchange(t, m.spec)
		x.ByRoutingMap, x.Element, x.TopK, x.Weigh = false, layout.ElementBF16, min(x.TopK, 8), x.Weigh && x.Tree.Ranks
		return job{Script: keptAddends, Plans: []exchange{x.fitted(m.spec)}}
	})
	waves := exchange{Tokens: 24, Experts: 2 * m.ranks(), TopK: 2, RowBytes: 16, Hidden: 7168, ByExpert: true, Biases: 3, Values: cancelling}
	waves.Tree.Ranks, waves.Tree.Nodes = true, true
	m.mustPlay(t, job{Script: keptAddends, Plans: []exchange{waves}})
}
