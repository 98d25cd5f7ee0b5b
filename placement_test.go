package shunter_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/shunter-ep/shunter"
	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/protocol/placement"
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
	view := placement.View{Rank: g.Rank(), SeatsPerRank: placer.Seats() / g.Size(), Nodes: []int{0, 0, 1, 1}, Lost: make([]bool, g.Size())}
	for _, rank := range g.Lost() {
		view.Lost[rank] = true
	}
	if got, want := download[int64](b), (*placement.Table)(table).Seats(view, 3, ids); !slices.Equal(got, want) {
		return b, fmt.Errorf("the seats are %v, wanted %v", got, want)
	}
	return b, nil
}

// reachSeats returns how many rows have come to a rank's seats. Each row lists its
// token's ids, so a seat can tell whether it was meant.
func reachSeats(ctx context.Context, g *shunter.Group, placer *shunter.Placer, table *shunter.Placement, ids []int64) (arrived int, _ error) {
	seats, err := placedIDs(ctx, g, placer, table, ids)
	if err != nil {
		return 0, err
	}
	plan, err := g.Plan(ctx, shunter.PlanArgs{Tokens: len(ids) / 3, TopK: 3, Placer: placer, IDs: seats, Layout: shunter.ByExpert})
	if err != nil {
		return 0, err
	}
	out, counts := must(g.Alloc(24*plan.Rows())), must(g.Alloc(4*placer.Seats()/g.Size()))
	if err := g.Dispatch(ctx, plan, shunter.DispatchArgs{In: upload(g, ids), RowBytes: 24, Out: out, Counts: counts}); err != nil {
		return 0, err
	}
	rows := download[int64](out)
	for seat, count := range download[int32](counts) {
		for range count {
			if expert := table.Ranks[g.Rank()][seat]; !slices.Contains(rows[:3], int64(expert)) {
				return 0, fmt.Errorf("expert %d got a token that chose %v", expert, rows[:3])
			}
			rows = rows[3:]
			arrived++
		}
	}
	return arrived, nil
}

func TestRowsReachACopyOfTheirExpert(t *testing.T) {
	onBothDevices(t, func(t *testing.T, device string) {
		const tokens, seatsPerRank = 90, 4
		arrived := make([]int, 4)
		onAll(t, join(t, shunter.Config{Size: 4, RanksPerNode: 2, Device: device}), func(ctx context.Context, g *shunter.Group) error {
			placer := must(g.NewPlacer(ctx, hotFirst, seatsPerRank))
			ids := workload.Routing{Experts: 6, TopK: 3}.IDs(g.Rank(), tokens)
			for _, table := range []*shunter.Placement{hotFirst, hotLast} {
				arrived[g.Rank()] += must(reachSeats(ctx, g, placer, table, ids))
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

func TestRanksMustPlanWithTheSamePlacer(t *testing.T) {
	onBothDevices(t, func(t *testing.T, device string) {
		onAll(t, join(t, shunter.Config{Size: 4, Device: device}), func(ctx context.Context, g *shunter.Group) error {
			usual, other := must(g.NewPlacer(ctx, hotFirst, 4)), must(g.NewPlacer(ctx, hotLast, 4))
			for _, odd := range []*shunter.Placer{other, nil} {
				args := shunter.PlanArgs{Tokens: 1, TopK: 1, Experts: usual.Seats(), Placer: usual, IDs: upload(g, []int64{0})}
				if g.Rank() == 2 {
					args.Placer = odd
				}
				_, err := g.Plan(ctx, args)
				if refusal, ok := errors.AsType[*shunter.Error](err); !ok || !errors.Is(err, shunter.ErrRefused) || !slices.Equal(refusal.Ranks, []int{2}) {
					return fmt.Errorf("wanted rank 2 blamed for its placer, got: %w", err)
				}
			}
			return nil
		})
	})
}

func TestPlacersAcrossRecoveries(t *testing.T) {
	onBothDevices(t, func(t *testing.T, device string) {
		const tokens = 12
		groups := join(t, shunter.Config{Size: 4, RanksPerNode: 2, Device: device})
		idsOf := func(g *shunter.Group) []int64 { return workload.Routing{Experts: 6, TopK: 3}.IDs(g.Rank(), tokens) }
		// Every choice must arrive, but those of the experts that have no copy left.
		expect := func(groups []*shunter.Group, index int, table *shunter.Placement, orphans ...int64) {
			t.Helper()
			var missing atomic.Int64
			onAll(t, groups, func(ctx context.Context, g *shunter.Group) error {
				placers, ids := g.Placers(), idsOf(g)
				if len(placers) <= index || fmt.Sprint(placers[index].Placement()) != fmt.Sprint(table) {
					return fmt.Errorf("of its %d placers, number %d does not have the table %v", len(placers), index, table)
				}
				arrived, err := reachSeats(ctx, g, placers[index], table, ids)
				missing.Add(int64(len(slices.DeleteFunc(ids, func(id int64) bool { return slices.Contains(orphans, id) })) - arrived))
				return err
			})
			if missing.Load() != 0 {
				t.Fatalf("%d rows are missing under the table %v", missing.Load(), table)
			}
		}
		recoverWith := func(groups []*shunter.Group, ranks ...int) {
			t.Helper()
			onAll(t, groups, func(ctx context.Context, g *shunter.Group) error { return g.Recover(ctx, ranks...) })
		}
		onAll(t, groups, func(ctx context.Context, g *shunter.Group) error {
			must(g.NewPlacer(ctx, hotFirst, 4))
			// Only the rank that will hand its tables on keeps this one.
			if spare := must(g.NewPlacer(ctx, hotFirst, 0)); g.Rank() != 1 {
				return spare.Free()
			}
			return nil
		})
		rest := groups[1:]
		recoverWith(rest, 1, 2, 3)
		expect(rest, 0, hotFirst, 1)
		if spare := groups[1].Placers()[1]; len(groups[2].Placers()) != 1 || spare.Free() != nil || spare.Placement() != nil {
			t.Fatal("a placer that was freed has a table")
		}

		onAll(t, rest, func(ctx context.Context, g *shunter.Group) error {
			return must(g.Placers()[0], errOf(g.NewPlacer(ctx, hotFirst, 0))).Swap(ctx, hotLast)
		})
		expect(rest, 0, hotLast, 3, 4)
		expect(rest, 1, hotFirst, 1)

		recoverWith(groups, 0, 1, 2, 3)
		expect(groups, 0, hotLast)
		expect(groups, 1, hotFirst)

		c := shunter.Config{Rank: 3, RanksPerNode: 2, Device: device, SMs: 2, Invitation: groups[0].Invitation(), Logger: slog.New(slog.DiscardHandler)}
		joined := make(chan error, 1)
		must(0, groups[3].Close())
		go func() {
			g, err := shunter.Join(t.Context(), c)
			if err == nil {
				groups[3] = g
			}
			joined <- err
		}()
		recoverWith(groups[:3], 0, 1, 2, 3)
		must(0, <-joined)
		expect(groups, 1, hotFirst)
		onAll(t, groups, func(ctx context.Context, g *shunter.Group) error { return g.Placers()[0].Swap(ctx, hotFirst) })
		expect(groups, 0, hotFirst)
	})
}

func errOf[T any](_ T, err error) error { return err }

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
