package inputfile

import (
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

const useLoads = "if it holds counts by layer and expert, give it to --loads"

// Experts checks the ids of the file at path against the number of experts that a
// command was given, and returns that. Given 0, it returns the fewest that will do.
//
// It refuses numbers that do not look like a router's choices. For planning, it also
// refuses choices that are too few to show how many experts there are.
func (t *Table) Experts(path string, given int, planning bool) (int, error) {
	largest := slices.Max(t.IDs)
	at := slices.Index(t.IDs, largest)
	where := fmt.Sprintf("%s: token %d, choice %d has the id %d", path, at/t.TopK, at%t.TopK, largest)
	switch {
	case largest >= layout.MaxExperts:
		return 0, fmt.Errorf("%s, but the limit is %d experts; %s", where, layout.MaxExperts, useLoads)
	case given > 0 && largest >= int64(given):
		return 0, fmt.Errorf("%s, but there are %d experts; raise --experts, or %s", where, given, useLoads)
	}
	// Counts have a column for each expert, or a row if there is only one column.
	if given == 0 || given == t.TopK || t.TopK == 1 && given == t.Tokens {
		if doubt := t.doubt(int(largest)+1, planning); doubt != "" && given == 0 {
			return 0, fmt.Errorf("%s does not look like expert ids: %s; %s, and if it does hold ids, give --experts", path, doubt, useLoads)
		} else if doubt != "" {
			return 0, fmt.Errorf("%s does not look like expert ids: it has a number for each of the %d experts, and %s; %s", path, given, doubt, useLoads)
		}
	}
	return max(given, int(largest)+1, 1), nil
}

// Routers stay below these.
const (
	usualTopK    = 32
	usualExperts = 1024
)

// doubt returns why the ids, which are below experts, are hardly a router's, or "".
func (t *Table) doubt(experts int, planning bool) string {
	used := map[int64]bool{}
	for _, id := range t.IDs {
		if id >= 0 {
			used[id] = true
		}
	}
	// Counts have no -1, and no more rows than a model has layers or experts.
	likeCounts := t.Tokens <= max(layout.MaxLayers, usualExperts) && len(t.IDs) >= 8 && slices.Min(t.IDs) >= 0
	// A benchmark may well have a few tokens, and so leave most experts out.
	likeBatch := !planning && t.TopK > 1 && t.TopK <= 8 && experts <= usualExperts/2
	switch repeats := repeating(slices.Collect(slices.Chunk(t.IDs, t.TopK))); {
	case t.TopK > usualTopK:
		return fmt.Sprintf("each token would choose %d experts", t.TopK)
	case t.TopK == 3 && enumerates(slices.Collect(slices.Chunk(t.IDs, t.TopK))):
		return "its first two columns count through layers and experts"
	case likeCounts && t.TopK >= 4 && 2*repeats > t.Tokens:
		return fmt.Sprintf("%d of its %d rows repeat a number, where a token chooses different experts", repeats, t.Tokens)
	case likeCounts && !likeBatch && 4*len(used) < 3*experts, experts > usualExperts && 4*len(used) < experts, planning && 4*len(used) < experts:
		return fmt.Sprintf("it would mean %d experts, of which only %d are ever chosen", experts, len(used))
	}
	return ""
}

// repeating counts the rows in which a number of 0 or more comes twice.
func repeating[T int64 | float64](rows [][]T) (n int) {
	var sorted []T
	for _, row := range rows {
		sorted = slices.DeleteFunc(append(sorted[:0], row...), func(v T) bool { return v < 0 })
		if slices.Sort(sorted); len(sorted) > len(slices.Compact(sorted)) {
			n++
		}
	}
	return n
}

// enumerates reports whether rows begin with a layer and an expert, in order: nearly every
// row keeps the first number of the row before, and raises the second.
func enumerates[T int64 | float64](rows [][]T) bool {
	steps := 0
	for i := 1; i < len(rows); i++ {
		if rows[i][0] == rows[i-1][0] && rows[i][1] > rows[i-1][1] {
			steps++
		}
	}
	return len(rows) >= 8 && 4*steps >= 3*(len(rows)-1)
}
