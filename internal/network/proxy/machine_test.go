package proxy

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// recorder is a network that keeps the writes that it takes.
type recorder struct {
	rails  []transport.Rail
	writes []transport.Write
	refuse func(transport.Write) error
	shut   []int
}

func (r *recorder) Rails(int) []transport.Rail { return r.rails }

func (r *recorder) Shut(_, rail int, _ error) error {
	r.shut = append(r.shut, rail)
	return nil
}

func (r *recorder) Write(w transport.Write) error {
	if r.refuse != nil {
		if err := r.refuse(w); err != nil {
			return err
		}
	}
	r.writes = append(r.writes, w)
	return nil
}

func sentEvent(w transport.Write) transport.Event {
	return transport.Event{Kind: transport.Sent, Peer: w.Peer, Rail: w.Rail, Tag: w.Tag, Bytes: w.Bytes}
}

// newMachine returns a machine whose links have rails of these speeds.
func newMachine(t testing.TB, r *rank, speeds ...float64) (*Machine, *recorder) {
	t.Helper()
	network := new(recorder)
	for _, speed := range speeds {
		network.rails = append(network.rails, transport.Rail{Speed: speed})
	}
	m, err := NewMachine(r.Config, network, func(*uint32) {})
	if err != nil {
		t.Fatal(err)
	}
	return m, network
}

// flush sends all that has been rung, and returns the writes.
func flush(m *Machine, network *recorder) []transport.Write {
	network.writes = network.writes[:0]
	for done := 0; m.Send(); done = len(network.writes) {
		for _, w := range network.writes[done:] {
			m.Handle(sentEvent(w))
		}
	}
	return network.writes
}

func arrive(m *Machine, peer int, p piece) {
	m.Handle(transport.Event{Kind: transport.Arrived, Peer: peer, Tag: m.codec.encode(p)})
}

func TestASmallMessageTakesTheFewestWrites(t *testing.T) {
	r := newRanks(t, 0, 1<<20, 0, 1)[0]
	m, network := newMachine(t, r, 1, 1)
	fixed, header := mem.SizeOf[layout.FixedHeader](), mem.SizeOf[layout.Header]()
	var total int64
	for n, c := range []struct {
		fault layout.FaultCode
		bytes int64
		want  []int64
	}{
		{layout.FaultNone, 0, []int64{fixed}},
		{layout.FaultBadID, 0, []int64{fixed}},
		{layout.FaultReason, 0, []int64{header}},
		{layout.FaultNone, 1, []int64{fixed, 1}},
		{layout.FaultNone, 80 << 10, []int64{fixed, 80 << 10}},
	} {
		r.address(layout.Round(n), c.bytes)
		r.descriptor(0, layout.Round(n)).Header.Fixed.Fault.Code = c.fault
		r.ring(layout.Round(n), false)
		var got []int64
		for _, w := range flush(m, network) {
			if got, total = append(got, w.Bytes), total+w.Bytes; w.Rail != n%2 {
				t.Errorf("message %d took rail %d; the messages should take the rails in turn, each whole", n, w.Rail)
			}
		}
		if !slices.Equal(got, c.want) || m.Bytes() != total {
			t.Errorf("%+v took writes of %v bytes, and %d of %d were counted", c, got, m.Bytes(), total)
		}
	}
}

func TestRailsShareByTheirSpeeds(t *testing.T) {
	const bytes = 4 << 20
	for _, speeds := range [][]float64{{1, 1}, {400, 100}, {100, 200, 100}} {
		r := newRanks(t, 0, bytes, 0, 1)[0]
		m, network := newMachine(t, r, speeds...)
		r.address(0, bytes)
		r.ring(0, false)
		carried, sum := make([]float64, len(speeds)), 0.0
		for _, w := range flush(m, network) {
			carried[w.Rail] += float64(w.Bytes) / bytes
		}
		for _, speed := range speeds {
			sum += speed
		}
		for rail, speed := range speeds {
			if math.Abs(carried[rail]-speed/sum) > 0.1 {
				t.Errorf("rails of the speeds %v carried the shares %.2f", speeds, carried)
			}
		}
	}
}

func TestLoadsCountBytesAndBusyTimeByRail(t *testing.T) {
	r := newRanks(t, 0, 4096, 0, 1)[0]
	m, network := newMachine(t, r, 1, 1)
	for n := range layout.Round(3) {
		r.address(n, 100)
		r.ring(n, false)
		m.Tick(time.Duration(n) * time.Second)
		m.Send()
		for _, w := range network.writes[2*n:] {
			m.Tick(m.now + time.Millisecond)
			m.Handle(sentEvent(w))
		}
	}
	message := 100 + mem.SizeOf[layout.FixedHeader]()
	want := []Load{{Peer: 1, Bytes: 2 * message, Busy: 4 * time.Millisecond}, {Peer: 1, Rail: 1, Bytes: message, Busy: 2 * time.Millisecond}}
	if got := m.Loads(nil); !slices.Equal(got, want) {
		t.Errorf("the loads are %+v, not %+v", got, want)
	}
}

