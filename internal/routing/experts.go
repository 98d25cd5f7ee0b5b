package routing

import (
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/layout"
)

// Experts checks the ids of the file at path against the number of experts that a
// command was given, and returns that. Given 0, it returns the fewest that will do.
func (t *Table) Experts(path string, given int) (int, error) {
	largest := slices.Max(t.IDs)
	at := slices.Index(t.IDs, largest)
	where := fmt.Sprintf("%s: token %d, slot %d has the id %d", path, at/t.TopK, at%t.TopK, largest)
	switch {
	case largest >= layout.MaxExperts:
		return 0, fmt.Errorf("%s, but the limit is %d experts", where, layout.MaxExperts)
	case given == 0:
		return max(int(largest)+1, 1), nil
	case largest >= int64(given):
		return 0, fmt.Errorf("%s, but there are %d experts; raise --experts", where, given)
	}
	return given, nil
}
