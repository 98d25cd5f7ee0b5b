// Package place is the command that plans a placement table from routing files.
package place

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/shunter-ep/shunter/internal/cli"
	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/placement"
	"github.com/shunter-ep/shunter/internal/routing"
)

type options struct {
	files                                  []string
	ranks, replicas, experts, ranksPerNode int
	output                                 string
	json                                   bool
}

// Command returns the place command.
func Command() *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:   "place --routing FILE --ranks N -o TABLE",
		Short: "Plan which ranks hold each expert",
		Long: `Place counts how often the tokens of routing files choose each expert, copies the
busiest experts, and deals all of them out so that the ranks get even loads.
A table is for one layer, so all files should come from the same layer.`,
		Example: `  shunter place --routing layer13.npy --ranks 8 --replicas 8 -o layer13.json
  shunter bench --routing layer13.npy --ranks-per-node 8 --placement layer13.json`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return fmt.Errorf("%q follows no flag; give --routing before each routing file", args[0])
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd.OutOrStdout()) },
	}
	set := cmd.Flags()
	set.SortFlags = false
	set.Var(cli.Paths(&o.files), "routing", "a .npy or .csv `file` with a row of expert ids per token; repeat it to add files up")
	set.Var(cli.Number(&o.ranks, 1, layout.MaxRanks), "ranks", "ranks in all")
	set.Var(cli.Number(&o.replicas, 0, cli.NoLimit), "replicas", "extra copies of experts in all")
	set.Var(cli.Number(&o.experts, 1, layout.MaxExperts), "experts", "experts in all (default the largest id plus one)")
	set.Var(cli.Number(&o.ranksPerNode, 1, layout.MaxRanks), "ranks-per-node", "spread an expert's copies over nodes of this many ranks (default one node)")
	set.VarP(cli.Path(&o.output), "output", "o", "the `file` that gets the table")
	set.BoolVar(&o.json, "json", false, "print one JSON object")
	return cmd
}

func (o *options) check() error {
	if len(o.files) == 0 || o.ranks == 0 || o.output == "" {
		return errors.New("--routing, --ranks and -o are all needed; see shunter place --help")
	}
	output, _ := os.Stat(o.output)
	for _, path := range o.files {
		if input, err := os.Stat(path); err == nil && os.SameFile(input, output) {
			return fmt.Errorf("-o would overwrite the routing file %s; name another file", path)
		}
	}
	return nil
}

// count returns how often the files choose each expert.
func (o *options) count() ([]int64, error) {
	counts, experts, pairs := make([]int64, layout.MaxExperts), 0, 0
	for _, path := range o.files {
		table, err := routing.Read(path)
		if err != nil {
			return nil, err
		}
		needed, err := table.Experts(path, o.experts)
		if err != nil {
			return nil, err
		}
		experts = max(experts, needed)
		for _, id := range table.IDs {
			if id >= 0 {
				counts[id]++
				pairs++
			}
		}
	}
	if pairs == 0 {
		return nil, errors.New("every id is -1, so there is no load to plan for")
	}
	return counts[:experts], nil
}

type report struct {
	Experts              int     `json:"experts"`
	Ranks                int     `json:"ranks"`
	Replicas             int     `json:"replicas"`
	SeatsPerRank         int     `json:"seats_per_rank"`
	RankImbalance        float64 `json:"rank_imbalance"`
	DefaultRankImbalance float64 `json:"default_rank_imbalance"`
}

func (o *options) run(out io.Writer) error {
	if err := o.check(); err != nil {
		return err
	}
	counts, err := o.count()
	if err != nil {
		return err
	}
	request := placement.Request{Counts: counts, Ranks: o.ranks, Replicas: o.replicas}
	for rank := 0; o.ranksPerNode > 0 && rank < o.ranks; rank++ {
		request.Nodes = append(request.Nodes, rank/o.ranksPerNode)
	}
	table, err := placement.Plan(request)
	if err != nil {
		return err
	}
	if err := table.Write(o.output); err != nil {
		return err
	}
	r := report{
		Experts: table.Experts, Ranks: o.ranks, Replicas: o.replicas, SeatsPerRank: table.SeatsPerRank(),
		RankImbalance: table.Imbalance(counts), DefaultRankImbalance: placement.Default(table.Experts, o.ranks).Imbalance(counts),
	}
	if o.json {
		return json.NewEncoder(out).Encode(r)
	}
	_, err = fmt.Fprintf(out, "Wrote %s: %d experts and %d replicas on %d ranks, at most %d on each.\n"+
		"With these counts the busiest rank has %.3f times the mean load; by default it has %.3f.\n",
		o.output, r.Experts, r.Replicas, r.Ranks, r.SeatsPerRank, r.RankImbalance, r.DefaultRankImbalance)
	return err
}
