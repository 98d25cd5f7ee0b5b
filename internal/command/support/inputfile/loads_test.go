package inputfile

import (
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
)

var (
	firstLoads, secondLoads = []float64{90, 1320, 0, 61}, []float64{20, 107, 4, 64}
	flatLoads               = []int64{90, 1320, 0, 61, 20, 107, 4, 64}
)

const (
	plainLoads = "90,1320,0,61\n20,107,4,64\n"
	longLoads  = "3,0,90\n3,3,61\n4,2,4\n3,1,1320\n4,0,20\n4,1,107\n4,3,64\n"
)

// loadForms has files of the same loads, by the number of their first layer.
var loadForms = map[int]map[string]string{
	0: {
		"plain":              plainLoads,
		"Excel":              "\uFEFFsep=;\r\nExpert counts;;\r\n\r\n90;1320;0;61\r\n20;107;4;64\r\n",
		"PowerShell":         toUTF16("\uFEFF"+plainLoads, false),
		"savetxt":            "# loads\n9.0e+01 1.32e+03 0.0e+00 6.1e+01\n2.0e+01 1.07e+02 4.0e+00 6.4e+01\n",
		"thousands":          "90;1 320;0;61\n20;107;4;64\n",
		"names":              "expert_0,expert_1,expert_2,expert_3\n" + plainLoads,
		"names out of order": "e1,e0,e3,e2\n1320,90,61,0\n107,20,64,4\n",
		"remarks":            "e0,e1,e2,e3,note\n90,1320,0,61,busy\n20,107,4,64,\n",
		"pandas":             ",0,1,2,3\n0,90,1320,0,61\n1,20,107,4,64\n",
		"pandas, no index":   "0,1,2,3\n" + plainLoads,
		"pandas, printed":    "    0     1  2   3\n0  90  1320  0  61\n1  20   107  4  64\n",
		"R":                  "V1,V2,V3,V4\n" + plainLoads,
		"JSON":               "[[90, 1320, 0, 61],\n [20.0, 107, 4, 64]]",
		"JSON of strings":    `[["90", "1320", "0", "61"], ["20", "107", "4", "64"]]`,
		"beside a placement": `{"physical_to_logical_map": [[0, 1, 2, 3]], "logical_count": [[90, 1320, 0, 61], [20, 107, 4, 64]]}`,
		"SGLang":             `{"rank": 0, "logical_count": [[[90, 320, 0, 1], [0, 7, 4, 0]], [[0, 1000, 0, 60], [20, 100, 0, 64]]]}`,
		".npy":               npyFile(1, "'<i4'", "False", "2, 4", encode("<i4", flatLoads)),
		".npy with steps":    npyFile(1, "'<f4'", "True", "2, 2, 4", encode("<f4", []int64{90, 0, 0, 20, 320, 1000, 7, 100, 0, 0, 4, 0, 1, 60, 0, 64})),
	},
	3: {
		"long":              "layer_id,expert_id,count\n" + longLoads,
		"long, joined":      "layer_id,expert_id,count\n3,1,0\n3,-1,9\nlayer_id,expert_id,count\n" + longLoads,
		"long, other order": "Counts of Monday\nCount;Rank;Expert ID;Layer\n90;0;0;3\n1000;0;1;3\n320;1;1;3\n61;1;3;3\n20;0;0;4\n107;0;1;4\n4;0;2;4\n64;0;3;4\n",
		"long, aligned":     "layer  expert  tokens\n" + strings.ReplaceAll(longLoads, ",", "   "),
		"pivot":             "layer_id,0,1,2,3\n4,20,107,4,64\n3,90,1320,0,61\n",
		"named rows":        "layer_3,90,1320,0,61\nlayer_4,20,107,4,64\n",
		"transposed":        "expert,layer_3,layer_4\n0,90,20\n1,1320,107\n2,0,4\n3,61,64\n",
		"JSON by layer":     `{"3": [90, 1320, 0, 61], "4": [20, 107, 4, 64]}`,
		"JSON by expert":    `{"layer_3": {"0": 90, "1": 1320, "3": 61}, "layer_4": {"0": 20, "1": 107, "2": 4, "3": 64}}`,
		"JSON records": "[" + strings.TrimSuffix(strings.Join(each(strings.Fields(longLoads), func(row string) string {
			cells := strings.Split(row, ",")
			return fmt.Sprintf(`{"layer_id": %s, "expert_id": %s, "count": %s},`, cells[0], cells[1], cells[2])
		}), ""), ",") + "]",
	},
}

func writeAll(t *testing.T, contents ...string) (paths []string) {
	t.Chdir(t.TempDir())
	for i, text := range contents {
		if paths = append(paths, fmt.Sprint("file", i)); os.WriteFile(paths[i], []byte(text), 0o600) != nil {
			t.Fatal("cannot write", paths[i])
		}
	}
	return paths
}

