package engine

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
	"github.com/shunter-ep/shunter/internal/protocol/placement"
)

var (
	inOrder  = (&placement.Table{Experts: 4, Ranks: [][]int{{0}, {1}, {2}, {3}}}).Encode()
	reversed = (&placement.Table{Experts: 4, Ranks: [][]int{{3}, {2}, {1}, {0}}}).Encode()
)

// changingCalls are the collective calls that change something, for a group whose first
// commit has made a placer. Each has the number of its last commit, and reports whether it
// has taken effect exactly once.
var changingCalls = map[string]struct {
	commit uint64
	call   func(context.Context, *Group) error
	done   func(*Group) bool
}{
	"a swap": {2, func(ctx context.Context, g *Group) error {
		_, err := g.Install(ctx, Installation{Placer: 1, Table: reversed})
		return err
	}, func(g *Group) bool {
		progress, text := g.Progress(1)
		return progress.Applied == 1 && slices.Equal(text, reversed)
	}},
	"a new placer": {2, func(ctx context.Context, g *Group) error {
		_, err := g.Install(ctx, Installation{Table: reversed})
		return err
	}, func(g *Group) bool { return slices.Equal(g.Placers(), []Placer{1, 2}) }},
	"a step": {2, func(ctx context.Context, g *Group) error {
		if progress, _ := g.Progress(1); progress.Completed {
			return nil // That is for the caller to see.
		}
		return g.Step(ctx, 1)
	}, func(g *Group) bool {
		progress, _ := g.Progress(1)
		return progress.Steps == 1 && progress.Applied == 1
	}},
	"a shared buffer": {3, func(ctx context.Context, g *Group) error {
		_, err := g.AllocShared(ctx, 64)
		return err
	}, func(g *Group) bool { return len(g.shared.descriptors()) == 1 && len(g.shared.inherited) == 0 }},
}

// onRanks returns the error of f on each rank.
func onRanks(groups []*Group, f func(*Group) error) []error {
	errs := make([]error, len(groups))
	var running sync.WaitGroup
	for i, g := range groups {
		running.Go(func() { errs[i] = f(g) })
	}
	running.Wait()
	return errs
}

func withAPlacer(t *testing.T) []*Group {
	groups, err := JoinLocal(t.Context(), Settings{
		Size: 4, Device: device.CPU, Heap: 1, RaiseHeap: true, Timeout: time.Minute, Trace: config.Off,
		Log: slog.New(slog.DiscardHandler), Getenv: func(string) string { return "" },
	})
	succeed(t, err)
	t.Cleanup(func() { succeed(t, errors.Join(onRanks(groups, (*Group).Close)...)) })
	succeed(t, errors.Join(onRanks(groups, func(g *Group) error {
		_, err := g.Install(t.Context(), Installation{Table: inOrder})
		return err
	})...))
	return groups
}

func recoverAll(t *testing.T, groups []*Group) {
	t.Helper()
	succeed(t, errors.Join(onRanks(groups, func(g *Group) error { return g.Recover(t.Context(), cluster.RecoveryOptions{}) })...))
}

// endsWhenPrepared is the context of a rank that gives up a commit which all have prepared.
type endsWhenPrepared struct {
	context.Context
	member *cluster.Member
	commit uint64
}

func (c endsWhenPrepared) Err() error {
	for {
		ranks, more := c.member.Participants(c.commit)
		if ranks[c.member.Rank()].Offer == nil {
			return nil
		}
		if !slices.ContainsFunc(ranks, func(p membership.Participant) bool { return p.Offer == nil }) {
			return context.Canceled
		}
		<-more
	}
}

func TestARecoveryFinishesACallThatReturnedOnOtherRanks(t *testing.T) {
	for name, c := range changingCalls {
		t.Run(name, func(t *testing.T) {
			groups := withAPlacer(t)
			errs := onRanks(groups, func(g *Group) error {
				if g.rank == 0 {
					return c.call(endsWhenPrepared{t.Context(), g.member, c.commit}, g)
				}
				return c.call(t.Context(), g)
			})
			t.Log(errs)
			recoverAll(t, groups)
			// Only the ranks on which it has failed repeat it, so it must wait for no other.
			for rank, g := range groups {
				if errs[rank] != nil {
					succeed(t, c.call(t.Context(), g))
				}
				if !c.done(g) {
					t.Errorf("rank %d lacks the change, after the errors %v", rank, errs)
				}
			}
		})
	}
}

func TestCallsThatAreNotRoundsFailAsRoundsDo(t *testing.T) {
	for name, c := range changingCalls {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			groups := withAPlacer(t)
			succeed(t, groups[2].Close())
			groups = slices.Delete(slices.Clone(groups), 2, 3)
			for _, err := range onRanks(groups, func(g *Group) error { return c.call(t.Context(), g) }) {
				if e, ok := errors.AsType[*Error](err); !ok || !errors.Is(err, ErrBroken) || e.Cause != diagnosis.CauseClosed || !slices.Equal(e.Ranks, []int{2}) {
					t.Errorf("rank 2 has closed the group, and another got %v", err)
				}
			}
			recoverAll(t, groups)
			if slices.ContainsFunc(groups, c.done) {
				t.Error("a call that rank 2 never made has taken effect")
			}
			succeed(t, errors.Join(onRanks(groups, func(g *Group) error { return c.call(t.Context(), g) })...))
			if slices.ContainsFunc(groups, func(g *Group) bool { return !c.done(g) }) {
				t.Error("repeating the call has not taken effect")
			}
		})
	}
}

func TestRanksInDifferentCallsAreRefused(t *testing.T) {
	groups := withAPlacer(t)
	for _, err := range onRanks(groups, func(g *Group) error {
		if g.rank == 1 {
			return changingCalls["a shared buffer"].call(t.Context(), g)
		}
		return changingCalls["a swap"].call(t.Context(), g)
	}) {
		if e, ok := errors.AsType[*Error](err); !ok || !errors.Is(err, ErrRefused) || e.Cause != diagnosis.CauseMismatch || !slices.Equal(e.Ranks, []int{1}) {
			t.Errorf("rank 1 is in another call, and a rank got %v", err)
		}
	}
	succeed(t, errors.Join(onRanks(groups, func(g *Group) error { return changingCalls["a shared buffer"].call(t.Context(), g) })...))
}

func TestABufferThatOneRankHasFreedIsFreedForAll(t *testing.T) {
	groups, buffers := withAPlacer(t), make([]*Shared, 4)
	succeed(t, errors.Join(onRanks(groups, func(g *Group) (err error) {
		buffers[g.rank], err = g.AllocShared(t.Context(), 64)
		return err
	})...))
	succeed(t, groups[3].Close())
	_ = groups[1].FreeShared(t.Context(), buffers[1]) // It releases the buffer whatever it returns.
	recoverAll(t, groups[:3])
	for _, g := range groups[:3] {
		if len(g.shared.descriptors())+len(g.shared.inherited) > 0 {
			t.Errorf("rank %d still has the buffer", g.rank)
		}
		succeed(t, g.FreeShared(t.Context(), buffers[g.rank]))
	}
}
