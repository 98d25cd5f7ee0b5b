package proxy

import (
	"sync"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// BusyInterval is a time throughout which a rail had unfinished writes.
type BusyInterval struct {
	Peer, Rail int
	// Round is that of the last write.
	Round layout.Round
	Bytes int64
	Time  time.Duration
}

// historyLength is how many busy intervals of each rail, and how many rounds of each link,
// are kept for the flight recorder.
const historyLength = 64

// busyLog is a ring of a rail's latest busy intervals.
type busyLog struct {
	// round is that of the latest write, and noted counts the bytes of the intervals that have
	// ended.
	round layout.Round
	noted int64

	mu        sync.Mutex
	count     uint64
	intervals [historyLength]interval
}

type interval struct {
	round layout.Round
	bytes int64
	time  time.Duration
}

// endInterval notes that the rail's last unfinished write has ended.
func (r *rail) endInterval(now time.Duration) {
	d, carried := &r.busyLog, r.carried.Load()
	d.mu.Lock()
	d.intervals[d.count%historyLength] = interval{d.round, carried - d.noted, now - r.busySince}
	d.count++
	d.mu.Unlock()
	d.noted = carried
}

// BusyIntervals appends the latest busy intervals of every rail. Any goroutine may call
// it.
func (p *Proxy) BusyIntervals(intervals []BusyInterval) []BusyInterval {
	for i := range p.machine.links {
		l := &p.machine.links[i]
		for j := range l.rails {
			d := &l.rails[j].busyLog
			d.mu.Lock()
			for _, s := range d.intervals[:min(d.count, historyLength)] {
				intervals = append(intervals, BusyInterval{l.rank, j, s.round, s.bytes, s.time})
			}
			d.mu.Unlock()
		}
	}
	return intervals
}

// Lag is the time from when a rank began to send its message of a round until it had all
// of a peer's message. It may be negative. The lags at a link's two ends add up to the
// time that both messages took, however far the two clocks are apart.
type Lag struct {
	Peer  int
	Round layout.Round
	Time  time.Duration
}

// messageTimes is a ring of the times of a link's latest messages.
type messageTimes struct {
	mu   sync.Mutex
	ring [historyLength][2]messageTime
}

// The directions of a message.
const (
	outgoing = iota
	incoming
)

type messageTime struct {
	round layout.Round
	noted bool
	at    time.Duration
}

func (c *messageTimes) note(direction int, n layout.Round, now time.Duration) {
	c.mu.Lock()
	c.ring[n%historyLength][direction] = messageTime{n, true, now}
	c.mu.Unlock()
}

// Lags appends the latest lags of every link. Any goroutine may call it.
func (p *Proxy) Lags(lags []Lag) []Lag {
	for i := range p.machine.links {
		l := &p.machine.links[i]
		l.messageTimes.mu.Lock()
		for _, both := range &l.messageTimes.ring {
			if out, in := both[outgoing], both[incoming]; out.noted && in.noted && out.round == in.round {
				lags = append(lags, Lag{l.rank, out.round, in.at - out.at})
			}
		}
		l.messageTimes.mu.Unlock()
	}
	return lags
}
