package cluster

import "slices"

// Dead returns the ranks that are known to have gone without closing, in ascending order.
// That includes earlier epochs, unless another process has taken the place since.
func (m *Member) Dead() []int {
	ranks := slices.Clone(m.died)
	gone, _ := m.gossip.gone()
	for _, news := range gone {
		if news.state != closed {
			ranks = append(ranks, news.rank)
		}
	}
	slices.Sort(ranks)
	return ranks
}

// mourn takes over what the rank's member in the epoch before knew, if it had one.
func (m *Member) mourn(past *Member) {
	if past != nil {
		m.died = slices.DeleteFunc(past.Dead(), func(rank int) bool { return !m.Lost(rank) })
	}
}
