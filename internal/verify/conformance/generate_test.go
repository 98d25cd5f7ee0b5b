package conformance

import (
	"flag"
	"hash/fnv"
	"math"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// sharedCalls is the most calls that use the shared buffer at one time.
const sharedCalls = 5

// callBytes bounds a random case's largest buffer, roughly.
func (s spec) callBytes() int {
	return max(by(s.Path, 2<<20, 1<<20, 16<<20)/max(s.ranks(), 4), 64<<10)
}

// pick draws one of the options, all about equally often, where rapid's own
// generators favour the first. It shrinks towards the first.
func pick[T any](t *rapid.T, options ...T) T {
	n := 0
	for span := 1; span < 4*len(options); span *= 2 {
		if n *= 2; rapid.Bool().Draw(t, "bit") {
			n++
		}
	}
	return options[n%len(options)]
}

func coin(t *rapid.T) bool   { return rapid.Bool().Draw(t, "coin") }
func seldom(t *rapid.T) bool { return pick(t, false, false, false, true) }

var casts = []layout.Cast{layout.CastPlain, layout.CastPowerOfTwo, layout.CastUE8M0, layout.CastMXFP8, layout.CastNVFP4}

// drawExchange draws every option. A topic then sets those that it is about.
func drawExchange(t *rapid.T, s spec) exchange {
	ranks := s.ranks()
	x := exchange{
		Seed:    uint64(rapid.Uint16().Draw(t, "seed")),
		Tokens:  pick(t, 1, 2, 5, 17, 33, 64, 130, by(s.Path, 300, 40, 1500)),
		Spread:  pick(t, equal, equal, uneven, uneven, someEmpty, oneSender, someIdle),
		Experts: pick(t, ranks, 2*ranks, 8, 32*ranks, 3*ranks+1, max(ranks-1, 1), 1, 256),
		TopK:    pick(t, 1, 2, 3, 4, 6, 8, 8, 10, 22, 32, 33, 64),
		Skew:    pick(t, 0, 0, 1, 3.0), Dropped: pick(t, 0, 0, 0.1, 0.7), Repeated: pick(t, 0, 0, 0.3),
		NodesPerToken: pick(t, 0, 0, 1, 2),

		ByRoutingMap: seldom(t), GivenCounts: coin(t), ByExpert: coin(t), Align: pick(t, 0, 1, 3, 8, 128),
		Tree:     plan.Tree{Ranks: coin(t), Nodes: coin(t), ByLastChoice: coin(t)},
		Capacity: coin(t), Capped: seldom(t), Strided: coin(t), Tight: seldom(t), Slack: pick(t, 0, 0, 1, 7),

		RowBytes:   pick(t, 16, 1, 2, 3, 6, 20, 100, 256, 258, 1000, 1024, 2048, 2880, 4097, 7168, 14336),
		ScaleWords: pick(t, 0, 0, 0, 1, 3, 56),
		Cast:       pick(t, layout.CastNone, pick(t, casts...)),
		InScales:   pick(t, rowMajor, padded, columnMajor), OutScales: pick(t, rowMajor, padded, columnMajor, swizzled),
		Weighted: coin(t), KeepWeights: coin(t), ZeroPadding: coin(t), Sparing: seldom(t),

		Hidden: pick(t, 8, 1, 3, 7, 36, 128, 129, 250, 512, 1000, 1024, 2049, 2880, 7168),
		Weigh:  coin(t), SumsWeights: seldom(t), OwnWeights: coin(t), Biases: pick(t, 0, 0, 1, 2, 3),

		SharedOut: seldom(t), SharedIn: seldom(t), Unaligned: seldom(t),
		Values: pick(t, ordinary, cancelling, cancelling, tiny, special),
	}
	x.IDsAgain, x.Element = !seldom(t), pick(t, layout.ElementBF16, layout.ElementBF16, layout.ElementFP16, layout.ElementFP32)
	x.Signalled, x.BlockRows = coin(t), pick(t, 0, 1, 3, 64)
	if s.Path.GPU {
		x.SMs = pick(t, 0, 1, 3, by(s.Path, 0, 1, 5), by(s.Path, 0, 0, 24))
	}
	return x
}

// lawful drops the options that others rule out.
func (x exchange) lawful() exchange {
	x.Experts = min(x.Experts, layout.MaxExperts)
	x.ByExpert = x.ByExpert && !x.ByRoutingMap
	x.GivenCounts = x.GivenCounts && x.ByRoutingMap
	x.Strided = x.Strided && x.ByExpert && x.Capacity
	x.Room -= x.Room % max(x.Align, 1)
	x.Tight = x.Tight && x.Capacity && !x.Strided
	x.Weighted, x.SumsWeights = x.Weighted && !x.ByRoutingMap, x.SumsWeights && !x.ByRoutingMap
	x.ZeroPadding = x.ZeroPadding && x.ByExpert && !x.Strided
	x.Weigh = x.Weigh && x.ByExpert
	x.IDsAgain = x.IDsAgain && x.ByExpert && !x.Tree.Ranks
	x.OwnWeights = x.OwnWeights && x.SumsWeights
	if x.Cast != layout.CastNone {
		x.RowBytes, x.ScaleWords = mem.Align(x.RowBytes, 16/int(layout.Formats[x.Cast].Bits)), 0
	} else if x.SharedOut && !x.ByExpert {
		x.OutScales = rowMajor
	}
	return x
}

// bytes bounds the size of the exchange's largest buffer.
func (x exchange) bytes(ranks int) int {
	local, tokens := (x.Experts+ranks-1)/ranks, max(x.Tokens+x.Slack, 1)
	rows := ranks * tokens
	if x.Strided {
		rows = local * (ranks*tokens*x.TopK + x.Slack)
		if x.Repeated == 0 && x.NodesPerToken == 0 && x.TopK <= x.Experts {
			rows = local * (ranks*tokens + x.Slack)
		}
	} else if x.ByExpert {
		rows = rows*x.TopK + local*x.Align
	}
	if x.OutScales == swizzled {
		rows += local * 128 / 16
	}
	return rows * (max(x.RowBytes+8*x.ScaleWords+x.RowBytes/16, x.sumBytes()) + 8)
}

// fitted makes an exchange lawful, and small enough for a team and its heap.
func (x exchange) fitted(s spec) exchange {
	x = x.lawful()
	ranks, shrinkRows := s.ranks(), func() { x.RowBytes, x.ScaleWords, x.Hidden = x.RowBytes/4*2+2, x.ScaleWords/2, x.Hidden/2+1 }
	// The least heap holds one token of the known models and no more.
	for x.sumBytes() > 14336 || x.sumBytes()*x.TopK > 14336*8 || x.ByRoutingMap && x.sumBytes()*ranks > 14336*8 {
		x.Hidden /= 2
	}
	for turn := 0; x.bytes(ranks) > s.callBytes(); turn++ {
		switch {
		case turn%3 == 0 && x.Tokens > 2:
			x.Tokens = x.Tokens/2 + 1
		case turn%3 == 1:
			x.Align, x.Slack = x.Align/2, x.Slack/2
		case turn < 30:
			shrinkRows()
		default:
			x.TopK, x.Experts = (x.TopK+1)/2, (x.Experts+1)/2
		}
	}
	if x.Cast == layout.CastNVFP4 {
		x.RowBytes = mem.Align(x.RowBytes, 4)
	}
	return x
}

// drawBursts draws calls on several plans, each of which adjust has seen.
func drawBursts(t *rapid.T, s spec, adjust func(*exchange), split bool) job {
	j := job{Script: bursts}
	for i := range pick(t, 2, 3, 4) {
		x := drawExchange(t, s)
		x.Seed = x.Seed*4 + uint64(i)
		adjust(&x)
		j.Plans = append(j.Plans, x.fitted(s))
	}
	for range by(s.Path, 3, 2, 3) {
		var burst []move
		for range pick(t, 2, 3, sharedCalls) {
			burst = append(burst, move{
				Plan: pick(t, 0, 1, 2, 3) % len(j.Plans), Combine: coin(t), Reroute: coin(t), Split: split && !seldom(t), Reuse: seldom(t),
			})
		}
		j.Bursts = append(j.Bursts, burst)
	}
	return j
}

// scaled applies the flag -cases.
func scaled(cases int) int { return int(math.Ceil(float64(cases) * *moreCases)) }

// property plays that many random jobs. Where a failed team is cheap to replace,
// rapid shrinks a failure.
func (m *team) property(t *testing.T, cases int, draw func(*rapid.T) job) {
	t.Helper()
	cases = scaled(cases)
	// All paths draw the same cases for a team and a topic, as far as sizes allow.
	hash := fnv.New32()
	_, name, _ := strings.Cut(t.Name(), m.Path.Kernels)
	hash.Write([]byte(name))
	first := *seed<<32 + int(hash.Sum32())
	if m.Path.GPU || m.Processes || m.ranks() > 8 {
		var jobs []job
		for i := range cases {
			jobs = append(jobs, rapid.Custom(draw).Example(first+i))
		}
		m.mustPlay(t, jobs...)
		return
	}
	for name, value := range map[string]string{
		"rapid.checks": strconv.Itoa(cases), "rapid.seed": strconv.Itoa(first), "rapid.nofailfile": "true", "rapid.shrinktime": "5s",
	} {
		check(t, flag.Set(name, value))
	}
	// As one value, a job is logged once and not draw by draw.
	jobs := rapid.Custom(draw)
	rapid.Check(t, func(t *rapid.T) {
		if err := m.play(jobs.Draw(t, "job")); err != nil {
			t.Fatal(err)
		}
	})
}
