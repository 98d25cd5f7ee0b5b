package transporttest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/shunter-ep/shunter/internal/network/transport"
)

// Contract checks the promises of transport.Endpoint. open must be able to give
// each rank two rails. Arrivals may be repeated, as a caller must allow.
func Contract(t *testing.T, open Opener) {
	for _, c := range []struct {
		name string
		run  func(*testing.T, Opener)
	}{
		{"AllToAll", allToAll},
		{"SizesFromZeroTo4MiB", sizes},
		{"FullQueueLosesNothing", fullQueue},
		{"BadWritesAreRefused", badWrites},
		{"UnequalRailsAndSparsePeers", unequal},
		{"ArrivalEndsSleep", arrivalEndsSleep},
		{"BacklogEndsSleep", backlogEndsSleep},
		{"WakeAndTimeoutEndSleep", wakeEndsSleep},
		{"CloseKeepsSentData", closeKeepsData},
		{"SurvivesALostPeer", lostPeer},
		{"NothingLandsFromAShutRail", shutRail},
		{"NothingLandsAfterClose", closeAmidBursts},
		{"SetUpFailsOnAllRanks", setUpFails},
		{"NoAllocations", noAllocations},
		{"NoLeaks", noLeaks},
		{"Measure", measure},
	} {
		t.Run(c.name, func(t *testing.T) { c.run(t, open) })
	}
}

func twoRails(n int) []transport.Job {
	jobs := Jobs(n)
	for i := range jobs {
		jobs[i].Rails = 2
	}
	return jobs
}

func noise(n int, seed uint64) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b)
	return b
}

func at(region, offset int) transport.Place {
	return transport.Place{Region: region, Offset: int64(offset)}
}

func (r *Rank) has(kind transport.Kind, peer int, tag transport.Tag) bool {
	return slices.ContainsFunc(r.Events, func(e transport.Event) bool { return e.Kind == kind && e.Peer == peer && e.Tag == tag })
}

// allToAll runs each rank on its own goroutine. A piece is checked the moment it arrives,
// and its source is overwritten the moment it is sent.
func allToAll(t *testing.T, open Opener) {
	const n, pieces, pieceBytes = 3, 24, 20_001
	ranks := Connect(t, open, twoRails(n), n*pieces*pieceBytes, n*pieces*pieceBytes)
	content := func(from, to, piece int) []byte { return noise(pieceBytes, uint64(from<<16|to<<8|piece)) }
	offset := func(rank, piece int) int { return (rank*pieces + piece) * pieceBytes }
	var finished atomic.Int32
	Must(t, Each(n, func(me int) error {
		r := ranks[me]
		var writes []transport.Write
		awaited := map[transport.Event]bool{}
		for piece := range pieces {
			for _, peer := range Others(me, n) {
				copy(r.Memory[0][offset(peer, piece):], content(me, peer, piece))
				w := transport.Write{Peer: peer, Rail: piece % 2, Src: at(0, offset(peer, piece)), Dst: at(1, offset(me, piece)), Bytes: pieceBytes, Tag: transport.MaxTag - transport.Tag(piece)}
				writes = append(writes, w)
				awaited[transport.Event{Kind: transport.Sent, Peer: peer, Rail: w.Rail, Tag: w.Tag, Bytes: w.Bytes}] = true
				awaited[transport.Event{Kind: transport.Arrived, Peer: peer, Rail: w.Rail, Tag: w.Tag}] = true
			}
		}
		events := make([]transport.Event, 5)
		for left, start := len(awaited), time.Now(); finished.Load() < n; r.Sleep(time.Millisecond) {
			if time.Since(start) > waitLimit {
				return fmt.Errorf("%d events never came", left)
			}
			for len(writes) > 0 && r.Write(writes[0]) == nil {
				writes = writes[1:]
			}
			for _, e := range events[:r.Poll(events)] {
				fresh, known := awaited[e]
				if !known || !fresh && e.Kind == transport.Sent {
					return fmt.Errorf("unexpected event %+v", e)
				}
				piece := int(transport.MaxTag - e.Tag)
				if e.Kind == transport.Sent {
					clear(r.Memory[0][offset(e.Peer, piece):][:pieceBytes])
				} else if !bytes.Equal(r.Memory[1][offset(e.Peer, piece):][:pieceBytes], content(e.Peer, me, piece)) {
					return fmt.Errorf("piece %d from rank %d is wrong on arrival", piece, e.Peer)
				}
				if awaited[e] = false; fresh {
					if left--; left == 0 {
						finished.Add(1)
					}
				}
			}
		}
		return nil
	}))
}

