package proxy

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// stopwatch notes when an endpoint is first given a write.
type stopwatch struct {
	transport.Endpoint
	epoch time.Time
	first atomic.Int64
}

func (s *stopwatch) Write(w transport.Write) error {
	s.first.CompareAndSwap(0, int64(time.Since(s.epoch)))
	return s.Endpoint.Write(w)
}

// spin passes the time without the runtime's timers, whose expiry would wake
// the proxy along with the caller.
func spin(d time.Duration) {
	for start := time.Now(); time.Since(start) < d; {
		yield()
	}
}

// benchmarkDoorbell times from a plain store to the doorbell, as a GPU makes it, until
// the proxy's first write. The benchmark's own goroutine stands in for the GPU,
// and takes a core.
func benchmarkDoorbell(b *testing.B, mode Mode, pause func()) {
	ranks := newRanks(b, 0, 1<<20, 0, 1)
	endpoints := connect(b, ranks)
	watch := &stopwatch{Endpoint: endpoints[0], epoch: time.Now()}
	start(b, ranks[0], watch, mode)
	// The peer runs only between the timed parts, so it needs no core.
	peer, err := NewMachine(ranks[1].Config, endpoints[1], func(*uint32) {})
	if err != nil {
		b.Fatal(err)
	}
	var n layout.Round
	var events [8]transport.Event
	exchange := func() time.Duration {
		ranks[0].address(n, 8<<10)
		watch.first.Store(0)
		rung := time.Since(watch.epoch)
		ranks[0].ring(n, false)
		for watch.first.Load() == 0 {
			yield()
		}
		for ranks[1].ring(n, false); !ranks[0].arrived(0, n) || !peer.Quiet(); yield() {
			peer.Send()
			for _, e := range events[:endpoints[1].Poll(events[:])] {
				peer.Handle(e)
			}
		}
		n++
		return time.Duration(watch.first.Load()) - rung
	}
	exchange()
	var delays []time.Duration
	for b.Loop() {
		pause()
		delays = append(delays, exchange())
	}
	slices.Sort(delays)
	b.ReportMetric(0, "ns/op")
	for unit, percent := range map[string]int{"median-µs": 50, "p99-µs": 99, "max-µs": 100} {
		b.ReportMetric(float64(delays[(len(delays)-1)*percent/100])/1e3, unit)
	}
}

// BenchmarkActiveDoorbell rings up to a millisecond after the last round.
func BenchmarkActiveDoorbell(b *testing.B) {
	pause := func() { spin(rand.N(time.Millisecond)) }
	b.Run("spinning", func(b *testing.B) { benchmarkDoorbell(b, Spinning, pause) })
	b.Run("polling", func(b *testing.B) { benchmarkDoorbell(b, Polling, pause) })
}

// BenchmarkIdleDoorbell rings after a second of idleness. Run it with -benchtime 30x.
func BenchmarkIdleDoorbell(b *testing.B) {
	benchmarkDoorbell(b, Spinning, func() {
		time.Sleep(time.Second)
		spin(2*time.Millisecond + rand.N(2*time.Millisecond))
	})
}

// BenchmarkIdleCost gives the share of a core that a process with one idle proxy uses.
func BenchmarkIdleCost(b *testing.B) {
	used := func() time.Duration {
		var usage syscall.Rusage
		if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
			b.Fatal(err)
		}
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	for name, mode := range map[string]Mode{"cpu": Notified, "gpu": Spinning} {
		b.Run(name, func(b *testing.B) {
			ranks := newRanks(b, 0, 4096, 0, 1)
			start(b, ranks[0], connect(b, ranks)[0], mode)
			time.Sleep(dormantTime + spinTime)
			before := used()
			for b.Loop() {
				time.Sleep(time.Second)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(100*float64(used()-before)/float64(b.Elapsed()), "%core")
		})
	}
}
