package doctor

import (
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/device/cuda/emulator"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/choose"
	"github.com/shunter-ep/shunter/internal/network/transport/faulty"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// routes lists the links that meet a condition, as "from>to/rail".
func routes(r *report, keep func(link) bool) string {
	var list []string
	for _, l := range r.Links {
		if keep(l) {
			list = append(list, fmt.Sprintf("%d>%d/%d", l.From, l.To, l.Rail))
		}
	}
	slices.Sort(list)
	return strings.Join(list, " ")
}

func working(l link) bool { return l.Error == "" && l.GBps > 0 }
func dead(l link) bool    { return l.Error != "" }

func TestEveryLinkOfTheJobIsMeasured(t *testing.T) {
	r := runJob(t, 5, func(rank int, e *checker) {
		e.env["SHUNTER_RANKS_PER_NODE"] = "3"
		if rank == 1 || rank == 2 {
			e.env["NCCL_IB_TC"] = "106"
		}
	})
	expect(t, r, true, "a group of 5 ranks on 2 nodes starts", "[ranks 1-2 on ", "NCCL_IB_TC is 106, but unset on 3 other ranks", "!much slower")
	if got := routes(r, working); got != "0>3/0 1>4/0 2>3/0 3>0/0 3>2/0 4>1/0" {
		t.Errorf("the links are %s", got)
	}
}

// throttled lets one rail of an endpoint take a write only so often.
type throttled struct {
	transport.Endpoint
	peer, rail int
	next       time.Time
}

func (e *throttled) Write(w transport.Write) error {
	if w.Peer != e.peer || w.Rail != e.rail {
		return e.Endpoint.Write(w)
	}
	if e.next.IsZero() {
		e.next = time.Now().Add(time.Duration(w.Bytes) * time.Microsecond)
	}
	if time.Now().Before(e.next) {
		return transport.ErrFull
	}
	e.next = time.Time{}
	return e.Endpoint.Write(w)
}

func TestASlowRailAndADeadOne(t *testing.T) {
	t.Parallel()
	r := runJob(t, 3, func(rank int, e *checker) {
		e.env["SHUNTER_RANKS_PER_NODE"], e.env["SHUNTER_RAILS"], e.linkTimeout = "1", "2", 3*time.Second
		e.wrap = func(inner transport.Endpoint) transport.Endpoint {
			if rank == 0 {
				return faulty.Wrap(inner, 1, faulty.Faults{Cut: []faulty.Link{{Peer: 1, Rail: 0}}})
			}
			return &throttled{Endpoint: inner, peer: 1, rail: 1}
		}
	})
	// The answers of the other direction are lost too.
	if got := routes(r, dead); got != "0>1/0 1>0/0" {
		t.Errorf("the dead links are %s", got)
	}
	if got := routes(r, func(l link) bool { return l.Slow }); !strings.Contains(got, "2>1/1") {
		t.Errorf("the slow links are %s", got)
	}
	expect(t, r, true, "is dead: from rank 0 to rank 1 on rail 0, a write of 8 bytes got no answer", "from rank 2 to rank 1 on rail 1", "10 tcp links")
}

func TestAJobThatCannotStart(t *testing.T) {
	for _, c := range []struct{ name, value, want string }{
		{"SHUNTER_HEAP", "32MiB", "failure set-up SHUNTER_HEAP must be the same on all ranks"},
		{"SHUNTER_RANKS_PER_NODE", "1", "ranks per node is"},
		{"SHUNTER_RAILS", "many", "failure variables [rank 1 on "},
	} {
		expect(t, runJob(t, 2, func(rank int, e *checker) {
			if rank == 1 {
				e.env[c.name] = c.value
			}
		}), false, c.want, "1 failure")
	}
	expect(t, runJob(t, 1, func(_ int, e *checker) { e.env["WORLD_SIZE"], e.env["SHUNTER_TIMEOUT"] = "3", "0.2" }), false, "failure launch", "rank 1, rank 2")
	expect(t, runJob(t, 2, func(rank int, e *checker) { e.file = []string{"", "x"}[rank] }), false, "was given --collect")
	expect(t, runJob(t, 2, func(_ int, e *checker) { e.file = "no/such/file" }), false, "failure collect", "no/such/file")
}

// trigger calls a function when a text is written to it.
type trigger struct {
	text string
	call func()
}

func (w trigger) Write(data []byte) (int, error) {
	if strings.Contains(string(data), w.text) {
		w.call()
	}
	return len(data), nil
}

func TestAFrozenRankIsNamed(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	variables := launcherVariables(t, 2)
	frozen := exec.CommandContext(t.Context(), os.Args[0], "doctor")
	frozen.Env = append(variables(1), programVariable+"=1", "SHUNTER_RANKS_PER_NODE=1")
	if err := frozen.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = frozen.Wait() })
	e := newChecker(append(variables(0), "SHUNTER_RANKS_PER_NODE=1", "SHUNTER_TIMEOUT=5"), io.Discard,
		trigger{"measuring", func() { _ = frozen.Process.Signal(syscall.SIGSTOP) }})
	if err := e.run(t.Context()); err == nil {
		t.Error("the run passed")
	}
	expect(t, e.report(), false, "rank 1 on "+e.own.Host+" is frozen")
}

