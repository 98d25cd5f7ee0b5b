package placement

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
)

// EqualRequest asks for a layer's plan in which an expert's copies get equal shares of
// its tokens, and every rank has equally many. That is how SGLang and vLLM serve.
type EqualRequest struct {
	Loads []float64
	// Replicas is the number of extra copies in all.
	Ranks, Replicas int
	// The experts form Groups groups in order, and the ranks Nodes nodes. If the nodes
	// divide the groups, each group stays on one node. 0 stands for 1.
	Groups, Nodes int
	// Previous, if not nil, has the expert in each seat now, or -1. Few of them then move.
	Previous []int
	// Twice lets a rank hold two copies of an expert, where the plan would otherwise be
	// worse than the greedy one.
	Twice bool
}

const (
	// slack is the share by which the busiest rank may exceed that of the best plan
	// found, for the sake of moving fewer experts.
	slack = 0.005
	// rounding is the factor by which sums of the same loads may differ.
	rounding = 1 + 1e-12
)

// prepare settles the groups and nodes, and checks the request.
func (r *EqualRequest) prepare() error {
	if r.Groups, r.Nodes = max(r.Groups, 1), max(r.Nodes, 1); r.Groups%r.Nodes != 0 {
		r.Groups, r.Nodes = 1, 1
	}
	experts, seats := len(r.Loads), len(r.Loads)+r.Replicas
	if err := cmp.Or(checkSize(experts, r.Ranks), checkLoads(r.Loads)); err != nil {
		return err
	}
	stray := slices.IndexFunc(r.Previous, func(expert int) bool { return expert < none || expert >= experts })
	switch {
	case r.Replicas < 0 || seats < 0:
		return fmt.Errorf("there are %d experts, and room for %d", experts, seats)
	case seats%r.Ranks != 0:
		return fmt.Errorf("%d experts and %d replicas do not divide evenly among %d ranks; %d replicas would",
			experts, r.Replicas, r.Ranks, r.Replicas+r.Ranks-seats%r.Ranks)
	case experts%r.Groups != 0:
		return fmt.Errorf("%d experts do not divide evenly into %d groups", experts, r.Groups)
	case r.Ranks%r.Nodes != 0:
		return fmt.Errorf("%d ranks do not divide evenly among %d nodes", r.Ranks, r.Nodes)
	case !r.Twice && seats/r.Ranks > experts/r.Nodes:
		return fmt.Errorf("there are %d replicas, but %d experts can have at most %d without a rank holding one twice",
			r.Replicas, experts, experts*(r.Ranks/r.Nodes-1))
	case r.Previous != nil && len(r.Previous) != seats:
		return fmt.Errorf("the previous plan has %d seats, but this one has %d", len(r.Previous), seats)
	case stray >= 0:
		return fmt.Errorf("the previous plan has expert %d, but the experts are 0 to %d", r.Previous[stray], experts-1)
	}
	return CheckSeats(r.Ranks, seats/r.Ranks)
}

// PlanEqual returns the expert in each seat, rank by rank. The same request always gives
// the same plan.
//
// Its baseline is the greedy plan, which is the method of DeepSeek's EPLB: assign the groups
// to the nodes, copy each node's busiest experts, and assign the copies to its ranks, always
// the heaviest first and to the lightest. With Twice, the busiest rank is never above that plan's.
func PlanEqual(r EqualRequest) ([]int, error) {
	if err := r.prepare(); err != nil {
		return nil, fmt.Errorf("cannot plan a placement: %w", err)
	}
	if r.Previous == nil && slices.Max(r.Loads) == 0 {
		r.Previous = r.inOrder()
	}
	return r.plan(), nil
}

// inOrder returns the seats of the default placement.
func (r *EqualRequest) inOrder() []int { return Default(len(r.Loads), r.Ranks).Padded(r.seats()) }

