package cpu

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// choicesOf returns a token's choices in the order of the sum.
func choicesOf(c *layout.Call, token int) []layout.Choice {
	topK := int(c.Signature().TopK)
	return c.Plan.Choices.Add(token * topK).Slice(topK)
}

// earlyTokens returns how many of a wave's tokens are in the early part of a pack.
func earlyTokens(c *layout.Call, tokens int) int {
	if c.Geometry.MapWords != 0 {
		return min(mem.Align(tokens/2, 32), tokens)
	}
	return tokens / 2
}

// pack fills this rank's packets with a wave: one for its own node, with an
// entry for every token, and one for each other node, with those that go there.
// It returns the number of rows that it wrote.
func (d *Device) pack(c *layout.Call, step layout.Step, r layout.Round, stream bool) (written int64) {
	g, geometry := d.group, &c.Geometry
	first, end := c.WaveRange(step.Wave)
	var part layout.Packet
	d.stagings = d.stagings[:0]
	for node := range g.Nodes {
		staging, _ := g.PacketFor(c, node, r)
		from, to := first, end
		if node != g.Node {
			from, to = round.PackedWindow(g, c, int(node), step.Wave)
		}
		d.stagings, d.packed[node] = append(d.stagings, staging), from
		packet := layout.Packet{First: int32(from), Entries: int32(to - from), Early: int32(to - from)}
		if step.Part != layout.PartWhole {
			packet.Early = int32(earlyTokens(c, to-from))
		}
		if node == g.Node {
			part = packet
		}
		if step.Part == layout.PartRest {
			continue
		}
		*mem.At[layout.Packet](staging.Add(int64(geometry.PacketAt))) = packet
		if buckets := int(c.Plan.Buckets); step.Wave == 0 {
			copy(mem.Slice[int32](staging, buckets), c.Plan.Counts.Slice(buckets))
		}
	}
	from, to := part.Range(step.Part)
	if geometry.MapWords != 0 && from < to {
		d.writeMaps(c, first, from, to)
	}
	for token := first + from; token < first+to; token++ {
		choices := choicesOf(c, token)
		own := geometry.EntryAt(d.stagings[g.Node], &geometry.Near, token-first)
		writeRouting(c, own, &geometry.Near, token, choices)
		d.targets = d.targets[:0]
		for i := range choices {
			choice := &choices[i]
			if choice.Marks&layout.MarkFirstOfNode == 0 {
				continue
			}
			entry, parts := own, &geometry.Near
			if int32(choice.Node) != g.Node {
				parts = &geometry.Far
				entry = geometry.EntryAt(d.stagings[choice.Node], parts, int(choice.Packed)-d.packed[choice.Node])
				writeRouting(c, entry, parts, token, choices)
			}
			*mem.At[layout.Record](entry.Add(int64(parts.RecordAt))) = layout.Record{
				Token: int32(token), ReturnAt: int32(choice.ReturnAt), Returns: int32(choice.Returns),
			}
			if entry != own || needsOwnCopy(c, choice) {
				d.targets = append(d.targets, entry)
			}
		}
		if len(d.targets) > 0 {
			d.packRow(c, token, stream)
			written += int64(len(d.targets))
		}
	}
	return written
}

// writeMaps writes the bits of some entries, which begin at a whole word. The packet's
// first entry is for the given token.
func (d *Device) writeMaps(c *layout.Call, token, first, end int) {
	for rank := range int(d.group.Ranks) {
		clear(c.Geometry.MapOf(d.stagings[0], rank)[first/32 : (end+31)/32])
	}
	for entry := first; entry < end; entry++ {
		for _, choice := range choicesOf(c, token+entry) {
			if choice.Expert != layout.NoExpert {
				c.Geometry.MapOf(d.stagings[0], int(choice.Rank))[entry/32] |= 1 << (entry % 32)
			}
		}
	}
}

// needsOwnCopy reports whether anybody reads a token's row from its source's slot.
func needsOwnCopy(c *layout.Call, first *layout.Choice) bool {
	return !c.Signature().Has(layout.Direct) && (c.Options&layout.InPlace == 0 || first.Marks&layout.MarkNeighbour != 0)
}

// writeRouting writes the arrays that follow an entry's record.
func writeRouting(c *layout.Call, entry mem.Addr, parts *layout.Entry, token int, choices []layout.Choice) {
	signature := c.Signature()
	for i := range choices {
		choice, column := &choices[i], int64(choices[i].Column)
		*mem.At[uint16](entry.Add(int64(parts.IDsAt) + 2*column)) = choice.Expert
		*mem.At[uint32](entry.Add(int64(parts.PlacesAt) + 4*column)) = choice.Place
		if signature.Has(layout.ByExpert) {
			*mem.At[uint32](entry.Add(int64(parts.RowsAt) + 4*column)) = choice.Row
		}
	}
	if topK := len(choices); signature.Has(layout.Weighted) {
		copy(mem.Slice[float32](entry.Add(int64(parts.WeightsAt)), topK), c.Weights.Add(token*topK).Slice(topK))
	}
}

// packRow writes a token's row and scales to the entries in d.targets.
func (d *Device) packRow(c *layout.Call, token int, stream bool) {
	signature, scalesAt := c.Signature(), int64(c.Geometry.Far.ScalesAt)
	words := int(signature.ScaleWords)
	if signature.Cast == layout.CastNone {
		d.simd.Copy(d.targets, c.In.Add(int64(token)*int64(signature.RowBytes)), int64(signature.RowBytes), stream)
		for _, entry := range d.targets {
			copyWords(mem.Ptr[uint32](entry.Add(scalesAt)), 1, c.InScales.Row(token, 0), c.InScales.ColumnStride, words)
		}
		return
	}
	entry, copies, hidden := d.targets[0], d.targets[1:], int(c.Hidden)
	bytes := scalesAt + 4*int64(words)
	if stream {
		// The cast has no stores that bypass the cache.
		d.cast = slices.Grow(d.cast[:0], int(bytes))[:bytes]
		entry, copies = mem.Of(d.cast), d.targets
	}
	var global float32
	if c.GlobalScale != 0 {
		global = *c.GlobalScale.At(0)
	}
	d.simd.Cast(entry, entry.Add(scalesAt), c.In.Add(2*int64(token)*int64(hidden)), hidden, c.Format, global)
	d.simd.Copy(copies, entry, bytes, stream)
}

// copyWords copies words that lie the given strides apart.
func copyWords(dst mem.Ptr[uint32], dstStride int64, src mem.Ptr[uint32], srcStride int64, words int) {
	if dstStride == 1 && srcStride == 1 {
		copy(dst.Slice(words), src.Slice(words))
		return
	}
	for i := range words {
		*dst.At(i * int(dstStride)) = *src.At(i * int(srcStride))
	}
}
