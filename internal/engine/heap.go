package engine

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// mapping is one segment from each rank of the node, by index in the node. That of
// a lost rank is nil.
type mapping []device.Segment

func (m mapping) close() error { return m.closeBut(-1) }

// closeBut closes the segments apart from the one with that index.
func (m mapping) closeBut(kept int) error {
	var err error
	for local, segment := range m {
		if segment != nil && local != kept {
			err, m[local] = errors.Join(err, segment.Close()), nil
		}
	}
	return err
}

// segmentSpec describes the segments of a mapping.
type segmentSpec struct {
	what string
	// bytes returns the size of a rank's segment.
	bytes func(rank int) int64
	// clear is the number of leading bytes that must be zero.
	clear int64
	// host asks for host memory that the device can use.
	host bool
}

func each(bytes int64) func(int) int64 { return func(int) int64 { return bytes } }

// mapNode is collective. Every rank makes a segment, and maps those of its node.
func (g *Group) mapNode(ctx context.Context, spec segmentSpec) (mapping, error) {
	g.mappings++
	m := g.newMapping()
	if err := g.completeMapping(ctx, m, g.mappings, spec); err != nil {
		return nil, errors.Join(err, m.close())
	}
	return m, nil
}

func (g *Group) newMapping() mapping {
	return make(mapping, len(g.scheduler.Members[g.scheduler.Node[g.Rank()]]))
}

// completeMapping is collective, and fills a mapping that has at most this rank's
// own segment. The number tells it from the group's others.
func (g *Group) completeMapping(ctx context.Context, m mapping, number int, spec segmentSpec) (err error) {
	self, local := g.Rank(), g.scheduler.Local
	if m[local[self]] == nil {
		m[local[self]], err = g.segment(number, spec, self, nil)
	}
	if err = g.member.Agree(ctx, err); err != nil {
		return err
	}
	return g.member.Share(ctx, []*os.File{m[local[self]].File()}, func(rank int, files []*os.File) (err error) {
		if rank != self {
			m[local[rank]], err = g.segment(number, spec, rank, files[0])
		}
		return err
	})
}

// segment maps a rank's segment from its descriptor, or makes it if there is none.
func (g *Group) segment(number int, spec segmentSpec, rank int, file *os.File) (made device.Segment, err error) {
	key, bytes := fmt.Sprint(g.nonce, " ", number, " ", rank), spec.bytes(rank)
	if !g.member.SameProcess(rank) {
		// A rank of this process that was left out may still map what its owner has since renewed.
		key += fmt.Sprint(" ", g.member.Epoch())
	}
	switch {
	case spec.host && file == nil:
		made, err = device.HostSegment(shm.Create(bytes))
	case spec.host:
		made, err = device.HostSegment(shm.Open(file, bytes))
	case file == nil:
		made, err = g.device.Create(key, bytes, spec.clear)
	default:
		made, err = g.device.Open(key, file, bytes)
	}
	if err == nil && spec.host {
		made, err = g.device.Pin(made, bytes)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot map the %d bytes of %s of rank %d: %w", bytes, spec.what, rank, err)
	}
	return made, nil
}

// mapHeaps makes this rank's heap, maps those of its node, and fills the tables.
// Control words that the rank has already are kept.
func (g *Group) mapHeaps(ctx context.Context) error {
	if g.control == nil {
		g.control = g.newMapping()
	}
	err := g.completeMapping(ctx, g.control, 0, segmentSpec{what: "control words", bytes: each(g.heap.ControlBytes), host: true})
	if err == nil && g.heap.MailboxBytes > 0 {
		g.mailboxes, err = g.mapNode(ctx, segmentSpec{what: "mailboxes", bytes: each(g.heap.MailboxBytes), host: true})
	}
	if err == nil {
		g.slots, err = g.mapNode(ctx, segmentSpec{what: "slots", bytes: each(g.heap.DeviceBytes), clear: g.heap.SlotsAt})
	}
	if err == nil && g.heap.WireBytes > 0 {
		g.wire, err = g.mapNode(ctx, segmentSpec{what: "network slots", bytes: each(g.heap.WireBytes), host: g.scheduler.Staged})
	}
	if err == nil {
		g.fillTables()
	}
	return err
}
