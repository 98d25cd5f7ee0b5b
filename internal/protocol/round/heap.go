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
	// From SlotsAt, those hold the node's part of each slot, and then the relay buffers.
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
	// Forwards is set if many combines will have relays that do not sum, and so need far more of the wire.
	Forwards bool
}

// least returns the room for one token of every known model in any call, even
// after the loss of a relay.
func (b Budget) least() Room {
	var room Room
	for _, m := range model.All {
		room = room.atLeast(b.need(Demand{Tokens: 1, Hidden: m.Hidden, TopK: m.TopK, Experts: m.Experts}, true))
	}
	return room
}

// holding returns the smallest heap with the given room, once that is aligned.
func (b Budget) holding(room Room) Heap {
	_, control := b.Control(0)
	h := Heap{ControlBytes: mem.Align(control, page)}
	if mailbox := int64(b.MostMembers) * layout.Slots * mem.SizeOf[layout.Mailbox](); b.HostMailbox {
		h.MailboxBytes = mem.Align(mailbox, page)
	} else {
		h.SlotsAt = mem.Align(mailbox, 4096)
	}
	h.Room = Room{mem.Align(room.Slot, 1024), mem.Align(room.Wire, 1024), mem.Align(room.Relay, 1024)}
	h.DeviceBytes = mem.Align(h.SlotsAt+layout.Slots*h.Room.Slot+layout.RelayBuffers*h.Room.Relay, b.Granule)
	h.WireBytes = mem.Align(layout.Slots*h.Room.Wire, b.Granule)
	return h
}

// Minimum returns the smallest budget that Divide accepts.
func (b Budget) Minimum() int64 { return b.holding(b.least()).Bytes() }

// usualTopK is the number of choices for which a heap's parts are all full at once.
const usualTopK = 8

// Divide returns the heap for a budget of that many bytes.
func (b Budget) Divide(bytes int64) (Heap, error) {
	least := b.least()
	if minimum := b.holding(least).Bytes(); bytes < minimum {
		return Heap{}, fmt.Errorf("a heap of %d bytes is too small for this group (ranks: %d, nodes: %d): set SHUNTER_HEAP to at least %d",
			bytes, b.Ranks(), b.Nodes(), minimum)
	}
	// These are the rows that each token of a combine takes.
	channels, staged := int64(b.SpareChannels), int64(b.SpareChannels+b.Nodes()-1)
	rows := Room{Slot: usualTopK, Wire: staged, Relay: usualTopK * channels}
	if b.Forwards {
		rows.Wire *= usualTopK
	}
	heap := func(units int) Heap {
		unit := 128 * int64(units)
		return b.holding(least.atLeast(Room{rows.Slot * unit, rows.Wire * unit, rows.Relay * unit}))
	}
	return heap(sort.Search(int(bytes/1024), func(units int) bool { return heap(units+1).Bytes() > bytes })), nil
}

// Enough returns a budget, close to the smallest, whose slots hold need.
func (b Budget) Enough(need Room) int64 {
	const unit = 1 << 20
	return unit * int64(sort.Search(1<<26, func(units int) bool {
		h, err := b.Divide(int64(units) * unit)
		return err == nil && h.Room.Holds(need)
	}))
}