func TestAFullRailIsPassedOver(t *testing.T) {
	r := newRanks(t, 0, 1<<20, 0, 1)[0]
	m, network := newMachine(t, r, 10, 1)
	network.refuse = func(w transport.Write) error { return []error{transport.ErrFull, nil}[w.Rail] }
	r.address(0, 1<<20)
	r.ring(0, false)
	if flush(m, network); !m.Flushed() || m.Failure() != nil {
		t.Errorf("the message is not out after %d writes; the failure is %v", len(network.writes), m.Failure())
	}
}

func TestLinksTakeTurnsAndAStuckOneHoldsUpNoOther(t *testing.T) {
	r := newRanks(t, 0, 16<<20, 0, 1, 2, 3)[0]
	m, network := newMachine(t, r, 1)
	network.refuse = func(w transport.Write) error { return []error{1: transport.ErrFull, 3: nil}[w.Peer] }
	for n := range layout.Round(2) {
		r.address(n, 16<<20)
		r.ring(n, false)
	}
	var sent [4]int64
	for _, w := range flush(m, network) {
		if sent[w.Peer] += w.Bytes; max(sent[2]-sent[3], sent[3]-sent[2]) > 2*usualPieceBytes {
			t.Fatalf("the links have drifted apart, at %v bytes", sent)
		}
	}
	if min(sent[2], sent[3]) < 32<<20 || m.Flushed() {
		t.Errorf("the links took %v bytes, and Flushed is %v", sent, m.Flushed())
	}
}

func TestAfterNodeHoldsAMessageForTheWholeNode(t *testing.T) {
	r := newRanks(t, 8, 4096, 0, 0, 1, 1)[0]
	m, network := newMachine(t, r, 1)
	r.postHeader(0, 8)
	r.postHeader(1, 4)
	r.ring(8, true)
	if len(flush(m, network)) > 0 || m.Held() != r.peers[1].Mailbox.At(0) {
		t.Fatalf("the writes %v did not wait for rank 1", network.writes)
	}
	if r.postHeader(1, 8); len(flush(m, network)) != 1 || m.Held() != nil {
		t.Fatalf("the writes are %v", network.writes)
	}
}

func TestAnyMessageFitsItsTags(t *testing.T) {
	for _, slotBytes := range []int64{1 << 20, 61 << 20, 488 << 20, 488<<20 + 1, 5 << 30, 100 << 30} {
		r := newRanks(t, 0, 4096, 0, 1)[0]
		r.Group.WireBytes = slotBytes
		m, network := newMachine(t, r, 1, 2)
		const short = 40 << 10
		r.descriptor(0, 0).Runs = [2]layout.Run{{From: short, To: short, Bytes: slotBytes - short}, {Bytes: short}}
		r.ring(0, false)
		var total int64
		writes := flush(m, network)
		for number, w := range writes {
			if want := (piece{0, number, number == len(writes)-1}); m.codec.decode(w.Tag, 0) != want || w.Bytes > transport.MaxWriteBytes {
				t.Fatalf("of %d bytes, the write %+v should be %+v", slotBytes, w, want)
			}
			total += w.Bytes
		}
		if total != slotBytes+mem.SizeOf[layout.FixedHeader]() {
			t.Errorf("%d bytes were sent for a message of %d: %v", total, slotBytes, m.Failure())
		}
	}
	if _, err := newCodec(1 << 40); err == nil {
		t.Error("slots of a terabyte were accepted")
	}
}

func TestASendDescriptorOutsideItsSlotIsRefused(t *testing.T) {
	const slot = 4096
	for _, runs := range [][2]layout.Run{
		{{From: slot, To: slot, Bytes: -1}},
		{{From: slot - 1, To: slot, Bytes: 1}},
		{{From: slot, To: 2 * slot, Bytes: 1}},
		{{From: math.MaxInt64, To: slot, Bytes: 8}},
		{{From: slot, To: slot, Bytes: math.MaxInt64}, {From: slot, To: slot, Bytes: math.MaxInt64}},
		{{From: slot, To: slot, Bytes: slot}, {From: slot, To: slot, Bytes: 1}},
	} {
		r := newRanks(t, 1, slot, 0, 1)[0]
		m, network := newMachine(t, r, 1)
		r.descriptor(0, 1).Runs = runs
		r.ring(1, false)
		if len(flush(m, network)) > 0 || m.Failure() == nil {
			t.Errorf("the runs %v gave the writes %v and the failure %v", runs, network.writes, m.Failure())
		}
	}
}

func TestOnlyARealFailureIsRecorded(t *testing.T) {
	r := newRanks(t, 0, 4096, 0, 1, 2)[0]
	m, network := newMachine(t, r, 1)
	m.Handle(transport.Event{Kind: transport.Failed, Peer: 1, Err: fmt.Errorf("rail 0: %w", transport.ErrPeerClosed)})
	r.ring(0, false)
	if writes := flush(m, network); m.Failure() != nil || len(writes) != 1 || writes[0].Peer != 2 || !m.Flushed() {
		t.Fatalf("after rank 1 closed, the writes are %v and the failure is %v", writes, m.Failure())
	}
	if arrive(m, 1, piece{0, 0, true}); !r.arrived(0, 0) {
		t.Error("a message that came by another rail of the closed link was not announced")
	}
	first := errors.New("the cable is out")
	m.Handle(transport.Event{Kind: transport.Failed, Peer: 2, Err: first})
	m.Handle(transport.Event{Kind: transport.Failed, Peer: 2, Err: errors.New("and so on")})
	if !errors.Is(m.Failure(), first) {
		t.Errorf("the failure is %v", m.Failure())
	}
}

