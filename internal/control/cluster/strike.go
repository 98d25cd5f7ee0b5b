package cluster

// A group that shrinks goes on for a while in the same epoch, without some of its
// ranks. These bulletins say which, and where the others are ready for a muster.

// Evict tells all ranks that one is evicted off, and reports whether that is news
// here. The reason must not be empty. A rank that is evicted off has no vote.
func (m *Member) Evict(rank int, reason []byte) bool {
	return m.publish(frame{frameEvict, rank, 1, reason})
}

// Evicted returns a reason for which a rank was evicted off, or nil if it was not.
func (m *Member) Evicted(rank int) []byte { return m.gossip.bulletin(key{frameEvict, rank}).body }

// PublishReadiness raises a number of this rank's that all can see.
func (m *Member) PublishReadiness(number uint64) {
	m.publish(frame{kind: frameMark, rank: m.rank, number: number})
}

// Readiness returns the highest mark of a rank that has come here, or 0.
func (m *Member) Readiness(rank int) uint64 { return m.gossip.bulletin(key{frameMark, rank}).number }
