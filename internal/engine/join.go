// Package engine is one rank of a group: it sets the rank up, checks each call,
// has package round turn it into steps, and gives those to the device.
//
// Calls on a GPU only queue work. Their failures come back from Sync, from
// Check, or from a later call, which is then made all the same.
package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/control/launchenv"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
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
	config, err := s.cluster()
	if err != nil {
		return nil, err
	}
	member, err := cluster.Join(ctx, config)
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
	config, err := s.cluster()
	if err != nil {
		return nil, err
	}
	members, err := cluster.Local(ctx, config)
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

func (s *Settings) cluster() (cluster.Config, error) {
	if s.Size < 1 || s.Size > layout.MaxRanks {
		return cluster.Config{}, fmt.Errorf("the number of ranks is %d, but must be from 1 to %d", s.Size, layout.MaxRanks)
	}
	return cluster.Config{
		Rank: s.Rank, Size: s.Size, Addr: s.Addr, Secret: s.Secret, AllGather: s.AllGather, Invitation: s.Invitation,
		Timeout: max(s.Timeout, s.SetUpTimeout), RanksPerNode: s.RanksPerNode, NodeSizes: s.NodeSizes,
		Settings: s.shared(), Getenv: s.Getenv,
	}, nil
}

// start sets a rank up. It takes the member over.
func start(ctx context.Context, member *cluster.Member, s Settings) (*Group, error) {
	g := &Group{rank: member.Rank(), size: member.Size(), member: member, settings: s}
	g.life, g.end = context.WithCancel(context.Background())
	setUp := g.setUp
	if member.Epoch() > 0 {
		setUp = func(ctx context.Context) error { return member.SetUp(ctx, g.resume) }
	}
	if err := setUp(ctx); err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}
