package bench

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	reporting "github.com/shunter-ep/shunter/internal/command/report"
)

// reportOf returns what shunter report prints for a directory.
func reportOf(t *testing.T, dir string) string {
	var out strings.Builder
	cmd := reporting.Command()
	cmd.SetArgs([]string{dir, "-o", filepath.Join(dir, "page.html")})
	cmd.SetOut(&out)
	if err := cmd.Execute(); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func TestEveryRankLeavesATrace(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "traces")
	verified(t, small+"--nodes 2 --rails 2 --processes --trace "+dir)
	if printed := reportOf(t, dir); strings.Contains(printed, "Failure") || strings.Contains(printed, "no trace") {
		t.Errorf("a sound run gave:\n%s", printed)
	}
	// Nobody can make a file in the second, not even root.
	for _, bad := range []string{os.DevNull + "/traces", "/proc"} {
		if stdout, stderr, status := execute(t, small+"--trace "+bad); status != 1 || stdout != "" || !strings.Contains(stderr, "--trace: ") {
			t.Errorf("%s gave exit status %d, %q and %q", bad, status, stdout, stderr)
		}
	}
}
