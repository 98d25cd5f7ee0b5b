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
	nodes := assignNodes(cfg, make([]int, cfg.Size))
	members := newSiblings(cfg, v)
	for rank, m := range members {
		m.secret = key.secret("")
		m.nodes.Store(&nodes)
		m.listener = newListener(m.cfg, key)
		_ = m.listener.listen(netip.Addr{}) // Only a socket can fail.
		v.Addresses[rank] = m.listener.address
		m.listener.install(v, m)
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

// rejoinSiblings takes the place of listen and connect in a later epoch of a group from
// Local. The lowest rank makes all members and stores them in its listener, from which
// each rank takes its own.
func (j *joining) rejoinSiblings(ctx context.Context) error {
	_ = j.listener.listen(netip.Addr{}) // Only a socket can fail.
	if j.cfg.Rank == j.first() {
		j.listener.mu.Lock()
		j.listener.nextMembers = newSiblings(j.cfg, j.view)
		j.listener.mu.Unlock()
	}
	all, err := exchange(ctx, j.rendezvous, endpoint{Listener: j.listener.address})
	if err != nil {
		return err
	}
	found, _ := localListeners.Load(all[j.first()].Listener)
	lowest, open := found.(*listener)
	if !open {
		return membership.ErrUnfinished
	}
	lowest.mu.Lock()
	m := lowest.nextMembers[j.cfg.Rank]
	lowest.mu.Unlock()
	// The lowest rank may have given up, and begun another epoch.
	if m == nil || m.epoch != j.view.Epoch {
		return membership.ErrUnfinished
	}
	j.member = m
	j.installView(all)
	j.member.secret = j.secret
	j.member.nodes.Store(&j.nodes)
	_, err = exchange(ctx, j.rendezvous, report{})
	return err
}
