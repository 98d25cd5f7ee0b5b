package placement

import (
	"reflect"
	"strings"
	"testing"
)

var sampleTable = &Table{Experts: 6, Ranks: [][]int{{0, 1}, {2, 0}, {3, 4, 5}, {0}}, Shares: [][]int{{1, 1}, {1, 1}, {1, 1, 1}, {2}}}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestMalformedTablesAreNamed(t *testing.T) {
	const head = `{"version": 1, "experts": 3, `
	for text, want := range map[string]string{
		"":                                "it is not a table",
		"0,1\n2,3":                        "it is not a table",
		"{}":                              `"version" is missing`,
		`{"version": 3, "layers": []}`:    "it has version 3, but this Shunter reads versions 1 and 2",
		`{"version": "1"}`:                `"version" is "1", but must be a whole number`,
		`{"version": 1, "ranks": [[0]]}`:  `"experts" is missing`,
		`{"version": 1, "experts": 1}`:    `"ranks" must be a list`,
		head + "\n\"ranks\": [[0, 1,]]}":  "line 2 is not valid JSON",
		head + `"ranks": [[0, 1, 2]]} {}`: "line 1 is not valid JSON",

		`{"version": 1, "experts": 1e9, "ranks": [[0]]}`:  "there must be from 1 to 16384",
		head + `"ranks": []}`:                             "there are 0 ranks",
		head + `"ranks": [0, 1, 2]}`:                      "ranks[0] must be a list",
		head + `"ranks": [[null, 1, 2]]}`:                 "ranks[0][0] is missing",
		head + `"ranks": [[0], [1, 2.5]]}`:                "ranks[1][1] is 2.5",
		head + `"ranks": [[0], [1, 2, 3]]}`:               "rank 1 holds expert 3, but the experts are 0 to 2",
		head + `"ranks": [[0, -1], [1, 2]]}`:              "rank 0 holds expert -1",
		head + `"ranks": [[0], [1, 2, 1]]}`:               "rank 1 holds expert 1 twice",
		head + `"ranks": [[0], [2]]}`:                     "expert 1 is on no rank",
		head + `"ranks": [[], [2]]}`:                      "expert 0 and 1 more are on no rank",
		head + `"ranks": [[0]], "ranks": [[0, 1, 2]]}`:    `the field "ranks" twice`,
		head + `"ranks": [[0, 1, 2]], "share": [[1]]}`:    `the field "share"`,
		head + `"ranks": [[0, 1, 2]], "shares": []}`:      "1 ranks, but shares for 0",
		head + `"ranks": [[0, 1, 2]], "shares": [[1]]}`:   "3 experts, but 1 shares",
		head + `"ranks": [[0,1,2]], "shares": [[1,0,1]]}`: "the share 0 of expert 1",
	} {
		if _, err := Decode([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: wanted %q, got %v", text, want, err)
		}
	}
	text := sampleTable.Encode()
	for cut := range len(text) - 1 {
		if _, err := Decode(text[:cut]); err == nil {
			t.Errorf("the first %d bytes pass for a table", cut)
		}
	}
}

func TestAServersSecondCopyOnARankBecomesAShare(t *testing.T) {
	got := must(DecodeModel([]byte(`{"physical_to_logical_map": [[0, 1, 0, 2, 0, 3]]}`), 2)).Layers[0].Merged()
	if want := (&Table{Experts: 4, Ranks: [][]int{{0, 1}, {2, 0, 3}}, Shares: [][]int{{2, 1}, {1, 1, 1}}}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestMalformedModelsAreNamed(t *testing.T) {
	const head, one = `{"version": 2, "experts": 1, "layers": [`, `{"layer": 0, "ranks": [[0]]}`
	for text, want := range map[string]string{
		head + `]}`:                   "it has no layers",
		head + `3]}`:                  "layers[0] must be an object",
		head + `{"ranks": [[0]]}]}`:   `layers[0]: "layer" is missing`,
		head + one + `,` + one + `]}`: "layer 0 twice",
		head + one + `, {"layer": 1, "ranks": [[0], []]}]}`:             "layer 1 has 2 ranks, but layer 0 has 1",
		head + `{"layer": 0, "ranks": [[0, 0]]}]}`:                      "holds expert 0 twice",
		`{"physical_to_logical_map": [[0, 1, 2]]}`:                      "do not divide evenly among 2 ranks",
		`{"physical_to_logical_map": [[0, 1], [1, 1]]}`:                 "layer 1: expert 0 is on no rank",
		`{"physical_to_logical_map": [[0, -1]]}`:                        "holds expert -1",
		`{"moe_layer_count": 2, "layer_list": [{"device_list": []}]}`:   `"moe_layer_count" is 2`,
		`{"moe_layer_count": 1, "layer_list": [{"device_list": [{}]}]}`: "device_list[0]: device_expert must be a list",
	} {
		if _, err := DecodeModel([]byte(text), 2); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: wanted %q, got %v", text, want, err)
		}
	}
}
