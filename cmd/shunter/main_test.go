package main

import (
	"os"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/engine/config"
)

// With programVariable set, the test binary is the command.
const programVariable = "SHUNTER_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(programVariable) != "" {
		main()
	}
	os.Exit(m.Run())
}

func TestTheCommandLine(t *testing.T) {
	for _, c := range []struct {
		args, want string
		status     int
	}{
		{"--version", "shunter version " + config.Version, 0},
		{"bench --help", "--ranks-per-node N", 0},
		{"soak --help", "--scenario name", 0},
		{"doctor --help", "--collect file", 0},
		{"doctor --collect --json", "needs a path", 1},
		{"report --help", "--perfetto file", 0},
		{"report", "give the one directory", 1},
		{"bnech", "Did you mean this?", 1},
		{"bench --token 3", "see shunter bench --help", 1},
	} {
		var out strings.Builder
		root := rootCommand()
		root.SetArgs(strings.Fields(c.args))
		root.SetOut(&out)
		root.SetErr(&out)
		if status := spawn.Execute(root); status != c.status || !strings.Contains(out.String(), c.want) {
			t.Errorf("%s gave exit status %d and %q", c.args, status, out.String())
		}
	}
}
