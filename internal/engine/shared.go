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
	deed
	segments mapping
	bases    mem.Span
	// stale is set if the other ranks have freed theirs, and the group has recovered since.
	stale bool
}

// A deed is what all ranks know of a shared buffer.
type deed struct {
	Number int
	// Sizes is by rank.
	Sizes []int64
}

// AllocShared is collective, and gives each rank a buffer of the size that it
// asks for. The buffer is not cleared. A rank that has come into a running group
// first gets the buffers that the others have already, in order and by itself. So does
// a rank whose call failed, if the recovery has kept the buffer.
func (g *Group) AllocShared(ctx context.Context, bytes int64) (*Shared, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return nil, ErrClosed
	}
	if len(g.inherited) > 0 {
		return g.claim(bytes)
	}
	if err := g.commit(ctx, &change{offer: newOffer(callAllocShared, checkBytes(bytes))}); err != nil {
		return nil, err
	}
	s := g.newShared(deed{Number: g.mappings + 1})
	g.mappings++
	err := g.collective(ctx, callAllocShared, func(ctx context.Context) (err error) {
		if s.Sizes, err = cluster.Gather(ctx, g.member, mem.Align(max(bytes, 1), g.scheduler.Granule)); err != nil {
			return err
		}
		for _, rank := range g.member.LostRanks() {
			s.Sizes[rank] = slices.Max(s.Sizes)
		}
		return g.mapShared(ctx, s)
	})
	if err != nil {
		return nil, errors.Join(err, g.release(s))
	}
	keep := func(late bool) error {
		if late {
			g.inherited = append(g.inherited, s)
		}
		return nil
	}
	if err := g.commit(ctx, &change{offer: newOffer(callAllocShared, nil), apply: keep, drop: func() error { return g.release(s) }}); err != nil {
		return nil, err
	}
	s.Span.Bytes = bytes
	return s, nil
}

func (g *Group) claim(bytes int64) (*Shared, error) {
	s := g.inherited[0]
	if room := s.Sizes[g.rank]; bytes < 0 || bytes > room {
		return nil, fmt.Errorf("shunter: %s asks for a shared buffer of %d bytes, but the group's next has %d for it; "+
			"a rank that comes into a running group must ask for the buffers that the others hold, in their order", g.name(g.rank), bytes, room)
	}
	g.inherited, s.Span.Bytes = g.inherited[1:], bytes
	return s, nil
}

func (g *Group) newShared(d deed) *Shared {
	s := &Shared{deed: d, segments: g.newMapping()}
	if g.shared == nil {
		g.shared = map[*Shared]struct{}{}
	}
	g.shared[s] = struct{}{}
	return s
}

// mapShared is collective, and maps the parts of a buffer that this rank lacks.
func (g *Group) mapShared(ctx context.Context, s *Shared) error {
	spec := segmentSpec{what: "the shared buffer", bytes: func(rank int) int64 { return s.Sizes[rank] }}
	err := g.completeMapping(ctx, s.segments, s.Number, spec)
	if err != nil {
		return err
	}
	bases := make([]mem.Addr, len(s.segments))
	for local, segment := range s.segments {
		if segment != nil {
			bases[local] = segment.Addr()
		}
	}
	if s.Span.Addr = bases[g.scheduler.Local[g.rank]]; s.bases.Bytes == 0 {
		s.bases, err = g.Alloc(int64(len(mem.Bytes(bases))))
	}
	if err == nil {
		err = g.Write(s.bases.Addr, mem.Bytes(bases))
	}
	return g.member.Agree(ctx, err)
}

func (g *Group) release(s *Shared) error {
	delete(g.shared, s)
	return errors.Join(g.Free(s.bases), s.segments.close())
}

// FreeShared is collective, and releases a buffer that no queued call uses. If ranks
// name different buffers, all keep theirs and get ErrRefused. It succeeds after other
// ranks have gone, and a second time does nothing.
func (g *Group) FreeShared(ctx context.Context, s *Shared) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if _, live := g.shared[s]; !live {
		return nil
	}
	if s.stale || g.unusable() != nil {
		return g.release(s)
	}
	waiting, leave := g.enter(ctx, callFreeShared)
	defer leave()
	numbers, err := cluster.Gather(waiting, g.member, s.Number)
	if err != nil {
		return g.release(s)
	}
	offers := make([]membership.Participant, g.size)
	for rank, number := range numbers {
		if !g.member.Lost(rank) {
			offers[rank].Offer = encode(newOffer(callFreeShared, nil, term{"frees another shared buffer", fmt.Sprint(number)}))
		}
	}
	if slices.ContainsFunc(offers, func(p membership.Participant) bool {
		return p.Offer != nil && !bytes.Equal(p.Offer, offers[g.rank].Offer)
	}) {
		return g.compareOffers(offers)
	}
	err = g.release(s)
	// Unmapping may wait for the whole GPU, so no rank that shares it may start
	// to wait for this one meanwhile.
	_ = g.member.Agree(waiting, nil)
	return err
}

// deeds lists the buffers that the group has, the oldest first.
func (g *Group) deeds() (deeds []deed) {
	for s := range g.shared {
		if !s.stale {
			deeds = append(deeds, s.deed)
		}
	}
	slices.SortFunc(deeds, func(a, b deed) int { return cmp.Compare(a.Number, b.Number) })
	return deeds
}

// unshare unmaps the buffers of other ranks. If a lost one may still write to this
// rank's, they move to memory that it does not have.
func (g *Group) unshare() (err error) {
	own := g.scheduler.Local[g.rank]
	for s := range g.shared {
		if err = errors.Join(err, s.segments.closeBut(own)); err == nil && g.exposed && s.segments[own] != nil {
			err = g.device.Renew(s.segments[own])
		}
	}
	g.exposed = g.exposed && err != nil
	return err
}

// reshare is collective, and maps the group's buffers after a recovery.
func (g *Group) reshare(ctx context.Context, deeds []deed) error {
	held := map[int]*Shared{}
	for s := range g.shared {
		held[s.Number], s.stale = s, true
	}
	for _, d := range deeds {
		s := held[d.Number]
		if s == nil {
			s = g.newShared(d)
			g.inherited = append(g.inherited, s)
		}
		s.stale = false
		held[d.Number] = s
	}
	g.inherited = slices.DeleteFunc(g.inherited, func(s *Shared) bool { return s.stale })
	for _, d := range deeds {
		if err := g.mapShared(ctx, held[d.Number]); err != nil {
			return err
		}
	}
	return nil
}
