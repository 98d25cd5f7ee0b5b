package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// heap is the memory through which rows and headers travel: this rank's own, and that of the
// other ranks of its node. It also has the tables that describe this memory to the device.
type heap struct {
	*rankInfo
	// Heap has the sizes of the parts.
	round.Heap
	memory *memory

	controlWords, mailboxes, slots, wire mapping
	// mappings counts the mappings that the group has made. All ranks have the same count.
	mappings int

	// tables points into the three slices.
	tables  layout.Group
	peers   []layout.Peer
	members []int32
	links   []layout.Link
}

// HeapBytes returns what this rank has allocated for its heap.
func (h *heap) HeapBytes() int64 { return h.Bytes() }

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

// mapNode is collective. Every rank makes a segment, and maps those of its node.
func (h *heap) mapNode(ctx context.Context, spec segmentSpec) (mapping, error) {
	h.mappings++
	m := h.newMapping()
	if err := h.completeMapping(ctx, m, h.mappings, spec); err != nil {
		return nil, errors.Join(err, m.close())
	}
	return m, nil
}

func (h *heap) newMapping() mapping {
	return make(mapping, len(h.scheduler.Members[h.scheduler.Node[h.Rank()]]))
}

// completeMapping is collective, and fills a mapping that has at most this rank's
// own segment. The number tells it from the group's others.
func (h *heap) completeMapping(ctx context.Context, m mapping, number int, spec segmentSpec) (err error) {
	path, local := h.params.Paths.Peer, h.scheduler.Local
	if m[local[h.rank]] == nil {
		m[local[h.rank]], err = h.createSegment(path, h.segmentKey(number, h.rank), spec)
	}
	if err = h.member.Agree(ctx, err); err != nil || spec.private {
		return err
	}
	if h.settings.Mirror != nil {
		m.mirror()
		return nil
	}
	return h.exchangeSegments(ctx, path, h.scheduler.Node, m[local[h.rank]], func(rank int, from segmentHandle) (err error) {
		m[local[rank]], err = h.openSegment(h.segmentKey(number, rank), spec, rank, from)
		return err
	})
}

// segmentKey names a rank's segment of a mapping within this process.
func (h *heap) segmentKey(number, rank int) string {
	key := fmt.Sprint(h.params.Nonce, " ", number, " ", rank)
	if !h.member.SameProcess(rank) {
		// An excluded rank of this process may still map the old memory of a segment that its
		// owner has since renewed. The epoch keeps the two apart.
		key += fmt.Sprint(" ", h.member.Epoch())
	}
	return key
}

// mapAll is collective. It makes this rank's heap, maps those of its node, and fills the
// tables. Control words that the rank already has are kept.
func (h *heap) mapAll(ctx context.Context) error {
	if h.controlWords == nil {
		h.controlWords = h.newMapping()
	}
	// Other ranks read only the mailboxes of links in the control words. An NVLink domain that has
	// no links therefore needs no host memory that other hosts can map.
	path := h.params.Paths.Peer
	private := path == PathFabric && h.scheduler.Nodes() == 1
	err := h.completeMapping(ctx, h.controlWords, 0, segmentSpec{what: "control words", bytes: each(h.ControlBytes), host: true, private: private})
	if err == nil && h.MailboxBytes > 0 {
		h.mailboxes, err = h.mapNode(ctx, segmentSpec{what: "mailboxes", bytes: each(h.MailboxBytes), host: true})
	}
	if err == nil {
		h.slots, err = h.mapNode(ctx, segmentSpec{what: "slots", bytes: each(h.DeviceBytes), clear: h.SlotsAt, host: path == PathHost})
	}
	if err == nil && h.WireBytes > 0 {
		h.wire, err = h.mapNode(ctx, segmentSpec{what: "network slots", bytes: each(h.WireBytes), host: h.params.Staged})
	}
	if err == nil {
		h.fillTables()
	}
	return err
}

// blankHeaders blanks the headers that this rank has sent to the ranks of its node that are lost or
// replaced. A rank that is only late would otherwise find them and go on. blankHeaders reports
// whether there is such a rank.
func (h *heap) blankHeaders(gone func(rank int) bool) (found bool, err error) {
	for local, rank := range h.members {
		hasSlots := h.slots != nil && h.slots[local] != nil
		if h.controlWords[local] == nil && !hasSlots || !gone(int(rank)) {
			continue
		}
		if found = true; hasSlots {
			blank := make([]layout.Mailbox, layout.Slots)
			err = errors.Join(err, h.memory.Write(mem.Addr(h.mailbox(h.rank, int(rank))), mem.Bytes(blank)))
		}
	}
	return found, err
}

// unmap releases everything except this rank's own control words, which captured graphs point to.
func (h *heap) unmap() error {
	err := errors.Join(h.wire.close(), h.slots.close(), h.mailboxes.close(), h.controlWords.closeBut(h.scheduler.Local[h.rank]))
	h.wire, h.slots, h.mailboxes = nil, nil, nil
	return err
}

func (h *heap) close() error {
	return errors.Join(h.wire.close(), h.slots.close(), h.mailboxes.close(), h.controlWords.close())
}