func sizes(t *testing.T, open Opener) {
	const regionBytes = 4<<20 + 7
	ranks := Connect(t, open, twoRails(2), regionBytes)
	from, to := ranks[0], ranks[1]
	copy(from.Memory[0], noise(regionBytes, 1))
	for i, size := range []int{0, 1, 15, 17, 64, 4096, 16<<10 - 16, 16<<10 + 1, 1 << 20, 4 << 20} {
		// The write ends at the last byte of the destination.
		tag, start := transport.Tag(i), regionBytes-size
		Post(t, ranks, from, transport.Write{Peer: 1, Rail: i % 2, Src: at(0, 3), Dst: at(0, start), Bytes: int64(size), Tag: tag})
		Until(t, ranks, func() bool { return to.has(transport.Arrived, 0, tag) && from.has(transport.Sent, 1, tag) })
		want := make([]byte, regionBytes)
		copy(want[start:], from.Memory[0][3:])
		if !bytes.Equal(to.Memory[0], want) {
			t.Fatalf("a write of %d bytes left the wrong contents", size)
		}
	}
}

// fullQueue writes to a peer that does not poll until the transport pushes back.
func fullQueue(t *testing.T, open Opener) {
	const pieceBytes, limit = 1 << 10, 1 << 16
	ranks := Connect(t, open, twoRails(2), pieceBytes)
	accepted := 0
	for ; ; accepted++ {
		err := ranks[0].Write(transport.Write{Peer: 1, Bytes: pieceBytes, Tag: transport.Tag(accepted)})
		if errors.Is(err, transport.ErrFull) {
			break
		}
		if err != nil || accepted == limit {
			t.Fatalf("write %d returned %v, and none returned ErrFull", accepted, err)
		}
	}
	seen := map[transport.Tag]bool{}
	Until(t, ranks, func() bool {
		for _, e := range ranks[1].Events {
			seen[e.Tag] = true
		}
		ranks[1].Events = nil
		return len(seen) >= accepted && len(ranks[0].Events) >= accepted
	})
	if sent := ranks[0].Count(transport.Sent); sent != accepted || len(seen) != accepted || seen[transport.Tag(accepted)] {
		t.Fatalf("of %d accepted writes, %d were sent and %d arrived", accepted, sent, len(seen))
	}
}

func badWrites(t *testing.T, open Opener) {
	ranks := ConnectSome(t, open, twoRails(2), func(rank int) ([]int, []int) { return []int{1 - rank}, []int{8192 >> rank} })
	copy(ranks[0].Memory[0], noise(8192, 1))
	for name, w := range map[string]transport.Write{
		"past the peer's smaller region": {Peer: 1, Bytes: 4097},
		"one byte past the end":          {Peer: 1, Dst: at(0, 4089), Bytes: 8},
		"empty but past the end":         {Peer: 1, Dst: at(0, 4097)},
		"past the source":                {Peer: 1, Src: at(0, 8190), Bytes: 8},
		"negative offset":                {Peer: 1, Dst: at(0, -1), Bytes: 8},
		"overflowing offset":             {Peer: 1, Dst: at(0, math.MaxInt64), Bytes: 8},
		"offset that wraps at 32 bits":   {Peer: 1, Dst: at(0, 1<<32), Bytes: 8},
		"negative length":                {Peer: 1, Bytes: -1},
		"the transport's own region":     {Peer: 1, Dst: at(1, 0), Bytes: 8},
		"negative region":                {Peer: 1, Src: at(-1, 0), Bytes: 8},
		"no such rail":                   {Peer: 1, Rail: 2},
		"itself":                         {Peer: 0},
		"no such rank":                   {Peer: 2},
		"wide tag":                       {Peer: 1, Tag: transport.MaxTag + 1},
	} {
		if err := ranks[0].Write(w); !errors.Is(err, transport.ErrRefused) {
			t.Errorf("%s: got %v, want ErrRefused", name, err)
		}
	}
	Post(t, ranks, ranks[0], transport.Write{Peer: 1, Tag: 7})
	Until(t, ranks, func() bool { return ranks[1].has(transport.Arrived, 0, 7) })
	if ranks[1].has(transport.Arrived, 0, 0) || !bytes.Equal(ranks[1].Memory[0], make([]byte, 4096)) {
		t.Error("a refused write landed")
	}
}

