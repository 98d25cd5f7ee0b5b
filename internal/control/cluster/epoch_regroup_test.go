package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/membership"
)

// regroup replaces the members of the given ranks, and returns their errors.
func regroup(ctx context.Context, members []*Member, options RecoveryOptions, ranks ...int) []error {
	return together(ranks, func(rank int) error {
		next, err := members[rank].Regroup(ctx, options)
		if err == nil {
			members[rank] = next
		}
		return err
	})
}

func wantEpoch(t *testing.T, members []*Member, epoch uint64, ranks ...int) {
	t.Helper()
	must(t, together(ranks, func(rank int) error {
		m := members[rank]
		all, err := Gather(t.Context(), m, rank+1)
		for other, value := range all {
			if here := slices.Contains(ranks, other); here == m.Lost(other) || here != (value == other+1) || m.Epoch() != epoch {
				return fmt.Errorf("rank %d gathered %v without %v in epoch %d", rank, all, m.LostRanks(), m.Epoch())
			}
		}
		return err
	})...)
}

func TestEpochs(t *testing.T) {
	for _, kind := range []string{"local", "meshed"} {
		t.Run(kind, func(t *testing.T) {
			ctx, cfgs := t.Context(), configs(t, Config{Size: 7, RanksPerNode: 4})
			members := make([]*Member, len(cfgs))
			t.Cleanup(func() { must(t, together(members, (*Member).Close)...) })
			if kind == "local" {
				var err error
				members, err = Local(ctx, cfgs[0])
				must(t, err)
			} else {
				must(t, together(cfgs, func(cfg Config) (err error) { members[cfg.Rank], err = Join(ctx, cfg); return err })...)
			}
			must(t, members[0].Close(), members[3].Close())
			must(t, regroup(ctx, members, RecoveryOptions{}, 1, 2, 4, 5, 6)...)
			wantEpoch(t, members, 1, 1, 2, 4, 5, 6)

			must(t, regroup(ctx, members, RecoveryOptions{Ranks: []int{6, 5}}, 5, 6)...)
			wantEpoch(t, members, 2, 5, 6)
			if err := regroup(ctx, members, RecoveryOptions{}, 1)[0]; !errors.Is(err, membership.ErrExcluded) {
				t.Errorf("a rank that was left out got %v", err)
			}

			// One comes back, and one is replaced although it is running.
			replaced, joined := members[2], make(chan error)
			defer replaced.Close()
			cfgs[2].Invitation = members[5].Invitation()
			go func() {
				var err error
				members[2], err = Join(ctx, cfgs[2])
				joined <- err
			}()
			must(t, append(regroup(ctx, members, RecoveryOptions{Ranks: []int{1, 2, 5, 6}}, 1, 5, 6), <-joined)...)
			wantEpoch(t, members, 3, 1, 2, 5, 6)
			_, err := replaced.Regroup(ctx, RecoveryOptions{})
			wantError(t, err, "another process has taken the place of rank 2")
			if got := members[2].Nodes(); !slices.Equal(got, []int{0, 0, 0, 0, 1, 1, 1}) {
				t.Errorf("the new process has the nodes %v", got)
			}

			for _, err := range together([]int{5, 6}, func(rank int) error {
				return regroup(ctx, members, RecoveryOptions{Ranks: []int{1, 5, 6}[rank-5:]}, rank)[0]
			}) {
				wantError(t, err, "name the same on all ranks")
			}
			brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
			defer cancel()
			if err := regroup(brief, members, RecoveryOptions{}, 5)[0]; !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("a rank that gave up got %v", err)
			}
			must(t, regroup(ctx, members, RecoveryOptions{}, 1, 2, 5, 6)...)
			wantEpoch(t, members, 4, 1, 2, 5, 6)
		})
	}
}

func TestBadInvitations(t *testing.T) {
	members, err := Local(t.Context(), Config{Size: 2})
	must(t, err)
	invitation := members[0].Invitation()
	must(t, together(members, (*Member).Close)...)
	for want, cfg := range map[string]Config{
		"not whole":                    {Size: 2, Invitation: invitation[:len(invitation)-9]},
		"of 2 ranks, not of 3":         {Size: 3, Invitation: invitation},
		"no rank of the group answers": {Size: 2, Invitation: invitation},
	} {
		_, err := Join(t.Context(), cfg)
		wantError(t, err, want)
	}
}
