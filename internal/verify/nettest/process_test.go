package nettest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// rankVariable makes the test binary one rank, set up by its variables alone.
const rankVariable = "SHUNTER_TEST_AS_RANK"

func TestMain(m *testing.M) {
	if wanted := os.Getenv(survivorVariable); wanted != "" {
		serveAsSurvivor(wanted)
		return
	}
	if os.Getenv(rankVariable) == "" {
		goleak.VerifyTestMain(m)
		return
	}
	var r report
	if err := r.fill(context.Background()); err != nil {
		r.Error = err.Error()
	}
	if err := json.NewEncoder(os.Stdout).Encode(r); err != nil {
		os.Exit(1)
	}
}

// report is what a rank's process prints.
type report struct {
	Rank         int
	Nodes        []int
	Transport    string
	NetworkBytes int64
	Error        string
	// log is its standard error.
	log string
}

func (r *report) fill(ctx context.Context) error {
	play := exercise
	if directory := os.Getenv(cutVariable); directory != "" {
		play = func(ctx context.Context, g *engine.Group) error { return playThroughACut(ctx, g, directory) }
	}
	g, err := engine.Join(ctx, engine.Settings{})
	if err != nil {
		return err
	}
	err = errors.Join(play(ctx, g), g.Close())
	r.Rank, r.Nodes, r.Transport, r.NetworkBytes = g.Rank(), g.Topology().Node, g.Transport(), g.NetworkBytes()
	return err
}

// launch runs rank i in hosts[i], with the variables that env gives it as
// "A=1 B=2", and returns the reports once all have ended.
func launch(t *testing.T, hosts []*testenv.Namespace, env func(rank int) string) []report {
	t.Helper()
	binary, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	reports := make([]report, len(hosts))
	ended := make(chan error)
	for rank, host := range hosts {
		cmd := host.Command(ctx, binary)
		// Under the race detector a process otherwise sleeps for a second as it ends.
		cmd.Env = strings.Fields(rankVariable + "=1 GORACE=atexit_sleep_ms=0 SHUNTER_DEVICE=cpu SHUNTER_HEAP=16MiB SHUNTER_TRANSPORT=tcp SHUNTER_TIMEOUT=30 " + env(rank))
		go func() {
			var log bytes.Buffer
			cmd.Stderr = &log
			out, err := cmd.Output()
			if err == nil {
				err = json.Unmarshal(out, &reports[rank])
			}
			if reports[rank].log = log.String(); err != nil {
				err = fmt.Errorf("rank %d: %w\n%s%s", rank, err, out, &log)
			}
			ended <- err
		}()
	}
	for range hosts {
		err = errors.Join(err, <-ended)
	}
	if err != nil {
		t.Fatal(err)
	}
	return reports
}

// succeeded checks that every rank got the right results on the given nodes.
func succeeded(t *testing.T, reports []report, nodes ...int) {
	t.Helper()
	for rank, r := range reports {
		if r.Error != "" || r.Rank != rank || !slices.Equal(r.Nodes, nodes) || r.Transport != "tcp" || r.NetworkBytes == 0 {
			t.Errorf("rank %d, of the nodes %v, reports %+v", rank, nodes, r)
		}
	}
}

func failed(t *testing.T, r report, want string) {
	t.Helper()
	if !strings.Contains(r.Error, want) {
		t.Errorf("the error %q lacks %q", r.Error, want)
	}
}

// torchrun returns the variables of a rank whose rank 0 runs on master.
func torchrun(rank, size int, master *testenv.Namespace) string {
	return fmt.Sprintf("RANK=%d WORLD_SIZE=%d MASTER_ADDR=%v MASTER_PORT=29500 ", rank, size, master.Addr)
}

const secret = "SHUNTER_SECRET=what-only-this-job-knows "

func TestLaunchers(t *testing.T) {
	hosts := testenv.Network(t, 2)
	a, b := hosts[0], hosts[1]
	t.Run("torchrun", func(t *testing.T) {
		succeeded(t, launch(t, []*testenv.Namespace{a, a, b, b}, func(rank int) string {
			return secret + torchrun(rank, 4, a) + fmt.Sprintf("LOCAL_RANK=%d LOCAL_WORLD_SIZE=2", rank%2)
		}), 0, 0, 1, 1)
	})
	t.Run("mpirun, mapped by node", func(t *testing.T) {
		succeeded(t, launch(t, []*testenv.Namespace{a, b, a, b}, func(rank int) string {
			return secret + fmt.Sprintf("SHUNTER_ADDR=%v:7000 OMPI_COMM_WORLD_RANK=%d OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=%d OMPI_COMM_WORLD_LOCAL_SIZE=2",
				a.Addr, rank, rank/2)
		}), 0, 1, 0, 1)
	})
	t.Run("srun, on unequal nodes", func(t *testing.T) {
		succeeded(t, launch(t, []*testenv.Namespace{a, a, a, b}, func(rank int) string {
			return secret + fmt.Sprintf("SLURM_PROCID=%d SLURM_LOCALID=%d SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=%v,%v",
				rank, rank%3, a.Addr, b.Addr)
		}), 0, 0, 0, 1)
	})
}

