package proxy

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/transport"
)

const (
	// boxBytes is the room for one message, which is then up to five pieces.
	boxBytes        = 200 << 10
	simulatedRounds = 24
)

// simulation runs machines under a seeded scheduler that may do anything next:
// ring, post, send, land a write, report it sent, repeat an old arrival or finish
// a round. A write reads its source as it lands.
type simulation struct {
	t      *testing.T
	random *rand.Rand
	pool   []byte
	ranks  []*simulated
}

type simulated struct {
	*rank
	machine *Machine
	network *recorder
	// These count the rounds that it has rung, posted to its node, and finished.
	rung, posted, finished layout.Round
	// unreported holds Sent events, and arrivals all that have been reported.
	unreported, arrivals []transport.Event
}

// content returns the message from one rank to another in a round.
func (s *simulation) content(from, to int, n layout.Round) (letter layout.Letter, rows []byte) {
	random := rand.New(rand.NewPCG(uint64(from<<16|to), uint64(n)))
	letter.Header.Plan = random.Uint64()
	if random.IntN(5) == 0 {
		letter.Header.Fault.Code = layout.FaultReason
		copy(letter.Reason[:], s.pool[random.IntN(boxBytes):])
	}
	return letter, s.pool[random.IntN(boxBytes):][:[]int{0, random.IntN(100), random.IntN(boxBytes + 1)}[random.IntN(3)]]
}

// box returns where a round's message to or from a peer lies in the wire slots.
func (r *simulated) box(n layout.Round, peer int32, outgoing bool) int64 {
	if outgoing {
		peer += r.Group.Ranks
	}
	return int64(n.Slot())*r.Group.WireBytes + int64(peer)*boxBytes
}

// fill writes the rows of a round, as the device or the other ranks of its node do.
func (s *simulation) fill(r *simulated, n layout.Round) {
	for _, link := range r.links {
		_, rows := s.content(int(r.Group.Rank), int(link.Rank), n)
		copy(r.memory[WireRegion][r.box(n, link.Rank, true):], rows)
	}
}

func afterNode(n layout.Round) bool { return n%3 == 0 }

func (s *simulation) ring(r *simulated) {
	n := r.First + r.rung
	for i, link := range r.links {
		letter, rows := s.content(int(r.Group.Rank), int(link.Rank), n)
		from, to, cut := r.box(n, link.Rank, true), r.box(n, r.Group.Rank, false), s.random.Int64N(int64(len(rows))+1)
		*r.waybill(i, n) = layout.Waybill{Letter: letter, Runs: [2]layout.Run{
			{From: from + cut, To: to + cut, Bytes: int64(len(rows)) - cut}, {From: from, To: to, Bytes: cut},
		}}
	}
	if !afterNode(n) {
		s.fill(r, n)
	}
	r.ring(n, afterNode(n))
	r.rung++
}

// post gives a rank the letters of its node, which complete the rows that wait for them.
func (s *simulation) post(r *simulated) {
	n := r.First + r.posted
	if afterNode(n) {
		s.fill(r, n)
	}
	for _, member := range r.members {
		r.hear(member, n)
	}
	r.posted++
}

func (s *simulation) finish(r *simulated) {
	n, all := r.First+r.finished, true
	for i, link := range r.links {
		if !r.arrived(i, n) {
			all = false
			continue
		}
		letter, rows := s.content(int(link.Rank), int(r.Group.Rank), n)
		got := r.mail(i, n).Letter
		if letter.Header.Fault.Code != layout.FaultReason {
			clear(got.Reason[:])
		}
		if got != letter || !bytes.HasPrefix(r.memory[WireRegion][r.box(n, link.Rank, false):], rows) {
			s.t.Fatalf("rank %d was told of a wrong message from rank %d in round %d", r.Group.Rank, link.Rank, n)
		}
	}
	if all {
		r.finished++
	}
}

func take[T any](random *rand.Rand, from *[]T) T {
	i := random.IntN(len(*from))
	v := (*from)[i]
	*from = slices.Delete(*from, i, i+1)
	return v
}

func (s *simulation) land(r *simulated) {
	w := take(s.random, &r.network.writes)
	to := s.ranks[w.Peer]
	copy(to.memory[w.Dst.Region][w.Dst.Offset:][:w.Bytes], r.memory[w.Src.Region][w.Src.Offset:][:w.Bytes])
	arrival := transport.Event{Kind: transport.Arrived, Peer: int(r.Group.Rank), Rail: w.Rail, Tag: w.Tag}
	to.machine.Handle(arrival)
	to.arrivals, r.unreported = append(to.arrivals, arrival), append(r.unreported, sentEvent(w))
}

func (s *simulation) step(r *simulated) {
	switch action := s.random.IntN(10); {
	case action == 0 && r.rung < min(r.finished+2, simulatedRounds):
		s.ring(r)
	case action == 1 && r.posted < r.rung:
		s.post(r)
	case action == 2 && r.finished < r.posted:
		s.finish(r)
	case action == 3:
		r.machine.Send()
	case action == 4 && len(r.arrivals) > 0:
		r.machine.Handle(r.arrivals[s.random.IntN(len(r.arrivals))])
	case action >= 8 && len(r.unreported) > 0:
		r.machine.Handle(take(s.random, &r.unreported))
	case action >= 5 && len(r.network.writes) > 0:
		s.land(r)
	}
}

func TestMessagesAreWholeWhateverTheOrder(t *testing.T) {
	pool := make([]byte, 2*boxBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(pool)
	topologies := [][]int{{0, 1}, {0, 0, 0, 1}, {0, 1, 2}, {0, 1, 0, 1, 2}}
	for seed := range 40 {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			s := simulation{t: t, random: rand.New(rand.NewPCG(uint64(seed), 0)), pool: pool}
			nodes := topologies[seed%len(topologies)]
			for _, r := range newRanks(t, layout.Round(-seed/2), 2*len(nodes)*boxBytes, nodes...) {
				machine, network := newMachine(t, r, []float64{1, 3, 2}[:1+seed%3]...)
				network.refuse = func(transport.Write) error { return []error{transport.ErrFull, nil, nil}[s.random.IntN(3)] }
				s.ranks = append(s.ranks, &simulated{rank: r, machine: machine, network: network})
			}
			busy := func(r *simulated) bool { return r.finished < simulatedRounds || !r.machine.Quiet() }
			for steps := 0; slices.ContainsFunc(s.ranks, busy); steps++ {
				// A rank takes many steps at a time, so that it gets well ahead.
				r := s.ranks[s.random.IntN(len(s.ranks))]
				for range s.random.IntN(60) {
					s.step(r)
				}
				if err := r.machine.Failure(); err != nil || steps > 1e5 {
					t.Fatalf("after %d turns, rank %d has finished %d rounds: %v", steps, r.Group.Rank, r.finished, err)
				}
			}
		})
	}
}
