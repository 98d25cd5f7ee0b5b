package engine

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
)

// A lost rank misses the tables that are installed in its absence. After a recovery, all ranks
// therefore take the tables of one rank that was present.

// A placerSnapshot is the state of a placer as one rank sends it to the others.
type placerSnapshot struct {
	Placer       Placer
	SeatsPerRank int
	Table        string
	Steps        uint64
}

// snapshots lists the rank's placers, the oldest first.
func (ps *placers) snapshots() (all []placerSnapshot) {
	for _, number := range slices.Sorted(maps.Keys(ps.all)) {
		p := ps.all[number]
		all = append(all, placerSnapshot{number, p.seatsPerRank, string(p.table.Encode()), p.Steps})
	}
	return all
}

func digest(snapshots []placerSnapshot) string {
	return fmt.Sprintf("%x", sha256.Sum256(encode(snapshots)))
}

// inherit takes another rank's tables, except those that this rank has freed. rewriteTables
// copies them to the device later.
func (ps *placers) inherit(snapshots []placerSnapshot) error {
	for _, b := range snapshots {
		in := Installation{Table: []byte(b.Table), SeatsPerRank: b.SeatsPerRank}
		if ps.all[b.Placer] != nil {
			in.Placer = b.Placer
		} else if b.Placer <= ps.last {
			continue
		}
		p, err := ps.prepare(&in)
		if err == nil && p.seatsPerRank != b.SeatsPerRank {
			err = fmt.Errorf("it has %d seats per rank, but this rank's placer has %d", b.SeatsPerRank, p.seatsPerRank)
		}
		if err != nil {
			return fmt.Errorf("it cannot take the table of the group's placer %d, so free its own: %w", b.Placer, err)
		}
		p.Steps = b.Steps
		ps.put(b.Placer, p)
	}
	return nil
}

// Placers returns the placers that the rank holds, the oldest first.
func (g *Group) Placers() []Placer {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Sorted(maps.Keys(g.placers.all))
}

// Table returns the text of a placer's table and its seats per rank, or nil if it was freed.
func (g *Group) Table(number Placer) (text []byte, seatsPerRank int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if p := g.placers.all[number]; p != nil {
		return p.table.Encode(), p.seatsPerRank
	}
	return nil, 0
}

// Progress returns the progress of a placer, with the text of its table. The number 0 stands
// for the placer that the next Install may claim. The text is nil if there is no such placer.
func (g *Group) Progress(number Placer) (_ Progress, text []byte) {
	g.mu.Lock()
	defer g.mu.Unlock()
	p := g.placers.all[cmp.Or(number, g.placers.unclaimed)]
	if p == nil {
		return Progress{}, nil
	}
	progress := p.Progress
	progress.InDoubt = g.commits.staged != nil && g.commits.staged.subject == number
	return progress, p.table.Encode()
}
