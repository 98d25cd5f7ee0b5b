package placement

import (
	"errors"
	"fmt"
	"slices"
)

// Format names a kind of file.
type Format string

// Servers' formats have no shares, and need equally many experts on all ranks.
const (
	Shunter Format = "shunter"
	// SGLang is what its --init-expert-location loads. Any second field would fail there.
	SGLang Format = "sglang"
	// Ascend is what vllm-ascend's expert_map_path loads. No rank may hold an expert twice.
	Ascend Format = "vllm-ascend"
)

// Formats lists all, the default first.
var Formats = []string{string(Shunter), string(SGLang), string(Ascend)}

const (
	sglangField = "physical_to_logical_map"
	ascendField = "layer_list"
)

// encodeSGLang writes a row for every layer up to the last, since SGLang finds a layer's
// row by its number among all the model's layers, the dense ones too.
func (m *Model) encodeSGLang() []byte {
	first := m.Layers[0]
	inOrder := make([]int, len(first.Ranks)*first.SeatsPerRank())
	for seat := range inOrder {
		inOrder[seat] = seat % first.Experts
	}
	rows := slices.Repeat([][]int{inOrder}, m.Layers[len(m.Layers)-1].ID+1)
	for _, l := range m.Layers {
		rows[l.ID] = slices.Concat(l.Ranks...)
	}
	return fmt.Appendf(nil, "{\n%s\n}\n", listField("  ", sglangField, each(rows, numbers)))
}

func decodeSGLang(value any, ranks int) (*Model, error) {
	rows, err := lists(value, sglangField, "layer")
	if err != nil {
		return nil, err
	}
	if ranks < 1 {
		return nil, errors.New("it is SGLang's map, which does not say how many ranks there are; give their number")
	}
	var layers [][][]int
	for layer, row := range rows {
		if len(row) == 0 || len(row)%ranks != 0 {
			return nil, fmt.Errorf("layer %d has %d experts, which do not divide evenly among %d ranks", layer, len(row), ranks)
		}
		layers = append(layers, slices.Collect(slices.Chunk(row, len(row)/ranks)))
	}
	return serverModel(layers), nil
}

// encodeAscend numbers the layers from 0, since vllm-ascend counts only MoE layers.
func (m *Model) encodeAscend() []byte {
	var layers []string
	for i, l := range m.Layers {
		var devices []string
		for rank, experts := range l.Ranks {
			devices = append(devices, fmt.Sprintf(`{"device_id": %d, "device_expert": %s}`, rank, numbers(experts)))
		}
		layers = append(layers, fmt.Sprintf("{\n      \"layer_id\": %d,\n      \"device_count\": %d,\n%s\n    }",
			i, len(devices), listField("      ", "device_list", devices)))
	}
	return fmt.Appendf(nil, "{\n  \"moe_layer_count\": %d,\n%s\n}\n", len(layers), listField("  ", ascendField, layers))
}

// decodeAscend goes by the order of the lists and not by their ids, as vllm-ascend does.
func decodeAscend(fields map[string]any) (*Model, error) {
	layers, err := objects(fields[ascendField], ascendField, func(layer map[string]any) ([][]int, error) {
		return objects(layer["device_list"], "device_list", func(device map[string]any) ([]int, error) {
			return list(device["device_expert"], "device_expert")
		})
	})
	if err != nil {
		return nil, err
	}
	switch count, err := whole(fields["moe_layer_count"], `"moe_layer_count"`); {
	case err != nil:
		return nil, err
	case count != len(layers):
		return nil, fmt.Errorf(`"moe_layer_count" is %d, but %q has %d layers`, count, ascendField, len(layers))
	}
	return serverModel(layers), nil
}

// serverModel takes the experts by layer and rank.
func serverModel(layers [][][]int) *Model {
	m, experts := &Model{}, 0
	for _, expert := range slices.Concat(slices.Concat(layers...)...) {
		experts = max(experts, expert+1)
	}
	for id, ranks := range layers {
		m.Layers = append(m.Layers, Layer{id, &Table{Experts: experts, Ranks: ranks}})
	}
	return m
}
