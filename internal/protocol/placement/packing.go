package placement

import (
	"cmp"
	"math/rand/v2"
	"slices"
)

// packing puts items into bins of equal size. An item's copies share its load equally.
// The items are a node's experts and the bins its ranks, or else groups and nodes.
//
// Every product is converted before it is added, so that no compiler fuses the two
// and all machines plan alike.
type packing struct {
	*problem
	// positions has the item in each position, bin by bin, and at has each item's positions.
	positions []int
	at        [][]int
	sums      []float64
}

// problem is what the packings of one search have in common.
type problem struct {
	loads      []float64
	bins, size int
	// previous, if not nil, has the positions from which few items should move. A position
	// may hold none.
	previous []int
	// work counts the changes that the search has looked at.
	work int
	// change is scratch space by bin, and is all zeros between uses.
	change []float64
}

func newProblem(loads []float64, bins, size int, previous []int) *problem {
	return &problem{loads: loads, bins: bins, size: size, previous: previous, change: make([]float64, bins)}
}

func (p *problem) bin(positions []int, bin int) []int { return positions[bin*p.size:][:p.size] }

func (p *problem) mean() float64 { return sum(p.loads) / float64(p.bins) }

func sum(values []float64) (total float64) {
	for _, v := range values {
		total += v
	}
	return total
}

// copies returns how many copies of each item fill all positions, with at most that many of
// one. It starts from those in some positions, adds where copies are the busiest, and
// removes where they would be the least busy.
func (p *problem) copies(from []int, most int) []int {
	counts, total := make([]int, len(p.loads)), 0
	for _, item := range from {
		if item != none {
			counts[item]++
		}
	}
	for item := range counts {
		counts[item] = min(max(counts[item], 1), most)
		total += counts[item]
	}
	for step := cmp.Compare(p.bins*p.size, total); total != p.bins*p.size; total += step {
		best, bestKey := none, 0.0
		for item, n := range counts {
			if n+step < 1 || n+step > most {
				continue
			}
			key := float64(step) * p.loads[item] / float64(min(n, n+step))
			if best == none || key > bestKey || key == 0 && bestKey == 0 && step*n < step*counts[best] {
				best, bestKey = item, key
			}
		}
		counts[best] += step
	}
	return counts
}

// assign keeps what it can of some positions. It gives the other copies, heaviest first, each
// to the lightest bin with a free position. Only with twice may a bin get two of one item.
func (p *problem) assign(counts, from []int, twice bool) *packing {
	k := &packing{problem: p, positions: slices.Repeat([]int{none}, p.bins*p.size), at: make([][]int, len(counts)), sums: make([]float64, p.bins)}
	free := slices.Repeat([]int{p.size}, p.bins)
	piece := func(item int) float64 { return p.loads[item] / float64(counts[item]) }
	put := func(item, position int) {
		k.positions[position], k.at[item] = item, append(k.at[item], position)
		k.sums[position/p.size] += piece(item)
		free[position/p.size]--
	}
	for position, item := range from {
		if item != none && len(k.at[item]) < counts[item] && (twice || !k.holds(position/p.size, item)) {
			put(item, position)
		}
	}
	has := make([]bool, p.bins)
	for _, item := range ascending(len(counts), func(item int) float64 { return -piece(item) }) {
		for len(k.at[item]) < counts[item] {
			clear(has)
			for _, position := range k.at[item] {
				has[position/p.size] = !twice
			}
			best := none
			for bin, sum := range k.sums {
				if free[bin] > 0 && !has[bin] && (best == none || sum < k.sums[best]) {
					best = bin
				}
			}
			if best == none {
				// A bin with a free position has fewer items than a full one, and so lacks one of its.
				best = slices.Index(has, false)
				open := slices.Index(k.positions, none)
				position := best*p.size + slices.IndexFunc(p.bin(k.positions, best), func(other int) bool { return !k.holds(open/p.size, other) })
				other := k.positions[position]
				k.set(position, none)
				k.sums[best] -= piece(other)
				free[best]++
				put(other, open)
			}
			put(item, best*p.size+slices.Index(p.bin(k.positions, best), none))
		}
	}
	return k
}

