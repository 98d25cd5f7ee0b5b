package cpu

import (
	"github.com/shunter-ep/shunter/internal/device/cpu/simd"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// returnRows writes a wave's rows to the blocks of their sources and relays, but
// for those that the source or the relay reads where they lie. It returns the number
// of rows that it wrote.
func (d *Device) returnRows(c *layout.Call, step layout.Step, r layout.Round, stream bool) (written int64) {
	g, signature := d.group, c.Signature()
	for turn := range int(g.Ranks) {
		source := (turn + int(g.Rank)) % int(g.Ranks)
		peer, ok := g.Source(c, &d.state.ActiveMask, source)
		if !ok {
			continue
		}
		withRows := (turn != 0 || !sumsInPlace(c)) && (peer.Channel >= 0 || !signature.Has(layout.Direct))
		if !withRows && !signature.Has(layout.SumsWeights) || peer.Channel >= 0 && peer.Via == g.Rank && relaysInPlace(c) {
			continue
		}
		block := g.BlockOf(c, &peer, r)
		first, end := round.ArrivalWindow(c, source, step.Wave)
		for index := first; index < end; index++ {
			if step.Part == layout.PartEarly && index == (first+end)/2 {
				d.simd.Fence()
				token := *c.Plan.Arrivals.At(index*int(c.Plan.ArrivalWords) + layout.ArrivalToken) % c.Plan.Pitch
				round.AnnounceReady(g, source, r, int(token))
			}
			rows := d.returnToken(c, index, block, withRows, stream)
			d.moved(peer.Via, rows*(signature.RowBytes+c.WeightBytes()))
			if withRows {
				written += int64(rows)
			}
		}
	}
	return written
}

// returnToken returns one arrival, and the number of rows that this takes.
func (d *Device) returnToken(c *layout.Call, index int, block mem.Addr, withRows, stream bool) int32 {
	signature, geometry := c.Signature(), &c.Geometry
	bytes, words := int64(signature.RowBytes), int(c.Plan.ArrivalWords)
	columns := c.Plan.Arrivals.Add(index * words).Slice(words)
	position, rows := uint32(columns[layout.ArrivalReturn]), columns[layout.ArrivalRows:]
	to := geometry.RingRow(block, position, geometry.BlockRows)
	if !signature.Has(layout.SumRanks) {
		var sent uint32
		for choice, row := range rows {
			if row < 0 {
				continue
			}
			to = geometry.RingRow(block, position+sent, geometry.BlockRows)
			if withRows {
				d.copyRow(to, c.In.Add(int64(row)*bytes), bytes, stream)
			}
			writeWeights(c, to, index, rows, choice)
			sent++
		}
		return int32(sent)
	}
	writeWeights(c, to, index, rows, everyChoice)
	if withRows && signature.Has(layout.ByExpert) {
		d.terms = d.terms[:0]
		d.appendExpertRows(c, rows)
		d.simd.Sum(to, signature.Element, d.terms, int(c.Hidden), stream)
	} else if withRows {
		d.copyRow(to, c.In.Add(int64(index)*bytes), bytes, stream)
	}
	return 1
}

// appendExpertRows appends the weighted rows of an arrival by expert to d.terms.
func (d *Device) appendExpertRows(c *layout.Call, rows []int32) {
	for _, row := range rows {
		if row >= 0 {
			d.terms = append(d.terms, simd.Term{Row: c.In.Add(int64(row) * int64(c.Signature().RowBytes)), Weight: rowWeight(c, int(row))})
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

const everyChoice = -1

// writeWeights writes the summed weights beside a returned row, which stands for only
// one of the arrival's choices or for every one.
func writeWeights(c *layout.Call, to mem.Addr, index int, rows []int32, only int) {
	signature := c.Signature()
	if !signature.Has(layout.SumsWeights) {
		return
	}
	weights := mem.Slice[float32](to.Add(int64(c.Geometry.WeightsAt)), len(rows))
	for choice, row := range rows {
		weights[choice] = 0
		switch {
		case !signature.Has(layout.ByExpert):
			if row >= 0 || c.Options&layout.OwnWeights == 0 {
				weights[choice] = *c.WeightsIn.At(index*len(rows) + choice)
			}
		case row >= 0 && (only == everyChoice || only == choice):
			weights[choice] = *c.WeightsIn.At(int(row))
		}
	}
}