// unequal links rank 1, which has one port, to ranks 0 and 3, which have two.
// Rank 2 has no peer.
func unequal(t *testing.T, open Opener) {
	jobs := twoRails(4)
	jobs[1].Rails = 1
	peers := [][]int{{1}, {3, 0}, nil, {1}}
	ranks := ConnectSome(t, open, jobs, func(rank int) ([]int, []int) { return peers[rank], []int{64} })
	for me, r := range ranks {
		for peer := range ranks {
			rails := r.Rails(peer)
			if linked := slices.Contains(peers[me], peer); linked && len(rails) != 2 || !linked && len(rails) != 0 {
				t.Fatalf("rank %d has the rails %v to rank %d", me, rails, peer)
			}
			for rail, info := range rails {
				if info.Name == "" || info.Speed <= 0 || info.Speed != ranks[peer].Rails(me)[rail].Speed {
					t.Errorf("rank %d describes rail %d to rank %d as %+v", me, rail, peer, info)
				}
				tag := transport.Tag(1 + 2*me + rail)
				r.Memory[0][0] = byte(tag)
				Post(t, ranks, r, transport.Write{Peer: peer, Rail: rail, Dst: at(0, int(tag)), Bytes: 1, Tag: tag})
				Until(t, ranks, func() bool { return ranks[peer].has(transport.Arrived, me, tag) && r.has(transport.Sent, peer, tag) })
				if !slices.Contains(ranks[peer].Events, transport.Event{Kind: transport.Arrived, Peer: me, Rail: rail, Tag: tag}) {
					t.Errorf("rail %d from rank %d is not named in %+v", rail, me, ranks[peer].Events)
				}
				if got := ranks[peer].Memory[0][tag]; got != byte(tag) {
					t.Errorf("rail %d from rank %d to rank %d delivered %d, want %d", rail, me, peer, got, tag)
				}
			}
		}
	}
}

// arrivalEndsSleep plays ping-pong between ranks that would oversleep the test
// if one wake-up were lost.
func arrivalEndsSleep(t *testing.T, open Opener) {
	const turns = 200
	ranks := Connect(t, open, twoRails(2), 64)
	Must(t, Each(2, func(me int) error {
		r, events, sent, arrived := ranks[me], make([]transport.Event, 1), 0, 0
		for posted, start := 0, time.Now(); sent < turns || arrived < turns; {
			if time.Since(start) > waitLimit {
				return fmt.Errorf("slept through an event after %d arrivals", arrived)
			}
			if posted < turns && posted <= arrived-me {
				if err := r.Write(transport.Write{Peer: 1 - me, Rail: posted % 2, Dst: at(0, 8), Bytes: 8, Tag: transport.Tag(posted + 1)}); err != nil {
					return err
				}
				posted++
			}
			switch {
			case r.Poll(events) == 0:
				r.Sleep(waitLimit)
			case events[0].Kind == transport.Sent:
				sent++
			default:
				arrived = max(arrived, int(events[0].Tag))
			}
		}
		return nil
	}))
}

