package cluster

import "slices"

// Dead returns the ranks that are known to have gone without closing, in ascending order.
func (m *Member) Dead() (ranks []int) {
	gone, _ := m.board.gone()
	for _, news := range gone {
		if news.state != closed {
			ranks = append(ranks, news.rank)
		}
	}
	slices.Sort(ranks)
	return ranks
}