func (k *packing) clone() *packing {
	c := &packing{problem: k.problem, positions: slices.Clone(k.positions), at: slices.Clone(k.at), sums: slices.Clone(k.sums)}
	for item := range c.at {
		c.at[item] = slices.Clone(c.at[item])
	}
	k.work += 16 * len(k.positions)
	return c
}

func (k *packing) holds(bin, item int) bool {
	return slices.ContainsFunc(k.at[item], func(position int) bool { return position/k.size == bin })
}

func (k *packing) peak() float64 { return slices.Max(k.sums) }

// set changes a position, and leaves the sums to the caller.
func (k *packing) set(position, item int) {
	old := k.positions[position]
	k.at[old] = slices.DeleteFunc(k.at[old], func(s int) bool { return s == position })
	if k.positions[position] = item; item != none {
		k.at[item] = append(k.at[item], position)
	}
}

// updateSums works out the sums, and the load in each position.
func (k *packing) updateSums(pieces []float64) {
	for position, item := range k.positions {
		pieces[position] = k.loads[item] / float64(len(k.at[item]))
	}
	for bin := range k.sums {
		k.sums[bin] = sum(pieces[bin*k.size:][:k.size])
	}
	k.work += len(pieces)
}

// cost is 1 if putting an item into a position adds to the items that must move, and -1 if
// it takes from them.
func (k *packing) cost(position, item int) (moves int) {
	if k.previous == nil {
		return 0
	}
	before := k.bin(k.previous, position/k.size)
	if !slices.Contains(before, item) {
		moves++
	}
	if !slices.Contains(before, k.positions[position]) {
		moves--
	}
	return moves
}

// edit gives a position another item. If other is a position too, the two swap theirs.
type edit struct {
	position, item, other int
	score                 float64
}

// excess is what the search reduces, summed over the bins.
func excess(load, goal float64) float64 {
	if load <= goal {
		return 0
	}
	return float64((load - goal) * (load - goal))
}

// improve edits the bins above a goal while that helps. It never raises the peak.
func (k *packing) improve(goal float64) *packing {
	pieces := make([]float64, len(k.positions))
	k.updateSums(pieces)
	for edited := true; edited; {
		edited = false
		for _, bin := range ascending(k.bins, func(bin int) float64 { return -k.sums[bin] }) {
			if k.sums[bin] <= goal || k.work > mostWork {
				continue
			}
			// Smaller gains are not worth a step, and may be errors of rounding.
			best := edit{position: none, score: max(excess(k.sums[bin], goal)/64, goal*goal*1e-26)}
			k.bestSwap(&best, bin, goal, pieces)
			if best.position == none || k.previous != nil {
				k.bestCopy(&best, bin, goal)
			}
			if best.position == none {
				continue
			}
			if best.other != none {
				k.set(best.other, k.positions[best.position])
			}
			k.set(best.position, best.item)
			k.updateSums(pieces)
			edited = true
		}
	}
	return k
}

// bestSwap looks at the swaps between a bin and lighter ones.
func (k *packing) bestSwap(best *edit, bin int, goal float64, pieces []float64) {
	heavy := k.sums[bin]
	for position := bin * k.size; position < (bin+1)*k.size && k.work <= mostWork; position++ {
		k.work += len(k.positions)
		for to, light := range k.sums {
			before := excess(heavy, goal) + excess(light, goal)
			for i, piece := range pieces[to*k.size:][:k.size] {
				moved := pieces[position] - piece
				if moved <= 0 || moved >= heavy-light {
					continue
				}
				gain, other := before-excess(heavy-moved, goal)-excess(light+moved, goal), to*k.size+i
				if gain <= best.score || k.holds(to, k.positions[position]) || k.holds(bin, k.positions[other]) {
					continue
				}
				if score := gain / float64(1+max(k.cost(position, k.positions[other])+k.cost(other, k.positions[position]), 0)); score > best.score {
					*best = edit{position, k.positions[other], other, score}
				}
			}
		}
	}
}

