package workload

import "slices"

// Odds returns, for each expert, the chance that a token takes it among its topK, in
// proportion to some loads. No chance exceeds 1, so an expert with more than 1/topK of the
// load yields the rest to the others. At least topK loads must be above 0.
func Odds(loads []float64, topK int) []float64 {
	odds := make([]float64, len(loads))
	for certain, grown := 0, true; grown; {
		rest := 0.0
		for expert, load := range loads {
			if odds[expert] < 1 {
				rest += load
			}
		}
		left := float64(topK - certain)
		grown = false
		for expert, load := range loads {
			if odds[expert] < 1 && load > 0 {
				if odds[expert] = min(left*load/rest, 1); odds[expert] == 1 {
					certain, grown = certain+1, true
				}
			}
		}
	}
	return odds
}

// DrawIDs returns topK different experts for each of a rank's tokens, with the given Odds.
// It lays the odds end to end in a random order, and takes the experts at points 1 apart.
func DrawIDs(seed uint64, odds []float64, topK, rank, tokens int) []int64 {
	random := generator(seed, kindIDs, rank)
	order := slices.DeleteFunc(random.Perm(len(odds)), func(expert int) bool { return odds[expert] == 0 })
	ids := make([]int64, 0, tokens*topK)
	for range tokens {
		point, end := random.Float64(), len(ids)+topK
		for i := 0; len(ids) < end; i++ {
			j := i + random.IntN(len(order)-i)
			order[i], order[j] = order[j], order[i]
			// Rounding may leave the last point just past the last expert.
			if point -= odds[order[i]]; point < 0 || len(order)-i == end-len(ids) {
				ids, point = append(ids, int64(order[i])), point+1
			}
		}
	}
	return ids
}
