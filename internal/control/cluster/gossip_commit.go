package cluster

import (
	"github.com/shunter-ep/shunter/internal/control/frame"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
)

// The messages of a commit are gossip entries. So a message that has reached any surviving
// rank reaches them all, whichever ranks have gone or frozen.

// View returns the member's epoch, without its addresses.
func (m *Member) View() *membership.View {
	return &membership.View{Epoch: m.epoch, Lost: m.lost, Void: m.void}
}

// Offer gives all ranks this one's offer in the commit with that number, and says
// whether it is ready. It takes the bytes over, which must not be empty.
func (m *Member) Offer(number uint64, offer []byte, ready bool) {
	if number <<= 1; ready {
		number++
	}
	m.publish(frame.Frame{Kind: frame.Offer, Rank: m.rank, Number: number, Body: offer})
}

// Participants returns what is known of each rank in a commit, and a channel that is
// closed when there is more.
func (m *Member) Participants(number uint64) ([]membership.Participant, <-chan struct{}) {
	g := m.gossip
	g.mu.Lock()
	defer g.mu.Unlock()
	all := make([]membership.Participant, len(g.statuses))
	for rank, s := range g.statuses {
		p := &all[rank]
		if f := g.entries[offerKey(rank, number)]; f.Number>>1 == number {
			p.Offer, p.Ready = f.Body, f.Number&1 != 0
		}
		p.Gone, p.Dead = s.state != present, s.state == dead
	}
	if g.offered == nil {
		g.offered = make(chan struct{})
	}
	return all, g.offered
}

// offerKey keeps a rank's latest two offers, since it may be one commit ahead of another.
func offerKey(rank int, number uint64) entryKey { return entryKey{frame.Offer, 2*rank + int(number&1)} }

func (g *gossip) wakeCommits() {
	if g.offered != nil {
		close(g.offered)
		g.offered = nil
	}
}