func readAll(t *testing.T, experts int, contents ...string) (*Loads, error) {
	return ReadLoads(writeAll(t, contents...), experts)
}

func TestLoadsAreReadHoweverTheyWereSaved(t *testing.T) {
	for first, forms := range loadForms {
		for name, text := range forms {
			if got, err := readAll(t, 0, text); err != nil || !reflect.DeepEqual(got.Layers, map[int][]float64{first: firstLoads, first + 1: secondLoads}) {
				t.Errorf("%s: got %v and %v", name, got, err)
			}
		}
	}
	for _, text := range []string{
		"90,1320,0,61", "90\n1320\n0\n61\n", "[90, 1320, 0, 61]", "expert,count\n1,1320\n0,90\n3,61\n", npyFile(1, "'<i4'", "False", "4,", encode("<i4", flatLoads[:4])),
	} {
		if got, err := readAll(t, 0, text); err != nil || !reflect.DeepEqual(got.Layers, map[int][]float64{0: firstLoads}) {
			t.Errorf("%q: got %v and %v", text, got, err)
		}
	}
}

func TestOtherCellsShowWhatAMarkMeans(t *testing.T) {
	for text, want := range map[string][]float64{
		"1.234;2.000.000;7;8":             {1234, 2e6, 7, 8},
		`"1,234","2,000,000",7,8`:         {1234, 2e6, 7, 8},
		strings.Repeat("1,234;", 8) + "7": append(slices.Repeat([]float64{1234}, 8), 7),
		"1.234,0.125,7,8":                 {1.234, 0.125, 7, 8},
		"1,234;12,5;7;8":                  {1.234, 12.5, 7, 8},
	} {
		if got, err := readAll(t, 0, text); err != nil || !slices.Equal(got.Layers[0], want) {
			t.Errorf("%q: got %v and %v", text, got, err)
		}
	}
}

func TestLoadsAddUp(t *testing.T) {
	got, err := readAll(t, 0, "layer,expert,count\n1,0,5\n", plainLoads, "[[1, 0, 0, 0], [0, 0, 0, 1]]")
	if want := (map[int][]float64{0: {91, 1320, 0, 61}, 1: {25, 107, 4, 65}}); err != nil || !reflect.DeepEqual(got.Layers, want) {
		t.Errorf("got %v and %v", got, err)
	}
	if got, err := readAll(t, 3, "layer,expert,count\n1,0,5\n"); err != nil || !slices.Equal(got.Layers[1], []float64{5, 0, 0}) {
		t.Errorf("with 3 experts, got %v and %v", got, err)
	}
	for other, want := range map[string]string{
		"[[1, 2], [3, 4]]":            "file1 has counts of 2 experts, but file0 has 4",
		"[[1, 2, 3, 4]]":              "file1 has only layer 0, but file0 has 2 layers",
		"layer,expert,count\n0,4,1\n": "a count for expert 4, but file0 has 4 experts",
	} {
		if _, err := readAll(t, 0, plainLoads, other); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("wanted %q, got %v", want, err)
		}
	}
}

