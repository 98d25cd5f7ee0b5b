package cluster

import (
	"context"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/membership"
)

// HasQuorum reports whether the ranks in side may go on without the others, within this
// epoch. The ranks in leaving are in touch with the side, and so will learn that they are
// evicted. If the result depends on ranks that are lost, evicted or dead, it probes their
// listeners until ctx ends.
func (m *Member) HasQuorum(ctx context.Context, side, leaving []int) (quorum bool) {
	var dead []int
	void := slices.Clone(leaving)
	for rank := range m.Size() {
		// A broken connection may be a partition. Only a refusal at a rank's listener proves that
		// the rank is dead.
		if presence := m.Peer(rank).Presence; presence == Closed {
			void = append(void, rank)
		} else if presence == Dead {
			dead = append(dead, rank)
		}
	}
	l := m.listener
	var poll *membership.Poll
	l.use(func(now time.Duration) { poll = l.node.Poll(now, side, void, dead) })
	defer l.use(func(time.Duration) { poll.Close() })
	// A rank that has not answered by the end of ctx counts against the side.
	_ = l.await(ctx, func() (final bool) {
		quorum, final = poll.Result()
		return final
	})
	return quorum
}
