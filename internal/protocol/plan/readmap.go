package plan

import (
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// ReadMap fills the ids and the weights of a routing map, or of the ids that are given in its place.
func ReadMap(m *layout.MapReading) {
	experts, topK := int(m.Experts), int(m.TopK)
	for token := range int(m.Tokens) {
		ids, count := m.IDs.Add(token*topK).Slice(topK), 0
		switch m.GivenSize {
		case 0:
			count = listChosen(ids, m.Map.Add(token*experts).Slice(experts))
		case 2:
			widen(ids, mem.Ptr[int16](m.Given).Add(token*topK))
		case 4:
			widen(ids, mem.Ptr[int32](m.Given).Add(token*topK))
		default:
			widen(ids, mem.Ptr[int64](m.Given).Add(token*topK))
		}
		for column := 0; column < topK && m.MapWeights != 0; column++ {
			var weight float32
			if id := ids[column]; id >= 0 && id < int64(experts) {
				weight = *m.MapWeights.At(token*experts + int(id))
			}
			*m.Weights.At(token*topK + column) = weight
		}
		if count > topK {
			ids[0] = layout.WideID + int64(count)
		}
	}
}

// listChosen fills a token's ids from its row of a map, and returns how many experts that has.
func listChosen(ids []int64, row []uint8) (count int) {
	for column := range ids {
		ids[column] = -1
	}
	for expert, chosen := range row {
		if chosen == 0 {
			continue
		}
		if count < len(ids) {
			ids[count] = int64(expert)
		}
		count++
	}
	return count
}

func widen[T int16 | int32 | int64](ids []int64, given mem.Ptr[T]) {
	for column, id := range given.Slice(len(ids)) {
		ids[column] = int64(id)
	}
}

// WriteMap fills MapWeights with each token's weights at its ids, and with zeros elsewhere.
// The weights of a repeated id are added in the order of the ids.
func WriteMap(m *layout.MapReading) {
	experts, topK := int(m.Experts), int(m.TopK)
	for token := range int(m.Tokens) {
		row := m.MapWeights.Add(token * experts).Slice(experts)
		clear(row)
		for column, id := range m.IDs.Add(token * topK).Slice(topK) {
			if id >= 0 && id < int64(experts) {
				row[id] += *m.Weights.At(token*topK + column)
			}
		}
	}
}