func TestTheSecret(t *testing.T) {
	testenv.From(t, testenv.Full)
	hosts := testenv.Network(t, 2)
	t.Run("is required off loopback", func(t *testing.T) {
		for _, r := range launch(t, hosts, func(rank int) string { return torchrun(rank, 2, hosts[0]) }) {
			failed(t, r, "set SHUNTER_SECRET")
		}
	})
	t.Run("must be the same", func(t *testing.T) {
		reports := launch(t, hosts, func(rank int) string {
			return torchrun(rank, 2, hosts[0]) + fmt.Sprintf("SHUNTER_TIMEOUT=3 SHUNTER_SECRET=known-to-rank-%d-alone", rank)
		})
		failed(t, reports[0], "rank 1")
		failed(t, reports[1], "SHUNTER_SECRET")
	})
}

func TestTCPIsAnnouncedUnlessAskedFor(t *testing.T) {
	testenv.From(t, testenv.Full)
	cases := map[string]int{"tcp": 0}
	// On a machine with RDMA devices, set-up would choose those.
	if ports, _ := os.ReadDir("/sys/class/infiniband"); len(ports) == 0 {
		cases["auto"] = 1
	}
	hosts := testenv.Network(t, 2)
	for asked, warnings := range cases {
		reports := launch(t, hosts, func(rank int) string { return secret + torchrun(rank, 2, hosts[0]) + "SHUNTER_TRANSPORT=" + asked })
		succeeded(t, reports, 0, 1)
		if log := reports[0].log + reports[1].log; strings.Count(log, "using TCP") != warnings {
			t.Errorf("with the transport %s, the ranks logged %q", asked, log)
		}
	}
}

// sentBytes returns what an interface of a namespace has sent.
func sentBytes(t *testing.T, host *testenv.Namespace, name string) int64 {
	t.Helper()
	table, err := host.Command(t.Context(), "cat", "/proc/net/dev").Output()
	if err != nil {
		t.Fatal(err)
	}
	_, line, _ := strings.Cut(string(table), name+":")
	sent, err := strconv.ParseInt(strings.Fields(line)[8], 10, 64)
	if err != nil {
		t.Fatal(err)
	}
	return sent
}

// awaitCarrier waits until an interface is running, which the kernel may notice
// a second after both of its ends are up.
func awaitCarrier(t *testing.T, host *testenv.Namespace, name string) {
	t.Helper()
	for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		state, err := host.Command(t.Context(), "ip", "link", "show", name).Output()
		if bytes.Contains(state, []byte("state UP")) {
			return
		}
		if err != nil || time.Since(start) > time.Minute {
			t.Fatalf("%s did not come up: %v\n%s", name, err, state)
		}
	}
}

func TestRowsTakeTheNamedInterface(t *testing.T) {
	testenv.From(t, testenv.Full)
	const second = "fast0"
	hosts := testenv.Network(t, 2)
	hosts[0].IP(t, "link", "add", second, "type", "veth", "peer", "name", second, "netns", hosts[1].Path)
	for i, host := range hosts {
		host.IP(t, "address", "add", fmt.Sprintf("10.214.0.%d/24", i+1), "dev", second)
		host.IP(t, "link", "set", second, "up")
	}
	for _, host := range hosts {
		awaitCarrier(t, host, second)
		awaitCarrier(t, host, testenv.Interface)
	}
	start := func(setting string) []report {
		return launch(t, hosts, func(rank int) string { return secret + torchrun(rank, 2, hosts[0]) + setting })
	}
	for setting, want := range map[string]string{
		"":                          testenv.Interface,
		"NCCL_SOCKET_IFNAME=fast":   second,
		"NCCL_SOCKET_IFNAME=^eth":   second,
		"NCCL_SOCKET_IFNAME==fast0": second,
		"GLOO_SOCKET_IFNAME=fast0":  second,
	} {
		before := sentBytes(t, hosts[1], want)
		reports := start(setting)
		succeeded(t, reports, 0, 1)
		if sent := sentBytes(t, hosts[1], want) - before; sent < reports[1].NetworkBytes {
			t.Errorf("with %q, %s sent %d bytes of the rank's %d", setting, want, sent, reports[1].NetworkBytes)
		}
	}
	for _, r := range start("NCCL_SOCKET_IFNAME==fast") {
		failed(t, r, "NCCL_SOCKET_IFNAME==fast matches no interface")
	}
}
