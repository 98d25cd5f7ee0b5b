package cluster

import (
	"context"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/membership"
)

// HasQuorum reports whether a side may go on within this epoch. The ranks in leaving are
// in touch with it, and so will learn that they are evicted off. If ranks that are lost,
// evicted off or dead would decide the count, it asks at their doors until ctx ends.
func (m *Member) HasQuorum(ctx context.Context, side, leaving []int) (quorum bool) {
	var dead []int
	void := slices.Clone(leaving)
	for rank := range m.Size() {
		// A broken connection proves nothing, so only its door can show that a rank is dead.
		if presence := m.Peer(rank).Presence; presence == Closed {
			void = append(void, rank)
		} else if presence == Dead {
			dead = append(dead, rank)
		}
	}
	d := m.door
	var poll *membership.Poll
	d.use(func(now time.Duration) { poll = d.node.Poll(now, side, void, dead) })
	defer d.use(func(time.Duration) { poll.Close() })
	// A rank that has not answered by the end of ctx counts against the side.
	_ = d.await(ctx, func() (final bool) {
		quorum, final = poll.Result()
		return final
	})
	return quorum
}
