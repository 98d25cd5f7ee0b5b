package report

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/faulty"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

const (
	tokens, topK, hidden = 64, 4, 256
	expertsPerRank       = 8
	layers               = 12
	// rowTime is what an expert takes for a row.
	rowTime = 20 * time.Microsecond
)

// planted is a real group with at most one thing wrong. Its seed chooses all else.
type planted struct {
	cause cause
	seed  uint64
	nodes []int
	// exact counts each layer's plan first.
	exact bool
	// rank is slow, has the hot expert, or sends over the slow rail to its first peer.
	rank, peer, rail, expert int
	// early makes the rank slow before its dispatch, not its combine.
	early bool
	// buffered makes the slow link one whose writes end at once, as on TCP.
	buffered bool
	delay    time.Duration
	// layers are run, and the slow rank is late in one of each period.
	layers, period uint64
}

func plant(c cause, seed uint64) *planted {
	random := rand.New(rand.NewPCG(seed, 9))
	topologies := [][]int{{2, 2}, {2, 2, 2}, {3, 1}, {4}}
	if c == slowLink {
		topologies = topologies[:3]
	}
	p := &planted{
		cause: c, seed: seed, layers: layers, period: 1, nodes: topologies[int(seed)%len(topologies)], exact: random.IntN(2) == 0,
		rail: random.IntN(2), early: random.IntN(2) == 0, delay: time.Duration(50+random.IntN(20)) * time.Millisecond,
	}
	p.rank = random.IntN(p.ranks())
	p.expert = p.rank*expertsPerRank + random.IntN(expertsPerRank)
	return p
}

func (p *planted) ranks() (n int) {
	for _, size := range p.nodes {
		n += size
	}
	return n
}

// run leaves the group's traces in a directory.
func (p *planted) run(t *testing.T, dir string) {
	var nodes []int
	for node, size := range p.nodes {
		nodes = append(nodes, slices.Repeat([]int{node}, size)...)
	}
	if p.cause == slowLink {
		p.peer = round.NewTopology(nodes).Linked(p.rank)[0]
	}
	networks := make([]*faulty.Endpoint, p.ranks())
	groups, err := engine.JoinLocal(t.Context(), engine.Settings{
		Size: p.ranks(), NodeSizes: p.nodes, Device: "cpu", Transport: "tcp", Rails: 2, Heap: 16 << 20, RaiseHeap: true,
		Trace: config.Off, Log: slog.New(slog.DiscardHandler),
		WrapEndpoint: func(rank int, inner transport.Endpoint) transport.Endpoint {
			if p.buffered && rank == p.peer {
				return &distant{Endpoint: inner, sender: p.rank, delay: p.delay}
			}
			networks[rank] = faulty.Wrap(inner, p.seed, faulty.Faults{})
			return networks[rank]
		},
	})
	must(t, err)
	if p.cause == slowLink && !p.buffered {
		networks[p.rank].Set(faulty.Faults{Slow: []faulty.Link{{Peer: p.peer, Rail: p.rail}}, Slowness: p.delay})
	}
	err = spawn.Each(len(groups), func(rank int) error { return p.runRank(t.Context(), groups[rank]) })
	for _, g := range groups {
		_, failure := g.WriteTrace(dir)
		err = errors.Join(err, failure)
	}
	must(t, errors.Join(err, spawn.Each(len(groups), func(rank int) error { return groups[rank].Close() })))
}

