// Package place is the command that plans placement tables from loads or routing files.
package place

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/command/support/inputfile"
	"github.com/shunter-ep/shunter/internal/placementfile"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/placement"
)

type options struct {
	loads, routing                                 []string
	ranks, replicas, experts, ranksPerNode, groups int
	format, previous, output, picture              string
	json                                           bool
}

// Command returns the place command.
func Command() *cobra.Command {
	o := options{format: string(placement.Shunter)}
	cmd := &cobra.Command{
		Use:   "place --loads FILE... --ranks N -o TABLE",
		Short: "Plan which ranks hold each expert",
		Long: `Place takes how often each expert of each layer was chosen, copies the busiest
experts, and assigns all of them so that the ranks get even loads. It writes
the tables of all layers into one file, for Shunter, SGLang or vllm-ascend.

With --routing it counts one layer's loads from the ids that its tokens chose.`,
		Example: `  shunter place --loads counts.npy --ranks 32 --replicas 32 -o model.json --picture balance.svg
  shunter place --loads rank*.csv --ranks 32 --replicas 32 --format sglang -o location.json
  shunter place --routing layer13.npy --ranks 8 --replicas 8 -o layer13.json`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 && len(o.loads) == 0 {
				return fmt.Errorf("%q follows no flag; give --loads before files of counts, or --routing before each routing file", args[0])
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			o.loads = append(o.loads, args...)
			return o.run(cmd.OutOrStdout())
		},
	}
	set := cmd.Flags()
	set.SortFlags = false
	set.Var(cli.Paths(&o.loads), "loads", "a .npy, .json or .csv `file` of counts by layer and expert, or a directory of traces; several add up")
	set.Var(cli.Paths(&o.routing), "routing", "a .npy or .csv `file` with a row of expert ids per token; repeat it to add files up")
	set.Var(cli.Number(&o.ranks, 1, layout.MaxRanks), "ranks", "ranks in all")
	set.Var(cli.Number(&o.replicas, 0, cli.NoLimit), "replicas", "extra copies of experts in each layer")
	set.Var(cli.Number(&o.experts, 1, layout.MaxExperts), "experts", "experts in each layer (default the largest id plus one)")
	set.Var(cli.Number(&o.ranksPerNode, 1, layout.MaxRanks), "ranks-per-node", "spread an expert's copies over nodes of this many ranks (default one node)")
	set.Var(cli.Number(&o.groups, 1, layout.MaxExperts), "groups", "keep each of the router's N groups of experts on one node")
	set.Var(cli.Path(&o.previous), "previous", "move few experts from the placement in this `file`, of any format")
	set.Var(cli.Choice(&o.format, placement.Formats...), "format", "shunter, sglang or vllm-ascend")
	set.VarP(cli.Path(&o.output), "output", "o", "the `file` that gets the tables")
	set.Var(cli.Path(&o.picture), "picture", "draw each layer's balance in this SVG `file`")
	set.BoolVar(&o.json, "json", false, "print one JSON object")
	return cmd
}

func (o *options) check() error {
	switch {
	case len(o.loads)+len(o.routing) == 0 || o.ranks == 0 || o.output == "":
		return errors.New("--loads or --routing, --ranks and -o are all needed; see shunter place --help")
	case len(o.loads) > 0 && len(o.routing) > 0:
		return errors.New("give --loads or --routing, but not both")
	case o.format != string(placement.Shunter) && filepath.Ext(o.output) != ".json":
		return fmt.Errorf("%s loads only a file whose name ends in .json, unlike %s", o.format, o.output)
	case o.picture != "" && filepath.Ext(o.picture) != ".svg":
		return fmt.Errorf("the picture is SVG, so its name must end in .svg, unlike %s", o.picture)
	case o.picture != "" && filepath.Clean(o.picture) == filepath.Clean(o.output):
		return errors.New("--picture and -o name the same file")
	}
	output, _ := os.Stat(o.output)
	for _, path := range slices.Concat(o.loads, o.routing) {
		if input, err := os.Stat(path); err == nil && os.SameFile(input, output) {
			return fmt.Errorf("-o would overwrite the input %s; name another file", path)
		}
	}
	return nil
}

// count returns how often the routing files choose each expert, as layer 0.
func (o *options) count() (*inputfile.Loads, error) {
	counts, experts := make([]float64, layout.MaxExperts), 0
	for _, path := range o.routing {
		table, err := inputfile.Read(path)
		if err != nil {
			return nil, err
		}
		if slices.Max(table.IDs) < 0 {
			continue
		}
		needed, err := table.Experts(path, o.experts, true)
		if err != nil {
			return nil, err
		}
		experts = max(experts, needed)
		for _, id := range table.IDs {
			if id >= 0 {
				counts[id]++
			}
		}
	}
	if experts == 0 {
		return nil, errors.New("every id is -1, so there is no load to plan for")
	}
	return &inputfile.Loads{Experts: experts, Layers: map[int][]float64{0: counts[:experts]}}, nil
}

func (o *options) request() (r placement.ModelRequest, err error) {
	r = placement.ModelRequest{Ranks: o.ranks, Replicas: o.replicas, RanksPerNode: o.ranksPerNode, Groups: o.groups, Format: placement.Format(o.format)}
	var loads *inputfile.Loads
	if len(o.routing) > 0 {
		loads, err = o.count()
	} else {
		loads, err = inputfile.ReadLoads(o.loads, o.experts)
	}
	if err != nil {
		return r, err
	}
	if r.Loads = loads.Layers; o.previous != "" {
		r.Previous, err = placementfile.ReadModel(o.previous, o.ranks)
	}
	return r, err
}

func (o *options) run(out io.Writer) error {
	if err := o.check(); err != nil {
		return err
	}
	request, err := o.request()
	if err != nil {
		return err
	}
	model, err := placement.PlanModel(request)
	if err != nil {
		return err
	}
	model.Unnumbered = len(o.routing) > 0
	r := newReport(&request, model)
	// The picture goes first, so that a failure leaves the old tables.
	if o.picture != "" {
		if err := os.WriteFile(o.picture, r.picture(), 0o666); err != nil {
			return fmt.Errorf("cannot write the picture: %w", err)
		}
	}
	if err := placementfile.WriteModel(o.output, model, request.Format); err != nil {
		return err
	}
	if o.json {
		return json.NewEncoder(out).Encode(r)
	}
	_, err = io.WriteString(out, r.text(o))
	return err
}
