package cuda

import (
	"cmp"
	"math"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Mirror lets a benchmark run a rank while the other ranks of its node stand still.
// From now on, each signal that the rank gives a peer comes back as that peer's. The rank
// still reads and writes its peers' slots, where their own calls must have left the data.
//
// It clears the rank's slots, so that a peer finds no tokens there at first. A rank that has
// an entry in slots has its slots at that address instead, and all ranks must be told so.
func (d *Device) Mirror(slots map[int]mem.Addr) error {
	view := &d.params.Group
	peers, err := download(d, view.Peers, int(view.Ranks))
	if err != nil {
		return err
	}
	for rank := range peers {
		peers[rank].Post, peers[rank].Slots = peers[rank].Mailbox, cmp.Or(slots[rank], peers[rank].Slots)
	}
	err = d.withMemory(func(c *driver.Context) error {
		return c.MemsetD8Async(peers[view.Rank].Slots, 0, layout.Slots*view.SlotBytes, d.stream)
	})
	return cmp.Or(err, upload(d, view.Peers, peers))
}

// Pace has the kernels move at most that many bytes a second to and from the rank's peers.
func (d *Device) Pace(rate float64) {
	d.params.Group.LinkPace = uint64(math.Ceil(layout.PaceBytes * 1e9 / rate * (1 << layout.LinkTickShift)))
}

// NextRound returns the round of the next send, once the rank's own stream is idle.
func (d *Device) NextRound() (layout.Round, error) {
	round, err := download(d, mem.Ptr[layout.Round](d.params.Group.State), 1)
	return round[0], err
}

// Rewind skips to the next round that uses the first slot, and returns that round.
// Ranks that take turns then all use the same slots for a call.
func (d *Device) Rewind() (layout.Round, error) {
	round, err := d.NextRound()
	if err != nil {
		return 0, err
	}
	round += -round % layout.Slots
	return round, upload(d, mem.Ptr[layout.Round](d.params.Group.State), []layout.Round{round})
}