func (p *planted) runRank(ctx context.Context, g *engine.Group) (err error) {
	alloc := func(bytes int64) mem.Span {
		s, failure := g.Alloc(bytes)
		err = errors.Join(err, failure)
		return s
	}
	const rowBytes = 2 * hidden
	shape := plan.Shape{Tokens: tokens, TopK: topK, Experts: expertsPerRank * g.Size(), ByExpert: true, Tree: plan.Tree{Ranks: true, Nodes: true}}
	if !p.exact {
		shape.Capacity, shape.Cap = true, tokens
	}
	routing := engine.Routing{IDs: alloc(8 * tokens * topK)}
	in, rows, counts := alloc(tokens*rowBytes), alloc(int64(g.Size())*tokens*topK*rowBytes), alloc(4*expertsPerRank)
	dawdle := func(layer uint64, now bool) {
		if now && layer%p.period == p.period-1 && p.cause == slowRank && g.Rank() == p.rank {
			time.Sleep(p.delay)
		}
	}
	for layer := range p.layers {
		ids := workload.Routing{Seed: p.seed<<8 + layer, Experts: shape.Experts, TopK: topK}.IDs(g.Rank(), tokens)
		for token := range slices.Chunk(ids, topK) {
			if p.cause == hotExpert && !slices.Contains(token, int64(p.expert)) {
				token[0] = int64(p.expert)
			}
		}
		layerPlan, failure := g.NewPlan(shape)
		if err = errors.Join(err, failure, g.Write(routing.IDs.Addr, mem.Bytes(ids))); err != nil {
			return err
		}
		dawdle(layer, p.early)
		if layerPlan.SendTable = alloc(layerPlan.SendTableBytes()); p.exact {
			err = errors.Join(err, g.Count(ctx, &layerPlan, routing, g.Queue()))
		}
		layerPlan.RecvTable = alloc(layerPlan.RecvTableBytes())
		_, failure = g.Dispatch(ctx, &layerPlan, &engine.Dispatch{Route: !p.exact, Routing: routing, In: in, RowBytes: rowBytes, Out: rows, Counts: counts}, g.Queue())
		if err = errors.Join(err, failure); err != nil {
			return err
		}
		var work time.Duration
		for _, n := range mem.Slice[int32](counts.Addr, expertsPerRank) {
			work += time.Duration(n) * rowTime
		}
		time.Sleep(work)
		dawdle(layer, !p.early)
		_, err = g.Combine(ctx, &layerPlan, &engine.Combine{In: rows, Out: in, Hidden: hidden}, g.Queue())
	}
	return err
}

// distant is an endpoint at which one sender's writes arrive late.
type distant struct {
	transport.Endpoint
	sender int
	delay  time.Duration
	held   []transport.Event
	due    []time.Time
}

func (d *distant) Poll(events []transport.Event) (n int) {
	for _, e := range events[:d.Endpoint.Poll(events)] {
		if e.Kind == transport.Arrived && e.Peer == d.sender {
			d.held, d.due = append(d.held, e), append(d.due, time.Now().Add(d.delay))
		} else {
			events[n], n = e, n+1
		}
	}
	for ; n < len(events) && len(d.held) > 0 && time.Now().After(d.due[0]); n++ {
		events[n], d.held, d.due = d.held[0], d.held[1:], d.due[1:]
	}
	return n
}

func (d *distant) Sleep(timeout time.Duration) { d.Endpoint.Sleep(min(timeout, time.Millisecond)) }

// named reports whether the findings are the planted cause and nothing else.
func (p *planted) named(findings []finding) bool {
	// A busy machine does delay ranks at random, and the report may say so.
	findings = slices.DeleteFunc(findings, func(f finding) bool { return f.Ranks == nil })
	if p.cause == "" || len(findings) != 1 {
		return p.cause == "" && len(findings) == 0
	}
	switch f := findings[0]; {
	case f.Cause != p.cause:
		return false
	case p.buffered:
		return len(f.Ranks) == 2 && pair(f.Ranks[0], f.Ranks[1]) == pair(p.rank, p.peer)
	case p.cause == slowLink:
		return slices.Equal(f.Ranks, []int{p.rank, p.peer}) && slices.Equal(f.Rails, []int{p.rail})
	case p.cause == hotExpert:
		return slices.Equal(f.Ranks, []int{p.rank}) && slices.Equal(f.Experts, []int{p.expert})
	default:
		return slices.Equal(f.Ranks, []int{p.rank})
	}
}

func TestThePlantedCauseIsNamed(t *testing.T) {
	seeds := testenv.ByTier[uint64](t, 1, 4, 20)
	for name, c := range map[string]cause{"healthy": "", "rank": slowRank, "step": slowRank, "rail": slowLink, "link": slowLink, "expert": hotExpert} {
		for seed := range seeds {
			t.Run(fmt.Sprint(name, "/", seed), func(t *testing.T) {
				t.Parallel()
				p, dir := plant(c, seed), t.TempDir()
				p.buffered = name == "link"
				if name == "step" {
					p.layers, p.period, p.delay = 40, 5, 4*p.delay
				}
				p.run(t, dir)
				g, err := open(dir, "")
				must(t, err)
				if v := g.analyze(); !p.named(slices.Clone(v.Findings)) || !enoughRounds(g.delays()) {
					t.Errorf("planted %+v, but the report says:\n%s", *p, v.text())
				}
			})
		}
	}
}

func TestAHundredSoundRunsBlameNobody(t *testing.T) {
	testenv.From(t, testenv.Long)
	for seed := range uint64(100) {
		p, dir := plant("", seed), t.TempDir()
		p.layers = 60
		p.run(t, dir)
		g, err := open(dir, "")
		must(t, err)
		v := g.analyze()
		if t.Log(seed, strings.SplitN(v.text(), "\n", 2)[0]); !p.named(slices.Clone(v.Findings)) {
			t.Errorf("seed %d: %s", seed, v.text())
		}
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
