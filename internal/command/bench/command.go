// Package bench is the command that times dispatch and combine, and checks every
// row that they write against the reference. See docs/bench.md for the method.
package bench

import (
	"cmp"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/model"
)

// mostIters bounds the samples that ranks exchange.
const mostIters = 100_000

// options are the flags. Zero stands for one that was not given.
type options struct {
	spawn.Flags
	tokens, hidden, topK, experts, topKGroups, cap, iters, signals int
	// layer is -1 if it was not given.
	layer int
	loads []string
	// hasTokens tells --tokens 0 from no flag.
	hasTokens                                                         bool
	model, routing, placement, mode, layout, dtype, linkRate, nicRate string
	nicLatency                                                        time.Duration
	lateWeights, shared, overlap, sweep, json                         bool
}

// Command returns the bench command.
func Command() *cobra.Command { return command(nil) }

// command lets a test tamper with each output before it is checked.
func command(tamper func(*rank, *table)) *cobra.Command {
	o := options{layer: -1}
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Time dispatch and combine, and check every row",
		Long: `Bench times dispatch and combine, checks every row against the reference, and
compares the times with the floor: each input row read once and each output row
written once, at this machine's copy rate.

Alone, it starts all ranks on this host. Under torchrun, mpirun or srun it is
one rank, and rank 0 prints.`,
		Example: `  shunter bench
  shunter bench --model DeepSeek-V3 --layout expert --dtype fp8
  shunter bench --mode decode --dtype fp8 --json
  shunter bench --link-rate 370GB/s
  shunter bench --nodes 4 --link-rate 370GB/s --nic-rate 46GB/s --nic-latency 8us
  shunter bench --nodes 2 --ranks-per-node 4 --processes
  shunter bench --model DeepSeek-V3 --sweep`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			o.hasTokens = cmd.Flags().Changed("tokens")
			u := &run{out: output{stdout: cmd.OutOrStdout(), stderr: cmd.ErrOrStderr(), json: o.json}, tamper: tamper}
			u.launcher = &spawn.Command[*job]{Flags: o.Flags, Tune: o.tune, Prepare: o.prepare, Adapt: (*job).adapt, Run: u.start, Stdout: u.out.stdout, Stderr: u.out.stderr}
			return u.launcher.Start(cmd.Context())
		},
	}
	set := cmd.Flags()
	set.SortFlags = false
	set.Var(cli.Number(&o.tokens, 0, layout.MaxTokens), "tokens", "tokens per rank (default 4096 on a GPU, 8192 in all on the CPU, 128 in decode)")
	set.Var(cli.Number(&o.hidden, 1, layout.MaxRowBytes/2), "hidden", "values per token (default 7168)")
	set.Var(cli.Number(&o.topK, 1, mostTopK), "topk", "experts per token (default 8)")
	set.Var(cli.Number(&o.experts, 1, layout.MaxExperts), "experts", "experts in all (default 256)")
	set.Var(cli.Choice(&o.model, modelNames()...), "model", "take the shape of "+strings.Join(modelNames(), ", "))
	set.Var(cli.Number(&o.topKGroups, 1, cli.NoLimit), "topk-groups", "keep each token's experts on at most N nodes")
	set.Var(cli.Path(&o.routing), "routing", "a .npy or .csv `file` with a row of expert ids per token, dealt out to the ranks")
	set.Var(cli.Paths(&o.loads), "loads", "draw the routing from the counts by layer and expert in this `file`; repeat it to add files up")
	set.Var(cli.Number(&o.layer, 0, layout.MaxLayers-1), "layer", "the layer of --loads and --placement (default the first with a load)")
	set.Lookup("layer").DefValue = "0" // This hides -1 from the help.
	set.Var(cli.Path(&o.placement), "placement", "place the experts by the table in this `file`, and compare with the default placement")
	set.Var(cli.Choice(&o.mode, "bulk", "decode"), "mode", "bulk or decode (default bulk)")
	set.Var(cli.Choice(&o.layout, "rank", "expert"), "layout", "a received row per rank or per expert (default rank; decode is by expert)")
	set.Var(cli.Choice(&o.dtype, "bf16", "fp8", "mxfp8", "nvfp4"), "dtype", "bf16, fp8, mxfp8 or nvfp4 rows in the dispatch (default bf16)")
	set.BoolVar(&o.lateWeights, "late-weights", false, "give the weights to the combine only; implies --layout expert")
	set.BoolVar(&o.shared, "shared", false, "put the experts' rows in a shared buffer")
	set.Var(cli.Number(&o.cap, 1, layout.MaxTokens), "cap", "plan for at most N tokens per rank, in every dispatch (default exact sizes in bulk, and the tokens in decode)")
	set.BoolVar(&o.overlap, "overlap", false, "make the calls as a caller does that computes meanwhile, and so leave it multiprocessors")
	set.StringVar(&o.linkRate, "link-rate", "", "time one rank that has the GPU to itself, with its link paced at this `rate`, such as 370GB/s, or with pcie over a real one")
	set.Var(cli.Number(&o.signals, 1, cli.NoLimit), "signals", "with a paced link, also time a decode's combine on N multiprocessors beside a matrix product that signals its progress")
	set.StringVar(&o.nicRate, "nic-rate", "", "time one rank of several nodes, with its NIC paced at this `rate`, such as 46GB/s")
	set.DurationVar(&o.nicLatency, "nic-latency", 0, "the `time` that a write takes to cross the paced network, such as 8us")
	o.Register(set)
	set.Var(cli.Number(&o.iters, 1, mostIters), "iters", "timed calls per figure (default as many as fit in about a second)")
	set.BoolVar(&o.sweep, "sweep", false, "try the speed settings that are not given, and print the best as variables to export")
	set.BoolVar(&o.json, "json", false, "print one JSON object")
	return cmd
}

func modelNames() (names []string) {
	for _, m := range model.All {
		names = append(names, m.Name)
	}
	return names
}

// prepare turns the flags into the job for a site.
func (o *options) prepare(site *spawn.Site) (*job, error) {
	j, err := o.job(len(site.Nodes))
	if err == nil && o.routing != "" {
		err = j.read(o.routing)
	}
	if err != nil {
		return nil, err
	}
	j.Nodes = site.Nodes
	if err := cmp.Or(j.checkTable(o.placement), j.checkLink(site)); err != nil {
		return nil, err
	}
	if !j.Sweep {
		return j, j.settle(site)
	}
	err = j.settle(sweepSite(*site, cmp.Or(site.HeapBytes, config.DefaultHeap(site.Device))))
	j.MostHeap = j.mostHeap(site)
	return j, err
}
