package shunter_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"

	"github.com/shunter-ep/shunter"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// onTwoRanks runs f on both ranks of a group on the CPU, and prints what it returns.
func onTwoRanks(f func(ctx context.Context, g *shunter.Group) any) {
	ctx := context.Background()
	groups, err := shunter.JoinLocal(ctx, shunter.Config{Size: 2, Device: shunter.CPU})
	check(err)
	results := make([]any, len(groups))
	var running sync.WaitGroup
	for rank, g := range groups {
		running.Go(func() { results[rank] = f(ctx, g) })
	}
	running.Wait()
	for rank, g := range groups {
		fmt.Printf("rank %d: %v\n", rank, results[rank])
		check(g.Close())
	}
}

// Each rank has one token of one value, which chooses both experts. The experts
// return their rows unchanged, so the result is the token times its weights' sum.
func Example() {
	onTwoRanks(func(ctx context.Context, g *shunter.Group) any {
		x := []shunter.BF16{shunter.ToBF16(float32(8 * (g.Rank() + 1)))}
		ids, weights := []int64{0, 1}, []float32{0.5, 0.25}

		plan, err := g.Plan(ctx, shunter.PlanArgs{Tokens: 1, TopK: 2, Experts: 2, IDs: shunter.FromSlice(ids), Layout: shunter.ByExpert})
		check(err)
		rows, rowWeights := make([]shunter.BF16, plan.Rows()), make([]float32, plan.Rows())
		check(g.Dispatch(ctx, plan, shunter.DispatchArgs{
			In: shunter.FromSlice(x), RowBytes: 2, Weights: shunter.FromSlice(weights),
			Out: shunter.FromSlice(rows), OutWeights: shunter.FromSlice(rowWeights),
		}))

		y := make([]shunter.BF16, 1)
		check(g.Combine(ctx, plan, shunter.CombineArgs{
			In: shunter.FromSlice(rows), RowWeights: shunter.FromSlice(rowWeights), Hidden: 1, Out: shunter.FromSlice(y),
		}))
		check(plan.Free(ctx))
		return y[0].Float32()
	})
	// Output:
	// rank 0: 6
	// rank 1: 12
}

// A routing map says which ranks get each token, and a row may hold any bytes.
func ExampleGroup_Plan_mask() {
	onTwoRanks(func(ctx context.Context, g *shunter.Group) any {
		rows := []string{"ab", "cd"}[g.Rank()]
		// The first token goes to both ranks, and the second to rank 1.
		routingMap := []byte{1, 1, 0, 1}
		plan, err := g.Plan(ctx, shunter.PlanArgs{Tokens: 2, Mask: shunter.FromSlice(routingMap)})
		check(err)
		out := make([]byte, plan.Rows())
		check(g.Dispatch(ctx, plan, shunter.DispatchArgs{In: shunter.FromSlice([]byte(rows)), RowBytes: 1, Out: shunter.FromSlice(out)}))
		return string(out)
	})
	// Output:
	// rank 0: ac
	// rank 1: abcd
}

// In decode one plan serves every step, and a call can be split around other work.
func ExampleGroup_StartDispatch() {
	onTwoRanks(func(ctx context.Context, g *shunter.Group) any {
		const most = 3
		plan, err := g.Plan(ctx, shunter.PlanArgs{TopK: 1, Experts: 4, Layout: shunter.ByExpert, Cap: most, ExpertStride: most * g.Size()})
		check(err)
		x, out, counts := make([]byte, most), make([]byte, plan.Rows()), make([]int32, 2)
		var steps []string
		for _, ids := range [][]int64{{0, 0, 3}, {1}} {
			pending, err := g.StartDispatch(ctx, plan, shunter.DispatchArgs{
				Tokens: len(ids), IDs: shunter.FromSlice(ids),
				In: shunter.FromSlice(x), RowBytes: 1, Out: shunter.FromSlice(out), Counts: shunter.FromSlice(counts),
			})
			// Another micro-batch would compute here.
			check(errors.Join(err, pending.Finish(ctx)))
			steps = append(steps, fmt.Sprint(counts))
		}
		return steps
	})
	// Output:
	// rank 0: [[4 0] [0 2]]
	// rank 1: [[0 2] [0 0]]
}

// All ranks learn of one rank's bad argument.
func ExampleError() {
	onTwoRanks(func(ctx context.Context, g *shunter.Group) any {
		ids := []int64{int64(99 * g.Rank())}
		_, err := g.Plan(ctx, shunter.PlanArgs{Tokens: 1, TopK: 1, Experts: 2, IDs: shunter.FromSlice(ids)})
		if failure, ok := errors.AsType[*shunter.Error](err); ok && errors.Is(err, shunter.ErrRefused) {
			return fmt.Sprint("refused by ", failure.Ranks)
		}
		return err
	})
	// Output:
	// rank 0: refused by [1]
	// rank 1: refused by [1]
}
