package cluster

import "github.com/shunter-ep/shunter/internal/control/frame"

// A group that shrinks goes on for a while in the same epoch, without some of its ranks.
// These gossip entries say which ranks are evicted, and at which safe point the others are
// ready for a view change.

// Evict tells all ranks that one is evicted, and reports whether this rank had not known
// that. The reason must not be empty. An evicted rank gives up its vote once it hears of
// it.
func (m *Member) Evict(rank int, reason []byte) bool {
	return m.publish(frame.Frame{Kind: frame.Evict, Rank: rank, Number: 1, Body: reason})
}

// Evicted returns a reason for which a rank was evicted, or nil if it was not.
func (m *Member) Evicted(rank int) []byte { return m.gossip.entry(entryKey{frame.Evict, rank}).Body }

// PublishReadiness raises this rank's readiness, a number that all ranks can read. Package
// monitor gives it its meaning.
func (m *Member) PublishReadiness(number uint64) {
	m.publish(frame.Frame{Kind: frame.Readiness, Rank: m.rank, Number: number})
}

// Readiness returns the highest readiness of a rank that has arrived here, or 0.
func (m *Member) Readiness(rank int) uint64 {
	return m.gossip.entry(entryKey{frame.Readiness, rank}).Number
}
