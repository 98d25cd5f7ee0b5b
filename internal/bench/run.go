package bench

import (
	"context"
	"errors"
	"io"

	"github.com/shunter-ep/shunter/internal/bench/progress"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/shm"
)

// output says where and how rank 0 prints.
type output struct {
	stdout, stderr io.Writer
	json           bool
}

// run is the benchmark in one process.
func run(ctx context.Context, j *job, groups []*engine.Group, out output, tamper func(*rank, *table)) error {
	c := newCrew(j, groups)
	c.tamper, c.progress = tamper, &progress.Meter{}
	c.progress.Begin("setting up")
	leads, stop := groups[0].Rank() == 0, func() {}
	if leads {
		stop = c.progress.Show(out.stderr, progress.LineInterval)
	}
	result, err := c.measure(ctx)
	stop()
	if err != nil {
		// Closing ends the waits on the GPU, for which the releases would wait.
		_ = c.each(ctx, func(_ context.Context, r *rank) error { return r.Close() })
	}
	if err = errors.Join(err, c.gpus.close(), shm.Free(c.copier.buffer)); err != nil {
		return err
	}
	if leads {
		err = result.print(out)
	}
	// A launcher may end all ranks as soon as one fails, so rank 0 prints first.
	if err = c.agree(ctx, err); err == nil && !result.Verified {
		err = errors.New("wrong result: " + result.Wrong)
	}
	return err
}
