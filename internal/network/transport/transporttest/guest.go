package transporttest

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// InGuest reports whether the test is running in the QEMU guest of the script rdma-guest,
// which has the Soft-RoCE devices rxe0 and rxe1. If it is not, InGuest runs the test
// there, fails t unless it passes, and returns false. Such a test belongs to the full
// tier. t must be a top-level test.
func InGuest(t *testing.T) bool {
	t.Helper()
	if os.Getenv("SHUNTER_IN_GUEST") == "1" {
		return true
	}
	testenv.From(t, testenv.Full)
	_, err := exec.LookPath("qemu-system-x86_64")
	testenv.Need(t, err == nil && runtime.GOOS == "linux" && runtime.GOARCH == "amd64", "Soft-RoCE needs qemu-system-x86_64 on x86-64 Linux")
	module, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		t.Fatal(err)
	}
	binary, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	script := filepath.Join(filepath.Dir(string(module)), "scripts/rdma-guest")
	guest := exec.Command(script, binary, "-test.v", "-test.timeout=540s", "-test.run=^"+regexp.QuoteMeta(t.Name())+"$")
	// The test's limit comes well before the guest's, so that a hang shows its stacks.
	guest.Env = append(os.Environ(), "GUEST_SECONDS=600")
	output, err := guest.CombinedOutput()
	t.Logf("in the guest:\n%s", output)
	if err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()+" ") {
		t.Fatalf("the test did not pass in the guest: %v", err)
	}
	return false
}
