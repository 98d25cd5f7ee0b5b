package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// These tests run the doctor and the bench under the real launchers, as 2 nodes of 2 ranks. The
// hosts are network namespaces, so no launcher or daemon can be reached from outside the test.

// launcher returns the commands that together start a program's ranks.
type launcher func(ctx context.Context, program []string) []*exec.Cmd

func needProgram(t *testing.T, name string) {
	t.Helper()
	_, err := exec.LookPath(name)
	testenv.Need(t, err == nil, "the test needs the program "+name)
}

// runUnder runs the command, and decodes what rank 0 prints.
func runUnder(t *testing.T, launch launcher, args string, result any) {
	t.Helper()
	program, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	commands := launch(ctx, append([]string{program}, strings.Fields(args)...))
	outputs, logs := make([]bytes.Buffer, len(commands)), make([]bytes.Buffer, len(commands))
	err = spawn.Each(len(commands), func(i int) error {
		cmd := commands[i]
		cmd.Env = slices.Concat(os.Environ(), cmd.Env, []string{
			programVariable + "=1", "SHUNTER_DEVICE=cpu", "SHUNTER_HEAP=16MiB", "SHUNTER_TRANSPORT=tcp", "SHUNTER_TIMEOUT=120",
		})
		cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &outputs[i], &logs[i], 10*time.Second
		cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
		return cmd.Run()
	})
	if err := cmp.Or(err, json.Unmarshal(outputs[0].Bytes(), result)); err != nil {
		for i := range commands {
			t.Logf("%v:\n%s%s", commands[i].Args, &outputs[i], &logs[i])
		}
		t.Fatal(err)
	}
}

func testLauncher(t *testing.T, launch launcher) {
	var doctor struct {
		CanRun   bool `json:"can_run"`
		Hosts    []string
		Findings []struct{ Level, Text string }
		Links    []struct{ Error string }
	}
	runUnder(t, launch, "doctor --json", &doctor)
	if !doctor.CanRun || len(doctor.Hosts) != 4 || len(doctor.Links) != 4 || !strings.Contains(fmt.Sprint(doctor.Findings), "4 ranks on 2 nodes starts") {
		t.Errorf("the doctor gave %+v", doctor)
	}
	var bench struct {
		Verified  bool
		Ranks     int
		Transport string
	}
	runUnder(t, launch, "bench --tokens 16 --hidden 128 --iters 1 --json", &bench)
	if !bench.Verified || bench.Ranks != 4 || bench.Transport != "tcp" {
		t.Errorf("the bench gave %+v", bench)
	}
}

const secret = "SHUNTER_SECRET=of the test"

func TestUnderTorchrun(t *testing.T) {
	testenv.From(t, testenv.Full)
	python := cmp.Or(os.Getenv("PYTHON"), "python3")
	err := exec.Command(python, "-c", "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))").Run()
	testenv.Need(t, err == nil, "torchrun needs a $PYTHON that has PyTorch")
	hosts := testenv.Network(t, 2)
	testLauncher(t, func(ctx context.Context, program []string) (commands []*exec.Cmd) {
		for node, host := range hosts {
			flags := fmt.Sprintf("-m torch.distributed.run --nnodes 2 --node-rank %d --nproc-per-node 2 --master-addr %v --master-port 29500 --local-addr %v --no-python",
				node, hosts[0].Addr, host.Addr)
			cmd := host.Command(ctx, python, append(strings.Fields(flags), program...)...)
			cmd.Env = []string{secret}
			commands = append(commands, cmd)
		}
		return commands
	})
}

// Open MPI starts other hosts' ranks through ssh, so this job splits one host. It needs no secret.
func TestUnderMpirun(t *testing.T) {
	testenv.From(t, testenv.Full)
	needProgram(t, "mpirun")
	host := testenv.Network(t, 1)[0]
	testLauncher(t, func(ctx context.Context, program []string) []*exec.Cmd {
		flags := strings.Fields("--allow-run-as-root --oversubscribe -n 4 -x SHUNTER_RANKS_PER_NODE=2")
		return []*exec.Cmd{host.Command(ctx, "mpirun", append(flags, program...)...)}
	})
}

func TestUnderSrun(t *testing.T) {
	testenv.From(t, testenv.Full)
	for _, name := range []string{"slurmctld", "slurmd", "srun"} {
		needProgram(t, name)
	}
	hosts := testenv.Network(t, 2)
	conf := startSlurm(t, hosts)
	testLauncher(t, func(ctx context.Context, program []string) []*exec.Cmd {
		cmd := hosts[0].Command(ctx, "srun", append(strings.Fields("--nodes 2 --ntasks-per-node 2 --cpus-per-task 4"), program...)...)
		cmd.Env = []string{conf, secret}
		return []*exec.Cmd{cmd}
	})
}

// slurmConf names each node by its address, so that the ranks can reach the first of the job's
// node list. It gives the nodes more CPUs than they may have.
const slurmConf = `ClusterName=test
SlurmctldHost=%[2]s(%[3]v)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
MpiDefault=none
ReturnToService=2
SlurmdParameters=config_overrides
StateSaveLocation=%[1]s/state
SlurmctldPidFile=%[1]s/slurmctld.pid
SlurmdSpoolDir=%[1]s/%%n
SlurmdPidFile=%[1]s/%%n.pid
NodeName=%[3]v CPUs=8 Port=6818
NodeName=%[4]v CPUs=8 Port=6819
PartitionName=all Nodes=ALL Default=YES
`

// startSlurm runs a cluster on two hosts until the test ends, and returns the variable that names it.
func startSlurm(t *testing.T, hosts []*testenv.Namespace) string {
	name, err := os.Hostname()
	if err != nil {
		t.Fatal(err)
	}
	name, _, _ = strings.Cut(name, ".")
	dir := t.TempDir()
	conf := filepath.Join(dir, "slurm.conf")
	if err := os.WriteFile(conf, fmt.Appendf(nil, slurmConf, dir, name, hosts[0].Addr, hosts[1].Addr), 0o644); err != nil {
		t.Fatal(err)
	}
	start := func(host *testenv.Namespace, daemon string, args ...string) {
		var log bytes.Buffer
		cmd := host.Command(t.Context(), daemon, append(args, "-D", "-f", conf)...)
		cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &log, &log, 10*time.Second
		cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() {
			if _ = cmd.Wait(); t.Failed() {
				t.Logf("%v:\n%s", cmd.Args, &log)
			}
		})
	}
	start(hosts[0], "slurmctld")
	for _, host := range hosts {
		start(host, "slurmd", "-N", host.Addr.String())
	}
	return "SLURM_CONF=" + conf
}
