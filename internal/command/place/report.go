package place

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/protocol/placement"
)

// layerReport has the busiest rank's load over the mean, under three placements.
type layerReport struct {
	Layer                 int      `json:"layer"`
	RankImbalance         float64  `json:"rank_imbalance"`
	DefaultRankImbalance  float64  `json:"default_rank_imbalance"`
	PreviousRankImbalance *float64 `json:"previous_rank_imbalance,omitempty"`
	// Moved counts the copies that their rank did not hold in the previous placement.
	Moved *int `json:"moved,omitempty"`
	idle  bool
}

// before returns the imbalance that the plan replaces.
func (l *layerReport) before() float64 {
	return *cmp.Or(l.PreviousRankImbalance, &l.DefaultRankImbalance)
}

// report has the worst of the layers' imbalances, and the sum of their moves.
type report struct {
	Experts               int           `json:"experts"`
	Layers                int           `json:"layers"`
	Ranks                 int           `json:"ranks"`
	Replicas              int           `json:"replicas"`
	SeatsPerRank          int           `json:"seats_per_rank"`
	RankImbalance         float64       `json:"rank_imbalance"`
	DefaultRankImbalance  float64       `json:"default_rank_imbalance"`
	PreviousRankImbalance *float64      `json:"previous_rank_imbalance,omitempty"`
	Moved                 *int          `json:"moved,omitempty"`
	ByLayer               []layerReport `json:"by_layer"`
}

func (r *report) before() float64 { return *cmp.Or(r.PreviousRankImbalance, &r.DefaultRankImbalance) }

func newReport(request *placement.ModelRequest, model *placement.Model) *report {
	first := model.Layers[0]
	r := &report{Experts: first.Experts, Layers: len(model.Layers), Ranks: request.Ranks, Replicas: request.Replicas, SeatsPerRank: first.SeatsPerRank()}
	var previous []placement.Layer
	if request.Previous != nil {
		previous, _ = request.Previous.Match(request.LayerIDs()) // The planner has matched them.
		r.PreviousRankImbalance, r.Moved = new(0.0), new(0)
	}
	for i, planned := range model.Layers {
		counts := placement.Counts(request.Loads[planned.ID])
		l := layerReport{Layer: planned.ID, idle: slices.Max(counts) == 0}
		l.RankImbalance, l.DefaultRankImbalance = planned.Imbalance(counts), placement.Default(r.Experts, r.Ranks).Imbalance(counts)
		if previous != nil {
			l.PreviousRankImbalance = new(previous[i].Imbalance(counts))
			l.Moved = new(placement.Moves(previous[i].Padded(r.SeatsPerRank), planned.Padded(r.SeatsPerRank), r.SeatsPerRank))
			*r.PreviousRankImbalance = max(*r.PreviousRankImbalance, *l.PreviousRankImbalance)
			*r.Moved += *l.Moved
		}
		r.RankImbalance, r.DefaultRankImbalance = max(r.RankImbalance, l.RankImbalance), max(r.DefaultRankImbalance, l.DefaultRankImbalance)
		r.ByLayer = append(r.ByLayer, l)
	}
	return r
}

func (r *report) beforeName() string {
	if r.Moved != nil {
		return "with the previous placement"
	}
	return "by default"
}

func (r *report) text(o *options) string {
	var text strings.Builder
	layers, worst := "", "With these counts"
	if len(o.loads) > 0 {
		r.writeTable(&text)
		layers, worst = cli.Count(r.Layers, "layer")+" of ", "In the worst layer"
	}
	fmt.Fprintf(&text, "Wrote %s: %s%d experts and %d replicas on %d ranks, at most %d on each.\n", o.output, layers, r.Experts, r.Replicas, r.Ranks, r.SeatsPerRank)
	fmt.Fprintf(&text, "%s the busiest rank has %.3f times the mean load; %s it has %.3f.\n", worst, r.RankImbalance, r.beforeName(), r.before())
	if r.Moved != nil {
		fmt.Fprintf(&text, "%d of %d copies move to another rank.\n", *r.Moved, r.Layers*(r.Experts+r.Replicas))
	}
	switch last := r.ByLayer[r.Layers-1].Layer; placement.Format(o.format) {
	case placement.SGLang:
		fmt.Fprintf(&text, "It is for a model of %s, dense ones included. Start SGLang with --ep-num-redundant-experts %d and --init-expert-location.\n",
			cli.Count(last+1, "layer"), r.Replicas)
	case placement.Ascend:
		fmt.Fprintf(&text, "It is for a model of %s, dense ones left out. Give it to vllm-ascend as expert_map_path.\n", cli.Count(r.Layers, "MoE layer"))
	}
	return text.String()
}

func (r *report) writeTable(text *strings.Builder) {
	text.WriteString("The busiest rank's load over the mean:\n")
	table := tabwriter.NewWriter(text, 0, 0, 2, ' ', tabwriter.AlignRight)
	header := "layer\tbefore\tafter\t"
	if r.Moved != nil {
		header += "moved\t"
	}
	fmt.Fprintln(table, header)
	for _, l := range r.ByLayer {
		fmt.Fprintf(table, "%d\t%.3f\t%.3f\t", l.Layer, l.before(), l.RankImbalance)
		if l.Moved != nil {
			fmt.Fprintf(table, "%d\t", *l.Moved)
		}
		if l.idle {
			fmt.Fprint(table, "  no load")
		}
		fmt.Fprintln(table)
	}
	_ = table.Flush() // A Builder cannot fail.
}
