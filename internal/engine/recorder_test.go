package engine

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/observe/trace"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// recordedPair returns two ranks on two nodes, and their log.
func recordedPair(t *testing.T, env string) ([]*Group, *bytes.Buffer) {
	log := new(bytes.Buffer)
	groups, err := JoinLocal(t.Context(), Settings{
		Size: 2, RanksPerNode: 1, Device: "cpu", Transport: "tcp", Heap: 1, RaiseHeap: true,
		Getenv: variables(env), Log: slog.New(slog.NewTextHandler(log, nil)),
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = errors.Join(groups[0].Close(), groups[1].Close()) })
	return groups, log
}

// takeRound is the simplest call: one that the rank refuses.
func takeRound(ctx context.Context, g *Group) error {
	return g.Refuse(ctx, layout.KindDispatch, errors.New("no reason"), g.Queue())
}

func bothTakeRound(t *testing.T, groups []*Group) {
	var both sync.WaitGroup
	for _, g := range groups {
		both.Go(func() { wantError(t, takeRound(t.Context(), g), "no reason") })
	}
	both.Wait()
}

func tracesIn(t *testing.T, pattern string) (traces []*trace.Trace) {
	t.Helper()
	paths, _ := filepath.Glob(filepath.Join(pattern, "*"+trace.Extension))
	for _, path := range paths {
		text, unread := os.ReadFile(path)
		tr, err := trace.Read(bytes.NewReader(text))
		if err = cmp.Or(unread, err); err != nil || tr.CutShort {
			t.Fatalf("%s: %v", path, err)
		}
		traces = append(traces, tr)
	}
	return traces
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatal("it never came true that ", what)
		}
	}
}

func TestEveryRankOfABrokenGroupLeavesATrace(t *testing.T) {
	temporary, chosen := t.TempDir(), t.TempDir()
	t.Setenv("TMPDIR", temporary)
	for env, dir := range map[string]string{"TIMEOUT=2": temporary + "/shunter-trace-*", "TIMEOUT=2;TRACE=" + chosen: chosen} {
		groups, log := recordedPair(t, env)
		if bothTakeRound(t, groups); tracesIn(t, dir) != nil {
			t.Error("a refusal has left a trace")
		}
		err := takeRound(t.Context(), groups[0])
		traces := tracesIn(t, dir)
		if len(traces) == 0 || traces[0].Rank != 0 || traces[0].Failure == nil || "shunter: "+traces[0].Failure.Message != err.Error() {
			t.Fatalf("the error %v came before its trace: %+v", err, traces)
		}
		if rounds := traces[0].Rounds; len(rounds) != 2 || *rounds[1].Steps[1].Last != 1 || len(rounds[0].Sent) != 1 || len(rounds[0].Lags) != 1 {
			t.Errorf("the rounds are %+v", rounds)
		}
		eventually(t, "the rank that made no call has a trace", func() bool { return len(tracesIn(t, dir)) == 2 })
		if _ = errors.Join(groups[0].Close(), groups[1].Close()); strings.Count(log.String(), "directory="+strings.TrimSuffix(dir, "*")) != 1 {
			t.Errorf("the log should name the directory once:\n%s", log)
		}
	}
}

func TestATraceThatIsNotWrittenChangesNoError(t *testing.T) {
	temporary := t.TempDir()
	t.Setenv("TMPDIR", temporary)
	for setting, logged := range map[string]int{config.Off: 0, os.DevNull + "/traces": 1} {
		groups, log := recordedPair(t, "TRACE="+setting)
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		wantError(t, takeRound(ctx, groups[0]), "gave up on rank 1")
		_ = errors.Join(groups[0].Close(), groups[1].Close())
		if tracesIn(t, temporary+"/*") != nil || min(strings.Count(log.String(), "cannot write the trace"), 1) != logged {
			t.Errorf("with %s there is a trace, or the log is wrong:\n%s", setting, log)
		}
	}
}

func scrape(t *testing.T, g *Group) string {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + g.MetricsAddress() + "/metrics")
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return strings.ReplaceAll(string(text), fmt.Sprintf("group=%q,", g.recorder.header.Group), "")
}

func TestARankIsReadWhileItsCallWaits(t *testing.T) {
	groups, _ := recordedPair(t, "METRICS=0")
	if at := groups[0].MetricsAddress(); !strings.HasPrefix(at, "127.0.0.1:") || at != groups[1].MetricsAddress() {
		t.Fatalf("the ranks serve at %q and %q", at, groups[1].MetricsAddress())
	}
	bothTakeRound(t, groups)
	ended := make(chan error)
	go func() { ended <- takeRound(t.Context(), groups[0]) }()
	eventually(t, "rank 0 is stalled", func() bool { return strings.Contains(scrape(t, groups[0]), `shunter_stalled{rank="0"} 1`) })
	dir := t.TempDir()
	if _, err := groups[0].WriteTrace(dir); err != nil {
		t.Fatal(err)
	}
	if tr := tracesIn(t, dir)[0]; tr.Failure != nil || len(tr.Rounds) != 2 || len(tr.Rounds[1].Steps) != 1 {
		t.Errorf("the trace should end with a send: %+v", tr)
	}
	text := scrape(t, groups[0])
	for _, line := range []string{
		`rounds_total{rank="0"} 2`, `rounds_total{rank="1"} 1`, `broken{rank="0"} 0`,
		fmt.Sprint(`network_bytes_total{peer="1",rail="0",rank="0"} `, groups[0].NetworkBytes()),
	} {
		if !strings.Contains(text, "\nshunter_"+line+"\n") {
			t.Errorf("%s is not in:\n%s", line, text)
		}
	}
	wantError(t, takeRound(t.Context(), groups[1]), "no reason")
	wantError(t, <-ended, "no reason")

	_, err := groups[0].WriteTrace(os.DevNull + "/traces")
	wantError(t, err, "cannot write the trace of rank 0")
	_ = groups[0].Close()
	if _, err := groups[0].WriteTrace(dir); !errors.Is(err, ErrClosed) || strings.Contains(scrape(t, groups[1]), `rank="0"`) {
		t.Errorf("a closed rank gave %v, or is still served", err)
	}
}

func TestMetricsAreOffByDefaultAndCheckedAtSetUp(t *testing.T) {
	if groups, _ := recordedPair(t, ""); groups[0].MetricsAddress() != "" {
		t.Errorf("metrics are served at %s", groups[0].MetricsAddress())
	}
	wantError(t, (&Settings{Getenv: variables("METRICS=yes")}).Resolve(), `SHUNTER_METRICS: "yes" is not a port`)
}
