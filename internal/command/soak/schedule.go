package soak

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"

	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

const (
	mostTopK = 22
	// livePlans is the number of plans that a rank keeps. An iteration that reuses one
	// takes that of the iteration so many before it.
	livePlans = 2
	// tokenValues is the most values that one token returns in the least heap.
	tokenValues = 7168 * 8
)

// What random numbers are drawn for.
const (
	forIterations = iota
	forLateness
	forNetwork
	forRails
	forOutages
)

// random returns the n-th generator for a purpose, which is the same on all ranks.
func (j *job) random(purpose, n int) *rand.Rand {
	mixed := rand.NewPCG(j.Seed, uint64(n)<<8|uint64(purpose))
	return rand.New(rand.NewPCG(mixed.Uint64(), mixed.Uint64()))
}

func pick[T any](random *rand.Rand, options ...T) T { return options[random.IntN(len(options))] }
func oneIn(random *rand.Rand, n int) bool           { return random.IntN(n) == 0 }

func (j *job) mostExperts() int { return min(max(512, 3*len(j.Nodes)+1), layout.MaxExperts) }

// routing is a plan as all ranks see it.
type routing struct {
	reference.Layer
	// shape has the tokens of the busiest rank.
	shape plan.Shape
	// rows bounds the output of every rank.
	rows int
}

// iterationSpec says all that the ranks do in one iteration. They only read it.
type iterationSpec struct {
	*routing
	// number counts from 1.
	number int
	seed   uint64
	hidden int
	// fp8 dispatches rows that are FP8 already, and cast makes them so.
	fp8                                bool
	cast                               layout.Cast
	weighted, keepWeights, zeroPadding bool
	weigh, bias, sumsWeights           bool
	full, reused, shared, split        bool
	// element is the type of the combine's rows. drops gives it the ids again, some as -1.
	element layout.Element
	drops   bool
	// signalled gives the combine input signals, which are raised beforehand.
	signalled bool
	// sms is 0 for the group's default.
	sms int
}

// without returns the iteration as it goes once those ranks are lost.
func (x *iterationSpec) without(lost []int) *iterationSpec {
	if lost == nil {
		return x
	}
	rest, routing := *x, *x.routing
	rest.routing, routing.Lost = &routing, lost
	return &rest
}

// schedule draws each iteration once for all the ranks of a process. They ask in
// order, and none can be two iterations ahead of another.
type schedule struct {
	*job
	mu     sync.Mutex
	recent [2 * livePlans]*iterationSpec
}

func (s *schedule) iteration(number int) *iterationSpec {
	s.mu.Lock()
	defer s.mu.Unlock()
	kept := &s.recent[number%len(s.recent)]
	if *kept == nil || (*kept).number != number {
		*kept = s.draw(number, s.recent[(number+len(s.recent)-livePlans)%len(s.recent)])
	}
	return *kept
}

