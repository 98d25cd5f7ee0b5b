package engine

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Shared is a buffer that the ranks of a node can reach on each other.
type Shared struct {
	// Span is this rank's buffer.
	Span mem.Span
	sharedDescriptor
	segments mapping
	bases    mem.Span
	// stale is set if the other ranks have freed theirs, and the group has recovered since.
	stale bool
}

// Peer returns the address of the buffer of the rank with that index in the node. It returns 0
// if that rank is lost, or on PathHost, where no rank maps another's.
func (s *Shared) Peer(local int) mem.Addr {
	if s.segments[local] == nil {
		return 0
	}
	return s.segments[local].Addr()
}

// A sharedDescriptor is what all ranks know of a shared buffer.
type sharedDescriptor struct {
	Number int
	// Sizes is by rank.
	Sizes []int64
}

// sharedBuffers keeps a rank's shared buffers. The group's lock guards it.
type sharedBuffers struct {
	*rankInfo
	heap   *heap
	memory *memory

	all map[*Shared]struct{}
	// inherited are buffers that a recovery has made, and that AllocShared has yet to hand out.
	inherited []*Shared
	// exposed is set while a lost rank may still be able to write to the buffers.
	exposed bool
}

// AllocShared is collective, and gives each rank a buffer of the size that it asks for. The
// buffer is not cleared.
//
// A rank that has joined a running group must first ask for the buffers that the others
// already have, in their order. Those calls are not collective. The same holds for a rank
// whose call failed, if the recovery has kept the buffer.
func (g *Group) AllocShared(ctx context.Context, bytes int64) (*Shared, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return nil, ErrClosed
	}
	if len(g.shared.inherited) > 0 {
		return g.shared.claim(bytes)
	}
	if err := g.commits.commit(ctx, &change{offer: newOffer(callAllocShared, checkBytes(bytes))}); err != nil {
		return nil, err
	}
	s := g.shared.add(sharedDescriptor{Number: g.heap.mappings + 1})
	g.heap.mappings++
	err := g.commits.collective(ctx, callAllocShared, func(ctx context.Context) (err error) {
		if s.Sizes, err = cluster.Gather(ctx, g.member, mem.Align(max(bytes, 1), g.scheduler.Granule)); err != nil {
			return err
		}
		for _, rank := range g.member.LostRanks() {
			s.Sizes[rank] = slices.Max(s.Sizes)
		}
		return g.shared.mapBuffer(ctx, s)
	})
	if err != nil {
		return nil, errors.Join(err, g.shared.release(s))
	}
	keep := func(late bool) error {
		if late {
			g.shared.inherited = append(g.shared.inherited, s)
		}
		return nil
	}
	if err := g.commits.commit(ctx, &change{offer: newOffer(callAllocShared, nil), apply: keep, drop: func() error { return g.shared.release(s) }}); err != nil {
		return nil, err
	}
	s.Span.Bytes = bytes
	return s, nil
}

func (b *sharedBuffers) claim(bytes int64) (*Shared, error) {
	s := b.inherited[0]
	if room := s.Sizes[b.rank]; bytes < 0 || bytes > room {
		return nil, fmt.Errorf("shunter: %s asks for a shared buffer of %d bytes, but the group's next has %d for it; "+
			"a rank that comes into a running group must ask for the buffers that the others hold, in their order", b.name(b.rank), bytes, room)
	}
	b.inherited, s.Span.Bytes = b.inherited[1:], bytes
	return s, nil
}

func (b *sharedBuffers) add(d sharedDescriptor) *Shared {
	s := &Shared{sharedDescriptor: d, segments: b.heap.newMapping()}
	if b.all == nil {
		b.all = map[*Shared]struct{}{}
	}
	b.all[s] = struct{}{}
	return s
}

