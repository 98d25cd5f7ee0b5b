package round

import (
	"fmt"
	"sort"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/model"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Control holds the addresses of a rank's control words in host memory. They stay
// where they are through a recovery, so no other rank of the node sends to them.
type Control struct {
	ControlBlock    mem.Ptr[layout.ControlBlock]
	LinkMailbox     mem.Ptr[layout.Mailbox]
	SendDescriptors mem.Ptr[layout.SendDescriptor]
	Counts          mem.Ptr[int32]
}

// Control returns the control words for the given address, and their size.
func (b Budget) Control(at mem.Addr) (Control, int64) {
	t := b.Topology
	a := mem.Arena{Base: at}
	c := Control{
		ControlBlock:    mem.Take[layout.ControlBlock](&a, 1),
		LinkMailbox:     mem.Take[layout.Mailbox](&a, t.LinkRoom*layout.Slots),
		SendDescriptors: mem.Take[layout.SendDescriptor](&a, t.LinkRoom*layout.Slots),
		Counts:          mem.Take[int32](&a, (layout.MaxExperts+t.Ranks()-1)/t.Ranks()),
	}
	return c, a.Used
}

// page is the unit of host memory, on the systems with the largest pages too.
const page = 16 << 10

// Heap is how a rank's budget is divided. It is the same on all ranks.
type Heap struct {
	Room Room
	// ControlBytes of host memory hold the control words.
	ControlBytes int64
	// The node's mailboxes, by index in the node and then by slot, lie in MailboxBytes of
	// host memory, or if that is 0 at the start of DeviceBytes of device memory.
	// From SlotsAt, those hold the node's part of each slot.
	MailboxBytes, DeviceBytes, SlotsAt int64
	// WireBytes hold the network's part of each slot.
	WireBytes int64
}

// Bytes returns all that a rank allocates.
func (h Heap) Bytes() int64 { return h.ControlBytes + h.MailboxBytes + h.DeviceBytes + h.WireBytes }

// Budget divides budgets for one topology and one kind of device.
type Budget struct {
	*Topology
	// Granule is the unit in which the device allocates.
	Granule int64
	// HostMailbox puts the mailboxes of a node in host memory, where hosts can watch them.
	HostMailbox bool
}

// least returns the room for one token of every known model in any call, even
// after the loss of a relay.
func (b Budget) least() Room {
	var room Room
	for _, m := range model.All {
		room = room.atLeast(b.Need(Demand{Tokens: 1, Hidden: m.Hidden, TopK: m.TopK, Experts: m.Experts}))
	}
	return room
}

// holding returns the smallest heap with at least the given room.
func (b Budget) holding(room Room) Heap {
	_, control := b.Control(0)
	h := Heap{ControlBytes: mem.Align(control, page)}
	if mailbox := int64(b.MostMembers) * layout.Slots * mem.SizeOf[layout.Mailbox](); b.HostMailbox {
		h.MailboxBytes = mem.Align(mailbox, page)
	} else {
		h.SlotsAt = mem.Align(mailbox, 4096)
	}
	h.DeviceBytes = mem.Align(h.SlotsAt+layout.Slots*mem.Align(room.Slot, 1024), b.Granule)
	h.WireBytes = mem.Align(layout.Slots*mem.Align(room.Wire, 1024), b.Granule)
	return h.filled()
}

// filled gives the slots all the room that the allocations have.
func (h Heap) filled() Heap {
	h.Room = Room{Slot: (h.DeviceBytes - h.SlotsAt) / layout.Slots, Wire: h.WireBytes / layout.Slots}
	return h
}

// Minimum returns the smallest budget that Divide accepts.
func (b Budget) Minimum() int64 { return b.holding(b.least()).Bytes() }

// Divide returns the heap for a budget of that many bytes.
func (b Budget) Divide(bytes int64) (Heap, error) {
	h := b.holding(b.least())
	if bytes < h.Bytes() {
		return Heap{}, fmt.Errorf("a heap of %d bytes is too small for this group (ranks: %d, nodes: %d): set SHUNTER_HEAP to at least %d",
			bytes, b.Ranks(), b.Nodes(), h.Bytes())
	}
	spare := (bytes - h.Bytes()) / b.Granule * b.Granule
	if b.Nodes() > 1 {
		// Two thirds go to the network: what a relay forwards is twice what a
		// source collects, on two nodes, and more on many.
		wire := (h.DeviceBytes + h.WireBytes + spare) * 2 / 3 / b.Granule * b.Granule
		extra := min(max(wire-h.WireBytes, 0), spare)
		h.WireBytes += extra
		spare -= extra
	}
	h.DeviceBytes += spare
	return h.filled(), nil
}

// Enough returns a budget, close to the smallest, whose slots hold need.
func (b Budget) Enough(need Room) int64 {
	const unit = 1 << 20
	return unit * int64(sort.Search(1<<30, func(units int) bool {
		h, err := b.Divide(int64(units) * unit)
		return err == nil && h.Room.Holds(need)
	}))
}