// backlogEndsSleep lets more writes pile up than any one poll takes, at a rank that
// sleeps after every poll.
func backlogEndsSleep(t *testing.T, open Opener) {
	ranks := Connect(t, open, twoRails(3), 64)
	posted := 0
	for _, r := range ranks[1:] {
		for range 128 {
			if r.Write(transport.Write{Peer: 0, Tag: transport.Tag(posted)}) == nil {
				posted++
			}
		}
	}
	start := time.Now()
	Until(t, ranks[1:], func() bool { return time.Since(start) > 200*time.Millisecond })
	var done atomic.Bool
	var receiver sync.WaitGroup
	defer receiver.Wait()
	receiver.Go(func() {
		defer done.Store(true)
		events := make([]transport.Event, 64)
		for seen := map[transport.Tag]bool{}; len(seen) < posted && time.Since(start) < waitLimit; {
			ranks[0].Sleep(waitLimit)
			for _, e := range events[:ranks[0].Poll(events)] {
				seen[e.Tag] = true
			}
		}
	})
	Until(t, ranks[1:], done.Load)
	if time.Since(start) >= waitLimit {
		t.Error("the receiver slept on writes that had arrived")
	}
}

func wakeEndsSleep(t *testing.T, open Opener) {
	r := Connect(t, open, twoRails(2), 64)[0]
	start := time.Now()
	r.Wake()
	r.Sleep(waitLimit)
	for range 100 {
		var woken atomic.Bool
		go func() { woken.Store(true); r.Wake() }()
		for !woken.Load() {
			r.Sleep(waitLimit)
		}
	}
	if time.Since(start) >= waitLimit {
		t.Fatal("a Wake was lost")
	}
	// An idle endpoint really sleeps: it does not return at once, over and over.
	sleeps, events := 0, make([]transport.Event, 4)
	for start := time.Now(); time.Since(start) < 100*time.Millisecond; sleeps++ {
		r.Poll(events)
		r.Sleep(10 * time.Millisecond)
	}
	if sleeps > 30 {
		t.Errorf("%d sleeps of 10 ms fitted in 100 ms", sleeps)
	}
}

// closeKeepsData closes a rank as soon as its writes are Sent. The peer writes to
// it before and after that, which would reset a plain socket.
func closeKeepsData(t *testing.T, open Opener) {
	const pieces, pieceBytes = 8, 256 << 10
	ranks := Connect(t, open, twoRails(2), pieces*pieceBytes, 64)
	from, to := ranks[0], ranks[1]
	want := noise(pieces*pieceBytes, 2)
	copy(from.Memory[0], want)
	for i := range pieces {
		Post(t, ranks, from, transport.Write{Peer: 1, Rail: i % 2, Src: at(0, i*pieceBytes), Dst: at(0, i*pieceBytes), Bytes: pieceBytes, Tag: transport.Tag(i)})
	}
	Until(t, []*Rank{to, from}, func() bool { return from.Count(transport.Sent) == pieces })
	// These may fail, if the transport has noticed the Close.
	writeBack := func() {
		for rail := range 2 {
			_ = to.Write(transport.Write{Peer: 0, Rail: rail, Src: at(1, 0), Dst: at(1, 0), Bytes: 64})
		}
	}
	writeBack()
	for range 2 {
		if err := from.Close(); err != nil {
			t.Fatal(err)
		}
	}
	clear(from.Memory[0])
	writeBack()
	for i := range transport.Tag(pieces) {
		Until(t, ranks[1:], func() bool { return to.has(transport.Arrived, 0, i) })
	}
	if !bytes.Equal(to.Memory[0], want) {
		t.Error("the data that was sent before Close is wrong")
	}
	from.Wake()
	from.Sleep(time.Millisecond)
	if err := from.Write(transport.Write{Peer: 1}); !errors.Is(err, transport.ErrClosed) || from.Poll(make([]transport.Event, 1)) != 0 {
		t.Errorf("after Close, Write returned %v or Poll returned an event", err)
	}
}

// lostPeer checks that writes to a rank that has gone harm no other link.
func lostPeer(t *testing.T, open Opener) {
	ranks := Connect(t, open, twoRails(3), 4096)
	if err := ranks[2].Close(); err != nil {
		t.Fatal(err)
	}
	for i := range transport.Tag(20) {
		if err := ranks[0].Write(transport.Write{Peer: 2, Bytes: 4096}); errors.Is(err, transport.ErrRefused) {
			t.Fatal(err)
		}
		Post(t, ranks[:2], ranks[0], transport.Write{Peer: 1, Bytes: 4096, Tag: i})
		Until(t, ranks[:2], func() bool { return ranks[1].has(transport.Arrived, 0, i) && ranks[0].has(transport.Sent, 1, i) })
	}
	for _, e := range ranks[0].Events {
		if e.Kind != transport.Failed {
			continue
		}
		if e.Peer != 2 || !strings.Contains(e.Err.Error(), "rank 2") {
			t.Errorf("the failure %+v does not name rank 2", e)
		}
		if err := ranks[0].Write(transport.Write{Peer: 2, Rail: e.Rail}); err == nil || errors.Is(err, transport.ErrFull) {
			t.Errorf("a write to a failed link returned %v", err)
		}
	}
}

