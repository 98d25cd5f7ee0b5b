package poller

import (
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func newPoller(t *testing.T) *Poller {
	p, err := New()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := p.Close(); err != nil {
			t.Error(err)
		}
		p.Wake()
	})
	return p
}

func TestReadiness(t *testing.T) {
	p := newPoller(t)
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fds[0])
	defer unix.Close(fds[1])
	expect := func(err error, want ...int) {
		t.Helper()
		// A descriptor that was ready before ends each new Sleep too.
		for range 2 * len(want) {
			p.Sleep(time.Hour)
		}
		if got := p.Poll(); err != nil || !slices.Equal(got, want) {
			t.Fatalf("got %v and %v, want %v", got, err, want)
		}
	}
	expect(p.Add(fds[0], 7))
	expect(p.AddOutput(fds[1], 8), 8)
	p.Remove(fds[1])
	_, err = unix.Write(fds[1], []byte{1})
	expect(err, 7)
	p.Remove(fds[0])
	expect(nil)
}

func TestAnEarlierTimeoutDoesNotShortenASleep(t *testing.T) {
	p := newPoller(t)
	for _, timeout := range []time.Duration{0, 700 * time.Microsecond, 5 * time.Millisecond} {
		p.Sleep(time.Nanosecond)
		// A signal may end a Sleep early, but not every time.
		slept := time.Duration(0)
		for range 3 {
			start := time.Now()
			p.Sleep(timeout)
			slept = max(slept, time.Since(start))
		}
		if slept < timeout {
			t.Errorf("Sleep(%v) took at most %v", timeout, slept)
		}
	}
}

func TestNoWakeIsLost(t *testing.T) {
	p := newPoller(t)
	var asked atomic.Int32
	answers := make(chan struct{})
	const turns = 5000
	go func() {
		for range turns {
			asked.Add(1)
			p.Wake()
			<-answers
		}
	}()
	start := time.Now()
	for turn := range int32(turns) {
		for asked.Load() == turn {
			p.Sleep(time.Minute)
		}
		if time.Since(start) >= time.Minute {
			t.Fatalf("slept through Wake number %d", turn)
		}
		answers <- struct{}{}
	}
}
