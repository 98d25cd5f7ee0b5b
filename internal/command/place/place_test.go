package place

import (
	"encoding/json"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/placementfile"
)

func inFolder(t *testing.T, files map[string]string) {
	t.Chdir(t.TempDir())
	for name, text := range files {
		if err := os.WriteFile(name, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
}

func execute(args string) (string, int) {
	var out strings.Builder
	cmd := Command()
	cmd.SetArgs(strings.Fields(args))
	cmd.SetOut(&out)
	cmd.SetErr(&out)
	status := spawn.Execute(cmd)
	return out.String(), status
}

func TestFilesAddUpToOneTable(t *testing.T) {
	inFolder(t, map[string]string{"a.csv": "1,0\n0,-1\n", "b,c.csv": "0,2\n0,3\n0,1\n"})
	out, status := execute("--routing a.csv --routing b,c.csv --ranks 2 --replicas 2 --ranks-per-node 1 -o t.json --json")
	var got report
	if err := json.Unmarshal([]byte(out), &got); err != nil || status != 0 {
		t.Fatal(out, err)
	}
	table, err := placementfile.Read("t.json")
	if err != nil {
		t.Fatal(err)
	}
	if got.Experts != 4 || got.SeatsPerRank != 3 || got.RankImbalance != table.Imbalance([]int64{5, 2, 1, 1}) || got.RankImbalance > 1.001 ||
		math.Abs(got.DefaultRankImbalance-14.0/9) > 1e-9 {
		t.Errorf("got %+v", got)
	}
	if text, _ := os.ReadFile("t.json"); !strings.Contains(string(text), `"version": 1,`) {
		t.Errorf("one layer's table is %s", text)
	}
	if out, _ := execute("--routing a.csv --ranks 3 --experts 7 -o t.json"); !strings.Contains(out, "7 experts and 0 replicas on 3 ranks, at most 3 on each") {
		t.Error(out)
	}
}

func TestBadInputLeavesTheOldTable(t *testing.T) {
	files := map[string]string{"a.csv": "1,0\n0,3\n", "none.csv": "-1,-1\n", "t.json": "old", "loads.csv": "50,10,9,3\n7,8,60,2\n",
		"one.json": `{"physical_to_logical_map": [[0, 1, 2, 3]]}`}
	inFolder(t, files)
	for args, want := range map[string]string{
		"--routing a.csv -o t.json":                           "--routing, --ranks and -o are all needed",
		"--routing b.csv --ranks 2 -o t.json":                 "no such file",
		"--routing none.csv --ranks 2 -o t.json":              "no load to plan for",
		"--routing a.csv --ranks 2000 -o t.json":              "from 1 to 1024",
		"--routing a.csv --ranks 2 --replicas 5 -o t.json":    "4 experts on 2 ranks can have from 0 to 4",
		"--routing a.csv --ranks 2 --replicas -1 -o t.json":   "0 or more",
		"--routing a.csv --ranks 2 --experts 3 -o t.json":     "token 1, choice 1 has the id 3, but there are 3 experts",
		"--routing a.csv --ranks 2 --experts 99999 -o t.json": "from 1 to 16384",
		"--routing a.csv --ranks 2 -o ./a.csv":                "would overwrite the input",
		"--routing a.csv none.csv --ranks 2 -o t.json":        "--routing before each",
		"--routing a.csv --ranks 2 -o --json":                 "needs a path",
		"--routing a.csv --ranks 2 -o .":                      "not a regular file",
		"--routing a.csv --ranks 2 -o gone/t.json":            "gone/t.json: no such file or directory",

		"--routing loads.csv --ranks 2 -o t.json":                                 "give it to --loads",
		"--routing loads.csv --experts 4 --ranks 2 -o t.json":                     "give it to --loads",
		"--loads loads.csv --routing a.csv --ranks 2 -o t.json":                   "not both",
		"--loads loads.csv --ranks 2 -o loads.csv":                                "would overwrite the input",
		"--loads loads.csv --ranks 2 --replicas 1 --format sglang -o t.json":      "2 replicas would",
		"--loads loads.csv --ranks 2 --replicas 6 --format vllm-ascend -o t.json": "at most 4 without a rank holding one twice",
		"--loads loads.csv --ranks 2 --groups 2 -o t.json":                        "need the ranks per node",
		"--loads loads.csv --ranks 4 --ranks-per-node 1 --groups 2 -o t.json":     "2 groups do not divide evenly",
		"--loads loads.csv --ranks 2 --previous one.json -o t.json":               "it has no layer 1",
		"--loads loads.csv --ranks 2 --picture p.png -o t.json":                   "must end in .svg",
		"--loads loads.csv --ranks 2 --picture gone/p.svg -o t.json":              "cannot write the picture",
		"--loads loads.csv --ranks 2 --format sglang -o location":                 "ends in .json",
		"--loads one.json --ranks 2 -o t.json":                                    "it is a placement",
	} {
		if out, status := execute(args); status != 1 || !strings.Contains(out, want) {
			t.Errorf("%s gave status %d and %q", args, status, out)
		}
	}
	for name, want := range files {
		if text, _ := os.ReadFile(name); string(text) != want {
			t.Errorf("%s now holds %q", name, text)
		}
	}
}
