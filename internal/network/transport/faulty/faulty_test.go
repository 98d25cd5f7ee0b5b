package faulty_test

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/faulty"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/tcp"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
)

func TestContract(t *testing.T) {
	transporttest.Contract(t, func(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error) {
		inner, err := link.Connect(ctx, job, tcp.New(job), peers, regions)
		if err != nil {
			return nil, err
		}
		return faulty.Wrap(inner, uint64(job.Rank), transporttest.LosslessFaults()), nil
	})
}

// mirror is an endpoint whose writes are sent, and arrive back at it, at once.
type mirror struct {
	transport.Endpoint
	writes []transport.Write
	times  []time.Time
	events []transport.Event
}

func (m *mirror) Write(w transport.Write) error {
	m.writes, m.times = append(m.writes, w), append(m.times, time.Now())
	m.events = append(m.events,
		transport.Event{Kind: transport.Sent, Peer: w.Peer, Rail: w.Rail, Tag: w.Tag},
		transport.Event{Kind: transport.Arrived, Peer: w.Peer, Tag: w.Tag})
	return nil
}

func (m *mirror) Poll(events []transport.Event) int {
	n := copy(events, m.events)
	m.events = m.events[n:]
	return n
}

func (m *mirror) Sleep(timeout time.Duration) {
	if len(m.events) == 0 {
		time.Sleep(timeout)
	}
}

const writes = 400

// play spreads writes over two rails to each of two peers, and returns the tags
// of each kind of event in the following second.
func play(t *testing.T, e *faulty.Endpoint) (sent, arrived []transport.Tag) {
	for i := range writes {
		if err := e.Write(transport.Write{Peer: i / 2 % 2, Rail: i % 2, Tag: transport.Tag(i)}); err != nil {
			t.Fatal(err)
		}
	}
	events := make([]transport.Event, 7)
	for end := time.Now().Add(time.Second); time.Now().Before(end); e.Sleep(time.Until(end)) {
		for _, event := range events[:e.Poll(events)] {
			if event.Kind == transport.Sent {
				sent = append(sent, event.Tag)
			} else {
				arrived = append(arrived, event.Tag)
			}
		}
	}
	if len(sent) != writes {
		t.Errorf("%d writes were reported sent, want %d", len(sent), writes)
	}
	return sent, arrived
}

func TestSeedFixesTheHistory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, a := play(t, faulty.Wrap(new(mirror), 1, transporttest.LosslessFaults()))
		_, b := play(t, faulty.Wrap(new(mirror), 1, transporttest.LosslessFaults()))
		_, c := play(t, faulty.Wrap(new(mirror), 2, transporttest.LosslessFaults()))
		if !slices.Equal(a, b) || slices.Equal(a, c) {
			t.Error("the order of arrivals is not a function of the seed")
		}
		if slices.IsSorted(a) || len(a) <= writes {
			t.Errorf("%d arrivals were not reordered and repeated", len(a))
		}
		if slices.Sort(a); len(slices.Compact(a)) != writes {
			t.Error("a write was lost")
		}
	})
}

func TestLinksHaveUnequalDelaysAndReadLate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inner, start := new(mirror), time.Now()
		play(t, faulty.Wrap(inner, 1, faulty.Faults{Delay: time.Millisecond}))
		delays := map[faulty.Link]time.Duration{}
		for i, w := range inner.writes {
			delay, l := inner.times[i].Sub(start), faulty.Link{Peer: w.Peer, Rail: w.Rail}
			if earlier, ok := delays[l]; delay <= 0 || delay > time.Millisecond || ok && earlier != delay {
				t.Fatalf("a write on %+v was let go after %v, and the one before after %v", l, delay, earlier)
			}
			delays[l] = delay
		}
		if delays[faulty.Link{Peer: 0, Rail: 0}] == delays[faulty.Link{Peer: 0, Rail: 1}] {
			t.Errorf("the rails have equal delays: %v", delays)
		}
	})
}

func TestStallsAndLateSentEvents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inner, start := new(mirror), time.Now()
		play(t, faulty.Wrap(inner, 1, faulty.Faults{StallChance: 0.1, Stall: time.Second / 2}))
		if first := slices.IndexFunc(inner.times, start.Add(time.Second/2).Equal); first < writes*8/10 || first > writes*95/100 {
			t.Errorf("%d of %d writes were not stalled, want about 90%%", first, writes)
		}
		if sent, arrived := play(t, faulty.Wrap(new(mirror), 1, faulty.Faults{SentDelay: time.Millisecond})); slices.IsSorted(sent) || !slices.IsSorted(arrived) {
			t.Error("SentDelay must reorder Sent events, and only those")
		}
	})
}

func TestDropsCanBeSwitched(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := faulty.Wrap(new(mirror), 1, faulty.Faults{DropChance: 0.25})
		if _, arrived := play(t, e); len(arrived) < 270 || len(arrived) > 330 {
			t.Errorf("%d of %d writes arrived, want about 300", len(arrived), writes)
		}
		for cut, survivors := range map[faulty.Link][]transport.Tag{{Peer: 1, Rail: 0}: {0, 1, 3}, {Peer: faulty.Any, Rail: 1}: {0, 2}, {Peer: 0, Rail: faulty.Any}: {2, 3}, {Peer: 5, Rail: 5}: {0, 1, 2, 3}} {
			e.Set(faulty.Faults{Cut: []faulty.Link{cut}})
			if _, arrived := play(t, e); len(arrived) != len(survivors)*writes/4 || !slices.Equal(arrived[:len(survivors)], survivors) {
				t.Errorf("with %+v cut, the arrivals were %v", cut, arrived)
			}
		}
	})
}
