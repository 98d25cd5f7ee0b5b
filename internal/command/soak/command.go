// Package soak is the burn-in command: iterations of changing modes, shapes and
// routing on one group, each checked against the reference. See docs/soak.md.
package soak

import (
	"cmp"
	"math"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/control/launchenv"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// What a run takes if neither a flag nor its scenario says otherwise.
const (
	defaultIterations = 1000
	defaultTokens     = 256
	defaultHidden     = 2048
	gpuFullEvery      = 500
)

// options are the flags. Zero stands for one that was not given.
type options struct {
	spawn.Flags
	iterations, tokens, hidden, fullEvery int
	seed                                  uint64
	faultNames                            []string
	scenarioName                          string
	json                                  bool
	given                                 *pflag.FlagSet

	// resolve sets these.
	scenario scenario
	faults   faults
}

// Command returns the soak command.
func Command() *cobra.Command { return command(nil) }

// command lets a test tamper with a rank before each iteration is checked.
func command(tamper func(*rank, *iteration)) *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:   "soak",
		Short: "Run many changing iterations on one group, and check each",
		Long: `Soak is the burn-in for a new cluster. An iteration is one dispatch and its combine.
Iterations change mode, shape and routing, from the seed alone, and every byte of
their outputs is checked. Soak also watches for hangs, and for growth in the
host's and the GPU's memory, descriptors and goroutines. A failure prints the
command that repeats it.

Alone, it starts all ranks on this host. Under torchrun, mpirun or srun it is
one rank, and rank 0 prints.`,
		Example: `  shunter soak
  shunter soak --nodes 2 --ranks-per-node 8 --processes --rounds 10000
  shunter soak --fault delay,late --seed 7 --json
  shunter soak --scenario reorder`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := o.resolve(); err != nil {
				return err
			}
			c := &localRanks{options: &o, stdout: cmd.OutOrStdout(), stderr: cmd.ErrOrStderr(), tamper: tamper}
			ranks := spawn.Command[*job]{
				Flags: o.Flags, Tune: c.tune, Prepare: o.prepare, Stdout: c.stdout, Stderr: c.stderr,
				Run: c.run, KillsItself: (*job).kills,
			}
			return ranks.Start(cmd.Context())
		},
	}
	set := cmd.Flags()
	o.given, set.SortFlags = set, false
	set.Var(cli.Number(&o.iterations, 1, math.MaxInt32), "rounds", "iterations to run (default 1000, or the scenario's)")
	set.Uint64Var(&o.seed, "seed", 1, "the `number` that chooses all iterations and faults")
	set.StringSliceVar(&o.faultNames, "fault", nil, "a `list` of faults to inject: "+strings.Join(allFaults.names(), ", "))
	set.Var(cli.Choice(&o.scenarioName, scenarioNames()...), "scenario", "recreate a known failure's conditions: "+strings.Join(scenarioNames(), ", "))
	set.Var(cli.Number(&o.tokens, 1, layout.MaxTokens), "tokens", "the most tokens per rank (default 256, or the scenario's)")
	set.Var(cli.Number(&o.hidden, 1, layout.MaxRowBytes/2), "hidden", "the most values per token (default 2048, or the scenario's)")
	set.Var(cli.Number(&o.fullEvery, 0, cli.NoLimit), "full-every", "give every Nth iteration 4096 tokens at hidden 7168; 0 is never (default 500 on a GPU, else 0)")
	o.Register(set)
	set.BoolVar(&o.json, "json", false, "print one JSON object")
	return cmd
}

// resolve checks the flags, and fills in what the scenario and the faults imply.
func (o *options) resolve() (err error) {
	o.scenario = findScenario(o.scenarioName)
	s := o.scenario
	if o.faults, err = findFaults(slices.Concat(s.faults, o.faultNames)); err != nil {
		return err
	}
	o.iterations = cmp.Or(o.iterations, s.iterations, defaultIterations)
	o.tokens, o.hidden = cmp.Or(o.tokens, s.tokens, defaultTokens), cmp.Or(o.hidden, s.hidden, defaultHidden)
	if o.Rails = cmp.Or(o.Rails, s.rails); o.Rails == 0 && os.Getenv("SHUNTER_RAILS") == "" && slices.Contains(o.faults.names(), railFault) {
		o.Rails = 2
	}
	// A launcher's job brings its own topology.
	if launcher, launched, err := launchenv.Read(os.Getenv); err != nil || launched && launcher.Size > 1 {
		return err
	}
	if o.Nodes = cmp.Or(o.Nodes, s.nodes); o.Nodes == "" && o.faults.onNetwork() != "" {
		o.Nodes = "2"
	}
	if s.nodes != "" && !strings.Contains(o.Nodes, ",") {
		o.RanksPerNode = cmp.Or(o.RanksPerNode, scenarioRanksPerNode)
	}
	if s.manyRanks && os.Getenv("SHUNTER_DEVICE") == "" {
		o.Device = cmp.Or(o.Device, device.CPU)
	}
	return nil
}
