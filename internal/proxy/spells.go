package proxy

import (
	"sync"
	"time"

	"github.com/shunter-ep/shunter/internal/layout"
)

// Spell is a time throughout which a rail had unfinished writes.
type Spell struct {
	Peer, Rail int
	// Round is that of the last write.
	Round layout.Round
	Bytes int64
	Time  time.Duration
}

// keptSpells is how many the flight recorder has of each rail.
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

// Spells appends the latest spells of every rail. Any goroutine may call it.
func (p *Proxy) Spells(spells []Spell) []Spell {
	for i := range p.machine.links {
		l := &p.machine.links[i]
		for j := range l.rails {
			d := &l.rails[j].diary
			d.mu.Lock()
			for _, s := range d.spells[:min(d.count, keptSpells)] {
				spells = append(spells, Spell{l.rank, j, s.round, s.bytes, s.time})
			}
			d.mu.Unlock()
		}
	}
	return spells
}
