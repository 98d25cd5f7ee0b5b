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
	// slots has the item in each slot, bin by bin, and at has each item's slots.
	slots []int
	at    [][]int
	sums  []float64
}

// problem is what the packings of one search have in common.
type problem struct {
	loads      []float64
	bins, size int
	// previous, if not nil, has the slots from which few items should move. A slot
	// may hold nobody.
	previous []int
	// work counts the changes that the search has looked at.
	work int
	// change is scratch space by bin, and is all zeros between uses.
	change []float64
}

func newProblem(loads []float64, bins, size int, previous []int) *problem {
	return &problem{loads: loads, bins: bins, size: size, previous: previous, change: make([]float64, bins)}
}

func (p *problem) bin(slots []int, bin int) []int { return slots[bin*p.size:][:p.size] }

func (p *problem) mean() float64 { return sum(p.loads) / float64(p.bins) }

func sum(values []float64) (total float64) {
	for _, v := range values {
		total += v
	}
	return total
}

// copies returns how many copies of each item fill all slots, with at most that many of
// one. It starts from those in some slots, adds where copies are the busiest, and
// removes where they would be the least busy.
func (p *problem) copies(from []int, most int) []int {
	counts, total := make([]int, len(p.loads)), 0
	for _, item := range from {
		if item != nobody {
			counts[item]++
		}
	}
	for item := range counts {
		counts[item] = min(max(counts[item], 1), most)
		total += counts[item]
	}
	for step := cmp.Compare(p.bins*p.size, total); total != p.bins*p.size; total += step {
		best, bestKey := nobody, 0.0
		for item, n := range counts {
			if n+step < 1 || n+step > most {
				continue
			}
			key := float64(step) * p.loads[item] / float64(min(n, n+step))
			if best == nobody || key > bestKey || key == 0 && bestKey == 0 && step*n < step*counts[best] {
				best, bestKey = item, key
			}
		}
		counts[best] += step
	}
	return counts
}

// deal keeps what it can of some slots. It gives the other copies, heaviest first, each
// to the lightest bin with a free slot. Only with twice may a bin get two of one item.
func (p *problem) deal(counts, from []int, twice bool) *packing {
	k := &packing{problem: p, slots: slices.Repeat([]int{nobody}, p.bins*p.size), at: make([][]int, len(counts)), sums: make([]float64, p.bins)}
	free := slices.Repeat([]int{p.size}, p.bins)
	piece := func(item int) float64 { return p.loads[item] / float64(counts[item]) }
	put := func(item, slot int) {
		k.slots[slot], k.at[item] = item, append(k.at[item], slot)
		k.sums[slot/p.size] += piece(item)
		free[slot/p.size]--
	}
	for slot, item := range from {
		if item != nobody && len(k.at[item]) < counts[item] && (twice || !k.holds(slot/p.size, item)) {
			put(item, slot)
		}
	}
	has := make([]bool, p.bins)
	for _, item := range ascending(len(counts), func(item int) float64 { return -piece(item) }) {
		for len(k.at[item]) < counts[item] {
			clear(has)
			for _, slot := range k.at[item] {
				has[slot/p.size] = !twice
			}
			best := nobody
			for bin, sum := range k.sums {
				if free[bin] > 0 && !has[bin] && (best == nobody || sum < k.sums[best]) {
					best = bin
				}
			}
			if best == nobody {
				// A bin with a free slot has fewer items than a full one, and so lacks one of its.
				best = slices.Index(has, false)
				open := slices.Index(k.slots, nobody)
				slot := best*p.size + slices.IndexFunc(p.bin(k.slots, best), func(other int) bool { return !k.holds(open/p.size, other) })
				other := k.slots[slot]
				k.set(slot, nobody)
				k.sums[best] -= piece(other)
				free[best]++
				put(other, open)
			}
			put(item, best*p.size+slices.Index(p.bin(k.slots, best), nobody))
		}
	}
	return k
}

func (k *packing) clone() *packing {
	c := &packing{problem: k.problem, slots: slices.Clone(k.slots), at: slices.Clone(k.at), sums: slices.Clone(k.sums)}
	for item := range c.at {
		c.at[item] = slices.Clone(c.at[item])
	}
	k.work += 16 * len(k.slots)
	return c
}

func (k *packing) holds(bin, item int) bool {
	return slices.ContainsFunc(k.at[item], func(slot int) bool { return slot/k.size == bin })
}

func (k *packing) peak() float64 { return slices.Max(k.sums) }

// set changes a slot, and leaves the sums to the caller.
func (k *packing) set(slot, item int) {
	old := k.slots[slot]
	k.at[old] = slices.DeleteFunc(k.at[old], func(s int) bool { return s == slot })
	if k.slots[slot] = item; item != nobody {
		k.at[item] = append(k.at[item], slot)
	}
}

// weigh works out the sums, and the load in each slot.
func (k *packing) weigh(pieces []float64) {
	for slot, item := range k.slots {
		pieces[slot] = k.loads[item] / float64(len(k.at[item]))
	}
	for bin := range k.sums {
		k.sums[bin] = sum(pieces[bin*k.size:][:k.size])
	}
	k.work += len(pieces)
}

// cost is 1 if putting an item into a slot adds to the items that must move, and -1 if
// it takes from them.
func (k *packing) cost(slot, item int) (moves int) {
	if k.previous == nil {
		return 0
	}
	before := k.bin(k.previous, slot/k.size)
	if !slices.Contains(before, item) {
		moves++
	}
	if !slices.Contains(before, k.slots[slot]) {
		moves--
	}
	return moves
}

