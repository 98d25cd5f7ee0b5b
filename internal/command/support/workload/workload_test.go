package workload

import (
	"slices"
	"testing"
)

func distinct(ids []int64) int { return len(slices.Compact(slices.Sorted(slices.Values(ids)))) }

func TestRoutingKeepsItsPromises(t *testing.T) {
	for _, r := range []Routing{
		{Experts: 8, TopK: 8},
		{Experts: 64, TopK: 6, Skew: 4},
		{Experts: 256, TopK: 8, Skew: 1, Groups: 8, GroupsPerToken: 4},
	} {
		ids := r.IDs(3, 500)
		if !slices.Equal(ids, r.IDs(3, 500)) || slices.Equal(ids, r.IDs(4, 500)) {
			t.Errorf("%+v: ids must follow from the rank", r)
		}
		for token := range slices.Chunk(ids, r.TopK) {
			var groups []int64
			for _, id := range token {
				groups = append(groups, id*int64(r.Groups)/int64(r.Experts))
			}
			if distinct(token) != r.TopK || slices.Min(token) < 0 || slices.Max(token) >= int64(r.Experts) || distinct(groups) > max(r.GroupsPerToken, 1) {
				t.Fatalf("%+v gave the token %v", r, token)
			}
		}
	}
}

func TestRoutingShares(t *testing.T) {
	const tokens = 4000
	share := func(r Routing, counts func(token []int64) bool) (n float64) {
		for token := range slices.Chunk(r.IDs(0, tokens), r.TopK) {
			if counts(token) {
				n += 1.0 / tokens
			}
		}
		return n
	}
	skewed := Routing{Experts: 2, TopK: 1, Skew: 2}
	first := share(skewed, func(token []int64) bool { return token[0] == 0 })
	for name, shares := range map[string][2]float64{
		"dropped":  {0.3, share(Routing{Experts: 9, TopK: 1, Dropped: 0.3}, func(token []int64) bool { return token[0] == -1 })},
		"repeated": {0.4, share(Routing{Experts: 9, TopK: 2, Repeated: 0.4}, func(token []int64) bool { return token[0] == token[1] })},
		"popular":  {0.8, max(first, 1-first)},
	} {
		if want, got := shares[0], shares[1]; got < want-0.03 || got > want+0.03 {
			t.Errorf("%s: wanted a share of %v, got %v", name, want, got)
		}
	}
}

func TestRowsAreFiniteAndDiffer(t *testing.T) {
	rows := NewRows(1, 16)
	for _, x := range rows.pool {
		if exponent := x >> 7 & 0xFF; exponent < 120 || exponent > 127 {
			t.Fatalf("the pool holds %#x", x)
		}
	}
	all := [][]uint16{
		rows.Token(0, 1), rows.Token(1, 0), rows.With(2, 16).Token(0, 1), rows.Bias(0, 0, 1), rows.Bias(1, 0, 1),
		rows.Output(0, 1, 0, -1), rows.Output(0, 1, 1, -1), rows.Output(0, 1, 0, 0), rows.Output(1, 0, 0, 0),
	}
	if !slices.Equal(all[0], NewRows(1, 16).Token(0, 1)) {
		t.Error("one seed gave two rows")
	}
	slices.SortFunc(all, slices.Compare)
	if n := len(all); len(slices.CompactFunc(all, slices.Equal)) != n {
		t.Error("two of the rows are the same")
	}
}
