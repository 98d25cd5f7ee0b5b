package cluster

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/membership"
)

// Local returns all the members of a group whose ranks are goroutines of this
// process. It opens no socket and starts no goroutine. Of cfg it uses Size,
// Timeout, RanksPerNode, NodeSizes and Settings. Each member must be closed.
func Local(ctx context.Context, cfg Config) ([]*Member, error) {
	if err := errors.Join(ctx.Err(), cfg.complete()); err != nil {
		return nil, fmt.Errorf("make a group: %w", err)
	}
	key := groupKey{Nonce: rand.Text()}
	v := membership.View{Addresses: make([]string, cfg.Size), Hosts: slices.Repeat(membership.Hosts{hostName()}, cfg.Size)}
	nodes := assignNodes(cfg, make([]int, cfg.Size), make([]string, cfg.Size))
	members := newSiblings(cfg, v)
	for rank, m := range members {
		m.secret = key.secret("")
		m.nodes.Store(&nodes)
		m.door = newDoor(m.cfg, key)
		_ = m.door.listen(netip.Addr{}) // Only a socket can fail.
		v.Addresses[rank] = m.door.address
		m.door.adopt(v, m)
	}
	return slices.Clone(members), nil
}

// newSiblings returns members that share a gossip state, for the ranks of a view.
func newSiblings(cfg Config, v membership.View) []*Member {
	processes, shared := make([]string, cfg.Size), newGossipState(cfg.Size, cfg.Size-len(v.Lost), v.Lost)
	members := make([]*Member, cfg.Size)
	for rank := range members {
		if cfg.Rank = rank; v.Has(rank) {
			members[rank] = newMember(cfg, v, processes, shared)
			members[rank].siblings = members
		}
	}
	return members
}

// rejoinSiblings takes the place of listen and connect in a later epoch of a group
// from Local. The lowest rank makes all members, and leaves them at its door.
func (j *joining) rejoinSiblings(ctx context.Context) error {
	_ = j.door.listen(netip.Addr{}) // Only a socket can fail.
	if j.cfg.Rank == j.first() {
		j.door.mu.Lock()
		j.door.offspring = newSiblings(j.cfg, j.view)
		j.door.mu.Unlock()
	}
	all, err := step(ctx, j.meeting, endpoint{Door: j.door.address})
	if err != nil {
		return err
	}
	found, _ := localDoors.Load(all[j.first()].Door)
	maker, open := found.(*door)
	if !open {
		return membership.ErrUnfinished
	}
	maker.mu.Lock()
	m := maker.offspring[j.cfg.Rank]
	maker.mu.Unlock()
	// The maker may have given up, and begun another epoch.
	if m == nil || m.epoch != j.view.Epoch {
		return membership.ErrUnfinished
	}
	j.member = m
	j.adopt(all)
	j.member.secret = j.secret
	j.member.nodes.Store(&j.nodes)
	_, err = step(ctx, j.meeting, report{})
	return err
}
