package testenv

import (
	"fmt"
	"os"
	"slices"
	"testing"
)

// Tier says how much of the suite a run takes in. Each tier includes the earlier ones.
type Tier int

// The tiers, which the variable SHUNTER_TEST_TIER selects by name.
const (
	// Quick is the default, and what make test runs.
	Quick Tier = iota
	// Full is what make test-full runs, as CI does.
	Full
	// Long is what make test-long runs.
	Long
)

var tierNames = []string{"quick", "full", "long"}

func (tier Tier) String() string { return tierNames[tier] }

// From skips the test unless the run includes the tier.
func From(t testing.TB, tier Tier) {
	t.Helper()
	if current(t) < tier {
		t.Skipf("runs in the %s tier: make test-%[1]s", tier)
	}
}

// ByTier returns the value for the run's tier, such as a number of seeds or a list
// of cases. A test that would have nothing left to check calls From instead.
func ByTier[T any](t testing.TB, quick, full, long T) T {
	t.Helper()
	return []T{quick, full, long}[current(t)]
}

func current(t testing.TB) Tier {
	t.Helper()
	tier, err := parseTier(os.Getenv("SHUNTER_TEST_TIER"))
	if err != nil {
		t.Fatal(err)
	}
	return tier
}

func parseTier(name string) (Tier, error) {
	if name == "" {
		return Quick, nil
	}
	if i := slices.Index(tierNames, name); i >= 0 {
		return Tier(i), nil
	}
	return Quick, fmt.Errorf("SHUNTER_TEST_TIER is %q, but must be one of %v", name, tierNames)
}