func TestPiecesThatDisagreeOnTheLastFailTheLink(t *testing.T) {
	for _, pieces := range [][]piece{
		{{0, 1, true}, {0, 2, false}, {0, 0, false}},
		{{0, 2, false}, {0, 1, true}, {0, 0, false}},
		{{0, 2, true}, {0, 1, true}, {0, 0, false}},
		{{0, 1, false}, {0, 1, true}, {0, 0, false}},
	} {
		r := newRanks(t, 0, 4096, 0, 1)[0]
		m, _ := newMachine(t, r, 1)
		for _, p := range pieces {
			arrive(m, 1, p)
		}
		if err := m.Failure(); r.arrived(0, 0) || err == nil || !strings.Contains(err.Error(), "rank 1") {
			t.Errorf("after %v, arrival is %v and the failure is %v", pieces, r.arrived(0, 0), err)
		}
	}
}

func TestRepeatsFromThousandsOfRoundsAgoAreIgnored(t *testing.T) {
	first := layout.Round(math.MaxUint32 - 2000)
	r := newRanks(t, first, 4096, 0, 1)[0]
	m, _ := newMachine(t, r, 1)
	for n := first; n != first+4092; n++ {
		arrive(m, 1, piece{n, 0, false})
		if arrive(m, 1, piece{first, 1, true}); r.arrived(0, n) != (n == first) {
			t.Fatalf("in round %d, arrival is %v after the last piece of round %d", n, r.arrived(0, n), first)
		}
		if arrive(m, 1, piece{n, 1, true}); !r.arrived(0, n) || m.Failure() != nil {
			t.Fatalf("round %d did not arrive: %v", n, m.Failure())
		}
	}
}

// FuzzEvents checks that no events make a machine panic, or announce a message
// of which it has not had every piece.
func FuzzEvents(f *testing.F) {
	for seed := range uint64(300) {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, seed uint64) {
		random := rand.New(rand.NewPCG(seed, 0))
		first := layout.Round(-random.Int32N(8))
		r := newRanks(t, first, 4096, 0, 1)[0]
		m, _ := newMachine(t, r, 1)
		seen := map[transport.Tag]bool{}
		complete := func(n layout.Round) bool {
			for number := 0; number < m.codec.pieces(); number++ {
				if seen[m.codec.encode(piece{n, number, true})] {
					return true
				} else if !seen[m.codec.encode(piece{n, number, false})] {
					break
				}
			}
			return false
		}
		for range 300 {
			// Most tags are near the truth, since few random ones name a live round.
			n := m.links[0].oldest + layout.Round(random.IntN(8)-2)
			last := int(n % 3)
			number := random.IntN(last + 1)
			e := transport.Event{Kind: transport.Arrived, Peer: 1, Tag: m.codec.encode(piece{n, number, number == last})}
			switch random.IntN(40) {
			case 0:
				e.Tag ^= 1 << random.IntN(32)
			case 1:
				e = transport.Event{
					Kind: transport.Kind(random.IntN(3)), Tag: transport.Tag(random.Uint32()),
					Peer: random.IntN(5) - 1, Rail: random.IntN(4) - 1, Bytes: random.Int64(),
				}
			}
			seen[e.Tag] = seen[e.Tag] || e.Kind == transport.Arrived && e.Peer == 1
			m.Handle(e)
			for slot := range layout.Round(layout.Slots) {
				if tag := r.mailbox(0, slot).Tag; tag != 0 && !complete(layout.Round(tag)&^(layout.Slots-1)|slot) {
					t.Fatalf("the event %+v announced the tag %#x in slot %d", e, tag, slot)
				}
			}
		}
	})
}

func TestAMessageIsCutForEveryPathOfARail(t *testing.T) {
	for _, c := range []struct {
		paths  int
		bytes  int64
		pieces int
	}{{1, 956 << 10, 1}, {4, 956 << 10, 4}, {4, 80 << 10, 1}, {8, 32 << 20, 16}} {
		r := newRanks(t, 0, int(c.bytes), 0, 1)[0]
		network := &recorder{rails: []transport.Rail{{Speed: 1, Paths: c.paths}}}
		m, err := NewMachine(r.Config, network, func(*uint32) {})
		if err != nil {
			t.Fatal(err)
		}
		r.address(0, c.bytes)
		r.ring(0, false)
		if m.Send(); len(network.writes) != 1+c.pieces {
			t.Errorf("%+v: the header and %d pieces are under way at once", c, len(network.writes)-1)
		}
	}
}
