package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// output says where and how rank 0 prints.
type output struct {
	stdout, stderr io.Writer
	json           bool
}

// run is the benchmark in one process.
type run struct {
	launcher *spawn.Command[*job]
	out      output
	tamper   func(*rank, *table)
	progress cli.Meter
}

func (u *run) start(ctx context.Context, j *job, groups []*engine.Group) error {
	// These ranks time nothing. They are how the processes agree between measurements.
	all := u.newLocalRanks(j, groups)
	u.progress.Begin("setting up")
	leads, stop := groups[0].Rank() == 0, func() {}
	if leads {
		stop = u.progress.Show(u.out.stderr)
	}
	result, err := u.results(ctx, all, groups)
	if stop(); err != nil {
		return err
	}
	if leads {
		err = result.print(u.out)
	}
	// A launcher may end all ranks as soon as one fails, so rank 0 prints first.
	if err = all.agree(ctx, err); err == nil && !result.Verified {
		err = errors.New("wrong result: " + result.Wrong)
	}
	return err
}

func (u *run) results(ctx context.Context, all *localRanks, groups []*engine.Group) (*report, error) {
	if err := all.sameFlags(ctx); err != nil {
		return nil, err
	}
	var unplaced *report
	if all.Table != nil {
		var err error
		if unplaced, err = u.measure(ctx, all.unplaced(), groups, (*localRanks).measure); err != nil {
			return nil, err
		}
	}
	result, err := u.measure(ctx, all.job, groups, (*localRanks).measure)
	if err != nil {
		return nil, err
	}
	if unplaced != nil {
		result.DefaultPlacement = &baseline{unplaced.Dispatch, unplaced.Combine, unplaced.RankImbalance}
		result.Wrong = cmp.Or(result.Wrong, unplaced.Wrong)
	}
	if all.Sweep && result.Wrong == "" {
		err = u.sweep(ctx, all, groups, result)
	}
	result.Verified = result.Wrong == ""
	return result, err
}

func (c *localRanks) sameFlags(ctx context.Context) error {
	jobs, err := gather(ctx, c, func(*rank) string {
		return fmt.Sprintf("%s, --iters %d%s", c.describe(), c.Iters, either(c.Sweep, ", --sweep", ""))
	})
	if odd := slices.IndexFunc(jobs, func(job string) bool { return job != jobs[0] }); err == nil && odd >= 0 {
		return fmt.Errorf("give all ranks the same flags: rank 0 has %s, but rank %d has %s", jobs[0], odd, jobs[odd])
	}
	return err
}

// measure takes the figures of a job, and releases all that it allocated. If
// that fails, it closes the groups.
func (u *run) measure(ctx context.Context, j *job, groups []*engine.Group, take func(*localRanks, context.Context) (*report, error)) (*report, error) {
	c := u.newLocalRanks(j, groups)
	result, err := take(c, ctx)
	if err == nil {
		err = c.everywhere(ctx, (*rank).release)
	}
	if err != nil {
		// Closing ends the waits on the GPU, for which the releases would wait.
		_ = spawn.Close(groups)
		return nil, errors.Join(err, c.gpus.close(), shm.Free(c.copier.buffer))
	}
	return result, c.agree(ctx, errors.Join(c.gpus.close(), shm.Free(c.copier.buffer)))
}
