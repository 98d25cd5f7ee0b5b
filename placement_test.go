package shunter_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter"
	"github.com/shunter-ep/shunter/internal/placement"
	"github.com/shunter-ep/shunter/internal/workload"
)

var (
	hotFirst = &shunter.Placement{Experts: 6, Ranks: [][]int{{0, 1}, {2, 0}, {3, 4, 5}, {0}}, Shares: [][]int{{1, 1}, {1, 1}, {1, 1, 1}, {4}}}
	hotLast  = &shunter.Placement{Experts: 6, Ranks: [][]int{{5, 4, 3}, {}, {5, 2}, {1, 0, 5}}}
)

// placedIDs places a rank's ids, and compares the seats with those that the table gives on the host.
func placedIDs(ctx context.Context, g *shunter.Group, placer *shunter.Placer, table *shunter.Placement, ids []int64) (shunter.Buffer, error) {
	b := upload(g, ids)
	if err := placer.Place(ctx, shunter.PlaceArgs{Tokens: len(ids) / 3, TopK: 3, IDs: b, Out: b}); err != nil {
		return b, err
	}
	view := placement.View{Rank: g.Rank(), SeatsPerRank: placer.Seats() / g.Size(), Nodes: []int{0, 0, 1, 1}}
	if got, want := download[int64](b), (*placement.Table)(table).Seats(view, 3, ids); !slices.Equal(got, want) {
		return b, fmt.Errorf("the seats are %v, wanted %v", got, want)
	}
	return b, nil
}

// Each row lists its token's ids, so a seat can tell whether it was meant.
func TestRowsReachACopyOfTheirExpert(t *testing.T) {
	onBothDevices(t, func(t *testing.T, device string) {
		const tokens, seatsPerRank = 90, 4
		arrived := make([]int, 4)
		onAll(t, join(t, shunter.Config{Size: 4, RanksPerNode: 2, Device: device}), func(ctx context.Context, g *shunter.Group) error {
			placer := must(g.NewPlacer(ctx, hotFirst, seatsPerRank))
			ids := workload.Routing{Experts: 6, TopK: 3}.IDs(g.Rank(), tokens)
			for _, table := range []*shunter.Placement{hotFirst, hotLast} {
				seats := must(placedIDs(ctx, g, placer, table, ids))
				plan := must(g.Plan(ctx, shunter.PlanArgs{Tokens: tokens, TopK: 3, Experts: placer.Seats(), IDs: seats, Layout: shunter.ByExpert}))
				out, counts := must(g.Alloc(24*plan.Rows())), must(g.Alloc(4*seatsPerRank))
				if err := g.Dispatch(ctx, plan, shunter.DispatchArgs{In: upload(g, ids), RowBytes: 24, Out: out, Counts: counts}); err != nil {
					return err
				}
				rows := download[int64](out)
				for seat, count := range download[int32](counts) {
					for range count {
						if expert := table.Ranks[g.Rank()][seat]; !slices.Contains(rows[:3], int64(expert)) {
							return fmt.Errorf("expert %d got a token that chose %v", expert, rows[:3])
						}
						rows = rows[3:]
						arrived[g.Rank()]++
					}
				}
				if err := placer.Swap(ctx, hotLast); err != nil {
					return err
				}
			}
			_, err := placedIDs(ctx, g, placer, hotLast, []int64{-1, 6, 15, 16, -2, 1 << 32})
			_, empty := placedIDs(ctx, g, placer, hotLast, nil)
			return errors.Join(err, empty, placer.Free(), placer.Free())
		})
		if total := arrived[0] + arrived[1] + arrived[2] + arrived[3]; total != 2*4*tokens*3 {
			t.Errorf("%d rows arrived", total)
		}
	})
}

