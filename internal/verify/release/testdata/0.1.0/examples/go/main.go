// This example runs a toy mixture-of-experts layer on four ranks, which are
// goroutines, and checks the result. It takes a GPU if there is one:
//
//	go run ./examples/go
//
// Expert e multiplies a token by e+1. To stay short, the experts run on the host on
// either device; a real layer would give Buffer.Pointer to its own kernels.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math"
	"math/rand/v2"
	"os"
	"sync"

	"github.com/shunter-ep/shunter"
)

const (
	ranks   = 4
	tokens  = 64 // on each rank
	hidden  = 512
	experts = 16
	topK    = 2
)

func main() {
	if err := run(context.Background(), os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, out io.Writer) error {
	// With a process per rank, each would call shunter.Join instead.
	groups, err := shunter.JoinLocal(ctx, shunter.Config{Size: ranks, Heap: 64 << 20})
	if err != nil {
		return err
	}
	failures := make([]error, ranks)
	var running sync.WaitGroup
	for rank, g := range groups {
		running.Go(func() {
			if failures[rank] = runRank(ctx, g); failures[rank] != nil {
				// This ends the calls in which the others wait for it.
				_ = g.Close()
			}
		})
	}
	running.Wait()
	for _, g := range groups {
		failures = append(failures, g.Close())
	}
	if err := errors.Join(failures...); err != nil {
		return err
	}
	_, err = fmt.Fprintf(out, "%d ranks on %s: all %d tokens are right\n", ranks, groups[0].Device().Kind, ranks*tokens)
	return err
}

func runRank(ctx context.Context, g *shunter.Group) error {
	// The tokens and the router's choices are random.
	random := rand.New(rand.NewPCG(1, uint64(g.Rank())))
	x := make([]shunter.BF16, tokens*hidden)
	for i := range x {
		x[i] = shunter.ToBF16(float32(random.NormFloat64()))
	}
	var ids []int64
	var weights []float32
	for range tokens {
		for _, expert := range random.Perm(experts)[:topK] {
			ids, weights = append(ids, int64(expert)), append(weights, random.Float32())
		}
	}

	y, err := layer(ctx, g, x, ids, weights)
	if err != nil {
		return err
	}

	for i, got := range y {
		token, gain := i/hidden, float32(0)
		for choice := token * topK; choice < (token+1)*topK; choice++ {
			gain += weights[choice] * float32(ids[choice]+1)
		}
		// Three roundings to BF16 lie between x and y, of up to 2^-8 each.
		want := float64(gain * x[i].Float32())
		if !(math.Abs(float64(got.Float32())-want) <= math.Abs(want)/64) {
			return fmt.Errorf("rank %d, token %d: wanted %g, got %g", g.Rank(), token, want, got.Float32())
		}
	}
	return nil
}

// layer returns, for each token, the weighted sum of its experts' outputs. Closing
// the group frees its memory; a longer program would reuse the buffers or Free them.
func layer(ctx context.Context, g *shunter.Group, x []shunter.BF16, ids []int64, weights []float32) ([]shunter.BF16, error) {
	in, err1 := upload(g, x, 2)
	idsIn, err2 := upload(g, ids, 8)
	weightsIn, err3 := upload(g, weights, 4)
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, err
	}

	// The plan tells this rank how many rows it will receive.
	plan, err := g.Plan(ctx, shunter.PlanArgs{Tokens: tokens, TopK: topK, Experts: experts, IDs: idsIn, Layout: shunter.ByExpert})
	if err != nil {
		return nil, err
	}
	rows, err1 := g.Alloc(2 * plan.Rows() * hidden)
	rowWeights, err2 := g.Alloc(4 * plan.Rows())
	out, err3 := g.Alloc(2 * tokens * hidden)
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, err
	}

	err = g.Dispatch(ctx, plan, shunter.DispatchArgs{In: in, RowBytes: 2 * hidden, Weights: weightsIn, Out: rows, OutWeights: rowWeights})
	if err != nil {
		return nil, err
	}
	if err := runExperts(rows, g.Rank()*experts/ranks, plan.ExpertCounts()); err != nil {
		return nil, err
	}
	if err := g.Combine(ctx, plan, shunter.CombineArgs{In: rows, RowWeights: rowWeights, Hidden: hidden, Out: out}); err != nil {
		return nil, err
	}
	y := make([]shunter.BF16, tokens*hidden)
	return y, shunter.Read(y, out)
}

// runExperts replaces each expert's rows, which lie together, with its outputs.
func runExperts(rows shunter.Buffer, firstExpert int, counts []int) error {
	values := make([]shunter.BF16, rows.Len()/2)
	if err := shunter.Read(values, rows); err != nil {
		return err
	}
	rest := values
	for local, count := range counts {
		for i, value := range rest[:count*hidden] {
			rest[i] = shunter.ToBF16(float32(firstExpert+local+1) * value.Float32())
		}
		rest = rest[count*hidden:]
	}
	return shunter.Write(rows, values)
}

// upload copies values of that many bytes each to the group's device.
func upload[T shunter.Number](g *shunter.Group, values []T, bytes int) (shunter.Buffer, error) {
	b, err := g.Alloc(len(values) * bytes)
	if err != nil {
		return b, err
	}
	return b, shunter.Write(b, values)
}
