package report

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/observe/trace"
)

// report runs the command, with a page in a new directory.
func report(t *testing.T, args ...string) (page, printed string, err error) {
	var out strings.Builder
	page = filepath.Join(t.TempDir(), "page.html")
	cmd := Command()
	cmd.SetArgs(append([]string{"-o", page}, args...))
	cmd.SetOut(&out)
	cmd.SilenceErrors, cmd.SilenceUsage = true, true
	err = cmd.Execute()
	return page, out.String(), err
}

func wantAll(t *testing.T, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("%q is not in:\n%.3000s", phrase, text)
		}
	}
}

var oneSlowRank = model{nodes: 2, nodeSize: 3, layers: 30, rankNs: func(rank, _ int) int64 { return only(rank == 1, 900*us) }}

func TestFilesMayBeMissingOrCutShort(t *testing.T) {
	dir, paths := save(t, oneSlowRank.traces())
	info, err := os.Stat(paths[1])
	must(t, err)
	must(t, os.Truncate(paths[1], info.Size()/2))
	must(t, os.Truncate(paths[2], 20))
	must(t, os.Truncate(paths[3], 400))
	must(t, os.Remove(paths[5]))
	must(t, syscall.Mkfifo(paths[5], 0o600))
	_, printed, err := report(t, dir)
	must(t, err)
	wantAll(t, printed, "Slow rank: Rank 1 (node0) is slow", "no trace of ranks 2 and 5", "trace of ranks 1 and 3 is cut short", "model-rank0002.trace is left out")
}

func TestAnyLeadingPartOfALoneFileGivesAPage(t *testing.T) {
	dir, paths := save(t, model{nodes: 2, nodeSize: 1, layers: 2}.traces()[:1])
	whole, err := os.ReadFile(paths[0])
	must(t, err)
	for end := len(whole); end > strings.Index(string(whole), "\n"); end -= 97 {
		must(t, os.Truncate(paths[0], int64(end)))
		if _, _, err := report(t, dir, "--perfetto", filepath.Join(dir, "steps.json")); err != nil {
			t.Fatalf("%d bytes: %v", end, err)
		}
	}
}

func TestTheLatestGroupIsReportedUnlessAnotherIsNamed(t *testing.T) {
	later := model{nodes: 1, nodeSize: 2, layers: 12}.traces()
	for _, tr := range later {
		tr.Group, tr.Written = "later", tr.Written.Add(time.Minute)
	}
	dir, _ := save(t, append(oneSlowRank.traces(), later...))
	_, printed, err := report(t, dir)
	must(t, err)
	wantAll(t, printed, "Nothing to blame", "--group chooses another: model")
	_, printed, err = report(t, dir, "--group", "model")
	must(t, err)
	wantAll(t, printed, "Rank 1 (node0) is slow")
}

func TestBadArgumentsAreExplained(t *testing.T) {
	dir, paths := save(t, oneSlowRank.traces())
	empty, newer := t.TempDir(), t.TempDir()
	must(t, os.WriteFile(filepath.Join(newer, "a.trace"), []byte(`{"format":"shunter-trace","version":2,"hosts":7}`), 0o600))
	for want, args := range map[string][]string{
		"give the one directory":          {dir, empty},
		"no such file":                    {filepath.Join(empty, "absent")},
		"not a directory":                 {paths[0]},
		"has no .trace files":             {empty},
		"it has version 2 of the format":  {newer},
		`group "other", only of model`:    {dir, "--group", "other"},
		"has the name of a trace":         {dir, "-o", paths[0]},
		"name the same file":              {dir, "-o", empty + "/a", "--perfetto", empty + "/./a"},
		"absent/page.html: no such file ": {dir, "-o", empty + "/absent/page.html"},
	} {
		if _, _, err := report(t, args...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("wanted an error with %q, got %v", want, err)
		}
	}
}

// Perfetto needs the slices of one thread to nest or to lie apart.
func TestPerfettoGetsEveryStep(t *testing.T) {
	dir := t.TempDir()
	p := plant("", 0)
	p.run(t, dir)
	path := filepath.Join(dir, "steps.json")
	_, _, err := report(t, dir, "--perfetto", path)
	must(t, err)
	text, err := os.ReadFile(path)
	must(t, err)
	var file struct{ TraceEvents []event }
	must(t, json.Unmarshal(text, &file))
	g, err := open(dir, "")
	must(t, err)
	steps := 0
	for _, r := range g.ranks {
		for _, round := range r.Rounds {
			steps += len(round.Steps)
		}
	}
	ends, waits := map[int]float64{}, 0
	for _, e := range file.TraceEvents {
		if e.Phase != "X" {
			continue
		}
		if e.At < ends[e.Thread]-1e-4 {
			t.Fatalf("%+v begins before %v", e, ends[e.Thread])
		}
		if steps, ends[e.Thread] = steps-1, e.At+*e.Duration; e.Name == "combine "+trace.Wait {
			waits++
		}
	}
	if steps != 0 || len(ends) != p.ranks() || waits != layers*p.ranks() {
		t.Errorf("%d steps are missing, and there are %d threads with %d waits of combines", steps, len(ends), waits)
	}
}
