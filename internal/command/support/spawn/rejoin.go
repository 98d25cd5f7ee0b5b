package spawn

import (
	"cmp"
	"context"
	"errors"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
)

// Settings returns what the ranks of this process have joined with. Only Run may call it.
func (c *Command[J]) Settings() engine.Settings { return c.joined }

// Rejoin is collective, and only Run may call it. It calls f with new groups of the same ranks,
// which have joined with those variables set, and closes them. A variable must not
// be one whose setting a flag or the environment has given.
//
// Processes meet through their first groups. Those of goroutines are not needed,
// and may have been closed.
func (c *Command[J]) Rejoin(ctx context.Context, first []*engine.Group, variables map[string]string, f func([]*engine.Group) error) (err error) {
	s := c.joined
	s.Getenv = func(name string) string { return cmp.Or(variables[name], c.joined.Getenv(name)) }
	for _, chosen := range []*string{&s.Kernels, &s.Transport} {
		if *chosen == config.Auto {
			*chosen = ""
		}
	}
	groups := make([]*engine.Group, 1)
	if g := first[0]; len(first) == g.Size() {
		groups, err = engine.JoinLocal(ctx, s)
	} else {
		s.Rank, s.Size, s.AllGather = g.Rank(), g.Size(), g.Member().AllGather
		groups[0], err = engine.Join(ctx, s)
	}
	if err != nil {
		return err
	}
	return errors.Join(f(groups), Close(groups))
}

// Close closes groups, all at once.
func Close(groups []*engine.Group) error {
	return Each(len(groups), func(i int) error { return groups[i].Close() })
}
