package soak

import (
	"path/filepath"
	"strings"
	"testing"

	reporting "github.com/shunter-ep/shunter/internal/command/report"
)

func TestTracesNameARankThatDied(t *testing.T) {
	dir := t.TempDir()
	if _, stderr, status := execute(t, small+"--rounds 6 --processes --trace "+dir, plantVariable+"=death"); status != 1 {
		t.Fatalf("exit status %d: %s", status, stderr)
	}
	var out strings.Builder
	cmd := reporting.Command()
	cmd.SetArgs([]string{dir, "-o", filepath.Join(dir, "page.html")})
	cmd.SetOut(&out)
	if err := cmd.Execute(); err != nil || !strings.HasPrefix(strings.ToLower(strings.Replace(out.String(), "The group broke over ", "", 1)), "failure: rank 3 ") || !strings.Contains(out.String(), "no trace of rank 3 ") {
		t.Errorf("the report gave %v and:\n%s", err, out.String())
	}
}
