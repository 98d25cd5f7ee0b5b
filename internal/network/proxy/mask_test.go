package proxy

import (
	"slices"
	"testing"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

func (r *rank) mask(other int) {
	active := r.Topology.ActiveMask(int(r.Group.Rank), func(rank int) bool { return rank == other })
	r.Group.ControlBlock.At(0).ActiveMask.Merge(&active)
}

// Rank 1 is masked while it owes round 0, whose slot is used again in round 4.
func TestAMaskedRanksLinkIsShutBeforeItsSlotIsReused(t *testing.T) {
	for _, sharedPorts := range []bool{false, true} {
		r := newRanks(t, 0, 4096, 0, 1)[0]
		r.SharedPorts = sharedPorts
		m, network := newMachine(t, r, 1, 1)
		r.mask(1)
		for n := range layout.Round(3) {
			if len(network.shut) > 0 {
				t.Errorf("the link is shut before round %d, though a recovery may still come first", n)
			}
			if r.ring(n, false); len(flush(m, network)) > 0 {
				t.Errorf("round %d is sent to a masked rank", n)
			}
		}
		if shut := slices.Equal(network.shut, []int{0, 1}); shut == sharedPorts {
			t.Errorf("with SharedPorts %v, the rails %v are shut", sharedPorts, network.shut)
		}
		arrive(m, 1, piece{round: 0, last: true})
		if aborted := r.Group.ControlBlock.At(0).Abort != 0; aborted != sharedPorts || r.arrived(0, 0) || m.Failure() != nil {
			t.Errorf("with SharedPorts %v, a late write leaves the abort at %v and the failure %v", sharedPorts, aborted, m.Failure())
		}
	}
}

func TestARelaySaysWhoseRowsItHasNotWaitedFor(t *testing.T) {
	r := newRanks(t, 0, 4096, 0, 0, 1)[0]
	r.Group.Shrinks, r.peers[2].Node = 1, 1
	m, network := newMachine(t, r, 1)
	r.postHeader(0, 0)
	if r.ring(0, true); len(flush(m, network)) > 0 {
		t.Fatal("the rows have left without those of rank 1")
	}
	r.mask(1)
	source := r.Topology.ActiveMask(2, func(rank int) bool { return rank == 1 })
	sent := len(flush(m, network))
	if got := r.descriptor(0, 0).Header.Fixed.Absence; sent == 0 || got == 0 || got != r.Group.Absence(&source, 0) {
		t.Errorf("after the mask, %d writes have left with the absence %#x", sent, got)
	}
}
