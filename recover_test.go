package shunter_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"testing"

	"github.com/shunter-ep/shunter"
)

func runLayer(ctx context.Context, g *shunter.Group, v variant) error {
	l, err := newLayer(ctx, g, v, 1, nil)
	if err == nil {
		err = l.run(ctx)
	}
	if err != nil {
		return err
	}
	return l.check()
}

func TestAGroupLosesARankAndGetsAnother(t *testing.T) {
	onBothDevices(t, func(t *testing.T, device string) {
		v := variant{plan: shunter.PlanArgs{Cap: 8}, shared: true, split: true}
		groups := join(t, shunter.Config{Size: 3, Device: device})
		layers := make([]*layer, len(groups))
		onAll(t, groups, func(ctx context.Context, g *shunter.Group) (err error) {
			layers[g.Rank()], err = newLayer(ctx, g, v, 1, nil)
			return err
		})
		if err := groups[2].Close(); err != nil {
			t.Fatal(err)
		}
		onAll(t, groups[:2], func(ctx context.Context, g *shunter.Group) error {
			l := layers[g.Rank()]
			pending, _ := g.StartDispatch(ctx, l.p, l.dispatch)
			if err := g.Recover(ctx); err != nil {
				return err
			}
			if err := pending.Finish(ctx); !errors.Is(err, shunter.ErrBroken) {
				return fmt.Errorf("a call that the recovery has ended gave: %w", err)
			}
			// Rank 2 has the experts from 4 on.
			if lacking := g.Lacking([]int64{0, 3, -1, 4, 6, 5, 1, 99}, 2, experts); !slices.Equal(lacking, []int{1, 2}) || !slices.Equal(g.Lost(), []int{2}) {
				return fmt.Errorf("the ranks %v are lost, and the tokens %v lack an expert", g.Lost(), lacking)
			}
			return runLayer(ctx, g, variant{})
		})

		c := shunter.Config{Rank: 2, Device: device, SMs: 2, Invitation: groups[1].Invitation(), Logger: slog.New(slog.DiscardHandler)}
		joined := make(chan error)
		go func() {
			var err error
			groups[2], err = shunter.Join(t.Context(), c)
			joined <- err
		}()
		onAll(t, groups[:2], func(ctx context.Context, g *shunter.Group) error { return g.Recover(ctx, 0, 1, 2) })
		if err := <-joined; err != nil {
			t.Fatal(err)
		}
		// The new rank gets its part of the shared buffers that the others have kept.
		onAll(t, groups, func(ctx context.Context, g *shunter.Group) error {
			l, p := layers[g.Rank()], must(g.Plan(ctx, shunter.PlanArgs{Cap: 8, TopK: topK, Experts: experts}))
			if g.Rank() == 2 {
				l = must(newLayer(ctx, g, v, 1, p))
			}
			l.split = false
			return errors.Join(l.run(ctx), l.check())
		})
	})
}

func TestARankThatIsLeftOutLearnsSo(t *testing.T) {
	groups := join(t, shunter.Config{Size: 3, Device: shunter.CPU})
	if err := groups[0].Recover(t.Context(), 0, 3); err == nil || errors.Is(err, shunter.ErrBroken) {
		t.Errorf("naming a rank that does not exist gave %v", err)
	}
	onAll(t, groups[1:], func(ctx context.Context, g *shunter.Group) error { return g.Recover(ctx, 1, 2) })
	err := groups[0].Recover(t.Context())
	if e, ok := errors.AsType[*shunter.Error](err); !ok || e.Cause != shunter.CauseExcluded || !errors.Is(err, shunter.ErrBroken) {
		t.Fatalf("got %v", err)
	}
	if later := runLayer(t.Context(), groups[0], variant{}); !errors.Is(later, shunter.ErrBroken) {
		t.Errorf("its next call gave %v", later)
	}
	onAll(t, groups, func(ctx context.Context, g *shunter.Group) error {
		return errors.Join(g.Recover(ctx, 0, 1, 2), runLayer(ctx, g, variant{}))
	})
}

func TestCloseEndsARecovery(t *testing.T) {
	groups := join(t, shunter.Config{Size: 3, Device: shunter.CPU})
	ended := make(chan error)
	go func() { ended <- groups[1].Recover(t.Context()) }()
	// The others find it gone once it is waiting for them.
	if err := runLayer(t.Context(), groups[0], variant{}); !errors.Is(err, shunter.ErrBroken) {
		t.Errorf("got %v", err)
	}
	if err := errors.Join(groups[1].Close(), <-ended); !errors.Is(err, shunter.ErrClosed) {
		t.Errorf("got %v", err)
	}
}
