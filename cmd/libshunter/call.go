package main

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// An operation returns a number that is not negative, or an error.
type operation func(ctx context.Context, g *group, a *arguments) (uint64, error)

// operations lists what a call can ask for, with the names that Python uses.
var operations = [...]struct {
	name string
	run  operation
}{
	{"CHECK", check},
	{"LAYOUT", dispatchLayout},
	{"MEASURE", measure},
	{"COUNT", count},
	{"DISPATCH", dispatch},
	{"COMBINE", combine},
	{"SUM_INSTEAD", sumInstead},
	{"RECEIVE", receive},
	{"REFUSE", refuse},
	{"SYNC", syncStream},
	{"ALLOC_SHARED", allocShared},
	{"INSTALL", install},
	{"COUNT_STEP", countStep},
	{"PLACE", place},
	{"FREE_PLACER", freePlacer},
	{"RECOVER", recoverGroup},
	{"MASK", mask},
	{"CLEAN_MASK", cleanMask},
	{"MIRROR", mirror},
	{"READ_MAP", readMap},
	{"WRITE_MAP", writeMap},
}

var spareArguments = sync.Pool{New: func() any { return new(arguments) }}

// callDirectly makes the call that a block describes on this thread, and returns its status.
func callDirectly(block mem.Ptr[int64]) int64 {
	a := spareArguments.Get().(*arguments)
	defer spareArguments.Put(a)
	a.read(block)
	g := enter(a.Group)
	if g == nil {
		return keepFailure(engine.ErrClosed)
	}
	return g.leave(operations[a.Operation].run(g.context(), g, a))
}

// enter begins a call on the group with that number, if there is one.
func enter(number int64) *group {
	g := findGroup(number)
	if g != nil {
		g.calls.RLock()
	}
	return g
}

// leave ends a call, on any goroutine, and returns its status.
func (g *group) leave(result uint64, err error) int64 {
	defer g.calls.RUnlock()
	if g.noteResult(err); err != nil {
		return keepFailure(err)
	}
	return int64(result)
}

func dispatchLayout(_ context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.DispatchLayout(&a.Layout, a.Queue)
}

func readMap(_ context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.ReadMap(&a.Reading, a.Queue)
}

func writeMap(_ context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.WriteMap(&a.Reading, a.Queue)
}

func measure(ctx context.Context, g *group, a *arguments) (uint64, error) {
	err := a.Measure(ctx, g.Group, a.Queue)
	a.writeSizes()
	return 0, err
}

func count(ctx context.Context, g *group, a *arguments) (uint64, error) {
	a.StartCount(ctx, g.Group, a.Routing, a.Queue)
	return finishCount(ctx, g, a)
}

// finishCount returns the number of counts that it has put in ExpertRows.
func finishCount(ctx context.Context, g *group, a *arguments) (uint64, error) {
	counts, err := a.FinishCount(ctx, g.Group, a.Queue)
	a.writeSizes()
	if copied := copy(mem.Slice[int32](a.ExpertRows.Addr, int(a.ExpertRows.Bytes/4)), counts); copied < len(counts) {
		return 0, fmt.Errorf("there are %d local experts, but room for the counts of %d", len(counts), copied)
	}
	return uint64(len(counts)), err
}

func dispatch(ctx context.Context, g *group, a *arguments) (uint64, error) {
	if a.Dense && g.onCPU {
		preferHugePages(a.Dispatch.Out)
	}
	return a.StoredPlan.Dispatch(ctx, g.Group, &a.Dispatch, a.Queue)
}

func combine(ctx context.Context, g *group, a *arguments) (_ uint64, err error) {
	if a.Dense && g.onCPU {
		preferHugePages(a.Combine.Out)
	}
	if a.Combine.Shared, err = g.shared.find(a.Shared.Addr); err != nil {
		return 0, g.Refuse(ctx, layout.KindCombine, err, a.Queue)
	}
	return a.StoredPlan.Combine(ctx, g.Group, &a.Combine, a.Queue)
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
	return 0, g.Refuse(ctx, a.Kind, a.reason(), a.Queue)
}

func (a *arguments) reason() error {
	return errors.New(string(mem.Slice[byte](a.Reason.Addr, int(a.Reason.Bytes))))
}

func syncStream(ctx context.Context, g *group, a *arguments) (uint64, error) {
	return 0, g.Sync(ctx, a.Queue.Stream)
}

func check(_ context.Context, g *group, _ *arguments) (uint64, error) { return 0, g.Check() }
