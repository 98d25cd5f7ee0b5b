package workload

import (
	"math"
	"math/rand/v2"
	"slices"
)

// Routing describes how tokens choose experts. With only Experts and TopK set,
// each takes different experts, all equally likely.
type Routing struct {
	Seed          uint64
	Experts, TopK int
	// Skew makes the n-th most popular expert 1/n^Skew times as likely as the
	// first. All ranks agree on the order, which is random.
	Skew float64
	// If GroupsPerToken is not 0, the experts are dealt out in order to Groups
	// groups, such as nodes, and each token keeps to that many of those.
	Groups, GroupsPerToken int
	// Dropped is the share of choices that are -1, and Repeated the share that
	// repeat an earlier choice of their token.
	Dropped, Repeated float64
}

// IDs returns TopK experts for each of a rank's tokens. A token that has run out
// of different experts repeats one.
func (r Routing) IDs(rank, tokens int) []int64 {
	random, popularity := generator(r.Seed, kindIDs, rank), r.popularity()
	groups, perToken := 1, 1
	if r.GroupsPerToken > 0 {
		groups = min(max(r.Groups, 1), r.Experts)
		perToken = min(r.GroupsPerToken, groups)
	}
	order := random.Perm(groups)
	ids := make([]int64, 0, tokens*r.TopK)
	for range tokens {
		for i := range perToken {
			j := i + random.IntN(groups-i)
			order[i], order[j] = order[j], order[i]
		}
		first := len(ids)
		for choice := range r.TopK {
			id := int64(-1)
			switch earlier := ids[first:]; {
			case r.Dropped > 0 && random.Float64() < r.Dropped:
			case r.Repeated > 0 && choice > 0 && random.Float64() < r.Repeated:
				id = earlier[random.IntN(choice)]
			default:
				id = r.choose(random, popularity, groups, order[:perToken], earlier)
			}
			ids = append(ids, id)
		}
	}
	return ids
}

// popularity returns the running sum of the experts' odds, from 0, or nil if they
// are equal.
func (r Routing) popularity() []float64 {
	if r.Skew == 0 {
		return nil
	}
	sums := make([]float64, r.Experts+1)
	for expert, place := range generator(r.Seed, kindPopularity).Perm(r.Experts) {
		// Whole numbers keep the sums the same on processors that round Pow differently.
		sums[expert+1] = sums[expert] + math.Ceil(float64(1<<20*float32(math.Pow(float64(place+1), -r.Skew))))
	}
	return sums
}

// choose draws an expert from the allowed groups, avoiding those that are taken.
func (r Routing) choose(random *rand.Rand, popularity []float64, groups int, allowed []int, taken []int64) int64 {
	const tries = 16
	var id int
	for range tries {
		group := allowed[random.IntN(len(allowed))]
		first, end := group*r.Experts/groups, (group+1)*r.Experts/groups
		if popularity == nil {
			id = first + random.IntN(end-first)
		} else {
			point := popularity[first] + float64(random.Int64N(int64(popularity[end]-popularity[first])))
			id, _ = slices.BinarySearch(popularity[1:], point+1)
		}
		if !slices.Contains(taken, int64(id)) {
			return int64(id)
		}
	}
	for _, group := range allowed {
		for free := group * r.Experts / groups; free < (group+1)*r.Experts/groups; free++ {
			if !slices.Contains(taken, int64(free)) {
				return int64(free)
			}
		}
	}
	return int64(id)
}
