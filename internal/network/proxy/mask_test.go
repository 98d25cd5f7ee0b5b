package proxy

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

func (r *rank) mask(other int) {
	active := r.Topology.ActiveMask(int(r.Group.Rank), func(rank int) bool { return rank == other })
	r.Group.ControlBlock.At(0).ActiveMask.Merge(&active)
}

// Rank 1 is masked while it owes round 0, whose slot is used again in round 4.
func TestAMaskedRanksLinkIsShutBeforeItsSlotIsReused(t *testing.T) {
	for _, c := range []struct{ sharedPorts, gone, shut, fatal bool }{
		{shut: true}, {gone: true, shut: true}, {sharedPorts: true, shut: true, fatal: true}, {sharedPorts: true, gone: true},
	} {
		r := newRanks(t, 0, 4096, 0, 1)[0]
		r.SharedPorts = c.sharedPorts
		m, network := newMachine(t, r, 1, 1)
		m.Drop(1, c.gone)
		r.mask(1)
		for n := range layout.Round(3) {
			if len(network.shut) > 0 {
				t.Errorf("the link is shut before round %d, though a recovery may still come first", n)
			}
			if r.ring(n, false); len(flush(m, network)) > 0 {
				t.Errorf("round %d is sent to a masked rank", n)
			}
		}
		control := r.Group.ControlBlock.At(0)
		if slices.Equal(network.shut, []int{0, 1}) != c.shut || (control.Unshut == 2) != c.fatal {
			t.Errorf("%+v: the rails %v are shut, and Unshut is %d", c, network.shut, control.Unshut)
		}
		arrive(m, 1, piece{round: 0, last: true})
		if aborted := control.Abort != 0; aborted == c.shut || r.arrived(0, 0) || m.Failure() != nil {
			t.Errorf("%+v: a late write leaves the abort at %v and the failure %v", c, aborted, m.Failure())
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

func TestDropShutsALinkOnlyIfAWriteIsUnfinished(t *testing.T) {
	for _, masked := range []int{0, 1} {
		for _, finished := range []bool{false, true} {
			r := newRanks(t, 0, 4096, 0, 1)[0]
			m, network := newMachine(t, r, 1, 1)
			if r.ring(0, false); finished {
				flush(m, network)
			} else {
				m.Send()
			}
			m.Drop(masked, false)
			if shut := slices.Equal(network.shut, []int{0, 1}); shut == finished || m.Failure() != nil {
				t.Errorf("with rank %d masked and finished %v, the rails %v are shut and the failure is %v", masked, finished, network.shut, m.Failure())
			}
		}
	}
}

// The peer takes nothing in, and the message is more than a socket holds.
func TestDropEndsAWriteThatIsStuck(t *testing.T) {
	const bytes = 32 << 20
	for name, mode := range allModes {
		t.Run(name, func(t *testing.T) {
			ranks := newRanks(t, 0, bytes, 0, 1)
			p := start(t, ranks[0], connect(t, ranks)[0], mode)
			ranks[0].address(0, bytes)
			ranks[0].ringFor(p, 0, false)
			p.Drop(1, false)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			if err := errors.Join(p.Pause(ctx), p.Failure(), p.Close(ctx)); err != nil {
				t.Error(err)
			}
			p.Drop(1, false)
		})
	}
}
