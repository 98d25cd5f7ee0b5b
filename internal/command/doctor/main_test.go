package doctor

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spf13/cobra"

	"github.com/shunter-ep/shunter/internal/command/bench"
	"github.com/shunter-ep/shunter/internal/command/soak"
	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/network/transport/nic/nictest"
)

const (
	// With programVariable set, the test binary is the command. A run whose
	// arguments hold the value of plantVariable then crashes on rank 1.
	programVariable = "SHUNTER_TEST_AS_DOCTOR"
	plantVariable   = "SHUNTER_TEST_PLANT"
	secret          = `open "sesame"`
)

func TestMain(m *testing.M) {
	if os.Getenv(programVariable) == "" {
		os.Exit(m.Run())
	}
	root := &cobra.Command{Use: "shunter"}
	root.AddCommand(bench.Command(), soak.Command(), command(func(e *checker) {
		e.peerBytes, e.linkTimeout, e.shrink, e.python = 1<<20, 3*time.Second, shrink, ""
	}))
	status := spawn.Execute(root)
	if plant := os.Getenv(plantVariable); slices.Contains(os.Args, plant) && os.Getenv("RANK") == "1" {
		panic("planted, with " + os.Getenv("SHUNTER_SECRET"))
	}
	os.Exit(status)
}

func shrink(args []string) []string {
	args = append(args, "--tokens", "8", "--hidden", "128")
	if args[0] == "soak" {
		return append(args, "--rounds", "4")
	}
	return append(args, "--iters", "1")
}

// launcherVariables returns what torchrun would tell each rank.
func launcherVariables(t *testing.T, size int) func(rank int) []string {
	// The port lies below those that the system deals out to the ranks.
	for range 100 {
		l, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", 10000+rand.IntN(10000)))
		if err != nil {
			continue
		}
		l.Close()
		return func(rank int) []string {
			return []string{
				fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", size), fmt.Sprint("SHUNTER_ADDR=", l.Addr()),
				"SHUNTER_SECRET=" + secret, "SHUNTER_DEVICE=cpu", "SHUNTER_TRANSPORT=tcp", "SHUNTER_HEAP=16MiB", "SHUNTER_TIMEOUT=60",
			}
		}
	}
	t.Fatal("no port is free")
	return nil
}

// onHost returns a checker with only these variables, on a made-up host.
func onHost(t *testing.T, variables string, nics ...nictest.NIC) *checker {
	e := newChecker(strings.Fields(variables), io.Discard, io.Discard)
	e.sysfs = nic.Sysfs(nictest.New(t, nics...).Root)
	return e
}

// runJob runs the ranks as goroutines.
func runJob(t *testing.T, size int, adjust func(rank int, e *checker)) *report {
	t.Helper()
	variables, outputs, failed := launcherVariables(t, size), make([]bytes.Buffer, size), make([]bool, size)
	var running sync.WaitGroup
	for rank := range size {
		e := newChecker(variables(rank), &outputs[rank], io.Discard)
		e.json, e.sysfs = true, nic.Sysfs(t.TempDir())
		adjust(rank, e)
		running.Go(func() { failed[rank] = e.run(t.Context()) != nil })
	}
	running.Wait()
	return checkedReport(t, outputs, failed)
}

// runProcesses runs the ranks as processes, whose commands adjust may change.
func runProcesses(t *testing.T, size int, flags []string, adjust func(rank int, cmd *exec.Cmd) *exec.Cmd) *report {
	t.Helper()
	variables, outputs, failed := launcherVariables(t, size), make([]bytes.Buffer, size), make([]bool, size)
	var running sync.WaitGroup
	for rank := range size {
		var log bytes.Buffer
		cmd := exec.CommandContext(t.Context(), os.Args[0], append([]string{"doctor", "--json"}, flags...)...)
		cmd.Env = slices.Concat(os.Environ(), variables(rank), []string{programVariable + "=1", "GORACE=atexit_sleep_ms=0"})
		cmd = adjust(rank, cmd)
		cmd.Stdout, cmd.Stderr = &outputs[rank], &log
		running.Go(func() {
			failed[rank] = cmd.Run() != nil
			if status := cmd.ProcessState.ExitCode(); status != 0 && status != 1 || strings.Contains(log.String(), "sesame") {
				t.Errorf("rank %d has exit status %d, and said %s", rank, status, &log)
			}
		})
	}
	running.Wait()
	return checkedReport(t, outputs, failed)
}

func with(variables string) func(int, *exec.Cmd) *exec.Cmd {
	return func(_ int, cmd *exec.Cmd) *exec.Cmd {
		cmd.Env = append(cmd.Env, strings.Fields(variables)...)
		return cmd
	}
}

// checkedReport returns rank 0's report, having checked what must hold of every run.
func checkedReport(t *testing.T, outputs []bytes.Buffer, failed []bool) *report {
	t.Helper()
	r := parse(t, outputs[0].Bytes())
	for rank := range outputs {
		if failed[rank] == r.CanRun || rank > 0 && outputs[rank].Len() > 0 {
			t.Errorf("rank %d failed: %t, and printed %q, with this report:\n%s", rank, failed[rank], &outputs[rank], r.text())
		}
	}
	return r
}

func parse(t *testing.T, data []byte) *report {
	t.Helper()
	var r report
	if err := json.Unmarshal(data, &r); err != nil || r.Format != 1 || bytes.Contains(data, []byte("sesame")) {
		t.Fatalf("this is no report, or shows the secret (%v): %s", err, data)
	}
	return &r
}

// expect fails unless the report's text has these parts, and none that follows a !.
func expect(t *testing.T, r *report, canRun bool, parts ...string) {
	t.Helper()
	text := strings.Join(strings.Fields(r.text()), " ")
	for _, part := range parts {
		if part, absent := strings.CutPrefix(part, "!"); strings.Contains(text, part) == absent {
			t.Errorf("it should be %t that %q is in:\n%s", !absent, part, r.text())
		}
	}
	if r.CanRun != canRun {
		t.Errorf("can_run is wrong in:\n%s", r.text())
	}
	for _, f := range r.Findings {
		if (f.Level == fine) != (f.Fix == "") {
			t.Errorf("just the findings of trouble should have a fix: %+v", f)
		}
	}
}
