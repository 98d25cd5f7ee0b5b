// Package spawn starts the ranks of a command: as goroutines, as child
// processes, or as the one rank that torchrun, mpirun or srun has started.
package spawn

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/shunter-ep/shunter/internal/control/launchenv"
	"github.com/shunter-ep/shunter/internal/engine"
)

// Command is the work that a command gives its ranks. J describes that work to
// every rank, so package gob must be able to encode it.
type Command[J any] struct {
	Flags Flags
	// Tune, if set, changes the settings that the flags and variables have given.
	// It is called in every process, before any rank joins.
	Tune func(*engine.Settings)
	// Prepare settles the job, or refuses it. It is called once, before any rank
	// exists, except under a launcher, where each rank calls it after joining.
	Prepare func(*Site) (J, error)
	// Adapt, if set, changes the settings for a job whose ranks are goroutines.
	Adapt func(job J, s *engine.Settings)
	// Run is called once in each process that holds ranks, with those ranks. They
	// are closed when it returns.
	Run func(ctx context.Context, job J, groups []*engine.Group) error
	// KillsItself, if set, reports whether a job has a rank's process kill itself.
	KillsItself func(job J, rank int) bool
	// Stdout and Stderr are given to child processes.
	Stdout, Stderr io.Writer

	joined engine.Settings
}

// ErrReported is the failure of a run whose cause a rank has already printed.
var ErrReported = errors.New("a rank failed")

// Start runs the command, and returns once all the ranks that it made have
// ended. A child process is this program with the same arguments, and must
// reach Start too.
func (c *Command[J]) Start(ctx context.Context) error {
	if rank := os.Getenv(childVariable); rank != "" {
		return c.child(ctx, rank)
	}
	settings, err := c.settings()
	if err != nil {
		return err
	}
	launcher, launched, err := launchenv.Read(os.Getenv)
	if err != nil {
		return err
	}
	// A launcher with one task is a way to get a shell on a node.
	if launched && launcher.Size > 1 {
		return c.launched(ctx, settings, launcher)
	}
	site, release, err := prepareSite(&c.Flags, &settings)
	if err != nil {
		return err
	}
	defer release()
	job, err := c.Prepare(site)
	if err != nil {
		return err
	}
	if c.Flags.Processes {
		release()
		return c.spawn(ctx, childConfig[J]{Device: settings.Device, Nodes: site.Nodes, Job: job})
	}
	if c.Adapt != nil {
		c.Adapt(job, &settings)
	}
	groups, err := engine.JoinLocal(ctx, settings)
	if err != nil {
		return err
	}
	return c.run(ctx, settings, job, groups)
}

func (c *Command[J]) settings() (engine.Settings, error) {
	settings, err := c.Flags.settings(c.Stderr)
	if err == nil && c.Tune != nil {
		c.Tune(&settings)
	}
	return settings, err
}

func (c *Command[J]) run(ctx context.Context, settings engine.Settings, job J, groups []*engine.Group) error {
	c.joined = settings
	err := errors.Join(c.Run(ctx, job, groups), c.Flags.writeTraces(groups))
	return errors.Join(err, Close(groups))
}

// launched runs this process as one rank of a launcher's job.
func (c *Command[J]) launched(ctx context.Context, settings engine.Settings, launcher launchenv.Launch) error {
	if c.Flags.Processes {
		return fmt.Errorf("%s has started the processes already; leave out --processes", launcher.Name)
	}
	if c.Flags.Nodes != "" {
		sizes, err := c.Flags.nodeSizes(settings.RanksPerNode, func(nodes int) int { return max(launcher.Size/nodes, 1) })
		if err != nil {
			return err
		}
		if total(sizes) != launcher.Size {
			return fmt.Errorf("the flags ask for %d ranks on %d nodes, but %s started %d", total(sizes), len(sizes), launcher.Name, launcher.Size)
		}
		SetNodes(&settings, sizes)
	}
	g, err := engine.Join(ctx, settings)
	if err != nil {
		return err
	}
	var job J
	site, err := joined(g)
	if err == nil {
		job, err = c.Prepare(site)
	}
	if err = g.Member().Agree(ctx, err); err != nil {
		return errors.Join(err, g.Close())
	}
	return c.run(ctx, settings, job, []*engine.Group{g})
}

// Each calls f for 0 to n-1 at once, and returns the error that came first,
// since the later ones tend to follow from it.
func Each(n int, f func(i int) error) error {
	results := make(chan error, n)
	for i := range n {
		go func() { results <- f(i) }()
	}
	var first error
	for range n {
		if err := <-results; first == nil {
			first = err
		}
	}
	return first
}
