package bench

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/command/support/inputfile"
	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/placementfile"
)

// drawFromLoads takes the experts and their odds from a layer's loads: the chosen, or else
// the first that has any.
func (j *job) drawFromLoads(o *options, modelTopK int) error {
	all, err := inputfile.ReadLoads(o.loads, j.Experts)
	if err != nil {
		return err
	}
	if ids := all.IDs(); j.Layer < 0 {
		j.Layer = ids[slices.IndexFunc(ids, func(id int) bool { return slices.Max(all.Layers[id]) > 0 })]
	}
	loads := all.Layers[j.Layer]
	if loads == nil {
		return fmt.Errorf("--layer is %d, but the loads have %s", j.Layer, all.Describe())
	}
	chosen, total := 0, 0.0
	for _, load := range loads {
		if total += load; load > 0 {
			chosen++
		}
	}
	// A token takes an expert once, so one with a third of the load allows at most top-3.
	if o.model == "" && chosen > 0 {
		modelTopK = min(modelTopK, int(total/slices.Max(loads)*(1+1e-9)))
	}
	if j.TopK = cmp.Or(j.TopK, modelTopK); j.TopK > chosen {
		return fmt.Errorf("%d experts have a load in layer %d, which is too few for top-%d; choose another --layer, or lower --topk", chosen, j.Layer, j.TopK)
	}
	j.Experts, j.Odds = all.Experts, workload.Odds(loads, j.TopK)
	return nil
}

// readTable takes the table of the job's layer from a file of any format.
func (j *job) readTable(path string, ranks int) error {
	model, err := placementfile.ReadModel(path, ranks)
	if err != nil {
		return err
	}
	layer, found := model.Find(j.Layer)
	switch last := model.Layers[len(model.Layers)-1].ID; {
	case j.Layer < 0 && len(model.Layers) > 1:
		return fmt.Errorf("%s has tables for layers %d to %d; choose one with --layer", path, model.Layers[0].ID, last)
	case j.Layer >= 0 && !found:
		return fmt.Errorf("%s has no table for layer %d; its layers run from %d to %d", path, j.Layer, model.Layers[0].ID, last)
	}
	j.Table = layer.Merged()
	return nil
}
