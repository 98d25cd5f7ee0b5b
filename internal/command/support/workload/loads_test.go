package workload

import (
	"math"
	"slices"
	"testing"
)

func TestDrawnIDsDifferAndFollowTheirOdds(t *testing.T) {
	const topK, tokens = 3, 20000
	// Expert 1 would be due more than one choice of every token.
	odds, counts := Odds([]float64{1, 100, 0, 3, 4, 2}, topK), make([]float64, 6)
	for token := range slices.Chunk(DrawIDs(1, odds, topK, 0, tokens), topK) {
		for i, id := range token {
			if counts[id]++; slices.Contains(token[:i], id) {
				t.Fatalf("a token chose %v", token)
			}
		}
	}
	for expert, want := range []float64{0.2, 1, 0, 0.6, 0.8, 0.4} {
		if math.Abs(odds[expert]-want) > 1e-9 || math.Abs(counts[expert]/tokens-want) > 0.015 {
			t.Errorf("expert %d has the odds %v, and %v tokens", expert, odds[expert], counts[expert])
		}
	}
}