func TestABadTableLeavesTheOldOneInForce(t *testing.T) {
	onAll(t, join(t, shunter.Config{Size: 4, RanksPerNode: 2, Device: shunter.CPU}), func(ctx context.Context, g *shunter.Group) error {
		placer, other := must(g.NewPlacer(ctx, hotFirst, 0)), must(g.NewPlacer(ctx, hotFirst, 0))
		ids := workload.Routing{Experts: 6, TopK: 3}.IDs(g.Rank(), 20)
		for _, c := range []struct {
			want   string
			placer *shunter.Placer
			table  *shunter.Placement
		}{
			{"holds another placement table than rank", placer, hotFirst},
			{"gives its table to another placer", other, hotLast},
			{"it is nil", placer, nil},
			{"expert 4 is on no rank", placer, &shunter.Placement{Experts: 6, Ranks: [][]int{{0, 1}, {2}, {3}, {5}}}},
			{"it is for 2 ranks, but the group has 4", placer, &shunter.Placement{Experts: 6, Ranks: [][]int{{0, 1, 2}, {3, 4, 5}}}},
			{"it has 4 experts", placer, &shunter.Placement{Experts: 4, Ranks: [][]int{{0}, {1}, {2}, {3}}}},
			{"there are 3 seats per rank", placer, &shunter.Placement{Experts: 6, Ranks: [][]int{{0, 1, 2, 3}, {4}, {5}, {}}}},
		} {
			if g.Rank() != 0 {
				c.placer, c.table = placer, hotLast
			}
			err := c.placer.Swap(ctx, c.table)
			failure, ok := errors.AsType[*shunter.Error](err)
			if !ok || !errors.Is(err, shunter.ErrRefused) || !slices.Equal(failure.Ranks, []int{0}) || !strings.Contains(err.Error(), c.want) {
				return fmt.Errorf("wanted %q, got %w", c.want, err)
			}
			must(placedIDs(ctx, g, placer, hotFirst, ids))
		}
		if _, err := g.NewPlacer(ctx, hotFirst, 3+g.Rank()/3); !strings.Contains(fmt.Sprint(err), "another number of seats") {
			return fmt.Errorf("different seats gave %w", err)
		}
		in := shunter.FromSlice(ids)
		for want, a := range map[string]shunter.PlaceArgs{
			"480 bytes are needed for the seats": {Tokens: 20, TopK: 3, IDs: in, Out: in.Slice(0, 8)},
			"overlap":                            {Tokens: 19, TopK: 3, IDs: in, Out: in.Slice(8, 480)},
			"top-k is 0":                         {Tokens: 20, IDs: in, Out: in},
		} {
			if err := placer.Place(ctx, a); !strings.Contains(fmt.Sprint(err), want) {
				return fmt.Errorf("wanted %q, got %w", want, err)
			}
		}
		if _, err := placedIDs(ctx, g, must(other, other.Free()), hotFirst, ids); !strings.Contains(fmt.Sprint(err), "was freed") {
			return fmt.Errorf("a freed placer gave %w", err)
		}
		return placer.Swap(ctx, hotLast)
	})
}

func TestAPlannedTableSurvivesItsFile(t *testing.T) {
	planned := must(shunter.PlanPlacement(shunter.PlacementArgs{Counts: []int64{60, 10, 10}, Ranks: 2, Replicas: 1}))
	path := filepath.Join(t.TempDir(), "table.json")
	if read := must(shunter.ReadPlacement(must(path, planned.Write(path)))); !reflect.DeepEqual(read, planned) || read.Ranks[0][0]+read.Ranks[1][0] != 0 {
		t.Errorf("wrote %v, and read %v", planned, read)
	}
}

func TestPlacingAllocatesNothing(t *testing.T) {
	g := join(t, shunter.Config{Size: 1, Device: shunter.CPU})[0]
	placer, ids := must(g.NewPlacer(t.Context(), &shunter.Placement{Experts: 1, Ranks: [][]int{{0}}}, 0)), upload(g, make([]int64, 8))
	if n := testing.AllocsPerRun(10, func() { must(0, placer.Place(t.Context(), shunter.PlaceArgs{Tokens: 4, TopK: 2, IDs: ids, Out: ids})) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
