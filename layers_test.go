package shunter_test

import (
	"context"
	"errors"
	"reflect"
	"testing"

	"github.com/shunter-ep/shunter"
	"github.com/shunter-ep/shunter/internal/command/support/inputfile"
	"github.com/shunter-ep/shunter/internal/command/support/workload"
)

func TestTracesGiveLoadsByLayerAndExpert(t *testing.T) {
	const tokens, topK, experts = 10, 3, 6
	idsOf := func(rank, seed int) []int64 {
		return workload.Routing{Seed: uint64(seed), Experts: experts, TopK: topK, Skew: 1}.IDs(rank, tokens)
	}
	dispatch := func(ctx context.Context, g *shunter.Group, placer *shunter.Placer, layer *int, seed int) error {
		args := shunter.PlanArgs{Tokens: tokens, TopK: topK, Experts: experts, IDs: upload(g, idsOf(g.Rank(), seed))}
		if placer != nil {
			args.Experts, args.Placer = 0, placer
			must(0, placer.Place(ctx, shunter.PlaceArgs{Tokens: tokens, TopK: topK, IDs: args.IDs, Out: args.IDs}))
		}
		in, out := upload(g, make([]int64, tokens)), upload(g, make([]int64, 4*tokens*topK))
		return g.Dispatch(ctx, must(g.Plan(ctx, args)), shunter.DispatchArgs{In: in, RowBytes: 8, Out: out, Layer: layer})
	}
	want := map[int][]float64{0: make([]float64, experts), 7: make([]float64, experts)}
	for seed, layer := range map[int]int{1: 0, 4: 7, 5: 0} {
		for rank := range 4 {
			for _, id := range idsOf(rank, seed) {
				want[layer][id]++
			}
		}
	}
	onBothDevices(t, func(t *testing.T, device string) {
		dir := t.TempDir()
		onAll(t, join(t, shunter.Config{Size: 4, Device: device}), func(ctx context.Context, g *shunter.Group) error {
			placer := must(g.NewPlacer(ctx, hotFirst, 0))
			if err := dispatch(ctx, g, nil, new(1024), 0); !errors.Is(err, shunter.ErrRefused) {
				t.Errorf("a layer beyond the limit gave %v", err)
			}
			// The dispatch without a layer is left out, and so is the one whose table is gone.
			return errors.Join(
				dispatch(ctx, g, nil, new(0), 1), dispatch(ctx, g, nil, nil, 2), dispatch(ctx, g, placer, new(7), 3),
				placer.Swap(ctx, hotLast), dispatch(ctx, g, placer, new(7), 4), dispatch(ctx, g, nil, new(0), 5), errOf(g.WriteTrace(dir)),
			)
		})
		if got, err := inputfile.ReadLoads([]string{dir}, 0); err != nil || !reflect.DeepEqual(got.Layers, want) {
			t.Errorf("got %v and %v, wanted %v", got, err, want)
		}
	})
}
