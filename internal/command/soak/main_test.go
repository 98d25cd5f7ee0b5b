package soak

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/device/cuda/emulator"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// With programVariable set, the test binary is the soak command. plantVariable
// then names what goes wrong on the last rank.
const (
	programVariable  = "SHUNTER_TEST_AS_SOAK"
	plantVariable    = "SHUNTER_TEST_PLANT"
	plantedIteration = 3
)

func TestMain(m *testing.M) {
	if os.Getenv(programVariable) == "" {
		os.Exit(m.Run())
	}
	// The outputs of this shape are still larger than a GPU's window.
	fullShape.tokens = 88
	if os.Getenv(plantVariable) == "hang" {
		grace = 100 * time.Millisecond
	}
	os.Exit(spawn.Execute(command(plant)))
}

var leaked []any

func plant(r *rank, t *iteration) {
	what := os.Getenv(plantVariable)
	if r.Rank() != r.Size()-1 || t.number != plantedIteration {
		return
	}
	switch what {
	case "byte", "guard":
		last := r.arena.outputs[len(r.arena.outputs)-1]
		at, value := last.Addr.Add(last.Bytes-1), make([]byte, 1)
		if what == "guard" {
			at = at.Add(1)
		}
		if r.Read(value, at) != nil || r.Write(at, []byte{value[0] ^ 1}) != nil {
			panic("cannot plant a wrong byte")
		}
	case "hang":
		select {}
	case "death":
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	case "gpu leak":
		_, pooled := r.Alloc(1 << 20)
		_, mapped := r.Device().Create("leak", r.Device().Info().Granule, 0)
		if err := errors.Join(pooled, mapped); err != nil {
			panic(err)
		}
	case "leak":
		for range 20 {
			file, _ := os.Open(os.DevNull)
			leaked = append(leaked, file, make([]byte, 1<<20))
			go func() { select {} }()
		}
	}
}

// small keeps a run short. Later flags override it.
const small = "--device cpu --nodes 2 --ranks-per-node 2 --tokens 12 --hidden 200 --heap 16MiB "

// shortDeadline is the deadline of a run that may have to wait for it.
const shortDeadline = "SHUNTER_TIMEOUT=12"

func execute(t *testing.T, flags string, env ...string) (stdout, stderr string, status int) {
	t.Helper()
	var out, log bytes.Buffer
	cmd := exec.CommandContext(t.Context(), os.Args[0], strings.Fields(flags)...)
	cmd.Env = append(os.Environ(), programVariable+"=1", "SHUNTER_TIMEOUT=60", "SHUNTER_TRANSPORT=tcp", "GORACE=atexit_sleep_ms=0")
	cmd.Env, cmd.Stdout, cmd.Stderr = append(cmd.Env, env...), &out, &log
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return out.String(), log.String(), cmd.ProcessState.ExitCode()
}

// soak requires the output to be one JSON object that agrees with the exit status.
func soak(t *testing.T, wantPass bool, flags string, env ...string) (r report, stderr string) {
	t.Helper()
	stdout, stderr, status := execute(t, flags+" --json", env...)
	if err := json.Unmarshal([]byte(stdout), &r); err != nil {
		t.Fatalf("%v in %q, after %q", err, stdout, stderr)
	}
	if r.Passed != wantPass || (status == 0) != wantPass || wantPass && r.WrongIterations+r.Hangs+r.Errors != 0 {
		t.Fatalf("exit status %d, with %s and %s", status, stdout, stderr)
	}
	return r, stderr
}

func needGPU(t *testing.T) {
	t.Helper()
	err := emulator.Provide()
	testenv.Need(t, err == nil, fmt.Sprint("neither a GPU nor its emulator: ", err))
}
