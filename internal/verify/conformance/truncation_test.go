package conformance

import (
	"testing"

	"pgregory.net/rapid"
)

// testTruncation gives outputs from no room to more than they need. Around the average, some ranks
// drop rows and others do not.
func testTruncation(t *testing.T, m *team, cases int) {
	truncating := func(t *rapid.T, x exchange) exchange {
		x.ByRoutingMap, x.ByExpert, x.Capacity, x.Strided, x.Tree.Ranks = false, true, true, false, true
		x = x.fitted(m.spec)
		x.Truncates, x.Room = true, int(float64(x.Tokens*x.TopK+x.Align)*pick(t, 1, 0, 0.2, 0.5, 0.5, 0.8, 1, 2))
		return x.lawful()
	}
	m.property(t, 2*cases, func(t *rapid.T) job {
		return job{Script: roundTrips, Plans: []exchange{truncating(t, drawExchange(t, m.spec))}}
	})
	// A plan that is routed again may drop rows in one dispatch and none in the next.
	m.property(t, (cases+1)/2, func(t *rapid.T) job {
		j := drawBursts(t, m.spec, func(*exchange) {}, true)
		for i, x := range j.Plans {
			j.Plans[i] = truncating(t, x)
		}
		return j
	})
}
