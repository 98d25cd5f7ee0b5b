package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/placementfile"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/placement"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// tableRequest gives a placement table in one of three ways, and may save it.
type tableRequest struct {
	Plan *placement.Request
	Text *string
	// From and To are paths, whose bytes need not be UTF-8.
	From []byte
	To   *[]byte
}

// answer returns the text of the table, which it has checked.
func (r *tableRequest) answer() (_ response, err error) {
	var t *placement.Table
	switch {
	case r.Plan != nil:
		t, err = placement.Plan(*r.Plan)
	case r.Text != nil:
		if t, err = placement.Decode([]byte(*r.Text)); err != nil {
			err = errors.New("placement table: " + err.Error())
		}
	default:
		t, err = placementfile.Read(string(r.From))
	}
	if err == nil && r.To != nil {
		err = placementfile.Write(string(*r.To), t)
	}
	if err != nil {
		return response{}, err
	}
	return response{Table: string(t.Encode())}, nil
}

// expertBounds says which rank owns which experts when there is no table. It returns the
// first expert of each rank, and then the number of experts.
func expertBounds(experts, ranks int) ([]int, error) {
	if ranks < 1 || ranks > layout.MaxRanks {
		return nil, fmt.Errorf("the number of ranks is %d, but must be from 1 to %d", ranks, layout.MaxRanks)
	}
	bounds := make([]int, ranks+1)
	for rank := range bounds {
		bounds[rank] = layout.FirstOf(rank, ranks, experts)
	}
	return bounds, nil
}

// installation is an engine.Installation whose table is text in host memory.
type installation struct {
	Placer       engine.Placer
	Table        mem.Span
	SeatsPerRank int
}

func install(ctx context.Context, g *group, a *arguments) (uint64, error) {
	in := engine.Installation{
		Placer: a.Install.Placer, SeatsPerRank: a.Install.SeatsPerRank,
		Table: mem.Slice[byte](a.Install.Table.Addr, int(a.Install.Table.Bytes)),
	}
	if a.Reason.Bytes > 0 {
		in.Reason = a.reason()
	}
	placer, err := g.Install(ctx, in)
	return uint64(placer), err
}

// countStep counts a step of training.
func countStep(ctx context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.Step(ctx, a.Install.Placer)
}

func place(_ context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.Place(&a.Placing, a.Queue)
}

func freePlacer(_ context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.FreePlacer(a.Placing.Placer)
}