// draw makes up an iteration, which may reuse the plan of an earlier one.
func (j *job) draw(number int, earlier *iterationSpec) *iterationSpec {
	random := j.random(forIterations, number)
	x := &iterationSpec{number: number, seed: random.Uint64(), hidden: j.Hidden, full: j.FullEvery > 0 && number%j.FullEvery == 0}
	room := j.smallBytes()
	switch {
	case x.full:
		x.hidden, room = fullShape.hidden, j.fullBytes()
		x.routing = j.route(random,
			plan.Shape{Tokens: fullShape.tokens, TopK: fullTopK, Experts: fullExperts, Tree: plan.Tree{Ranks: true, Nodes: true}},
			workload.Routing{Groups: fullGroups, GroupsPerToken: fullGroupsPerToken}, false)
	case earlier != nil && !earlier.full && oneIn(random, 4) && !j.outageIn(number-livePlans+1, number):
		x.routing, x.reused = earlier.routing, true
	default:
		x.routing = j.drawRouting(random)
	}
	if !x.full && !j.Fixed {
		h := j.Hidden
		x.hidden = max(pick(random, h, h/2, h/4, h/8, h/16, h/16, 1+random.IntN(h), 1+random.IntN(max(h/8, 1))), 1)
	}
	signature := x.TopK
	if x.shape.ByRoutingMap {
		signature = x.Ranks
	}
	for x.hidden > 1 && (x.hidden*signature > tokenValues || x.bytes(x.hidden) > room) {
		x.hidden /= 2
	}
	switch random.IntN(4) {
	case 0:
		x.fp8 = true
	case 1:
		x.cast = pick(random, layout.CastPlain, layout.CastPowerOfTwo, layout.CastUE8M0, layout.CastMXFP8, layout.CastNVFP4)
		if x.cast == layout.CastNVFP4 && x.hidden%2 != 0 {
			x.cast = layout.CastMXFP8
		}
	}
	x.weighted, x.keepWeights = !oneIn(random, 3) && !x.shape.ByRoutingMap, oneIn(random, 2)
	x.zeroPadding = oneIn(random, 2) && x.ByExpert && x.ExpertStride == 0
	x.weigh, x.bias = !oneIn(random, 3) && x.ByExpert, oneIn(random, 4)
	x.sumsWeights = oneIn(random, 4) && !x.shape.ByRoutingMap
	x.shared, x.split = oneIn(random, 4) && !x.full, oneIn(random, 3)
	if !x.full {
		x.sms = pick(random, 0, 0, 1, 3, 8)
	}
	if !x.full && x.hidden > 1 {
		x.element = pick(random, layout.ElementBF16, layout.ElementBF16, layout.ElementFP16, layout.ElementFP32)
	}
	x.drops = !oneIn(random, 3) && x.ByExpert && !x.Tree.Ranks
	x.signalled = oneIn(random, 2) && x.ExpertStride != 0 && !x.Tree.Ranks && !x.sumsWeights && !x.shared
	return x
}

func (j *job) drawRouting(random *rand.Rand) *routing {
	ranks, most := len(j.Nodes), j.Tokens
	s := plan.Shape{
		Tokens:  most,
		Experts: min(pick(random, ranks, 2*ranks, 3*ranks+1, 8, 64, 256, 256, 512), j.mostExperts()),
		Tree:    plan.Tree{Ranks: oneIn(random, 2), Nodes: oneIn(random, 2), ByLastChoice: oneIn(random, 2)},
	}
	if !j.Fixed {
		s.Tokens = max(pick(random, most, most/2, most/4, most/8, most/16, 1, 1+random.IntN(most), 1+random.IntN(max(most/8, 1))), 1)
	}
	s.TopK = min(pick(random, 1, 2, 4, 6, 8, 8, 8, 10, mostTopK), s.Experts)
	s.Capacity, s.ByExpert = oneIn(random, 2), oneIn(random, 2)
	s.ByRoutingMap = !s.ByExpert && oneIn(random, 3)
	choose := workload.Routing{
		Skew: pick(random, 0, 0, 0.5, 1.2), Dropped: pick(random, 0, 0, 0.1, 0.6),
		Groups: j.nodes(), GroupsPerToken: pick(random, 0, 0, 1, 4),
	}
	if s.Capacity && s.ByExpert && !oneIn(random, 3) {
		// Every expert has room for all tokens, so these iterations are kept short. No
		// token may repeat an expert, as it does when its groups have too few.
		s.Tokens, s.ExpertStride, choose.GroupsPerToken = min(s.Tokens, max(16*most/s.Experts, 1)), 1, 0
	} else {
		s.Align, choose.Repeated = pick(random, 0, 0, 4, 16), pick(random, 0, 0, 0, 0.3)
	}
	uneven := oneIn(random, 2)
	for {
		// Half of the memory is left for the rows themselves.
		if r := j.route(random, s, choose, uneven); s.Tokens == 1 || r.bytes(1) <= j.smallBytes()/2 {
			return r
		}
		s.Tokens /= 2
	}
}

