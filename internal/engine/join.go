// Package engine is one rank of a group: it sets the rank up, checks each call, has package
// round turn it into steps, and gives those to the device.
//
// Calls on a GPU only queue work. Their failures come back from Sync, from Check, or from a
// later call. That later call is still made.
//
// Group is the entry point, and group.go lists its parts. A call passes through plan.go,
// dispatch.go or combine.go, and then call.go. setup.go starts a group, and recover.go and
// resume.go make a broken one work again.
package engine

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/control/launchenv"
)

// Join makes the caller one rank of a group, and returns once all ranks have.
func Join(ctx context.Context, s Settings) (*Group, error) {
	if err := s.Resolve(); err != nil {
		return nil, err
	}
	if s.Size == 0 {
		launch, ok, err := launchenv.Read(s.Getenv)
		switch {
		case s.Invitation != "":
			s.Size, err = cluster.InvitedSize(s.Invitation)
			if s.Rank == 0 && ok && launch.Size == s.Size {
				s.Rank = launch.Rank
			}
		case ok:
			s.Rank, s.Size, s.Addr = launch.Rank, launch.Size, cmp.Or(s.Addr, launch.Addr)
		default:
			s.Size = 1
		}
		if err != nil {
			return nil, err
		}
	}
	controlPlane, err := s.Cluster()
	if err != nil {
		return nil, err
	}
	member, err := cluster.Join(ctx, controlPlane)
	if err != nil {
		return nil, err
	}
	return start(ctx, member, s)
}

// JoinLocal returns all Size ranks of a group, for goroutines of this process.
func JoinLocal(ctx context.Context, s Settings) ([]*Group, error) {
	if err := s.Resolve(); err != nil {
		return nil, err
	}
	controlPlane, err := s.Cluster()
	if err != nil {
		return nil, err
	}
	members, err := cluster.Local(ctx, controlPlane)
	if err != nil {
		return nil, err
	}
	groups, failures := make([]*Group, s.Size), make([]error, s.Size)
	var joining sync.WaitGroup
	for rank, member := range members {
		joining.Go(func() { groups[rank], failures[rank] = start(ctx, member, s) })
	}
	joining.Wait()
	if err = cmp.Or(failures...); err == nil {
		return groups, nil
	}
	for _, g := range groups {
		if g != nil {
			_ = g.Close()
		}
	}
	return nil, err
}

// start sets a rank up. The group owns the member from then on, and closes it.
func start(ctx context.Context, member *cluster.Member, s Settings) (*Group, error) {
	g := newGroup(member, s)
	setUp := g.setUp
	if member.Epoch() > 0 {
		setUp = func(ctx context.Context) error { return member.SetUp(ctx, g.resume) }
	}
	if err := setUp(ctx); err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}
