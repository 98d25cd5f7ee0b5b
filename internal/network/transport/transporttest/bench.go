package transporttest

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/network/transport"
)

// Benchmarks times a transport between two ranks of this process.
func Benchmarks(b *testing.B, open Opener) {
	b.Run("BothWays1MB", func(b *testing.B) { bothWays(b, open) })
	b.Run("RoundTripPolling", func(b *testing.B) { roundTrip(b, open, 0) })
	b.Run("RoundTripSleeping", func(b *testing.B) { roundTrip(b, open, time.Second) })
	b.Run("Idle700us", func(b *testing.B) { idle(b, open, 700*time.Microsecond) })
	b.Run("Idle100ms", func(b *testing.B) { idle(b, open, 100*time.Millisecond) })
}

// bothWays reports the rate in each direction.
func bothWays(b *testing.B, open Opener) {
	const window = 32 << 20
	ranks := Connect(b, open, Jobs(2), window, window)
	for _, r := range ranks {
		copy(r.Memory[0], noise(window, 0))
		clear(r.Memory[1])
	}
	b.SetBytes(transport.MeasureWriteBytes)
	b.ResetTimer()
	Must(b, Each(2, func(me int) error {
		load := transport.Load{Peers: []int{1 - me}, BytesPerPeer: int64(b.N) * transport.MeasureWriteBytes, Dst: at(1, 0), WindowBytes: window}
		_, err := transport.Measure(b.Context(), ranks[me], load)
		return err
	}))
	b.StopTimer()
}

// roundTrip sends one BF16 row of 3,584 values there and back.
func roundTrip(b *testing.B, open Opener, sleep time.Duration) {
	const rowBytes = 7168
	ranks := Connect(b, open, Jobs(2), 2*rowBytes)
	b.ResetTimer()
	Must(b, Each(2, func(me int) error {
		r, events := ranks[me], make([]transport.Event, 8)
		for posted, sent, arrived := 0, 0, 0; sent < b.N || arrived < b.N; {
			if posted < b.N && posted <= arrived-me && r.Write(transport.Write{Peer: 1 - me, Dst: at(0, rowBytes), Bytes: rowBytes}) == nil {
				posted++
			}
			n := r.Poll(events)
			for _, e := range events[:n] {
				switch e.Kind {
				case transport.Sent:
					sent++
				case transport.Arrived:
					arrived++
				default:
					return e.Err
				}
			}
			if n == 0 {
				r.Sleep(sleep)
			}
		}
		return nil
	}))
	b.StopTimer()
}

// idle reports how long a Sleep takes, and the share of a core that the process
// uses while one rank polls and sleeps.
func idle(b *testing.B, open Opener, timeout time.Duration) {
	r := Connect(b, open, Jobs(2), 64)[0]
	events := make([]transport.Event, 8)
	before := cpuTime(b)
	for b.Loop() {
		r.Poll(events)
		r.Sleep(timeout)
	}
	b.ReportMetric(100*float64(cpuTime(b)-before)/float64(b.Elapsed()), "%core")
}

func cpuTime(b *testing.B) time.Duration {
	var usage unix.Rusage
	if err := unix.Getrusage(unix.RUSAGE_SELF, &usage); err != nil {
		b.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
