package main

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// arguments holds whatever any operation takes. What a form leaves out is zero.
type arguments struct {
	Group int64
	Queue device.Queue

	// These describe a plan. Size is what its count found.
	Shape                plan.Shape
	Size                 layout.Summary
	SendTable, RecvTable mem.Span

	DispatchLayout engine.DispatchLayout
	Routing        engine.Routing
	Dispatch       engine.Dispatch
	Combine        engine.Combine
	// Dense says that the call will write all of an output that may be new.
	Dense bool
	// Shared is the shared buffer to make, or the one that holds a combine's rows.
	Shared mem.Span

	// Serial names the call to receive.
	Serial uint64
	// Kind and Reason, which is text in host memory, describe a refusal.
	Kind   layout.Kind
	Reason mem.Span
	// Sizes is host memory for the words that writeSizes lists.
	Sizes mem.Span

	Install    installation
	Placing    engine.Placing
	Membership membership

	plan engine.Plan
}

// An operation returns a number that is not negative, or an error.
type operation func(ctx context.Context, g *group, a *arguments) (uint64, error)

var operations = map[string]operation{
	"survey":   survey,
	"measure":  measure,
	"count":    count,
	"dispatch": dispatch,
	"combine":  combine,
	"sum":      sumInstead,
	"receive":  receive,
	"refuse":   refuse,
	"sync":     syncStream,
	"check":    check,
	"share":    share,
	"install":  install,
	"place":    place,
	"unplace":  freePlacer,
	"recover":  recoverGroup,
	"mask":     mask,
	"unmask":   cleanMask,
	"mirror":   mirror,
}

var spareArguments = sync.Pool{New: func() any { return new(arguments) }}

// callHere makes the call that a block describes, and returns its status.
func callHere(block mem.Ptr[int64]) int64 {
	a := spareArguments.Get().(*arguments)
	status := a.carryOut(a.read(block))
	spareArguments.Put(a)
	return status
}

func (a *arguments) carryOut(op operation) int64 {
	g := findGroup(a.Group)
	if g == nil {
		return keepFailure(engine.ErrClosed)
	}
	g.calls.RLock()
	defer g.calls.RUnlock()
	result, err := op(g.waits.Load().ctx, g, a)
	if g.noteResult(err); err != nil {
		return keepFailure(err)
	}
	return int64(result)
}

func survey(_ context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.DispatchLayout(&a.DispatchLayout, a.Queue)
}

// measure gives the sizes of a plan that has yet to be routed. If the shape is
// unusable, it refuses the dispatch for which the plan was wanted.
func measure(ctx context.Context, g *group, a *arguments) (_ uint64, err error) {
	if a.plan, err = g.NewPlan(a.Shape); err != nil {
		return 0, g.Refuse(ctx, layout.KindDispatch, err, a.Queue)
	}
	return 0, a.writeSizes()
}

func count(ctx context.Context, g *group, a *arguments) (_ uint64, err error) {
	if a.plan, err = g.NewPlan(a.Shape); err != nil {
		return 0, g.Refuse(ctx, layout.KindCount, err, a.Queue)
	}
	a.plan.SendTable = a.SendTable
	if err = g.Count(ctx, &a.plan, a.Routing, a.Queue); err == nil {
		return 0, a.writeSizes()
	}
	if _, counted := a.plan.Size(); counted {
		// The error is an earlier call's, so other ranks go on to the dispatch.
		_ = g.Refuse(ctx, layout.KindDispatch, errors.New("an earlier call had failed"), a.Queue)
	}
	return 0, err
}

// writeSizes gives the caller the bytes of a plan's two tables, its size, the
// number of counts that follow, and those: the rows of each local expert.
func (a *arguments) writeSizes() error {
	p := &a.plan
	size, _ := p.Size()
	counts := p.ExpertCounts()
	head := [...]int64{p.SendTableBytes(), p.RecvTableBytes(), size.Rows, int64(size.Arrivals), int64(size.Relayed), size.MostTokens, int64(len(counts))}
	words := mem.Slice[int64](a.Sizes.Addr, int(a.Sizes.Bytes/8))
	if len(words) < len(head)+len(counts) {
		return fmt.Errorf("a plan's sizes take %d words, but there is room for %d", len(head)+len(counts), len(words))
	}
	words = words[copy(words, head[:]):]
	for i, rows := range counts {
		words[i] = int64(rows)
	}
	return nil
}

// restore sets a.plan, or else refuses the call.
func (a *arguments) restore(ctx context.Context, g *group, kind layout.Kind, out mem.Span) (err error) {
	if a.plan, err = g.RestorePlan(a.Shape, a.Size); err != nil {
		return g.Refuse(ctx, kind, err, a.Queue)
	}
	a.plan.SendTable, a.plan.RecvTable = a.SendTable, a.RecvTable
	if a.Dense && g.onCPU {
		preferHugePages(out)
	}
	return nil
}

func dispatch(ctx context.Context, g *group, a *arguments) (uint64, error) {
	if err := a.restore(ctx, g, layout.KindDispatch, a.Dispatch.Out); err != nil {
		return 0, err
	}
	sent, err := g.Dispatch(ctx, &a.plan, &a.Dispatch, a.Queue)
	return a.conclude(ctx, g, sent, err)
}

func combine(ctx context.Context, g *group, a *arguments) (uint64, error) {
	if err := a.restore(ctx, g, layout.KindCombine, a.Combine.Out); err != nil {
		return 0, err
	}
	var err error
	if a.Combine.Shared, err = g.shared.find(a.Shared.Addr); err != nil {
		return 0, g.Refuse(ctx, layout.KindCombine, err, a.Queue)
	}
	sent, err := g.Combine(ctx, &a.plan, &a.Combine, a.Queue)
	return a.conclude(ctx, g, sent, err)
}

// conclude leaves no receive half behind a call that returns an error, since its
// caller is about to free the outputs.
func (a *arguments) conclude(ctx context.Context, g *group, sent engine.Sent, err error) (uint64, error) {
	if err != nil && sent.Serial != 0 {
		_ = g.Receive(ctx, sent.Serial, a.Queue.Stream)
	}
	return sent.Serial, err
}

// sumInstead returns 1 if the combine will sum its addends itself.
func sumInstead(_ context.Context, g *group, a *arguments) (uint64, error) {
	if summing, err := g.SumInstead(a.Serial, a.Combine.Out, a.Combine.Biases); !summing {
		return 0, err
	}
	return 1, nil
}

func receive(ctx context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.Receive(ctx, a.Serial, a.Queue.Stream)
}

func refuse(ctx context.Context, g *group, a *arguments) (uint64, error) {
	reason := string(mem.Slice[byte](a.Reason.Addr, int(a.Reason.Bytes)))
	return 0, g.Refuse(ctx, a.Kind, errors.New(reason), a.Queue)
}

func syncStream(ctx context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.Sync(ctx, a.Queue.Stream)
}

func check(_ context.Context, g *group, _ *arguments) (uint64, error) { return 0, g.Check() }
