package placement

import (
	"cmp"
	"math/rand/v2"
	"slices"
)

// piece is a copy of an expert, with its part of the load.
type piece struct {
	expert, rank int
	load         int64
}

// none is the rank of a piece that has none yet, and the piece in an empty seat.
const none = -1

// planner is the state of the search for a table with unequal shares.
type planner struct {
	// pieces are ordered by expert, and first has where each expert's begin.
	pieces      []piece
	first       []int
	expertLoads []int64
	// on lists the pieces of each rank, and loads has their sum.
	on    [][]int
	loads []int64
	nodes []int
	seats int
	// goal is the load that no rank should exceed.
	goal int64
	// work is shared with clones.
	work *int
}

func newPlanner(r *Request) *planner {
	s := &planner{
		expertLoads: scaled(r.Counts), on: make([][]int, r.Ranks), loads: make([]int64, r.Ranks),
		nodes: r.Nodes, seats: r.seatsPerRank(), work: new(int),
	}
	if s.nodes == nil {
		s.nodes = make([]int, r.Ranks)
	}
	for expert, copies := range replicate(s.expertLoads, r.Replicas, r.Ranks) {
		s.first = append(s.first, len(s.pieces))
		for i := range copies {
			s.pieces = append(s.pieces, piece{expert, none, (s.expertLoads[expert] + i) / copies})
		}
		s.goal += s.expertLoads[expert]
	}
	s.first = append(s.first, len(s.pieces))
	s.goal = (s.goal + s.goal/tolerance) / int64(r.Ranks)
	return s
}

func (s *planner) clone() *planner {
	c := *s
	c.pieces, c.loads, c.on = slices.Clone(s.pieces), slices.Clone(s.loads), slices.Clone(s.on)
	for rank := range c.on {
		c.on[rank] = slices.Clone(c.on[rank])
	}
	*s.work += len(s.pieces)
	return &c
}

func (s *planner) copiesOf(expert int) []piece { return s.pieces[s.first[expert]:s.first[expert+1]] }

func (s *planner) even() bool { return slices.Max(s.loads) <= s.goal }

func (s *planner) outOfWork() bool { return *s.work > mostWork }

func (s *planner) done() bool { return s.outOfWork() || s.even() }

func (s *planner) squares() (sum int64) {
	for _, load := range s.loads {
		sum += load * load
	}
	return sum
}

func (s *planner) better(than *planner) bool {
	return cmp.Or(cmp.Compare(slices.Max(s.loads), slices.Max(than.loads)), cmp.Compare(s.squares(), than.squares())) < 0
}

func (s *planner) move(i, to int) {
	if i == none {
		return
	}
	p := &s.pieces[i]
	if p.rank != none {
		s.on[p.rank] = slices.DeleteFunc(s.on[p.rank], func(other int) bool { return other == i })
		s.loads[p.rank] -= p.load
	}
	p.rank, s.on[to] = to, append(s.on[to], i)
	s.loads[to] += p.load
}

func (s *planner) holds(rank, expert int) bool {
	return slices.ContainsFunc(s.copiesOf(expert), func(p piece) bool { return p.rank == rank })
}

// mayMove reports whether a piece can go to a rank. That rank must not hold its expert
// already, and the expert's copies must stay spread over as many nodes.
func (s *planner) mayMove(i, to int) bool {
	if i == none {
		return true
	}
	p := s.pieces[i]
	from, lead := s.nodes[p.rank], 0
	*s.work += len(s.copiesOf(p.expert))
	for _, other := range s.copiesOf(p.expert) {
		switch node := s.nodes[other.rank]; {
		case other.rank == to:
			return false
		case node == from:
			lead++
		case node == s.nodes[to]:
			lead--
		}
	}
	return lead > 0
}

// assign gives the pieces, heaviest first, each to the lightest rank with a free seat,
// on a node that has the fewest copies of its expert.
func (s *planner) assign() {
	experts := ascending(len(s.expertLoads), func(expert int) int64 { return -s.copiesOf(expert)[0].load })
	onNode, has := make([]int, len(s.on)), make([]bool, len(s.on))
	for _, expert := range experts {
		clear(onNode)
		clear(has)
		for i := s.first[expert]; i < s.first[expert+1]; i++ {
			best := none
			for rank := range s.on {
				if !has[rank] && len(s.on[rank]) < s.seats && (best == none ||
					cmp.Or(cmp.Compare(onNode[s.nodes[rank]], onNode[s.nodes[best]]), cmp.Compare(s.loads[rank], s.loads[best])) < 0) {
					best = rank
				}
			}
			if best == none {
				best = slices.Index(has, false)
				s.vacate(best)
			}
			s.move(i, best)
			has[best] = true
			onNode[s.nodes[best]]++
		}
	}
}

