package proxy

import (
	"slices"
	"sync/atomic"
	"testing"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// hold rings the doorbell for a combine of round 0 with 100 bytes of weights, and three chunks of rows.
func (r *rank) hold(hold layout.Hold) *layout.SendDescriptor {
	d, control := r.descriptor(0, 0), r.Group.ControlBlock.At(0)
	d.Header.Fixed.Signature.Kind, r.peers[0].Mailbox.At(0).Header.Fixed.Signature.Kind = layout.KindCombine, layout.KindCombine
	d.Lead, d.ChunkBytes = layout.Run{From: 3000, To: 3000, Bytes: 100}, 1000
	d.Runs = [2]layout.Run{{From: 1500, To: 1500, Bytes: 1500}, {Bytes: 1200}}
	control.Holds[0] = hold
	atomic.StoreUint32(&control.Doorbells[0], layout.Round(0).Tag())
	return d
}

func rowBytes(writes []transport.Write) (bytes []int64) {
	for _, w := range writes {
		if w.Src.Region == WireRegion {
			bytes = append(bytes, w.Bytes)
		}
	}
	return bytes
}

func TestRowsLeaveOnlyAsTheRelayReleasesThem(t *testing.T) {
	r := newRanks(t, 0, 4096, 0, 1)[0]
	m, network := newMachine(t, r, 1)
	d := r.hold(layout.HoldRelay)
	for i, step := range []struct {
		word *uint32
		want []int64
	}{
		{new(uint32), []int64{100}},
		{&d.Released[1], nil},
		{&d.Released[0], []int64{1500, 500}},
		{&r.Group.ControlBlock.At(0).Relayed[0], []int64{700}},
	} {
		*step.word = layout.Round(0).Tag()
		if got := rowBytes(flush(m, network)); !slices.Equal(got, step.want) || m.Flushed() != (i == 3) {
			t.Errorf("step %d sent %v bytes, not %v, and flushed is %v", i, got, step.want, m.Flushed())
		}
	}
}

func TestADeferredRelayStartsOnceItHasItsRowsAndWeights(t *testing.T) {
	for name, hindrance := range map[string]func(*layout.ControlBlock){
		"":           func(*layout.ControlBlock) {},
		"taken back": func(c *layout.ControlBlock) { c.Relaying[0] = layout.Round(0).Tag() },
		"failed":     func(c *layout.ControlBlock) { c.Failed = 1 },
		"aborted":    func(c *layout.ControlBlock) { c.Abort = 1 },
	} {
		r, started := newRanks(t, 0, 4096, 0, 0, 1, 1)[0], 0
		r.Relay = func(layout.Round) { started++ }
		m, network := newMachine(t, r, 1)
		r.hold(layout.HoldDeferred)
		r.mailbox(0, 0).Header.Fixed.Lead = 1
		for _, event := range []func(){
			func() { r.postHeader(0, 0) }, func() { r.postHeader(1, 0) }, func() { arrive(m, 2, piece{0, 0, false}) },
		} {
			if event(); len(flush(m, network)) > 2 || started > 0 {
				t.Fatal("the relay started, or rows left, too soon")
			}
		}
		arrive(m, 2, piece{0, 1, false})
		hindrance(r.Group.ControlBlock.At(0))
		flush(m, network)
		if flush(m, network); (started == 1) != (name == "") || started > 1 {
			t.Errorf("the relay was started %d times with the hindrance %q", started, name)
		}
	}
}

func TestAMailboxSaysHowManyBytesHaveComeInARow(t *testing.T) {
	r := newRanks(t, 0, 1<<20, 0, 1)[0]
	m, _ := newMachine(t, r, 1)
	mailbox := r.mailbox(0, 0)
	mailbox.Header.Fixed.Lead, mailbox.Header.Fixed.PieceBytes = 1, 32<<10
	for _, step := range []struct {
		piece
		ready uint32
	}{{piece{0, 2, false}, 0}, {piece{0, 0, false}, 0}, {piece{0, 4, true}, 0}, {piece{0, 1, false}, 8 + 32}, {piece{0, 3, false}, layout.ReadyAll}} {
		if arrive(m, 1, step.piece); mailbox.Ready != step.ready || (mailbox.Opened != 0) != (step.ready != 0) || r.arrived(0, 0) != (step.ready == layout.ReadyAll) {
			t.Errorf("after %v the mailbox has %d KiB, opened %d and the tag %d", step.piece, mailbox.Ready, mailbox.Opened, mailbox.Tag)
		}
	}
}