// edit gives a slot another item. If other is a slot too, the two swap theirs.
type edit struct {
	slot, item, other int
	score             float64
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
	pieces := make([]float64, len(k.slots))
	k.weigh(pieces)
	for edited := true; edited; {
		edited = false
		for _, bin := range ascending(k.bins, func(bin int) float64 { return -k.sums[bin] }) {
			if k.sums[bin] <= goal || k.work > mostWork {
				continue
			}
			// Smaller gains are not worth a step, and may be errors of rounding.
			best := edit{slot: nobody, score: max(excess(k.sums[bin], goal)/64, goal*goal*1e-26)}
			k.bestSwap(&best, bin, goal, pieces)
			if best.slot == nobody || k.previous != nil {
				k.bestCopy(&best, bin, goal)
			}
			if best.slot == nobody {
				continue
			}
			if best.other != nobody {
				k.set(best.other, k.slots[best.slot])
			}
			k.set(best.slot, best.item)
			k.weigh(pieces)
			edited = true
		}
	}
	return k
}

// bestSwap looks at the swaps between a bin and lighter ones.
func (k *packing) bestSwap(best *edit, bin int, goal float64, pieces []float64) {
	heavy := k.sums[bin]
	for slot := bin * k.size; slot < (bin+1)*k.size && k.work <= mostWork; slot++ {
		k.work += len(k.slots)
		for to, light := range k.sums {
			before := excess(heavy, goal) + excess(light, goal)
			for i, piece := range pieces[to*k.size:][:k.size] {
				moved := pieces[slot] - piece
				if moved <= 0 || moved >= heavy-light {
					continue
				}
				gain, other := before-excess(heavy-moved, goal)-excess(light+moved, goal), to*k.size+i
				if gain <= best.score || k.holds(to, k.slots[slot]) || k.holds(bin, k.slots[other]) {
					continue
				}
				if score := gain / float64(1+max(k.cost(slot, k.slots[other])+k.cost(other, k.slots[slot]), 0)); score > best.score {
					*best = edit{slot, k.slots[other], other, score}
				}
			}
		}
	}
}

// bestCopy looks at giving a spare copy's slot to another item: one in the bin to any
// item, and any other to an item of the bin.
func (k *packing) bestCopy(best *edit, bin int, goal float64) {
	peak := k.peak()
	try := func(slot, item int) {
		if k.holds(slot/k.size, item) {
			return
		}
		if gain := k.copyGain(slot, item, goal, peak); gain > best.score {
			if score := gain / float64(1+max(k.cost(slot, item), 0)); score > best.score {
				*best = edit{slot, item, nobody, score}
			}
		}
	}
	for slot, old := range k.slots {
		switch {
		case len(k.at[old]) == 1 || k.work > mostWork:
		case slot/k.size == bin:
			for item := range k.loads {
				try(slot, item)
			}
		default:
			for _, item := range k.bin(k.slots, bin) {
				try(slot, item)
			}
		}
	}
}

// copyGain returns how much less excess there is with another item in a slot, or 0 if
// a bin would pass the peak.
func (k *packing) copyGain(slot, item int, goal, peak float64) (gain float64) {
	old := k.slots[slot]
	fewer, more := k.loads[old]/float64(len(k.at[old])-1), k.loads[item]/float64(len(k.at[item])+1)
	rise, fall := fewer-k.loads[old]/float64(len(k.at[old])), k.loads[item]/float64(len(k.at[item]))-more
	for _, s := range k.at[old] {
		k.change[s/k.size] += rise
	}
	for _, s := range k.at[item] {
		k.change[s/k.size] -= fall
	}
	k.change[slot/k.size] += more - fewer
	passed := false
	for _, slots := range [][]int{k.at[old], k.at[item]} {
		k.work += 2 * len(slots)
		for _, s := range slots {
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

// shakeWork bounds the search that follows the first dead end, for each slot.
const shakeWork = 1500

// search improves the packing, and then tries random edits to get out of dead ends.
func (k *packing) search(goal float64) *packing {
	k.improve(goal)
	random := rand.NewPCG(1, 2)
	below := func(n int) int { return int(random.Uint64() % uint64(n)) }
	for shakes, end := 0, min(k.work+shakeWork*len(k.slots), mostWork); shakes < mostShakes && k.peak() > goal && k.work < end; shakes++ {
		heavy := slices.Index(k.sums, k.peak())
		slot, other := heavy*k.size+below(k.size), below(len(k.slots))
		item, spare := k.slots[slot], len(k.at[k.slots[other]]) > 1 && shakes%2 == 1
		if k.holds(other/k.size, item) || !spare && k.holds(heavy, k.slots[other]) {
			continue
		}
		trial := k.clone()
		if !spare {
			trial.set(slot, k.slots[other])
		}
		if trial.set(other, item); trial.improve(goal).peak() < k.peak() {
			k = trial
		}
	}
	return k
}

// restore swaps items back to their previous bins, where that keeps both below a goal.
func (k *packing) restore(goal float64) *packing {
	pieces := make([]float64, len(k.slots))
	k.weigh(pieces)
	back := func(bin, item int) bool {
		for _, other := range k.at[item] {
			for slot := bin * k.size; slot < (bin+1)*k.size; slot++ {
				from, moved, old := other/k.size, pieces[other]-pieces[slot], k.slots[slot]
				if k.sums[bin]+moved <= goal && k.sums[from]-moved <= goal && !k.holds(from, old) && k.cost(slot, item)+k.cost(other, old) < 0 {
					k.set(other, old)
					k.set(slot, item)
					k.weigh(pieces)
					return true
				}
			}
		}
		return false
	}
	for restored := true; restored; {
		restored = false
		for slot, item := range k.previous {
			restored = item != nobody && !k.holds(slot/k.size, item) && back(slot/k.size, item) || restored
		}
	}
	return k
}
