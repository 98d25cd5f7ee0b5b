package testenv

import (
	"os"
	"slices"
	"strings"
	"testing"
)

// Listing fails the test unless a file holds just the given lines, sorted. Under
// make api it writes them there instead.
func Listing(t testing.TB, path string, lines []string) {
	t.Helper()
	lines = slices.Compact(slices.Sorted(slices.Values(lines)))
	if os.Getenv("SHUNTER_TEST_REWRITE") == "1" {
		if err := os.WriteFile(path, []byte(strings.Join(lines, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatalf("%v; run `make api`", err)
	}
	listed := strings.Split(strings.TrimSuffix(string(text), "\n"), "\n")
	if changes := slices.Concat(missing("- ", listed, lines), missing("+ ", lines, listed)); len(changes) > 0 {
		t.Errorf("the public API differs from %s:\n%s\nA line with - breaks its users. If the change is meant, run `make api` and commit the listing.",
			path, strings.Join(changes, "\n"))
	}
}

// missing returns, after a mark, each of the lines that others lacks.
func missing(mark string, lines, others []string) (marked []string) {
	for _, line := range lines {
		if !slices.Contains(others, line) {
			marked = append(marked, mark+line)
		}
	}
	return marked
}
