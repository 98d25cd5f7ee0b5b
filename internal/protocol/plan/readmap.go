package plan

import "github.com/shunter-ep/shunter/internal/protocol/layout"

// ReadMap fills the ids and the weights of a routing map.
func ReadMap(m *layout.MapReading) {
	experts, topK := int(m.Experts), int(m.TopK)
	for token := range int(m.Tokens) {
		ids, count := m.IDs.Add(token*topK).Slice(topK), 0
		for column := range ids {
			ids[column] = -1
		}
		for expert, chosen := range m.Map.Add(token * experts).Slice(experts) {
			if chosen == 0 {
				continue
			}
			if count < topK {
				ids[count] = int64(expert)
			}
			count++
		}
		for column := 0; column < topK && m.MapWeights != 0; column++ {
			var weight float32
			if ids[column] >= 0 {
				weight = *m.MapWeights.At(token*experts + int(ids[column]))
			}
			*m.Weights.At(token*topK + column) = weight
		}
		if count > topK {
			ids[0] = layout.WideID + int64(count)
		}
	}
}