func setUpFails(t *testing.T, open Opener) {
	region, _ := Region(t, 4096)
	one := []transport.Region{region}
	for want, wrong := range map[string]struct {
		peers   []int
		regions []transport.Region
	}{
		"rank 0 lists rank 1 as a peer, but not": {[]int{2}, one},
		"but rank 1 has 2":                       {[]int{0, 2}, []transport.Region{region, region}},
		"region 0 has 0 bytes":                   {[]int{0, 2}, []transport.Region{{}}},
		"rank 9 cannot be a peer of rank 1":      {[]int{0, 2, 9}, one},
	} {
		jobs := twoRails(3)
		for rank, err := range Each(3, func(rank int) error {
			peers, regions := Others(rank, 3), one
			if rank == 1 {
				peers, regions = wrong.peers, wrong.regions
			}
			_, err := open(t.Context(), jobs[rank], peers, regions)
			return err
		}) {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("rank %d got %v, want %q", rank, err, want)
			}
		}
	}
}

func noAllocations(t *testing.T, open Opener) {
	ranks := Connect(t, open, twoRails(2), 64<<10)
	events, tag := make([]transport.Event, 8), transport.Tag(0)
	start := time.Now()
	turn := func() {
		tag++
		if err := ranks[0].Write(transport.Write{Peer: 1, Rail: int(tag % 2), Bytes: 32 << 10, Tag: tag}); err != nil {
			t.Fatal(err)
		}
		ranks[1].Wake()
		for sent, arrived := false, false; !sent || !arrived; {
			for _, r := range ranks {
				r.Sleep(20 * time.Microsecond)
				for _, e := range events[:r.Poll(events)] {
					sent = sent || e.Tag == tag && e.Kind == transport.Sent
					arrived = arrived || e.Tag == tag && e.Kind == transport.Arrived
				}
			}
			if time.Since(start) > waitLimit {
				t.Fatal("a write never finished")
			}
		}
	}
	if allocations := testing.AllocsPerRun(100, turn); allocations != 0 && !lossyPools {
		t.Errorf("a write costs %v allocations", allocations)
	}
}

func noLeaks(t *testing.T, open Opener) {
	descriptors := func() int {
		entries, err := os.ReadDir("/dev/fd")
		if err != nil {
			t.Fatal(err)
		}
		return len(entries)
	}
	cycle := func(t *testing.T) { Connect(t, open, twoRails(3), 4096) }
	t.Run("first", cycle) // A library may keep what it opens when it is loaded.
	before, goroutines := descriptors(), goleak.IgnoreCurrent()
	t.Run("again", cycle)
	t.Run("failing", func(t *testing.T) { setUpFails(t, open) })
	goleak.VerifyNone(t, goroutines)
	if after := descriptors(); after > before {
		t.Errorf("%d descriptors became %d", before, after)
	}
}

func measure(t *testing.T, open Opener) {
	const window = 3 << 20
	ranks := Connect(t, open, twoRails(2), window, window)
	for i, r := range ranks {
		copy(r.Memory[0], noise(window, uint64(i)))
	}
	ctx, cancel := context.WithTimeout(t.Context(), waitLimit)
	defer cancel()
	Must(t, Each(2, func(me int) error {
		_, err := transport.Measure(ctx, ranks[me], transport.Load{Peers: []int{1 - me}, BytesPerPeer: window - 5, Dst: at(1, 0), WindowBytes: window})
		return err
	}))
	for i, r := range ranks {
		if !bytes.Equal(r.Memory[1], append(noise(window, uint64(1-i))[:window-5], 0, 0, 0, 0, 0)) {
			t.Errorf("rank %d did not receive exactly the measured bytes", i)
		}
	}
}
