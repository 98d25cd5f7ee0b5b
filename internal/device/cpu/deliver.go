package cpu

import (
	"math"
	"math/bits"
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// arrival is one entry of a packet, as the rank that reads it sees it.
type arrival struct {
	entry  mem.Addr
	parts  *layout.Entry
	source int
}

func (a arrival) at(offset int32) mem.Addr { return a.entry.Add(int64(offset)) }

// deliver copies a wave's tokens for this rank from its node's packets into the
// output, and notes in the plan where each went.
func (d *Device) deliver(c *layout.Call, step layout.Step, r layout.Round) {
	g, signature, wave := d.group, c.Signature(), step.Wave
	rows := int64(*c.Plan.Bases.At(int(g.Ranks)))
	stream := streams(c, max(rows, int64(c.Plan.Tokens)))
	for turn := range int(g.Ranks) {
		source := (turn + int(g.Rank)) % int(g.Ranks)
		peer, ok := g.Source(c, &d.state.ActiveMask, source)
		if !ok {
			continue
		}
		staging, parts := g.PacketOf(c, &peer, r)
		packet := *mem.At[layout.Packet](staging.Add(int64(c.Geometry.PacketAt)))
		// What a rank has in its slots after it has masked this one may be anything.
		for i, end := packet.Range(step.Part); i < end && !round.HasRevoked(g, peer.Via); i++ {
			if c.Geometry.MapWords != 0 && c.Geometry.MapOf(staging, int(g.Rank))[i/32]>>(i%32)&1 == 0 {
				continue
			}
			a, index := arrival{c.Geometry.EntryAt(staging, parts, i), parts, source}, int(packet.First)+i
			if peer.Via == g.Rank && peer.Channel >= 0 {
				*c.Plan.Relayed.At(int(*c.Plan.ChannelBases.At(int(peer.Channel))) + index) = *mem.At[layout.Record](a.at(parts.RecordAt))
			}
			columns := d.file(c, a)
			d.moved(peer.Via, 2*signature.TopK)
			if columns != 0 {
				d.moved(peer.Via, parts.Bytes-2*signature.TopK)
			}
			if columns != 0 && (!signature.Has(layout.Direct) || peer.Channel >= 0) {
				d.pull(c, a, index, columns, stream)
			}
		}
	}
	for token, end := c.WaveRange(wave); token < end && signature.Has(layout.Direct); token += batchTokens {
		d.push(c, token, min(token+batchTokens, end), stream)
	}
	if wave == 0 && step.Part != layout.PartEarly {
		blankIDs(c, int(rows))
		if c.Options&layout.ZeroPadding != 0 {
			zeroPadding(c)
		}
	}
	// A rank that was masked while it stood still in this step may have read later rounds' rows.
	if g.Shrinks != 0 && round.CheckRevoked(g, &d.state) {
		round.ApplyEvictions(g, &d.state)
		d.poison(c)
	}
}

// file records an entry in the plan's arrivals and writes its ids, weights and
// origins. It returns the arrival, or null if the token is not for this rank.
func (d *Device) file(c *layout.Call, a arrival) mem.Ptr[int32] {
	signature, p := c.Signature(), &c.Plan
	ids := mem.Slice[uint16](a.at(a.parts.IDsAt), int(signature.TopK))
	var first int
	local := choiceSet(d.local[:(len(ids)+63)/64])
	if signature.Has(layout.ByRoutingMap) {
		first = slices.Index(ids, uint16(d.group.Rank))
	} else {
		first = local.find(ids, uint16(p.FirstExpert), p.LocalExperts)
	}
	if first < 0 {
		return 0
	}
	record, place := mem.At[layout.Record](a.at(a.parts.RecordAt)), *mem.Ptr[uint32](a.at(a.parts.PlacesAt)).At(first)
	index := int(*p.Bases.At(a.source)) + int(place&layout.PlaceOrdinal)
	columns := p.Arrivals.Add(index * int(p.ArrivalWords))
	*columns.At(layout.ArrivalToken) = int32(a.source)*p.Pitch + record.Token
	*columns.At(layout.ArrivalReturn) = record.ReturnAt + int32(layout.ReturnIndex(place))
	if signature.Has(layout.ByExpert) {
		fileByExpert(c, a, ids, local, columns.Add(layout.ArrivalRows).Slice(len(ids)))
		return columns
	}
	if c.Origins != 0 {
		*c.Origins.At(index) = record.Token
	}
	if !signature.Has(layout.ByRoutingMap) {
		fileByRank(c, a, ids, local, index, columns.Add(layout.ArrivalRows).Slice(len(ids)))
	}
	return columns
}

// choiceSet has a bit for each of a token's choices.
type choiceSet []uint64

// find sets the bit of each id among count experts from first on, and returns the first
// such choice or -1. Which those are is random, so a branch on each would often be
// mispredicted, at a cost that shows beside the copy of a row.
func (s choiceSet) find(ids []uint16, first uint16, count int32) int {
	found := -1
	for i := len(s) - 1; i >= 0; i-- {
		var word uint64
		for choice, id := range ids[64*i : min(64*i+64, len(ids))] {
			word |= uint64(uint32(int32(id-first)-count)>>31) << (choice & 63)
		}
		if s[i] = word; word != 0 {
			found = 64*i + bits.TrailingZeros64(word)
		}
	}
	return found
}

func fileByRank(c *layout.Call, a arrival, ids []uint16, local choiceSet, index int, rows []int32) {
	// foreign is -1 for another rank's choice, and otherwise 0.
	foreign := func(choice int) int32 { return int32(local[choice>>6]>>(choice&63)&1) - 1 }
	for choice := range rows {
		rows[choice] = int32(index) | foreign(choice)
	}
	if c.OutIDs != 0 {
		out, first := c.OutIDs.Add(index*len(ids)).Slice(len(ids)), c.Plan.FirstExpert
		for choice, id := range ids {
			out[choice] = int64((int32(id) - first) | foreign(choice))
		}
	}
	if c.RowWeights == 0 {
		return
	}
	if c.Options&layout.KeepWeights != 0 {
		fill(local, math.MaxUint64)
	}
	out := mem.Ptr[int32](c.RowWeights).Add(index * len(ids)).Slice(len(ids))
	for choice, weight := range mem.Slice[int32](a.at(a.parts.WeightsAt), len(ids)) {
		out[choice] = weight &^ foreign(choice)
	}
}

func fileByExpert(c *layout.Call, a arrival, ids []uint16, local choiceSet, rows []int32) {
	p := &c.Plan
	fill(rows, -1)
	for i, word := range local {
		for ; word != 0; word &= word - 1 {
			choice := 64*i + bits.TrailingZeros64(word)
			expert := int(ids[choice]) - int(p.FirstExpert)
			row := *p.Starts.At(expert) + *p.ExpertBases.At(a.source*int(p.LocalExperts) + expert) + *mem.Ptr[int32](a.at(a.parts.RowsAt)).At(choice)
			if int64(row) >= p.MaxRows {
				continue // The call truncates.
			}
			rows[choice] = row
			if c.RowWeights != 0 {
				*c.RowWeights.At(int(row)) = *mem.Ptr[float32](a.at(a.parts.WeightsAt)).At(choice)
			}
			if c.Origins != 0 {
				*c.Origins.At(int(row)) = mem.At[layout.Record](a.at(a.parts.RecordAt)).Token
			}
		}
	}
}

// pull copies an arrival's row and scales to its rows of the output. For this
// rank's own packet, index is the token.
func (d *Device) pull(c *layout.Call, a arrival, index int, columns mem.Ptr[int32], stream bool) {
	signature, p := c.Signature(), &c.Plan
	bytes := int64(signature.RowBytes)
	from, scales, scaleStride := a.entry, mem.Ptr[uint32](a.at(a.parts.ScalesAt)), int64(1)
	if a.source == int(d.group.Rank) && c.Options&layout.InPlace != 0 {
		from, scales, scaleStride = c.In.Add(int64(index)*bytes), c.InScales.Row(index, 0), c.InScales.ColumnStride
	}
	d.targets = d.targets[:0]
	add := func(row, localExpert int) {
		d.targets = append(d.targets, c.Out.Add(int64(row)*bytes))
		copyWords(c.OutScales.Row(row, localExpert), c.OutScales.ColumnStride, scales, scaleStride, int(signature.ScaleWords))
	}
	if signature.Has(layout.ByExpert) {
		for choice, id := range mem.Slice[uint16](a.at(a.parts.IDsAt), int(signature.TopK)) {
			if row := *columns.At(layout.ArrivalRows + choice); row >= 0 {
				add(int(row), int(id)-int(p.FirstExpert))
			}
		}
	} else {
		add(int(columns-p.Arrivals)/4/int(p.ArrivalWords), 0)
	}
	if len(d.targets) > 0 {
		d.simd.Copy(d.targets, from, bytes, stream)
	}
}

// push copies a batch of this rank's tokens into the shared buffers of its node.
func (d *Device) push(c *layout.Call, first, end int, stream bool) {
	g, signature := d.group, c.Signature()
	bytes, words := int64(signature.RowBytes), int(signature.ScaleWords)
	var starts [batchTokens + 1]int
	d.targets = d.targets[:0]
	for token := first; token < end; token++ {
		choices := choicesOf(c, token)
		for i := range choices {
			choice := &choices[i]
			if choice.Place&layout.PlaceFirst == 0 || int32(choice.Node) != g.Node {
				continue
			}
			window := &d.windows[g.Peers.At(int(choice.Rank)).Local]
			row := unmovedRow(c, choice)
			d.targets = append(d.targets, window.Rows.Add(int64(row)*bytes))
			copyWords(mem.Ptr[uint32](window.Scales).Add(row*words), 1, c.InScales.Row(token, 0), c.InScales.ColumnStride, words)
			d.moved(int32(choice.Rank), signature.RowBytes+4*signature.ScaleWords)
		}
		starts[token-first+1] = len(d.targets)
	}
	for i := range end - first {
		d.simd.Copy(d.targets[starts[i]:starts[i+1]], c.In.Add(int64(first+i)*bytes), bytes, stream)
	}
}

// zeroPadding clears the rows between each expert's last and the next aligned one.
func zeroPadding(c *layout.Call) {
	signature, p := c.Signature(), &c.Plan
	for l, total := range p.Totals.Add(int(p.FirstExpert)).Slice(int(p.LocalExperts)) {
		start := int(*p.Starts.At(l))
		for row := start + int(total); row < min(start+int(mem.Align(total, signature.Align)), int(p.MaxRows)); row++ {
			clear(mem.Slice[byte](c.Out.Add(int64(row)*int64(signature.RowBytes)), int(signature.RowBytes)))
			for word := range int(signature.ScaleWords) {
				*c.OutScales.Row(row, l).At(word * int(c.OutScales.ColumnStride)) = 0
			}
			if c.RowWeights != 0 {
				*c.RowWeights.At(row) = 0
			}
		}
	}
}