// vacate frees a seat on a full rank. A rank with a free seat has fewer experts, and
// so lacks one of these.
func (s *planner) vacate(rank int) {
	to := slices.IndexFunc(s.on, func(pieces []int) bool { return len(pieces) < s.seats })
	s.move(s.on[rank][slices.IndexFunc(s.on[rank], func(i int) bool { return !s.holds(to, s.pieces[i].expert) })], to)
}

// ascending returns the numbers below n in the order of their keys.
func ascending[K cmp.Ordered](n int, key func(int) K) []int {
	order := make([]int, n)
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return cmp.Or(cmp.Compare(key(a), key(b)), a-b) })
	return order
}

// swapAll swaps pieces between ranks above the goal and lighter ones, while that helps.
func (s *planner) swapAll() {
	for swapped := true; swapped && !s.done(); {
		swapped = false
		ranks := ascending(len(s.on), func(rank int) int64 { return s.loads[rank] })
		for at, heavy := range slices.Backward(ranks) {
			for _, light := range ranks[:at] {
				if s.loads[heavy] <= s.goal || s.outOfWork() {
					break
				}
				swapped = s.swapBetween(heavy, light) || swapped
			}
		}
	}
}

// swapBetween makes the swap, or the move to a free seat, that brings two ranks closest.
func (s *planner) swapBetween(heavy, light int) bool {
	gap := s.loads[heavy] - s.loads[light]
	give, take, left := none, none, gap-s.goal/tolerance/4
	try := func(i, j int, moved int64) {
		if after := max(gap-2*moved, 2*moved-gap); after < left && s.mayMove(i, light) && s.mayMove(j, heavy) {
			give, take, left = i, j, after
		}
	}
	for _, i := range s.on[heavy] {
		if len(s.on[light]) < s.seats {
			try(i, none, s.pieces[i].load)
		}
		for _, j := range s.on[light] {
			try(i, j, s.pieces[i].load-s.pieces[j].load)
		}
		if *s.work += 1 + len(s.on[light]); s.outOfWork() {
			break
		}
	}
	s.move(give, light)
	s.move(take, heavy)
	return give != none
}

// levelShares splits an expert's load anew, by water-filling, so that its ranks' loads are as even as can be.
func (s *planner) levelShares(expert int) {
	copies := s.copiesOf(expert)
	for _, p := range copies {
		s.loads[p.rank] -= p.load
	}
	order := ascending(len(copies), func(i int) int64 { return s.loads[copies[i].rank] })
	// The lightest ranks, of which there are filled, get all of the expert's load. They end with
	// equal loads that add up to total.
	total, filled := s.expertLoads[expert], int64(0)
	for _, i := range order {
		if floor := s.loads[copies[i].rank]; filled == 0 || floor*filled < total {
			total, filled = total+floor, filled+1
		}
	}
	for at, i := range order {
		p := &copies[i]
		if p.load = 0; int64(at) < filled {
			p.load = (total+filled-1-int64(at))/filled - s.loads[p.rank]
		}
		s.loads[p.rank] += p.load
	}
	*s.work += 16 * len(copies)
}

// optimize alternates between leveling shares and swapping pieces, until that gains next to nothing.
func (s *planner) optimize() {
	least := s.goal / tolerance * s.goal / tolerance / 16
	for gain := least + 1; gain > least && !s.even(); {
		gain = s.squares()
		for expert := range s.expertLoads {
			if len(s.copiesOf(expert)) > 1 {
				s.levelShares(expert)
			}
		}
		s.swapAll()
		if gain -= s.squares(); s.outOfWork() {
			return
		}
	}
}

// perturb swaps a piece of the heaviest rank with any other. That can give two ranks an
// expert in common, so that levelShares can then move load between them.
func (s *planner) perturb(random *rand.PCG) {
	heavy := slices.Index(s.loads, slices.Max(s.loads))
	i, j := s.on[heavy][random.Uint64()%uint64(len(s.on[heavy]))], int(random.Uint64()%uint64(len(s.pieces)))
	if other := s.pieces[j].rank; s.mayMove(i, other) && s.mayMove(j, heavy) {
		s.move(i, other)
		s.move(j, heavy)
	}
}