func TestHostsInNamespaces(t *testing.T) {
	t.Parallel()
	_, err := exec.LookPath("tc")
	testenv.Need(t, err == nil, "slowing a link needs the program tc")
	hosts := testenv.Network(t, 4)
	if out, err := hosts[2].Command(t.Context(), "tc", strings.Fields("qdisc add dev eth0 root tbf rate 16mbit burst 16kb limit 4mb")...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	// The control plane has no connection between these two.
	hosts[1].IP(t, "route", "add", "prohibit", hosts[3].Addr.String())
	r := runProcesses(t, 4, nil, func(rank int, cmd *exec.Cmd) *exec.Cmd {
		inside := hosts[rank].Command(t.Context(), cmd.Path, cmd.Args[1:]...)
		inside.Env = append(cmd.Env, fmt.Sprintf("SHUNTER_ADDR=%v:29517", hosts[0].Addr), "SHUNTER_TIMEOUT=10")
		return inside
	})
	if got := routes(r, dead); got != "1>3/-1" {
		t.Errorf("the dead links are %s", got)
	}
	expect(t, r, false, "failure set-up", "is dead: in connecting ranks 1 and 3", "10 tcp links", "] 10.213.0.3 on "+r.Hosts[2]+", whatever the peer, is slow")
}

func TestGPUs(t *testing.T) {
	library, err := emulator.Build()
	testenv.Need(t, err == nil, fmt.Sprint("no CUDA emulator: ", err))
	const two = "SHUNTER_EMULATOR_GPUS=2"
	for _, c := range []struct {
		ranks            int
		variables, links string
		canRun           bool
		want             []string
	}{
		{2, two, "0>1/0 1>0/0", true, []string{"for CUDA 12.4", "GPU 0-1: Shunter emulator", "peer access between all 2 GPUs", "2 peer links", "on 1 node"}},
		{2, two + " SHUNTER_EMULATOR_PEERS=0", "", true, []string{"GPU 0 has no peer access to GPU 1", "go through pinned host memory", "on 1 node"}},
		{2, two + " SHUNTER_EMULATOR_PEERS=lossy NCCL_SHM_DISABLE=1", "0>1/0 1>0/0", true, []string{"writes do not arrive", "2 tcp links"}},
		{2, two + " SHUNTER_EMULATOR_CLIQUE=1 NCCL_MNNVL_ENABLE=1", "0>1/0 1>0/0", true, []string{"crossed the fabric path", "2 peer links"}},
		{1, two, "", true, []string{"crossed the peer path"}},
		{1, two + " NCCL_P2P_DISABLE=1", "", true, []string{"NCCL_P2P_DISABLE=1 forbids", "crossed the host path"}},
		{2, two + " SHUNTER_RANKS_PER_NODE=1 GOMAXPROCS=1", "0>1/0 1>0/0", true, []string{"only one core", "--cpus-per-task"}},
		{2, "", "", true, []string{"2 ranks share a GPU"}},
		{1, "SHUNTER_EMULATOR_VERSION=12020", "", false, []string{"warning driver", "supports CUDA 12.2", "failure set-up"}},
	} {
		r := runProcesses(t, c.ranks, nil, with("SHUNTER_DEVICE=auto SHUNTER_HEAP=64MiB LD_LIBRARY_PATH="+filepath.Dir(library)+" "+c.variables))
		expect(t, r, c.canRun, c.want...)
		if got := routes(r, working); got != c.links {
			t.Errorf("with %q the links are %s", c.variables, got)
		}
	}
}

func TestGPUDirect(t *testing.T) {
	registered := choose.Choice{DirectGPU: true}
	for _, c := range []struct {
		choice choose.Choice
		paths  *engine.Paths
		want   string
	}{
		{registered, &engine.Paths{GPUDirect: true}, "ok gpudirect a pattern has crossed every rail"},
		{registered, &engine.Paths{}, "warning gpudirect rows between nodes are staged"},
		{registered, nil, "ok gpudirect the NICs can register"},
		{choose.Choice{WhyStaged: "on rank 3, no peermem"}, nil, "staged in host memory: on rank 3, no peermem fix:"},
	} {
		e := onHost(t, "")
		e.checkVariables()
		if direct := e.checkGPUDirect(&c.choice, c.paths); direct != strings.Contains(c.want, "crossed") {
			t.Errorf("with %q, GPU memory is timed: %t", c.want, direct)
		}
		expect(t, e.report(), true, c.want)
	}
}

func TestARailThatIsLeftOutBecomesAFinding(t *testing.T) {
	e, log := onHost(t, ""), &linkWarnings{Handler: slog.DiscardHandler}
	e.checkVariables()
	slog.New(log).Warn("using TCP")
	log.checker = e
	slog.New(log).Warn("a rail is left out", "rank", 3, "reason", "its write did not arrive")
	expect(t, e.report(), true, "1 warning", "warning links a rail is left out: its write did not arrive fix:")
}

func TestCollectKeepsAllRunsDespiteACrash(t *testing.T) {
	file := filepath.Join(t.TempDir(), "a result.json")
	runProcesses(t, 2, []string{"--collect", file}, with("SHUNTER_RANKS_PER_NODE=1 "+plantVariable+"=expert"))
	data, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	r := parse(t, data)
	expect(t, r, false, "1 failure", "failed: rank 1: panic: planted, with (the secret)", "--fault delay,reorder,late")
	if len(r.Runs) != 6 || routes(r, working) != "0>1/0 1>0/0" {
		t.Fatalf("runs or links are missing from %s", data)
	}
	for _, run := range r.Runs {
		var result struct {
			Passed, Verified bool
			Ranks            int
			Transport        string
		}
		err := json.Unmarshal(run.Result, &result)
		if err != nil || result.Passed == result.Verified || result.Ranks != 2 || result.Transport != "tcp" || run.Passed == strings.Contains(run.Command, "expert") {
			t.Errorf("%s: %v, %s, %s", run.Command, err, run.Error, run.Result)
		}
	}
}

func TestCollectAloneTakesEveryGPU(t *testing.T) {
	testenv.From(t, testenv.Full)
	library, err := emulator.Build()
	testenv.Need(t, err == nil, fmt.Sprint("no CUDA emulator: ", err))
	flags := []string{"--collect", filepath.Join(t.TempDir(), "result.json")}
	r := runProcesses(t, 1, flags, with("SHUNTER_DEVICE=cuda SHUNTER_HEAP=64MiB SHUNTER_EMULATOR_GPUS=2 LD_LIBRARY_PATH="+filepath.Dir(library)))
	expect(t, r, true, "0 warnings", "bench --mode decode --dtype fp8 --processes --nodes 1 --ranks-per-node 2")
}

func TestTwoRailsOfSoftRoCE(t *testing.T) {
	testenv.From(t, testenv.Long)
	if !transporttest.InGuest(t) {
		return
	}
	r := runJob(t, 2, func(_ int, e *checker) {
		e.env["SHUNTER_RANKS_PER_NODE"], e.env["SHUNTER_TRANSPORT"], e.sysfs = "1", "auto", "/sys"
	})
	expect(t, r, true, "rxe0:1 is active: RoCE", "verbs opens the RDMA ports", "4 verbs links")
}
