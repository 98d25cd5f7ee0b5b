package place

import (
	"encoding/json"
	"encoding/xml"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/placementfile"
	"github.com/shunter-ep/shunter/internal/protocol/placement"
)

// Two ranks' files of a model whose first MoE layer is layer 2.
var recorded = map[string]string{
	"rank0.csv": "layer_id,expert_id,count\n2,0,50\n2,3,10\n3,1,5\n3,2,20\n",
	"rank1.csv": "layer_id,expert_id,count\n3,2,20\n2,0,10\n2,1,10\n3,3,35\n",
}

func planned(t *testing.T, flags string) (r report) {
	t.Helper()
	out, status := execute("--loads rank0.csv rank1.csv --ranks 2 --replicas 2 --json " + flags)
	if err := json.Unmarshal([]byte(out), &r); err != nil || status != 0 {
		t.Fatal(out, err)
	}
	return r
}

func decode(t *testing.T, path string, unmarshal func([]byte, any) error, to any) {
	t.Helper()
	text, err := os.ReadFile(path)
	if err == nil {
		err = unmarshal(text, to)
	}
	if err != nil {
		t.Fatal(err)
	}
}

func TestEveryFormatIsReadBackAsPlanned(t *testing.T) {
	inFolder(t, recorded)
	for _, format := range placement.Formats {
		r := planned(t, "-o t.json --format "+format)
		model, err := placementfile.ReadModel("t.json", 2)
		if err != nil || r.Experts != 4 || r.Layers != 2 || r.DefaultRankImbalance != 1.875 {
			t.Fatalf("%s: %+v and %v", format, r, err)
		}
		layers, _ := model.Match([]int{2, 3})
		for i, counts := range [][]int64{{60, 10, 0, 10}, {0, 5, 40, 35}} {
			if l := r.ByLayer[i]; l.Layer != 2+i || layers[i].Imbalance(counts) != l.RankImbalance || l.RankImbalance > 1.07 {
				t.Errorf("%s: %+v for %v", format, l, layers[i].Table)
			}
		}
		if again := planned(t, "-o t.json --previous t.json --format "+format); format != "shunter" && *again.Moved != 0 {
			t.Errorf("%s: the same loads moved %d copies", format, *again.Moved)
		}
	}
}

func TestServersFindWhatTheyLookFor(t *testing.T) {
	inFolder(t, recorded)
	planned(t, "-o sglang.json --format sglang")
	planned(t, "-o ascend.json --format vllm-ascend")
	// SGLang passes every field as an argument, and indexes the rows by the model's layers.
	var sglang map[string][][]int
	decode(t, "sglang.json", json.Unmarshal, &sglang)
	rows := sglang["physical_to_logical_map"]
	if len(sglang) != 1 || len(rows) != 4 || !slices.Equal(rows[1], []int{0, 1, 2, 3, 0, 1}) || len(rows[3]) != 6 {
		t.Fatal(sglang)
	}
	var layers []any
	for i, row := range rows[2:] {
		layers = append(layers, map[string]any{"layer_id": i, "device_count": 2, "device_list": []any{
			map[string]any{"device_id": 0, "device_expert": row[:3]}, map[string]any{"device_id": 1, "device_expert": row[3:]},
		}})
	}
	var got, want any
	decode(t, "ascend.json", json.Unmarshal, &got)
	text, _ := json.Marshal(map[string]any{"moe_layer_count": 2, "layer_list": layers})
	if err := json.Unmarshal(text, &want); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, wanted %v", got, want)
	}
}

// SGLang's recorder gives each dense layer a row of zeros, which would shift vllm-ascend's tables.
func TestDenseLayersAreLeftOutForAscend(t *testing.T) {
	inFolder(t, map[string]string{"loads.json": "[[0, 0, 0, 0], [90, 5, 5, 0], [0, 5, 5, 90]]"})
	const flags = "--loads loads.json --ranks 2 --replicas 2 --format vllm-ascend -o t.json"
	out, _ := execute(flags)
	model, err := placementfile.ReadModel("t.json", 2)
	if err != nil || len(model.Layers) != 2 || model.Layers[0].Imbalance([]int64{90, 5, 5, 0}) > 1.001 || !strings.Contains(out, "2 MoE layers") {
		t.Fatal(out, err)
	}
	if out, _ := execute(flags + " --previous t.json"); !strings.Contains(out, "0 of 12 copies move") {
		t.Error(out)
	}
}

func TestEachLayersBalanceIsShown(t *testing.T) {
	inFolder(t, map[string]string{"loads.json": "[[0, 0, 0, 0], [60, 20, 0, 0], [10, 20, 20, 30]]"})
	out, _ := execute("--loads loads.json --ranks 2 -o t.json --picture p.svg")
	want := "layer before after 0 1.000 1.000 no load 1 2.000 1.500 2 1.250 1.000 Wrote t.json: 3 layers of 4 experts"
	if !strings.Contains(strings.Join(strings.Fields(out), " "), want) {
		t.Error(out)
	}
	var picture struct {
		Titles []string `xml:"g>title"`
	}
	if decode(t, "p.svg", xml.Unmarshal, &picture); !slices.Equal(picture.Titles, []string{"Layer 1: 2.000 before, 1.500 after", "Layer 2: 1.250 before, 1.000 after"}) {
		t.Error(picture.Titles)
	}
}
