package bench

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/device/cuda/emulator"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// With programVariable set, the test binary is the bench command. plantVariable
// names the output in which the last rank then changes a bit, or is "death".
const (
	programVariable = "SHUNTER_TEST_AS_BENCH"
	plantVariable   = "SHUNTER_TEST_PLANT"
)

func TestMain(m *testing.M) {
	if os.Getenv(programVariable) == "" {
		os.Exit(m.Run())
	}
	cpuCopyBytes = 4 << 20
	os.Exit(spawn.Execute(command(plant)))
}

func plant(r *rank, t *table) {
	what := os.Getenv(plantVariable)
	if r.Rank() != r.Size()-1 {
		return
	}
	if what == "death" {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	}
	if what != t.name {
		return
	}
	at, value := t.span.Addr.Add(int64((t.rows[len(t.rows)-1].At+1)*t.rowBytes-1)), make([]byte, 1)
	if t.columns != 0 {
		at = t.span.Addr.Add(int64(t.rows[0].At * t.rowBytes))
	}
	if r.Read(value, at) != nil || r.Write(at, []byte{value[0] ^ 1}) != nil {
		panic("cannot plant a wrong row")
	}
}

// small is a shape with a short last block of scales. Later flags override it.
const small = "--device cpu --ranks-per-node 2 --tokens 9 --hidden 200 --topk 3 --experts 11 --iters 2 --heap 32MiB --sms 2 "

// program returns the command with the given flags and variables.
func program(t *testing.T, flags string, env ...string) (cmd *exec.Cmd, stdout, stderr *bytes.Buffer) {
	cmd, stdout, stderr = exec.CommandContext(t.Context(), os.Args[0], strings.Fields(flags)...), &bytes.Buffer{}, &bytes.Buffer{}
	cmd.Env = append(os.Environ(), programVariable+"=1", "SHUNTER_TIMEOUT=60", "SHUNTER_TRANSPORT=tcp", "GORACE=atexit_sleep_ms=0")
	cmd.Env, cmd.Stdout, cmd.Stderr = append(cmd.Env, env...), stdout, stderr
	return cmd, stdout, stderr
}

func execute(t *testing.T, flags string, env ...string) (stdout, stderr string, status int) {
	t.Helper()
	cmd, out, log := program(t, flags, env...)
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return out.String(), log.String(), cmd.ProcessState.ExitCode()
}

// parse requires the output to be one JSON object.
func parse(t *testing.T, stdout string) (r report) {
	t.Helper()
	if err := json.Unmarshal([]byte(stdout), &r); err != nil {
		t.Fatalf("%v in %q", err, stdout)
	}
	return r
}

func verified(t *testing.T, flags string, env ...string) report {
	t.Helper()
	stdout, stderr, status := execute(t, flags+" --json", env...)
	if status != 0 {
		t.Fatalf("exit status %d: %s", status, stderr)
	}
	r := parse(t, stdout)
	if !r.Verified {
		t.Fatal(r.Wrong)
	}
	return r
}

func needGPU(t *testing.T) {
	t.Helper()
	err := emulator.Provide()
	testenv.Need(t, err == nil, fmt.Sprint("neither a GPU nor its emulator: ", err))
}
