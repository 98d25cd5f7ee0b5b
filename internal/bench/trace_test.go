package bench

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	reporting "github.com/shunter-ep/shunter/internal/report"
)

// verdictOf returns what shunter report prints for a directory.
func verdictOf(t *testing.T, dir string) string {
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
	if verdict := verdictOf(t, dir); strings.Contains(verdict, "Failure") || strings.Contains(verdict, "no trace") {
		t.Errorf("a sound run gave:\n%s", verdict)
	}
	if _, stderr, status := execute(t, small+"--trace "+os.DevNull+"/traces"); status != 1 || !strings.Contains(stderr, "--trace: ") {
		t.Errorf("a bad directory gave exit status %d and %q", status, stderr)
	}
}
