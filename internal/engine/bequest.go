package engine

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
)

// A rank that has been away has missed the tables that were installed meanwhile. So after
// a recovery all ranks take the tables of one that has not.

// A bequest is a placer as one rank hands it to others.
type bequest struct {
	Placer       Placer
	SeatsPerRank int
	Table        string
	Steps        uint64
}

// bequests lists the rank's placers, the oldest first.
func (g *Group) bequests() (all []bequest) {
	for _, number := range slices.Sorted(maps.Keys(g.placers.all)) {
		p := g.placers.all[number]
		all = append(all, bequest{number, p.seatsPerRank, string(p.table.Encode()), p.Steps})
	}
	return all
}

func digest(bequests []bequest) string { return fmt.Sprintf("%x", sha256.Sum256(encode(bequests))) }

// inherit takes another rank's tables, apart from those that this one has freed. The
// device gets them from replan.
func (g *Group) inherit(bequests []bequest) error {
	for _, b := range bequests {
		in := Installation{Table: []byte(b.Table), SeatsPerRank: b.SeatsPerRank}
		if g.placers.all[b.Placer] != nil {
			in.Placer = b.Placer
		} else if b.Placer <= g.placers.last {
			continue
		}
		p, err := g.preparePlacer(&in)
		if err == nil && p.seatsPerRank != b.SeatsPerRank {
			err = fmt.Errorf("it has %d seats per rank, but this rank's placer has %d", b.SeatsPerRank, p.seatsPerRank)
		}
		if err != nil {
			return fmt.Errorf("it cannot take the table of the group's placer %d, so free its own: %w", b.Placer, err)
		}
		p.Steps = b.Steps
		g.placers.put(b.Placer, p)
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

// Progress returns that of a placer, with the text of its table. For the placer 0 it takes
// the one that the next Install may claim. The text is nil if there is no such placer.
func (g *Group) Progress(number Placer) (_ Progress, text []byte) {
	g.mu.Lock()
	defer g.mu.Unlock()
	p := g.placers.all[cmp.Or(number, g.placers.unclaimed)]
	if p == nil {
		return Progress{}, nil
	}
	progress := p.Progress
	progress.InDoubt = g.changes.staged != nil && g.changes.staged.subject == number
	return progress, p.table.Encode()
}