func (r *EqualRequest) plan() []int {
	// The search squares loads, which must stay in range.
	r.Loads = scaledTo(r.Loads, 0)
	groups := r.groupProblem(nil)
	assigned := groups.assign(groups.copies(nil, 1), nil, false)
	greedy := 0.0
	for node := range slices.Chunk(assigned.positions, groups.size) {
		greedy = max(greedy, r.nodeProblem(r.members(node), nil).greedy().peak()*rounding)
	}
	best, peak := r.planNodes(assigned.positions, greedy)
	if swapped := assigned.clone().search(groups.mean()); swapped.peak() < assigned.peak() {
		if other, otherPeak := r.planNodes(swapped.positions, greedy); otherPeak < peak {
			best, peak = other, otherPeak
		}
	}
	if r.Previous == nil {
		return best
	}
	return r.adapt(best, max(min(greedy, peak*(1+slack)), peak*rounding))
}

func (r *EqualRequest) seats() int { return (len(r.Loads) + r.Replicas) / r.Ranks }

func (r *EqualRequest) groupProblem(previous []int) *problem {
	return newProblem(each(slices.Collect(slices.Chunk(r.Loads, len(r.Loads)/r.Groups)), sum), r.Nodes, r.Groups/r.Nodes, previous)
}

// members returns the experts of some groups.
func (r *EqualRequest) members(groups []int) (experts []int) {
	size := len(r.Loads) / r.Groups
	for _, group := range groups {
		for i := range size {
			experts = append(experts, group*size+i)
		}
	}
	return experts
}

// nodeProblem returns the problem of a node, whose items are indices into its experts.
func (r *EqualRequest) nodeProblem(experts, previous []int) *problem {
	if previous != nil {
		previous = indices(experts, previous)
	}
	return newProblem(pick(r.Loads, experts), r.Ranks/r.Nodes, r.seats(), previous)
}

// indices returns where each seat's expert is among some experts, or -1.
func indices(experts, seats []int) []int {
	after := map[int]int{}
	for i, expert := range experts {
		after[expert] = i + 1
	}
	return each(seats, func(expert int) int { return after[expert] - 1 })
}

func (p *problem) greedy() *packing { return p.assign(p.copies(nil, p.bins*p.size), nil, true) }

// planNodes returns the best seats that it finds for the nodes' groups, and the busiest rank's load.
func (r *EqualRequest) planNodes(groups []int, greedy float64) (seats []int, peak float64) {
	for node := range slices.Chunk(groups, r.Groups/r.Nodes) {
		experts := r.members(node)
		p := r.nodeProblem(experts, nil)
		goal := min(p.mean()*(1+1.0/tolerance), greedy)
		var k *packing
		if p.size <= len(experts) {
			k = p.assign(p.copies(nil, p.bins), nil, false).search(goal)
		}
		if r.Twice && (k == nil || k.peak() > greedy) {
			if other := p.greedy().improve(goal); k == nil || other.peak() < k.peak() {
				k = other
			}
		}
		seats, peak = append(seats, pick(experts, k.positions)...), max(peak, k.peak())
	}
	return seats, peak
}

// adapt returns seats near the previous ones in which no rank exceeds a goal, as none
// does in best.
func (r *EqualRequest) adapt(best []int, goal float64) []int {
	perNode := len(best) / r.Nodes
	previous := slices.Collect(slices.Chunk(r.Previous, perNode))
	var seats []int
	for node, planned := range matched(best, r.Previous, perNode) {
		experts := slices.Compact(slices.Sorted(slices.Values(planned)))
		near := r.adaptNode(experts, previous[node], goal)
		if near == nil {
			p, positions := r.nodeProblem(experts, previous[node]), indices(experts, slices.Concat(matched(planned, previous[node], r.seats())...))
			near = pick(experts, p.assign(p.copies(positions, len(positions)), positions, true).restore(goal).positions)
		}
		seats = append(seats, near...)
	}
	// The groups may do well enough where they are, or after fewer swaps.
	if r.Groups > r.Nodes && r.Nodes > 1 {
		var kept []int
		groups := r.groupProblem(r.previousGroups())
		k := groups.assign(groups.copies(nil, 1), groups.previous, false).search(goal * float64(r.Ranks/r.Nodes))
		for node := range r.Nodes {
			kept = append(kept, r.adaptNode(r.members(groups.bin(k.positions, node)), previous[node], goal)...)
		}
		if len(kept) == len(seats) && Moves(r.Previous, kept, r.seats()) <= Moves(r.Previous, seats, r.seats()) {
			seats = kept
		}
	}
	return keepSeats(seats, r.Previous, r.seats())
}

