package shunter_test

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/shunter-ep/shunter"
)

func TestAMapRoutesIntoAnOutputOfFixedSize(t *testing.T) {
	onBothDevices(t, func(t *testing.T, device string) {
		onAll(t, join(t, shunter.Config{Size: 2, Device: device}), func(ctx context.Context, g *shunter.Group) error {
			// Each rank sends three rows to rank 0, which has room for five, and one to rank 1.
			routing := shunter.MapArgs{
				Tokens: 2, Experts: 4, TopK: 3,
				Map: upload(g, []uint8{1, 1, 0, 1, 0, 1, 0, 0}), MapWeights: upload(g, []float32{1, 2, 3, 4, 5, 6, 7, 8}),
				IDs: must(g.Alloc(48)), Weights: must(g.Alloc(24)),
			}
			check(g.ReadMap(ctx, routing))
			p := must(g.Plan(ctx, shunter.PlanArgs{TopK: 3, Experts: 4, Layout: shunter.ByExpert, Cap: 2, MaxRows: 5}))
			d := shunter.DispatchArgs{
				Tokens: 2, IDs: routing.IDs, Weights: routing.Weights, In: upload(g, []float32{1, 10}), RowBytes: 4,
				Out: must(g.Alloc(4 * p.Rows())), OutWeights: must(g.Alloc(4 * p.Rows())), Counts: must(g.Alloc(8)), Overflow: must(g.Alloc(4)),
			}
			check(g.Dispatch(ctx, p, d))
			sums := must(g.Alloc(8))
			check(g.Combine(ctx, p, shunter.CombineArgs{In: d.Out, RowWeights: d.OutWeights, Out: sums, Hidden: 1, Element: shunter.ElementFP32}))
			got := fmt.Sprint(p.Rows(), download[int64](routing.IDs), download[int32](d.Counts), download[int32](d.Overflow), download[float32](sums))
			if want := []string{"5 [0 1 3 1 -1 -1] [2 3] [1] [7 60]", "5 [0 1 3 1 -1 -1] [0 2] [0] [7 0]"}[g.Rank()]; got != want {
				return fmt.Errorf("wanted the rows, ids, counts, flag and sums %s, got %s", want, got)
			}

			if g.Rank() == 1 {
				routing.Map = upload(g, slices.Repeat([]uint8{1}, 8))
			}
			check(g.ReadMap(ctx, routing))
			return wantFailure(g.Dispatch(ctx, p, d), shunter.ErrRefused, 1, "sends token 0 to 4 experts, but top-k is 3")
		})
	})
}

func TestBadMapsAndSizesAreRefused(t *testing.T) {
	g := join(t, shunter.Config{Size: 1, Device: shunter.CPU})[0]
	one, other := must(g.Alloc(64)), must(g.Alloc(64))
	for text, a := range map[string]shunter.MapArgs{
		"top-k is 0":             {Tokens: 1, Experts: 4, Map: one, IDs: other},
		"needed for the map":     {Tokens: 1, Experts: 65, TopK: 1, Map: one, IDs: other},
		"needed for the weights": {Tokens: 1, Experts: 4, TopK: 1, Map: one, IDs: other, MapWeights: one},
		"overlap":                {Tokens: 1, Experts: 4, TopK: 1, Map: one, IDs: one},
	} {
		wantError(t, g.ReadMap(t.Context(), a), text)
	}
	for text, a := range map[string]shunter.PlanArgs{
		"needs a cap":          {MaxRows: 8},
		"neither late weights": {Cap: 4, MaxRows: 8, LateWeights: true},
		"not a multiple":       {Cap: 4, MaxRows: 9, Align: 8},
		"room for rows is -1":  {Cap: 4, MaxRows: -1},
	} {
		a.TopK, a.Experts, a.Layout = 1, 1, shunter.ByExpert
		_, err := g.Plan(t.Context(), a)
		wantError(t, err, text)
	}
}
