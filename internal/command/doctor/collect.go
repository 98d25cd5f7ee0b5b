package doctor

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
)

// runLimit ends a run that hangs in spite of its own deadlines.
const runLimit = 10 * time.Minute

// run is a soak or a bench that --collect has run.
type run struct {
	Command string `json:"command"`
	Passed  bool   `json:"passed"`
	// Result is what the command printed for --json.
	Result json.RawMessage `json:"result,omitempty"`
	Error  string          `json:"error,omitempty"`
}

// commands returns the runs for this job.
func (e *checker) commands() (commands [][]string) {
	faults, ranks := "late", ""
	if slices.Max(e.expectedTopology().Node) > 0 {
		faults = "delay,reorder,late"
	}
	// Alone, a run starts its own ranks, and should use each GPU as a job would.
	if e.launcher.Size == 1 && len(e.gpus) > 1 {
		ranks = fmt.Sprint(" --processes --nodes 1 --ranks-per-node ", len(e.gpus))
	}
	for _, line := range []string{
		"soak --rounds 500",
		"soak --rounds 100 --seed 2 --fault " + faults,
		"bench",
		"bench --dtype fp8 --shared",
		"bench --layout expert",
		"bench --mode decode --dtype fp8",
	} {
		commands = append(commands, strings.Fields(line+ranks))
	}
	return commands
}

// collect is collective. Each rank starts each run as a process of its own, which
// inherits the launcher's variables, so a crash there costs that run only.
func (e *checker) collect(ctx context.Context) error {
	// A job that runs out of time still leaves what it has found. If the file
	// cannot be written, the last attempt says so.
	_ = e.save()
	commands := e.commands()
	for i, args := range commands {
		if e.shrink != nil {
			args = e.shrink(args)
		}
		r := run{Command: "shunter " + strings.Join(args, " ")}
		e.progress("run %d of %d: %s", i+1, len(commands), r.Command)
		stdout, failed := e.execute(ctx, args)
		causes, err := cluster.Gather(ctx, e.member, failed)
		if err != nil {
			return err
		}
		if stdout = []byte(e.hide(string(stdout))); json.Valid(stdout) {
			r.Result = stdout
		}
		var failures []string
		for rank, cause := range causes {
			// A few ranks tell the whole story.
			if cause != "" && len(failures) < 4 {
				failures = append(failures, fmt.Sprintf("rank %d: %s", rank, cause))
			}
		}
		r.Error, r.Passed = strings.Join(failures, "\n"), failures == nil
		if e.launcher.Rank == 0 {
			e.judgeRun(r, args[0])
			_ = e.save()
		}
	}
	return e.exchange(ctx)
}

func (e *checker) judgeRun(r run, kind string) {
	e.runs = append(e.runs, r)
	first, _, _ := strings.Cut(r.Error, "\n")
	switch text := r.Command + " failed: " + first; {
	case r.Passed:
		e.add(fine, kind, e.everyone(), r.Command+" passed", "")
	case r.Result == nil && strings.Contains(r.Error, " is free; lower "):
		e.add(warning, kind, e.everyone(), text, "Free some memory, or run that command by hand with smaller sizes.")
	default:
		e.add(failure, kind, e.everyone(), text, "Send us the file, which has the whole error.")
	}
}

// execute runs this program, and returns its output and how it failed, if it did.
func (e *checker) execute(ctx context.Context, args []string) (stdout []byte, failed string) {
	const mostBytes = 4 << 10
	program, err := os.Executable()
	if err != nil {
		return nil, err.Error()
	}
	ctx, cancel := context.WithTimeout(ctx, runLimit)
	defer cancel()
	var log bytes.Buffer
	cmd := exec.CommandContext(ctx, program, append(args, "--json")...)
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.Stderr, cmd.WaitDelay = &log, 10*time.Second
	if stdout, err = cmd.Output(); err == nil {
		return stdout, ""
	}
	// Progress lines come before the error, or before the first line of a crash.
	text := e.hide(strings.TrimSpace(log.String()))
	for _, mark := range []string{"\npanic: ", "\nfatal error: ", "\nSIG", "\nshunter: "} {
		if at := strings.Index("\n"+text, mark); at >= 0 {
			return stdout, strings.TrimPrefix(text[at:min(len(text), at+mostBytes)], "shunter: ")
		}
	}
	return stdout, strings.TrimSpace(fmt.Sprintf("%v\n%s", cmp.Or(ctx.Err(), err), text[max(len(text)-mostBytes, 0):]))
}

// tryFile has rank 0 see that it can write the file, without losing what is in it.
func (e *checker) tryFile() error {
	if e.file == "" || e.launcher.Rank != 0 {
		return nil
	}
	file, err := os.OpenFile(e.file, os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	return file.Close()
}

// save has rank 0 write the report to the file of --collect.
func (e *checker) save() error {
	if e.file == "" || e.launcher.Rank != 0 {
		return nil
	}
	data, err := json.MarshalIndent(e.report(), "", " ")
	if err != nil {
		return err
	}
	return os.WriteFile(e.file, append(data, '\n'), 0o644)
}
