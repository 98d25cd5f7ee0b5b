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

// keptSpells is how many the flight recorder has of each rail, and how many rounds
// of each link.
const keptSpells = 64

// diary is a ring of a rail's latest spells.
type diary struct {
	// round is that of the latest write, and noted counts the bytes of ended spells.
	round layout.Round
	noted int64

	mu     sync.Mutex
	count  uint64
	spells [keptSpells]spell
}

type spell struct {
	round layout.Round
	bytes int64
	time  time.Duration
}

// endSpell notes that the rail's last unfinished write has ended.
func (r *rail) endSpell(now time.Duration) {
	d, carried := &r.diary, r.carried.Load()
	d.mu.Lock()
	d.spells[d.count%keptSpells] = spell{d.round, carried - d.noted, now - r.since}
	d.count++
	d.mu.Unlock()
	d.noted = carried
}

// BusyIntervals appends the latest spells of every rail. Any goroutine may call it.
func (p *Proxy) BusyIntervals(spells []BusyInterval) []BusyInterval {
	for i := range p.machine.links {
		l := &p.machine.links[i]
		for j := range l.rails {
			d := &l.rails[j].diary
			d.mu.Lock()
			for _, s := range d.spells[:min(d.count, keptSpells)] {
				spells = append(spells, BusyInterval{l.rank, j, s.round, s.bytes, s.time})
			}
			d.mu.Unlock()
		}
	}
	return spells
}

// Lag is how long after a rank began its message of a round it had the whole of
// a peer's. It may be negative. The lags of a link's two ends add up to the time
// that both messages took, whatever their clocks say.
type Lag struct {
	Peer  int
	Round layout.Round
	Time  time.Duration
}

// crossings is a ring of the times of a link's latest messages.
type crossings struct {
	mu   sync.Mutex
	ring [keptSpells][2]crossing
}

// The directions of a crossing.
const (
	outward = iota
	inward
)

type crossing struct {
	round layout.Round
	noted bool
	at    time.Duration
}

func (c *crossings) note(direction int, n layout.Round, now time.Duration) {
	c.mu.Lock()
	c.ring[n%keptSpells][direction] = crossing{n, true, now}
	c.mu.Unlock()
}

// Lags appends the latest lags of every link. Any goroutine may call it.
func (p *Proxy) Lags(lags []Lag) []Lag {
	for i := range p.machine.links {
		l := &p.machine.links[i]
		l.crossings.mu.Lock()
		for _, both := range &l.crossings.ring {
			if out, in := both[outward], both[inward]; out.noted && in.noted && out.round == in.round {
				lags = append(lags, Lag{l.rank, out.round, in.at - out.at})
			}
		}
		l.crossings.mu.Unlock()
	}
	return lags
}
