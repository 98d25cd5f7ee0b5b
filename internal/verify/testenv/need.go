// Package testenv gives tests what they need from their surroundings: the tier of
// the run, a rule for missing prerequisites, and network namespaces of their own.
package testenv

import (
	"os"
	"testing"
)

// Need ends the test unless ok. Under CI=true it fails, so that a missing
// program or privilege cannot hide a test there; elsewhere it skips. why says
// what is missing.
func Need(t testing.TB, ok bool, why string) {
	t.Helper()
	switch {
	case ok:
	case os.Getenv("CI") == "true":
		t.Fatalf("CI must run this test: %s", why)
	default:
		t.Skip(why)
	}
}
