// Package transporttest holds the contract that every transport must pass, and
// the means to run several ranks in one test process.
package transporttest

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// waitLimit bounds every wait. It allows for an emulated machine.
const waitLimit = time.Minute

// Opener connects one rank over the transport under test.
type Opener func(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error)

// Rank is a connected endpoint and the memory of its regions.
type Rank struct {
	transport.Endpoint
	Memory [][]byte
	// Events holds what Until has polled.
	Events []transport.Event
}

// Region maps zeroed host memory until the test ends.
func Region(t testing.TB, bytes int) (transport.Region, []byte) {
	t.Helper()
	memory, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(memory) })
	return transport.Region{Addr: mem.Of(memory), Bytes: int64(bytes)}, memory
}

// Others returns all of n ranks but one.
func Others(rank, n int) []int {
	var peers []int
	for peer := range n {
		if peer != rank {
			peers = append(peers, peer)
		}
	}
	return peers
}

// Connect links every job to every other, with regions of the given sizes, until
// the test ends.
func Connect(t testing.TB, open Opener, jobs []transport.Job, regionBytes ...int) []*Rank {
	t.Helper()
	return ConnectSome(t, open, jobs, func(rank int) ([]int, []int) { return Others(rank, len(jobs)), regionBytes })
}

// ConnectSome is Connect with each rank's own peers and region sizes.
func ConnectSome(t testing.TB, open Opener, jobs []transport.Job, shape func(rank int) (peers, regionBytes []int)) []*Rank {
	t.Helper()
	ranks := make([]*Rank, len(jobs))
	peers := make([][]int, len(jobs))
	regions := make([][]transport.Region, len(jobs))
	for i := range ranks {
		var sizes []int
		peers[i], sizes = shape(i)
		ranks[i] = new(Rank)
		for _, bytes := range sizes {
			region, memory := Region(t, bytes)
			regions[i], ranks[i].Memory = append(regions[i], region), append(ranks[i].Memory, memory)
		}
	}
	t.Cleanup(func() {
		Must(t, Each(len(ranks), func(i int) error {
			if ranks[i].Endpoint == nil {
				return nil
			}
			return ranks[i].Close()
		}))
	})
	Must(t, Each(len(jobs), func(i int) (err error) {
		ranks[i].Endpoint, err = open(t.Context(), jobs[i], peers[i], regions[i])
		return err
	}))
	return ranks
}

// Must ends the test if any rank has an error.
func Must(t testing.TB, errs []error) {
	t.Helper()
	for rank, err := range errs {
		if err != nil {
			t.Fatalf("on rank %d: %v", rank, err)
		}
	}
}

// Count returns the number of r's Events that are of one kind.
func (r *Rank) Count(kind transport.Kind) int {
	n := 0
	for _, e := range r.Events {
		if e.Kind == kind {
			n++
		}
	}
	return n
}

// Until polls ranks in turn, keeping their events, until done returns true.
func Until(t testing.TB, ranks []*Rank, done func() bool) {
	t.Helper()
	events := make([]transport.Event, 16)
	for start := time.Now(); !done(); {
		if time.Since(start) > waitLimit {
			for i, r := range ranks {
				t.Logf("endpoint %d ended with the events %+v", i, r.Events[max(0, len(r.Events)-4):])
			}
			t.Fatalf("still waiting after %v", waitLimit)
		}
		for _, r := range ranks {
			n := r.Poll(events)
			r.Events = append(r.Events, events[:n]...)
			if n == 0 {
				r.Sleep(100 * time.Microsecond)
			}
		}
	}
}

// Post starts w on from, polling ranks for as long as the link is full.
func Post(t testing.TB, ranks []*Rank, from *Rank, w transport.Write) {
	t.Helper()
	var err error
	Until(t, ranks, func() bool {
		err = from.Write(w)
		return !errors.Is(err, transport.ErrFull)
	})
	if err != nil {
		t.Fatal(fmt.Errorf("writing %+v: %w", w, err))
	}
}