// mapBuffer is collective, and maps the parts of a buffer that this rank lacks.
func (b *sharedBuffers) mapBuffer(ctx context.Context, s *Shared) error {
	spec := segmentSpec{what: "the shared buffer", bytes: func(rank int) int64 { return s.Sizes[rank] }, private: b.params.Paths.Peer == PathHost}
	err := b.heap.completeMapping(ctx, s.segments, s.Number, spec)
	if err != nil {
		return err
	}
	bases := make([]mem.Addr, len(s.segments))
	for local := range bases {
		bases[local] = s.Peer(local)
	}
	if s.Span.Addr = bases[b.scheduler.Local[b.rank]]; s.bases.Bytes == 0 {
		s.bases, err = b.memory.Alloc(int64(len(mem.Bytes(bases))))
	}
	if err == nil {
		err = b.memory.Write(s.bases.Addr, mem.Bytes(bases))
	}
	return b.member.Agree(ctx, err)
}

func (b *sharedBuffers) release(s *Shared) error {
	delete(b.all, s)
	return errors.Join(b.memory.Free(s.bases), s.segments.close())
}

// FreeShared is collective, and releases a buffer that no queued call uses. If ranks
// name different buffers, all keep theirs and get ErrRefused. It succeeds after other
// ranks have gone, and a second time does nothing.
func (g *Group) FreeShared(ctx context.Context, s *Shared) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if _, live := g.shared.all[s]; !live {
		return nil
	}
	if s.stale || g.health.unusable() != nil {
		return g.shared.release(s)
	}
	waiting, leave := g.commits.enter(ctx, callFreeShared)
	defer leave()
	numbers, err := cluster.Gather(waiting, g.member, s.Number)
	if err != nil {
		return g.shared.release(s)
	}
	offers := make([]membership.Participant, g.size)
	for rank, number := range numbers {
		if !g.member.Lost(rank) {
			offers[rank].Offer = encode(newOffer(callFreeShared, nil, field{"frees another shared buffer", fmt.Sprint(number)}))
		}
	}
	if slices.ContainsFunc(offers, func(p membership.Participant) bool {
		return p.Offer != nil && !bytes.Equal(p.Offer, offers[g.rank].Offer)
	}) {
		return g.commits.compareOffers(offers)
	}
	err = g.shared.release(s)
	// Unmapping may wait for the whole GPU, so no rank that shares it may start
	// to wait for this one meanwhile.
	_ = g.member.Agree(waiting, nil)
	return err
}

// descriptors lists the buffers that the group has, the oldest first.
func (b *sharedBuffers) descriptors() (descriptors []sharedDescriptor) {
	for s := range b.all {
		if !s.stale {
			descriptors = append(descriptors, s.sharedDescriptor)
		}
	}
	slices.SortFunc(descriptors, func(x, y sharedDescriptor) int { return cmp.Compare(x.Number, y.Number) })
	return descriptors
}

// unmapPeers unmaps the buffers of other ranks. If a lost rank may still write to this rank's
// buffers, they are moved to new memory at the same addresses.
func (b *sharedBuffers) unmapPeers(exposed bool) (err error) {
	b.exposed = b.exposed || exposed
	own := b.scheduler.Local[b.rank]
	for s := range b.all {
		if err = errors.Join(err, s.segments.closeBut(own)); err == nil && b.exposed && s.segments[own] != nil {
			err = b.device.Renew(s.segments[own])
		}
	}
	b.exposed = b.exposed && err != nil
	return err
}

// remap is collective, and maps the group's buffers after a recovery.
func (b *sharedBuffers) remap(ctx context.Context, descriptors []sharedDescriptor) error {
	held := map[int]*Shared{}
	for s := range b.all {
		held[s.Number], s.stale = s, true
	}
	for _, d := range descriptors {
		s := held[d.Number]
		if s == nil {
			s = b.add(d)
			b.inherited = append(b.inherited, s)
		}
		s.stale = false
		held[d.Number] = s
	}
	b.inherited = slices.DeleteFunc(b.inherited, func(s *Shared) bool { return s.stale })
	for _, d := range descriptors {
		if err := b.mapBuffer(ctx, held[d.Number]); err != nil {
			return err
		}
	}
	return nil
}

func (b *sharedBuffers) close() (err error) {
	for s := range b.all {
		err = errors.Join(err, s.segments.close())
	}
	clear(b.all)
	return err
}
