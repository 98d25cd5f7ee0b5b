package cpu

import (
	"github.com/shunter-ep/shunter/internal/device/cpu/simd"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// giveBack writes a wave's rows to the blocks of their homes and relays, but
// for those that the home or the relay reads where they lie. It returns the number
// of rows that it wrote.
func (d *Device) giveBack(c *layout.Call, wave int32, r layout.Round, stream bool) (written int64) {
	g, terms := d.group, c.Terms()
	for turn := range int(g.Ranks) {
		source := (turn + int(g.Rank)) % int(g.Ranks)
		peer, ok := g.Source(c, &d.state.Roster, source)
		if !ok {
			continue
		}
		withRows := (turn != 0 || c.Options&layout.InPlace == 0) && (peer.Lane >= 0 || !terms.Has(layout.Direct))
		if !withRows && !terms.Has(layout.Sided) || peer.Lane >= 0 && peer.Via == g.Rank && relaysInPlace(terms) {
			continue
		}
		block := g.BlockOf(c, &peer, r)
		first, end := round.ArrivalWindow(c, source, wave)
		for index := first; index < end; index++ {
			rows := d.giveBackToken(c, index, block, withRows, stream)
			d.moved(peer.Via, rows*(terms.RowBytes+c.SideBytes()))
			if withRows {
				written += int64(rows)
			}
		}
	}
	return written
}

// giveBackToken returns one arrival, and the number of rows that this takes.
func (d *Device) giveBackToken(c *layout.Call, index int, block mem.Addr, withRows, stream bool) int32 {
	terms, geometry := c.Terms(), &c.Geometry
	bytes, words := int64(terms.RowBytes), int(c.Plan.ArrivalWords)
	columns := c.Plan.Arrivals.Add(index * words).Slice(words)
	position, rows := uint32(columns[layout.ArrivalReturn]), columns[layout.ArrivalRows:]
	to := geometry.RingRow(block, position, geometry.BlockRows)
	if !terms.Has(layout.SumRanks) {
		var sent uint32
		for slot, row := range rows {
			if row < 0 {
				continue
			}
			to = geometry.RingRow(block, position+sent, geometry.BlockRows)
			if withRows {
				d.copyRow(to, c.In.Add(int64(row)*bytes), bytes, stream)
			}
			writeSide(c, to, index, rows, slot)
			sent++
		}
		return int32(sent)
	}
	writeSide(c, to, index, rows, everySlot)
	if withRows && terms.Has(layout.ByExpert) {
		d.terms = d.terms[:0]
		d.appendExpertRows(c, rows)
		d.simd.Sum(to, terms.Element, d.terms, int(c.Hidden), stream)
	} else if withRows {
		d.copyRow(to, c.In.Add(int64(index)*bytes), bytes, stream)
	}
	return 1
}

// appendExpertRows appends the weighted rows of an arrival by expert to d.terms.
func (d *Device) appendExpertRows(c *layout.Call, rows []int32) {
	for _, row := range rows {
		if row >= 0 {
			d.terms = append(d.terms, simd.Term{Row: c.In.Add(int64(row) * int64(c.Terms().RowBytes)), Weight: rowWeight(c, int(row))})
		}
	}
}

func (d *Device) copyRow(to, from mem.Addr, bytes int64, stream bool) {
	d.targets = append(d.targets[:0], to)
	d.simd.Copy(d.targets, from, bytes, stream)
}

func rowWeight(c *layout.Call, row int) float32 {
	if c.RowWeights == 0 {
		return 1
	}
	return *c.RowWeights.At(row)
}

const everySlot = -1

// writeSide writes the side values beside a returned row, which stands for only
// one of the arrival's choices or for every one.
func writeSide(c *layout.Call, to mem.Addr, index int, rows []int32, only int) {
	terms := c.Terms()
	if !terms.Has(layout.Sided) {
		return
	}
	side := mem.Slice[float32](to.Add(int64(c.Geometry.SideAt)), len(rows))
	for slot, row := range rows {
		side[slot] = 0
		switch {
		case !terms.Has(layout.ByExpert):
			if row >= 0 || c.Options&layout.OwnSide == 0 {
				side[slot] = *c.InSide.At(index*len(rows) + slot)
			}
		case row >= 0 && (only == everySlot || only == slot):
			side[slot] = *c.InSide.At(int(row))
		}
	}
}
