// Package doctor is the command that checks a host, or a whole job under a
// launcher. See docs/doctor.md.
//
// It does not guess whether a job could run: it sets up a real group. The checks
// of the host only warn, and explain a set-up that fails or a job that is slow.
package doctor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/control/launchenv"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
)

// checker holds one rank's state during a run of the command.
type checker struct {
	json bool
	// file is where --collect writes.
	file           string
	stdout, stderr io.Writer

	env   map[string]string
	sysfs nic.Sysfs
	// python is the interpreter whose packages are checked, or "".
	python string
	// linkTimeout is how long a link may be silent before it counts as dead.
	linkTimeout time.Duration
	// peerBytes is the size of a timed copy between two GPUs.
	peerBytes int64
	// wrap lets a test put faults on the links, and shrink make the runs small.
	wrap   func(transport.Endpoint) transport.Endpoint
	shrink func(args []string) []string

	settings engine.Settings
	launcher launchenv.Launch
	member   *cluster.Member
	gpus     []gpu
	// own is this rank's information, and infos has that of all ranks as of the latest exchange.
	own   rankInfo
	infos []rankInfo
	// links and runs are complete on rank 0.
	links []link
	runs  []run
}

func newChecker(environ []string, stdout, stderr io.Writer) *checker {
	e := &checker{
		stdout: stdout, stderr: stderr, env: map[string]string{}, sysfs: nic.Host,
		linkTimeout: 10 * time.Second, peerBytes: 64 << 20, own: rankInfo{Alike: map[string]string{}},
	}
	for _, assignment := range environ {
		name, value, _ := strings.Cut(assignment, "=")
		e.env[name] = value
	}
	return e
}

func (e *checker) getenv(name string) string { return e.env[name] }

// Command returns the doctor command.
func Command() *cobra.Command { return command(func(*checker) {}) }

// command lets a test adjust the checker.
func command(adjust func(*checker)) *cobra.Command {
	var asJSON bool
	var file string
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this host, or every host and link of a job",
		Long: `Doctor checks the driver, GPUs, NICs, limits, variables and Python packages, and
says how to fix what it finds. It exits with status 1 only if a job could not
run.

Alone, it checks this host. Under torchrun, mpirun or srun it is one rank: it
also sets up a group and measures every link, and rank 0 prints.`,
		Example: `  shunter doctor
  srun --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 shunter doctor
  srun --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 shunter doctor --collect result.json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			e := newChecker(os.Environ(), cmd.OutOrStdout(), cmd.ErrOrStderr())
			e.json, e.file, e.python = asJSON, file, findPython()
			adjust(e)
			return e.run(cmd.Context())
		},
	}
	cmd.Flags().Var(cli.Path(&file), "collect", "also run short soaks and benches, and write all results to this `file`")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	return cmd
}

func (e *checker) run(ctx context.Context) error {
	e.own.Collects = e.file != ""
	e.checkSystem()
	e.checkVariables()
	// A file that cannot be written should not cost a whole run.
	if err := e.tryFile(); err != nil {
		e.fail("collect", err.Error(), "Give --collect a file that rank 0 can write.")
		e.file = ""
	}
	e.checkGPUs()
	e.checkLimits(e.checkNICs())
	e.checkPython(ctx)
	err := e.checkJob(ctx)
	if e.member != nil {
		defer e.member.Close()
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err != nil {
		fix := "Start all ranks together, with the same SHUNTER_SECRET and flags, and open their ports to each other; see docs/cluster.md."
		if e.member != nil {
			fix = "Look at that rank's command, its output and its host's log; see docs/troubleshooting.md."
		}
		e.fail("launch", err.Error(), fix)
	}
	result := e.report()
	if e.launcher.Rank != 0 && err != nil {
		// Rank 0 may never hear of this.
		return errors.New(e.hide(err.Error()))
	}
	var printErr error
	if e.launcher.Rank == 0 {
		printErr = errors.Join(e.print(result), e.save())
	}
	if err == nil {
		// A launcher may end all ranks as soon as one fails, so rank 0 prints first.
		_ = e.barrier(ctx)
	}
	if printErr == nil && !result.CanRun {
		return spawn.ErrReported
	}
	return printErr
}

func (e *checker) print(r *report) error {
	if e.json {
		return json.NewEncoder(e.stdout).Encode(r)
	}
	text := r.text()
	if e.file != "" {
		text += fmt.Sprintf("\nThe results are in %s. It names hosts and addresses, but not the secret.\n", e.file)
	}
	_, err := io.WriteString(e.stdout, text)
	return err
}

// progress tells the user of a step that can take long.
func (e *checker) progress(format string, args ...any) {
	if e.launcher.Rank == 0 && (e.launcher.Size > 1 || e.file != "") {
		fmt.Fprintf(e.stderr, "shunter doctor: "+format+"\n", args...)
	}
}
