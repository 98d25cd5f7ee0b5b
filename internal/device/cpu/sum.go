package cpu

import (
	"math"

	"github.com/shunter-ep/shunter/internal/device/cpu/simd"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// sumsInPlace reports whether a combine reads the rows of this rank's own tokens where they
// lie. Only a return knows which rows were dropped, so a truncated plan sends all through the slot.
func sumsInPlace(c *layout.Call) bool {
	return c.Options&layout.InPlace != 0 && c.Plan.Head.At(0).Dispatched != layout.Truncated
}

// sum adds up what came back for each of this rank's tokens in a wave, or in a part of one.
func (d *Device) sum(c *layout.Call, step layout.Step, r layout.Round) {
	first, end := c.WaveRange(step.Wave)
	switch unsummed := &d.state.Early.Unsummed; step.Part {
	case layout.PartEarly:
		if step.Wave > 0 {
			earlier, _ := c.WaveRange(step.Wave - 1)
			d.sumTokens(c, max(int(*unsummed), earlier), first, r-1)
		}
		end = max(min(end, round.Ready(d.group, &d.state.ActiveMask, r)), first)
		*unsummed = uint32(end)
	case layout.PartRest:
		first = max(first, int(*unsummed))
	case layout.PartWhole:
	}
	d.sumTokens(c, first, end, r)
}

// sumTokens adds up the rows that a round has brought for the tokens from first up to end.
func (d *Device) sumTokens(c *layout.Call, first, end int, r layout.Round) {
	for token := first; token < end && c.Addends == 0; token += batchTokens {
		d.sumBatch(c, token, min(token+batchTokens, end), r)
	}
	for token := first; token < end && c.Addends != 0; token++ {
		d.keepAddends(c, token, r)
	}
	for token := first; token < end && c.Signature().Has(layout.SumsWeights); token++ {
		// Summed weights always go through the slot, this rank's own too.
		d.terms = d.terms[:0]
		d.collect(c, token, r, false)
		d.sumWeights(c, c.WeightsOut.Add(token*int(c.Signature().TopK)))
	}
}

func (d *Device) sumBatch(c *layout.Call, first, end int, r layout.Round) {
	bytes, stream := int64(c.Signature().RowBytes), streams(c, int64(c.Plan.Tokens))
	var starts [batchTokens + 1]int
	d.terms = d.terms[:0]
	for token := first; token < end; token++ {
		for _, bias := range c.Biases {
			if bias != 0 {
				d.terms = append(d.terms, simd.Term{Row: bias.Add(int64(token) * bytes), Weight: 1})
			}
		}
		d.collect(c, token, r, sumsInPlace(c))
		starts[token-first+1] = len(d.terms)
	}
	for i := range end - first {
		d.simd.Sum(c.Out.Add(int64(first+i)*bytes), c.Signature().Element, d.terms[starts[i]:starts[i+1]], int(c.Hidden), stream)
	}
}

// keepAddends writes each outermost term of a token's sum to a row of its own.
func (d *Device) keepAddends(c *layout.Call, token int, r layout.Round) {
	d.terms = d.terms[:0]
	d.collect(c, token, r, sumsInPlace(c))
	left, tokens := d.terms, int64(c.Plan.Tokens)
	for addend := range int64(c.Addends) {
		n := 0
		for depth := 0; n < len(left) && (n == 0 || depth > 0); n++ {
			depth += int(left[n].Open) - int(left[n].Close)
		}
		to := c.Out.Add((addend*tokens + int64(token)) * int64(c.Signature().RowBytes))
		d.simd.Sum(to, c.Signature().Element, left[:n], int(c.Hidden), streams(c, tokens))
		left = left[n:]
	}
}

// collect appends the terms of a token's sum to d.terms.
func (d *Device) collect(c *layout.Call, token int, r layout.Round, inPlace bool) {
	g, geometry, signature := d.group, &c.Geometry, c.Signature()
	self := g.Peers.At(int(g.Rank))
	for _, choice := range choicesOf(c, token) {
		if choice.Expert == layout.NoExpert {
			return
		}
		near, firstOfRank := int32(choice.Node) == g.Node, choice.Place&layout.PlaceFirst != 0
		// A relay that sums has left such a choice out itself.
		if c.IDs != 0 && *c.IDs.At(token*int(signature.TopK) + int(choice.Column)) == -1 && (near || signature.Has(layout.Forward)) {
			continue
		}
		block := g.Slot(self, r)
		if active := &d.state.ActiveMask; g.Shrinks != 0 {
			masked := active.Evicted != 0 && active.Excluded.Has(int(choice.Rank))
			if masked && active.Alone == 0 {
				continue
			}
			// The row is missing, though the mask does not show its rank. Any row will do for a NaN.
			if masked || !near && *g.OwnRoute(c, int32(choice.Node)) == 0 {
				d.terms = append(d.terms, simd.Term{Row: block, Weight: math.Float32frombits(layout.NaN32)})
				continue
			}
		}
		if !near {
			block = g.Wire(self, r).Add(layout.Other(int32(choice.Node), g.Node) * geometry.StagingBytes)
		}
		if !near && !signature.Has(layout.Forward) {
			if choice.Marks&layout.MarkFirstOfNode != 0 {
				d.terms = append(d.terms, simd.Term{Row: geometry.RingRow(block, choice.Packed, signature.WaveTokens), Weight: 1})
			}
			continue
		}
		unmoved := near && (signature.Has(layout.Direct) || inPlace && int32(choice.Rank) == g.Rank)
		// The rows of this rank's own experts are summed here, as a group.
		grouped := unmoved && signature.Has(layout.ByExpert) && signature.Has(layout.SumRanks)
		if signature.Has(layout.SumRanks) && !grouped && !firstOfRank {
			continue
		}
		term := simd.Term{Weight: 1}
		if c.Weights != 0 {
			term.Weight = *c.Weights.At(token*int(signature.TopK) + int(choice.Column))
		}
		if unmoved {
			row := unmovedRow(c, &choice)
			base := c.In
			if int32(choice.Rank) != g.Rank {
				base = d.windows[g.Peers.At(int(choice.Rank)).Local].Rows
			}
			term.Row = base.Add(int64(row) * int64(signature.RowBytes))
			d.moved(int32(choice.Rank), signature.RowBytes)
			if grouped {
				term.Weight = rowWeight(c, row)
			}
		} else {
			term.Row = geometry.RingRow(block, choice.ReturnAt+layout.ReturnIndex(choice.Place), geometry.BlockRows)
		}
		endsRank := !grouped || choice.Marks&layout.MarkLastOfRank != 0
		nodes := signature.Has(layout.SumRanks) && signature.Has(layout.SumNodes)
		term.Open = count(grouped && firstOfRank) + count(nodes && choice.Marks&layout.MarkFirstOfNode != 0)
		term.Close = count(grouped && endsRank) + count(nodes && endsRank && choice.Marks&layout.MarkLastRank != 0)
		d.terms = append(d.terms, term)
	}
}

// fillNaN makes NaN of a combine's results for the tokens from first up to end.
func fillNaN(c *layout.Call, first, end int) {
	at, values := c.Out.Add(int64(first)*int64(c.Signature().RowBytes)), (end-first)*int(c.Hidden)
	if c.Signature().Element == layout.ElementFP32 {
		fill(mem.Slice[uint32](at, values), layout.NaN32)
	} else {
		fill(mem.Slice[uint16](at, values), layout.NaN)
	}
}

// unmovedRow returns the row that a choice has in its owner's output.
func unmovedRow(c *layout.Call, choice *layout.Choice) int {
	if c.Signature().Has(layout.ByExpert) {
		return int(*c.Plan.Mine.At(int(choice.Expert))) + int(choice.Row)
	}
	return int(*c.Plan.Mine.At(c.Signature().RankBucket(int(choice.Rank)))) + int(choice.Place&layout.PlaceOrdinal)
}

func count(yes bool) uint8 {
	if yes {
		return 1
	}
	return 0
}

// sumWeights adds up the weights beside the rows in d.terms. It follows the
// rows' brackets, but neither weights nor rounds.
func (d *Device) sumWeights(c *layout.Call, to mem.Ptr[float32]) {
	for choice := range int(c.Signature().TopK) {
		var outer, sum float32
		for _, term := range d.terms {
			if term.Open != 0 {
				outer, sum = sum, 0
			}
			sum += *mem.Ptr[float32](term.Row.Add(int64(c.Geometry.WeightsAt))).At(choice)
			if term.Close != 0 {
				sum += outer
			}
		}
		if sum != sum {
			sum = math.Float32frombits(layout.NaN32)
		}
		*to.At(choice) = sum
	}
}
