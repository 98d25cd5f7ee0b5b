package cluster

import (
	"context"
	"os"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// joinLater starts a rank, and returns a function that waits for its error.
func joinLater(ctx context.Context, t *testing.T, cfg Config) func() error {
	done := make(chan error, 1)
	go func() {
		m, err := Join(ctx, cfg)
		closeLater(t, []*Member{m})
		done <- err
	}()
	return func() error { return <-done }
}

func TestARankOfAnotherJobIsTurnedAwayAndTheJobGoesOn(t *testing.T) {
	t.Parallel()
	cfgs := configs(t, Config{Size: 2})
	// The stranger has the number of a real rank, and would otherwise take its place.
	stranger := cfgs[1]
	const torchrun = "WORLD_SIZE=2 TORCHELASTIC_RUN_ID="
	cfgs[0].Getenv, cfgs[1].Getenv, stranger.Getenv = environment(torchrun+"ours"), environment(torchrun+"ours"), environment(torchrun+"theirs")
	first := joinLater(t.Context(), t, cfgs[0])
	_, err := Join(t.Context(), stranger)
	wantError(t, err, "may not join", `another job: TORCHELASTIC_RUN_ID is "ours" there and "theirs" here`, "SHUNTER_ADDR")
	mustJoin(t, cfgs[1:])
	must(t, first())
}

func TestRankZeroNamesTheStrangerWhenARankIsMissing(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	cfgs := configs(t, Config{Size: 2})
	cfgs[1].Getenv = environment("SLURM_JOB_ID=7")
	ctx, cancel := context.WithCancel(t.Context())
	first := joinLater(ctx, t, cfgs[0])
	_, err := Join(t.Context(), cfgs[1])
	wantError(t, err, "another job")
	cancel()
	wantError(t, first(), "rank 1 did not arrive", `SLURM_JOB_ID is "7" there and "" here`)
}

func TestASecretJoinsRanksOfDifferentJobs(t *testing.T) {
	cfgs := configs(t, Config{Size: 2, Secret: "one group"})
	cfgs[0].Getenv, cfgs[1].Getenv = environment("SLURM_JOB_ID=7"), environment("SLURM_JOB_ID=8")
	mustJoin(t, cfgs)
}

func TestAnotherUserIsTurnedAwayInBothDirections(t *testing.T) {
	testenv.From(t, testenv.Full)
	testenv.Need(t, os.Geteuid() == 0, "running a rank as another user takes root")
	const nobody = 65534
	for name, users := range map[string][2]int{"a client": {0, nobody}, "a rank 0": {nobody, 0}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			addr, owner, other := freeAddr(t), users[0], users[1]
			first := startChild(t, childSpec{Size: 2, Addr: addr, UID: owner}, nil)
			if r := startChild(t, childSpec{Rank: 1, Size: 2, Addr: addr, UID: other}, nil).report(t); !strings.Contains(r.Error, "another user") {
				t.Fatalf("the stranger reports %+v", r)
			}
			for rank, c := range []*child{first, startChild(t, childSpec{Rank: 1, Size: 2, Addr: addr, UID: owner}, nil)} {
				if r := c.report(t); r.Error != "" {
					t.Errorf("rank %d reports %+v", rank, r)
				}
			}
		})
	}
}
