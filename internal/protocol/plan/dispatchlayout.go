package plan

import "github.com/shunter-ep/shunter/internal/protocol/layout"

// DispatchLayout counts where ids lead, and fills the routing map.
func DispatchLayout(s *layout.DispatchLayout) {
	ranks, topK := int(s.Ranks), int(s.TopK)
	clear(s.RoutingMap.Slice(int(s.Tokens) * ranks))
	clear(s.RankCounts.Slice(ranks))
	clear(s.ExpertCounts.Slice(int(s.Experts)))
	if s.GroupCounts != 0 {
		clear(s.GroupCounts.Slice(s.Groups()))
	}
	for token := range int(s.Tokens) {
		goes := s.RoutingMap.Add(token * ranks).Slice(ranks)
		var reached [layout.MaxRanks / 64]uint64
		for _, id := range s.IDs.Add(token * topK).Slice(topK) {
			if id < 0 || id >= int64(s.Experts) {
				continue
			}
			*s.ExpertCounts.At(int(id))++
			rank := layout.OwnerOf(int(id), ranks, int(s.Experts))
			*s.RankCounts.At(rank) += int32(1 - goes[rank])
			goes[rank] = 1
			if group := rank / int(s.GroupRanks); s.GroupCounts != 0 && reached[group/64]>>(group%64)&1 == 0 {
				reached[group/64] |= 1 << (group % 64)
				*s.GroupCounts.At(group)++
			}
		}
	}
}
