package nettest

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// cutVariable names a directory. A rank writes the file "running" there, and plays
// until it has seen the file "cut".
const cutVariable = "SHUNTER_TEST_CUT"

func playThroughACut(ctx context.Context, g *engine.Group, directory string) error {
	for {
		_, unseen := os.Stat(filepath.Join(directory, "cut"))
		if err := stripe(ctx, g); err != nil {
			return err
		}
		if g.Member().Agree(ctx, unseen) == nil {
			return nil
		}
		if err := os.WriteFile(filepath.Join(directory, "running"), nil, 0o600); err != nil {
			return err
		}
	}
}

var connection = regexp.MustCompile(`:(\d+) +\S+:(\d+) *\n.*bytes_sent:(\d+)`)

// dataPorts returns the local and the remote port of each connection of a host that
// has sent rows.
func dataPorts(ctx context.Context, host *testenv.Namespace) (ports [][]string, err error) {
	table, err := host.Command(ctx, "ss", "-Htni", "state", "established").Output()
	for _, m := range connection.FindAllStringSubmatch(string(table), -1) {
		if sent, _ := strconv.Atoi(m[3]); sent > 64<<10 {
			ports = append(ports, m[1:3])
		}
	}
	return ports, err
}

// launchAndCut runs two ranks on each of two hosts. Amid their rounds, the first
// host starts to drop the packets of some of its four connections that send rows.
func launchAndCut(t *testing.T, env string, connections int) (reports []report, log string) {
	_, err := exec.LookPath("ss")
	testenv.Need(t, err == nil, "finding a connection needs the program ss")
	hosts, directory := testenv.Network(t, 2), t.TempDir()
	a, b := hosts[0], hosts[1]
	ctx, cancel := context.WithCancel(t.Context())
	var cutter sync.WaitGroup
	defer cutter.Wait()
	defer cancel()
	cutter.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
			if _, err := os.Stat(filepath.Join(directory, "running")); err == nil {
				break
			}
		}
		ports, err := dataPorts(ctx, a)
		if err != nil || len(ports) != 4 {
			t.Errorf("the connections that send rows are %v: %v", ports, err)
		}
		for _, p := range ports[:min(len(ports), connections)] {
			if out, err := a.Command(ctx, "ip", "rule", "add", "ipproto", "tcp", "sport", p[0], "dport", p[1], "blackhole").CombinedOutput(); err != nil {
				t.Errorf("ip rule: %v\n%s", err, out)
			}
		}
		if err := os.WriteFile(filepath.Join(directory, "cut"), nil, 0o600); err != nil {
			t.Error(err)
		}
	})
	reports = launch(t, []*testenv.Namespace{a, a, b, b}, func(rank int) string {
		return secret + torchrun(rank, 4, a) + "SHUNTER_RAILS=2 " + cutVariable + "=" + directory + " " + env
	})
	for _, r := range reports {
		log += r.log
	}
	return reports, log
}

func testProcessesSurviveACut(t *testing.T, env string) {
	reports, log := launchAndCut(t, env, 1)
	for rank, r := range reports {
		if r.Error != "" {
			t.Errorf("rank %d: %s", rank, r.Error)
		}
	}
	if got := lostRails(log); len(got) != 1 || !slices.Contains([]string{"0-2", "1-3"}, got[0][:3]) {
		t.Errorf("the warnings name %v:\n%s", got, log)
	}
}

func TestProcessesSurviveACutRail(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	testProcessesSurviveACut(t, "")
}

func TestProcessesNameALinkWithEveryRailCut(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	reports, _ := launchAndCut(t, "SHUNTER_TIMEOUT=6", 4)
	for _, r := range reports {
		if failed(t, r, "loses data"); r.Error != reports[0].Error {
			t.Errorf("rank %d got %q, and rank 0 %q", r.Rank, r.Error, reports[0].Error)
		}
	}
}
