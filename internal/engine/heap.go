package engine

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/mem"
	"github.com/shunter-ep/shunter/internal/shm"
)

// mapping is one segment from each rank of the node, by index in the node.
type mapping []device.Segment

func (m mapping) close() error {
	var err error
	for _, segment := range m {
		if segment != nil {
			err = errors.Join(err, segment.Close())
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
	topology, self := g.scheduler.Topology, g.Rank()
	segment := func(rank int, file *os.File) (device.Segment, error) {
		key, bytes := fmt.Sprint(g.nonce, " ", g.mappings, " ", rank), spec.bytes(rank)
		var made device.Segment
		var err error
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
	m := make(mapping, len(topology.Members[topology.Node[self]]))
	own, err := segment(self, nil)
	m[topology.Local[self]] = own
	if err = g.member.Agree(ctx, err); err == nil {
		err = g.member.Share(ctx, []*os.File{own.File()}, func(rank int, files []*os.File) (err error) {
			if rank != self {
				m[topology.Local[rank]], err = segment(rank, files[0])
			}
			return err
		})
	}
	if err != nil {
		return nil, errors.Join(err, m.close())
	}
	return m, nil
}

// mapHeaps makes this rank's heap, maps those of its node, and fills the tables.
func (g *Group) mapHeaps(ctx context.Context) (err error) {
	g.control, err = g.mapNode(ctx, segmentSpec{what: "control words", bytes: each(g.heap.ControlBytes), host: true})
	if err != nil {
		return err
	}
	g.slots, err = g.mapNode(ctx, segmentSpec{what: "slots", bytes: each(g.heap.DeviceBytes), clear: g.heap.SlotsAt})
	if err != nil {
		return err
	}
	if g.heap.WireBytes > 0 {
		g.wire, err = g.mapNode(ctx, segmentSpec{what: "network slots", bytes: each(g.heap.WireBytes), host: g.scheduler.Staged})
		if err != nil {
			return err
		}
	}
	g.fillTables()
	return nil
}

func (g *Group) fillTables() {
	budget, self := g.scheduler.Budget, g.Rank()
	node, local := budget.Node[self], budget.Local[self]
	// mail returns where the letters of one rank of the node reach another.
	mail := func(from, to int) mem.Ptr[layout.Mail] {
		all := mem.Ptr[layout.Mail](g.slots[to].Addr())
		if budget.HostMail {
			control, _ := budget.Control(g.control[to].Addr())
			all = control.Mail
		}
		return all.Add(from * layout.Slots)
	}
	g.peers = make([]layout.Peer, budget.Ranks())
	for rank, lane := range budget.Lanes(node) {
		via := budget.Via(rank, node)
		peer := layout.Peer{
			Node: int32(budget.Node[rank]), Local: int32(budget.Local[rank]), Via: int32(via), Lane: int32(lane),
			Slots: g.slots[budget.Local[via]].Addr().Add(g.heap.SlotsAt),
		}
		if g.wire != nil {
			peer.Wire = g.wire[budget.Local[via]].Addr()
		}
		if lane < 0 {
			peer.Mail, peer.Post = mail(budget.Local[rank], local), mail(local, budget.Local[rank])
		} else if via == self {
			g.tables.LaneCount++
		}
		g.peers[rank] = peer
	}
	for index, member := range budget.Members[node] {
		g.members = append(g.members, int32(member))
		if budget.Nodes() == 1 {
			continue
		}
		// The letter of another node's rank is read where its relay received it.
		control, _ := budget.Control(g.control[index].Addr())
		for link, rank := range budget.Linked(member) {
			if g.peers[rank].Via == int32(member) {
				g.peers[rank].Mail = control.LinkMail.Add(link * layout.Slots)
			}
		}
	}
	g.links = budget.Links(self)

	t := &g.tables
	t.Rank, t.Ranks, t.Node, t.Nodes = int32(self), int32(budget.Ranks()), int32(node), int32(budget.Nodes())
	t.NodeSize, t.LinkCount = int32(len(g.members)), int32(len(g.links))
	t.TimeoutNs, t.SlotBytes, t.WireBytes = int64(g.settings.Timeout), g.heap.Room.Slot, g.heap.Room.Wire
	t.Peers, t.Members, t.Links = mem.PtrTo(g.peers), mem.PtrTo(g.members), mem.PtrTo(g.links)
	control, _ := budget.Control(g.control[local].Addr())
	t.Board, t.LinkMail, t.Waybills, t.Counts = control.Board, control.LinkMail, control.Waybills, control.Counts
	g.board.Store(control.Board.At(0))
}
