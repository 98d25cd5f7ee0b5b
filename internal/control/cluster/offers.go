package cluster

import "github.com/shunter-ep/shunter/internal/protocol/membership"

// The messages of a commit flood as news does. So one that has reached any rank which
// survives reaches them all, whichever ranks have gone or frozen.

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
	m.publish(frame{frameOffer, m.rank, number, offer})
}

// Participants returns what is known of each rank in a commit, and a channel that is
// closed when there is more.
func (m *Member) Participants(number uint64) ([]membership.Participant, <-chan struct{}) {
	b := m.gossip
	b.mu.Lock()
	defer b.mu.Unlock()
	all := make([]membership.Participant, len(b.statuses))
	for rank, s := range b.statuses {
		p := &all[rank]
		if f := b.bulletins[offerKey(rank, number)]; f.number>>1 == number {
			p.Offer, p.Ready = f.body, f.number&1 != 0
		}
		p.Gone, p.Dead = s.state != present, s.state == dead
	}
	if b.offered == nil {
		b.offered = make(chan struct{})
	}
	return all, b.offered
}

// offerKey keeps a rank's latest two offers, since it may be one commit ahead of another.
func offerKey(rank int, number uint64) key { return key{frameOffer, 2*rank + int(number&1)} }

func (b *gossip) wakeCommits() {
	if b.offered != nil {
		close(b.offered)
		b.offered = nil
	}
}