func TestLoadRefusals(t *testing.T) {
	ids := randomTable(rand.New(rand.NewPCG(1, 0)), 2000, 6)
	for text, want := range map[string]string{
		"":                                       "it has no counts",
		"layer_id,expert_id,count\n":             "it has no counts",
		"0,0\n0,0\n":                             "every count is 0",
		"5,6,7,8\n9,3,2\n":                       "line 2: it has 3 columns, but line 1 has 4",
		"5,6,7,8\n9,,3,2\n":                      "line 2: column 2: the count is missing",
		"5,NaN,7,8\n9,1,3,2\n":                   "line 1: column 2: the count is missing",
		"5,6x,7,8\n9,1,3,2\n":                    "line 1: \"5,6x,7,8\" mixes numbers and text",
		"5,-1,7,8\n":                             "none may be negative",
		"1.320;6;7;8\n":                          `"1.320" could be 1320 or a fraction`,
		"0,9,7,8\n1,5,3,2\n":                     "column 1 could number the rows",
		"e0,e1,total\n5,6,11\n":                  `"total", is not an expert's`,
		"layer,e0,e1\n,rows,rows\n3,5,6\n":       `line 2: column 1: "" is not a layer's number`,
		"e0,e2,e5\n5,6,11\n":                     "without gaps",
		"layer,e0,e1\n3,5,6\n3,7,8\n":            "line 3: line 2 is numbered 3 too",
		longLoads + "5,0,1\n5,1,1\n":             `write "layer_id,expert_id,count" above them`,
		"block,expert,count\n3,0,9\n":            `"block", may hold the layers`,
		"layer,expert,count,tokens\n3,0,9,9\n":   `both "count" and "tokens"`,
		"layer,expert,count\n3,0,9\nTotal,,9\n":  `line 3: column 1: "Total" is not the layer's number`,
		"layer,expert,count\n3,0\n":              "line 2: it has 2 columns",
		"layer,expert,count\n3,99999,1\n":        "must be from 0 to 16383",
		"layer,expert,count\n99999,0,1\n":        "must be from 0 to 1023",
		"[[1, 2], [3]]":                          "layer 1: it has 1 counts",
		"[[1, 2],\n[3, null]]":                   "layer 1: expert 1: null is not a count",
		"[[1, 2],\n[3, 4]":                       "line 2 is not valid JSON",
		`{"name": "x"}`:                          `the field "name" is not the number of a layer`,
		"```json\n[[1, 2],\n[3, 4]]\n```\n":      "line 2: JSON starts here",
		`[["1", "null"]]`:                        `"null" is not a count`,
		`{"format":"shunter-trace","version":1}`: "give the folder",
		toUTF16(plainLoads, false):               "UTF-16 without a byte-order mark",
		npyFile(1, "'<i4'", "False", "500, 4, 6", encode("<i4", ids.IDs)): "count the ids of each layer",
		"PK\x03\x04 recorder/data.pkl":                                    "shunter.eplb.plan_placements",
		format(ids, "%[2]s"):                                              "give the file to --routing",
		format(Table{200, 6, ids.IDs}, "%[2]s"):                           "give ids to --routing",
	} {
		if got, err := readAll(t, 0, text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q: got %.60s and %v, wanted %q", text, fmt.Sprint(got), err, want)
		}
	}
}

func TestDamagedLoadsGiveAnErrorOrSoundLoads(t *testing.T) {
	var texts []string
	for _, forms := range loadForms {
		for _, text := range forms {
			texts = append(texts, text)
		}
	}
	slices.Sort(texts)
	r := rand.New(rand.NewPCG(4, 0))
	for range 5000 {
		data := damaged(r, texts)
		if got, err := parseLoads(data); err == nil && (got.Experts < 1 || slices.Min(got.Layers[got.IDs()[0]]) < 0) {
			t.Fatalf("%q gave %v", data, got)
		}
	}
}

func TestCountsDoNotPassForIDs(t *testing.T) {
	r := rand.New(rand.NewPCG(5, 0))
	counts := func(rows, width int, least, spread int64) *Table {
		table := &Table{Tokens: rows, TopK: width}
		for range rows * width {
			table.IDs = append(table.IDs, least+r.Int64N(spread))
		}
		return table
	}
	long := &Table{Tokens: 640, TopK: 3}
	for i := range int64(640) {
		long.IDs = append(long.IDs, i/64, i%64, r.Int64N(60))
	}
	for name, table := range map[string]*Table{
		"two layers": counts(2, 12, 4, 200), "one layer": counts(12, 1, 4, 200), "even counts": counts(256, 1, 70, 60),
		"8 experts": counts(32, 8, 500, 3000), "small counts": counts(24, 16, 0, 20), "64 experts": counts(26, 64, 0, 100),
		"many steps": counts(3000, 16, 5000, 1000), "long form": long, "a vocabulary": counts(4096, 1, 0, 150000),
	} {
		for _, planning := range []bool{true, false} {
			if experts, err := table.Experts("file", 0, planning); err == nil || !strings.Contains(err.Error(), "--loads") {
				t.Errorf("%s: got %d experts and %v", name, experts, err)
			}
		}
	}
	for _, text := range []string{"layer_id,expert_id,count\n" + longLoads, "[[1, 2], [3, 4]]", "0.5,0.25,0.125,0.125\n"} {
		if _, err := Read(writeAll(t, text)[0]); err == nil || !strings.Contains(err.Error(), "give it to --loads") {
			t.Errorf("%q gave %v", text, err)
		}
	}
}

func TestIDsPass(t *testing.T) {
	r := rand.New(rand.NewPCG(6, 0))
	for _, topK := range []int{1, 2, 3, 8, 22} {
		table := randomTable(r, 500, topK)
		if experts, err := table.Experts("file", 0, true); experts != 64 {
			t.Errorf("top-%d: got %d experts and %v", topK, experts, err)
		}
	}
	few := Table{2, 4, []int64{200, 3, 17, 90, 255, 4, 31, 8}}
	if experts, err := few.Experts("file", 0, false); experts != 256 {
		t.Errorf("a small batch has %d experts and %v", experts, err)
	}
	if experts, err := few.Experts("file", 256, true); experts != 256 {
		t.Errorf("with --experts it has %d and %v", experts, err)
	}
}