// previousGroups returns the groups of which each node has the most experts.
func (r *EqualRequest) previousGroups() (groups []int) {
	for node := range slices.Chunk(r.Previous, len(r.Previous)/r.Nodes) {
		held := make([]int, r.Groups)
		for _, expert := range node {
			if expert != none {
				held[expert/(len(r.Loads)/r.Groups)]++
			}
		}
		groups = append(groups, ascending(r.Groups, func(group int) int { return -held[group] })[:r.Groups/r.Nodes]...)
	}
	return groups
}

// adaptNode edits a node's previous seats until they meet a goal, or returns nil. It tries
// with the copies that are there, and with those that the loads ask for.
func (r *EqualRequest) adaptNode(experts, previous []int, goal float64) (seats []int) {
	p := r.nodeProblem(experts, previous)
	if p.mean() > goal {
		return nil
	}
	// The search takes a rank's second copy of an expert away, which may be needless.
	if r.Twice {
		if k := p.assign(p.copies(p.previous, len(previous)), p.previous, true); k.peak() <= goal && slices.Equal(k.positions, p.previous) {
			return previous
		}
	}
	most := max(p.bins, (len(previous)+len(experts)-1)/len(experts))
	var tried []int
	for _, from := range [][]int{p.previous, nil} {
		counts := p.copies(from, most)
		if slices.Equal(counts, tried) {
			break
		}
		tried = counts
		k := p.assign(counts, p.previous, p.size > len(experts)).search(goal).restore(goal)
		if near := pick(experts, k.positions); k.peak() <= goal && (seats == nil || Moves(previous, near, p.size) < Moves(previous, seats, p.size)) {
			seats = near
		}
	}
	return seats
}

// matched returns the bins of some positions, each in the place of the previous bin with which
// it has much in common.
func matched(positions, previous []int, size int) [][]int {
	where, common := map[int][]int{}, map[[2]int]int{}
	for position, item := range previous {
		where[item] = append(where[item], position/size)
	}
	for position, item := range positions {
		for _, place := range slices.Compact(slices.Clone(where[item])) {
			common[[2]int{position / size, place}]++
		}
	}
	bins := slices.Collect(slices.Chunk(positions, size))
	placed := make([][]int, len(bins))
	for _, pair := range slices.SortedFunc(maps.Keys(common), func(a, b [2]int) int {
		return cmp.Or(cmp.Compare(common[b], common[a]), slices.Compare(a[:], b[:]))
	}) {
		if bin, place := pair[0], pair[1]; bins[bin] != nil && placed[place] == nil {
			placed[place], bins[bin] = bins[bin], nil
		}
	}
	bins = slices.DeleteFunc(bins, func(bin []int) bool { return bin == nil })
	for place := range placed {
		if placed[place] == nil {
			placed[place], bins = bins[0], bins[1:]
		}
	}
	return placed
}

// keepSeats orders each rank's experts so that those which stay keep their seats.
func keepSeats(seats, previous []int, perRank int) []int {
	for first := 0; first < len(seats); first += perRank {
		now, before := seats[first:][:perRank], previous[first:][:perRank]
		for seat, expert := range before {
			for other := range now {
				if now[seat] != expert && now[other] == expert && before[other] != expert {
					now[seat], now[other] = now[other], now[seat]
				}
			}
		}
	}
	return seats
}

// Moves counts the seats whose expert was not on their rank before.
func Moves(previous, seats []int, perRank int) (moves int) {
	for seat, expert := range seats {
		if !slices.Contains(previous[seat-seat%perRank:][:perRank], expert) {
			moves++
		}
	}
	return moves
}

func each[T, U any](items []T, f func(T) U) []U {
	results := make([]U, len(items))
	for i, item := range items {
		results[i] = f(item)
	}
	return results
}

func pick[T any](values []T, indices []int) []T {
	return each(indices, func(i int) T { return values[i] })
}