// bestCopy looks at giving a spare copy's position to another item: one in the bin to any
// item, and any other to an item of the bin.
func (k *packing) bestCopy(best *edit, bin int, goal float64) {
	peak := k.peak()
	try := func(position, item int) {
		if k.holds(position/k.size, item) {
			return
		}
		if gain := k.copyGain(position, item, goal, peak); gain > best.score {
			if score := gain / float64(1+max(k.cost(position, item), 0)); score > best.score {
				*best = edit{position, item, none, score}
			}
		}
	}
	for position, old := range k.positions {
		switch {
		case len(k.at[old]) == 1 || k.work > mostWork:
		case position/k.size == bin:
			for item := range k.loads {
				try(position, item)
			}
		default:
			for _, item := range k.bin(k.positions, bin) {
				try(position, item)
			}
		}
	}
}

// copyGain returns how much less excess there is with another item in a position, or 0 if
// a bin would pass the peak.
func (k *packing) copyGain(position, item int, goal, peak float64) (gain float64) {
	old := k.positions[position]
	fewer, more := k.loads[old]/float64(len(k.at[old])-1), k.loads[item]/float64(len(k.at[item])+1)
	rise, fall := fewer-k.loads[old]/float64(len(k.at[old])), k.loads[item]/float64(len(k.at[item]))-more
	for _, s := range k.at[old] {
		k.change[s/k.size] += rise
	}
	for _, s := range k.at[item] {
		k.change[s/k.size] -= fall
	}
	k.change[position/k.size] += more - fewer
	passed := false
	for _, positions := range [][]int{k.at[old], k.at[item]} {
		k.work += 2 * len(positions)
		for _, s := range positions {
			bin := s / k.size
			gain += excess(k.sums[bin], goal) - excess(k.sums[bin]+k.change[bin], goal)
			passed = passed || k.sums[bin]+k.change[bin] > peak
			k.change[bin] = 0
		}
	}
	if passed {
		return 0
	}
	return gain
}

// perturbWork bounds the search that follows the first local optimum, for each position.
const perturbWork = 1500

// search improves the packing, and then tries random edits to get out of local optima.
func (k *packing) search(goal float64) *packing {
	k.improve(goal)
	random := rand.NewPCG(1, 2)
	below := func(n int) int { return int(random.Uint64() % uint64(n)) }
	for tries, end := 0, min(k.work+perturbWork*len(k.positions), mostWork); tries < mostPerturbations && k.peak() > goal && k.work < end; tries++ {
		heavy := slices.Index(k.sums, k.peak())
		position, other := heavy*k.size+below(k.size), below(len(k.positions))
		item, spare := k.positions[position], len(k.at[k.positions[other]]) > 1 && tries%2 == 1
		if k.holds(other/k.size, item) || !spare && k.holds(heavy, k.positions[other]) {
			continue
		}
		trial := k.clone()
		if !spare {
			trial.set(position, k.positions[other])
		}
		if trial.set(other, item); trial.improve(goal).peak() < k.peak() {
			k = trial
		}
	}
	return k
}

// restore swaps items back to their previous bins, where that keeps both below a goal.
func (k *packing) restore(goal float64) *packing {
	pieces := make([]float64, len(k.positions))
	k.updateSums(pieces)
	back := func(bin, item int) bool {
		for _, other := range k.at[item] {
			for position := bin * k.size; position < (bin+1)*k.size; position++ {
				from, moved, old := other/k.size, pieces[other]-pieces[position], k.positions[position]
				if k.sums[bin]+moved <= goal && k.sums[from]-moved <= goal && !k.holds(from, old) && k.cost(position, item)+k.cost(other, old) < 0 {
					k.set(other, old)
					k.set(position, item)
					k.updateSums(pieces)
					return true
				}
			}
		}
		return false
	}
	for restored := true; restored; {
		restored = false
		for position, item := range k.previous {
			restored = item != none && !k.holds(position/k.size, item) && back(position/k.size, item) || restored
		}
	}
	return k
}