// route draws the ids of all ranks, and completes the shape. Any ExpertStride but
// 0 asks for the least.
func (j *job) route(random *rand.Rand, s plan.Shape, choose workload.Routing, uneven bool) *routing {
	ranks := len(j.Nodes)
	if s.Capacity {
		s.Cap = s.Tokens
	}
	if s.ExpertStride != 0 {
		s.ExpertStride = ranks * s.Cap
	}
	r := &routing{Layer: reference.Layer{
		Ranks: ranks, Experts: s.Experts, TopK: s.TopK, NodeOf: j.Nodes,
		ByExpert: s.ByExpert, Align: s.Align, ExpertStride: s.ExpertStride, Tree: reference.Tree(s.Tree),
	}}
	choose.Seed, choose.Experts, choose.TopK = random.Uint64(), s.Experts, s.TopK
	for rank := range ranks {
		tokens := s.Tokens
		if uneven {
			tokens = pick(random, 0, tokens, random.IntN(tokens+1), random.IntN(tokens+1))
		}
		r.IDs = append(r.IDs, choose.IDs(rank, tokens))
	}
	if r.rows = r.mostRows(); s.Capacity && s.ExpertStride == 0 {
		s.MaxRows = r.rows
	}
	if r.shape = s; s.ByRoutingMap {
		var routingMaps [][]byte
		for rank := range ranks {
			counted := r.DispatchLayout(rank, 1)
			routingMaps, r.GivenCounts = append(routingMaps, counted.RoutingMap), append(r.GivenCounts, counted.ExpertCounts)
		}
		r.RoutingMaps, r.IDs = routingMaps, nil
	}
	return r
}

// mostRows bounds the rows that any rank receives, padding included.
func (r *routing) mostRows() int {
	local := (r.Experts + r.Ranks - 1) / r.Ranks
	if r.ExpertStride != 0 {
		return local * r.ExpertStride
	}
	rows, latest, token := make([]int, r.Ranks), make([]int, r.Ranks), 0
	for _, ids := range r.IDs {
		for choices := range slices.Chunk(ids, r.TopK) {
			token++
			for _, id := range choices {
				if rank := r.RankOf(id); rank >= 0 && (r.ByExpert || latest[rank] != token) {
					rows[rank]++
					latest[rank] = token
				}
			}
		}
	}
	if r.ByExpert {
		return max(slices.Max(rows)+local*max(r.Align-1, 0), 1)
	}
	return max(slices.Max(rows), 1)
}

// rowValues returns the number of weights that go with a delivered row.
func (r *routing) rowValues() int {
	if r.ByExpert {
		return 1
	}
	return r.TopK
}

// bytes bounds the buffers of any rank in an iteration with rows of that many values.
func (r *routing) bytes(hidden int) int {
	const buffers = 24
	scales := 4 * scaleWords(hidden)
	perRow := 4*hidden + scales + 16*r.rowValues() + 8
	perToken := 6*hidden + scales + 28*r.TopK + r.Ranks
	return r.rows*perRow + r.shape.Tokens*perToken + 12*r.Experts + 4*r.Ranks + buffers*2*guardBytes
}

func scaleWords(hidden int) int { return layout.Formats[layout.CastPlain].ScaleWords(hidden) }

// traits names what the iteration does, for a report.
func (x *iterationSpec) traits() (names []string) {
	for _, trait := range []struct {
		name string
		has  bool
	}{
		{"bulk", !x.shape.Capacity}, {"decode", x.shape.Capacity},
		{"by rank", !x.ByExpert}, {"by expert", x.ByExpert}, {"fixed stride", x.ExpertStride != 0},
		{"bf16", !x.fp8 && x.cast == layout.CastNone}, {"fp8", x.fp8}, {"cast", x.cast != layout.CastNone},
		{"fp16 sums", x.element == layout.ElementFP16}, {"fp32 sums", x.element == layout.ElementFP32}, {"dropped choices", x.drops}, {"signals", x.signalled},
		{"routing map", x.shape.ByRoutingMap}, {"rank sums", x.Tree.Ranks}, {"node sums", x.Tree.Nodes},
		{"shared", x.shared}, {"split", x.split}, {"reused plan", x.reused}, {"full shape", x.full},
	} {
		if trait.has {
			names = append(names, trait.name)
		}
	}
	return names
}

func (x *iterationSpec) String() string {
	return fmt.Sprintf("iteration %d (up to %d tokens, hidden %d, top-%d of %d, %s)",
		x.number, x.shape.Tokens, x.hidden, x.TopK, x.Experts, strings.Join(x.traits(), ", "))
}
