package release

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/shunter-ep/shunter"
	"github.com/shunter-ep/shunter/internal/command/bench"
	"github.com/shunter-ep/shunter/internal/command/report"
	"github.com/shunter-ep/shunter/internal/observe/trace"
)

const first = "./testdata/0.1.0"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	return data
}

func run(t *testing.T, cmd *cobra.Command, args ...string) string {
	t.Helper()
	var out, log strings.Builder
	cmd.SetArgs(args)
	cmd.SetOut(&out)
	cmd.SetErr(&log)
	check(t, cmd.ExecuteContext(t.Context()))
	return out.String()
}

func TestTheGoExampleRuns(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), "go", "run", first+"/examples/go")
	if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), "all 256 tokens are right") {
		t.Errorf("%v: %s", err, out)
	}
}

// A trace has been read whole if writing it again gives the same bytes.
func TestTracesOpenWhole(t *testing.T) {
	traces, notes, err := trace.ReadDir(first + "/traces")
	if err != nil || len(traces) != 4 || len(notes) > 0 {
		t.Fatalf("read %d traces, with %q and %v", len(traces), notes, err)
	}
	steps := 0
	for _, old := range traces {
		path, err := old.Save(t.TempDir())
		check(t, err)
		text := read(t, filepath.Join(first, "traces", filepath.Base(path)))
		if again := read(t, path); !bytes.Equal(again, text) {
			t.Errorf("rank %d's trace is written again as %s", old.Rank, again)
		}
		steps += bytes.Count(text, []byte(`"begin_ns"`))
	}
	page, events := filepath.Join(t.TempDir(), "page.html"), filepath.Join(t.TempDir(), "events.json")
	out := run(t, report.Command(), first+"/traces", "-o", page, "--perfetto", events)
	if got := bytes.Count(read(t, events), []byte(`"ph":"X"`)); got != steps || !strings.HasPrefix(out, "Nothing to blame") {
		t.Errorf("the report has %d of %d steps, and says %s", got, steps, out)
	}
}

func TestATableOpensWholeAndRuns(t *testing.T) {
	const path = first + "/table.json"
	var want shunter.Placement
	check(t, json.Unmarshal(read(t, path), &want))
	if got, err := shunter.ReadPlacement(path); err != nil || want.Shares == nil || !reflect.DeepEqual(*got, want) {
		t.Errorf("got %+v and %v, but the file has %+v", got, err, want)
	}
	flags := "--device cpu --ranks-per-node 4 --heap 16MiB --hidden 64 --iters 1 --json --routing " + first + "/routing.csv --placement " + path
	var result struct{ Verified bool }
	if out := run(t, bench.Command(), strings.Fields(flags)...); json.Unmarshal([]byte(out), &result) != nil || !result.Verified {
		t.Errorf("the bench gave %s", out)
	}
}
