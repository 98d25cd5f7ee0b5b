package plan

import (
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// nothing is the counts of a source that is excluded.
var nothing [layout.MaxExperts + 3*layout.MaxRanks]int32

// ComputeOffsets turns the counts that every source has put in its packet into this
// rank's bases and starts. It returns the sizes that it found, and makes more
// rows than the output has room for the plan's fault, unless the call truncates.
func ComputeOffsets(g *layout.Group, c *layout.Call, r layout.Round, active *layout.ActiveMask) layout.Summary {
	signature, p := c.Signature(), &c.Plan
	ranks, experts := int(g.Ranks), int(signature.Experts)
	bases := p.Bases.Slice(ranks + 1)
	// A shared buffer is reached by the rows of its owner, so this rank needs
	// its place among those wherever a call may be direct.
	members := g.Members.Slice(int(g.NodeSize))
	neededExperts := func(member int32) (first, end int) {
		if member != g.Rank && signature.Has(layout.SumRanks) {
			return 0, 0
		}
		return layout.FirstOf(int(member), ranks, experts), layout.FirstOf(int(member)+1, ranks, experts)
	}
	totals, mine := p.Totals.Slice(experts), p.Mine.Slice(experts+ranks)
	clear(totals)
	clear(mine)
	channelBases := p.ChannelBases.Slice(int(g.ChannelCount) + 1)
	clear(channelBases)
	var sum layout.Summary
	for source := range ranks {
		counts := nothing[:]
		if peer, ok := g.Source(c, active, source); ok {
			staging, _ := g.PacketOf(c, &peer, r)
			counts = mem.Slice[int32](staging, int(p.Buckets))
			if peer.Via == g.Rank && peer.Channel >= 0 {
				channelBases[peer.Channel] = counts[signature.NodeBucket(g, int(g.Node))]
			}
		}
		bases[source] = sum.Arrivals
		sum.Arrivals += counts[signature.RankBucket(int(g.Rank))]
		local := int(p.LocalExperts)
		copy(p.ExpertBases.Add(source*local).Slice(local), totals[p.FirstExpert:])
		if source == int(g.Rank) {
			copy(mine, totals)
		}
		for _, member := range members {
			if bucket := signature.RankBucket(int(member)); source < int(g.Rank) {
				mine[bucket] += counts[bucket]
			}
			for expert, end := neededExperts(member); expert < end; expert++ {
				// A total stops just past the limit, where it cannot fit.
				totals[expert] = int32(min(int64(totals[expert])+int64(counts[expert]), layout.MaxRows+1))
			}
		}
	}
	bases[ranks] = sum.Arrivals
	for channel, tokens := range channelBases {
		channelBases[channel], sum.Relayed = sum.Relayed, sum.Relayed+tokens
	}

	sum.Rows = int64(sum.Arrivals)
	for _, member := range members {
		var start int64
		for expert, end := neededExperts(member); expert < end; expert++ {
			if member == g.Rank {
				*p.Starts.At(expert - int(p.FirstExpert)) = int32(start)
			}
			mine[expert] += int32(start)
			start += extent(signature, totals[expert])
		}
		if member == g.Rank && signature.Has(layout.ByExpert) {
			sum.Rows = start
		}
	}
	if sum.Rows > p.MaxRows && c.Options&layout.Truncates == 0 {
		p.Head.At(0).Fault = layout.Fault{Code: layout.FaultOverflow, Where: int32(p.MaxRows), Value: sum.Rows}
	}
	return sum
}

// extent returns the rows from the start of an expert to that of the next.
func extent(signature *layout.Signature, rows int32) int64 {
	if signature.ExpertStride > 0 {
		return int64(signature.ExpertStride)
	}
	return mem.Align(int64(rows), int64(signature.Align))
}

// Publish follows ComputeOffsets. It marks the plan as dispatched, and writes the outputs that
// follow from its counts.
func Publish(g *layout.Group, c *layout.Call, sum layout.Summary) {
	signature, p, out := c.Signature(), &c.Plan, &c.CountOutputs
	ranks, local := int(g.Ranks), int(p.LocalExperts)
	dispatched, overflow := int32(1), int32(0)
	truncated := c.Options&layout.Truncates != 0 && sum.Rows > p.MaxRows
	if truncated {
		dispatched, overflow = layout.Truncated, 1
	}
	if p.Head.At(0).Dispatched = dispatched; out.Overflow != 0 {
		*out.Overflow.At(0) = overflow
	}
	for l, total := range p.Totals.Add(int(p.FirstExpert)).Slice(local) {
		start := *p.Starts.At(l)
		if truncated {
			start = min(start, int32(p.MaxRows))
			total = min(total, int32(p.MaxRows)-start)
		}
		if out.Counts != 0 {
			*out.Counts.At(l) = total
		}
		if out.Extents != 0 {
			*out.Extents.At(l) = mem.Align(int64(total), int64(signature.Align))
		}
		if out.Running != 0 {
			*out.Running.At(l) += total
		}
		if out.ExpertEnds != 0 {
			rows := total
			if !signature.Has(layout.ByExpert) {
				rows = int32(extent(signature, total))
			}
			*out.ExpertEnds.At(l) = start + rows
		}
		for source, end := ranks-1, total; source >= 0 && out.Spans != 0; source-- {
			first := *p.ExpertBases.At(source*local + l)
			*out.Spans.At(l*ranks + source) = int64(first)<<32 | int64(end-first)
			end = first
		}
	}
	for source := 0; source < ranks && out.SourceEnds != 0; source++ {
		*out.SourceEnds.At(source * int(out.SourceStride)) = *p.Bases.At(source + 1)
	}
}

// Retract writes those outputs as if nothing had arrived.
func Retract(g *layout.Group, c *layout.Call) {
	out, ranks, local := &c.CountOutputs, int(g.Ranks), int(c.Plan.LocalExperts)
	for _, perExpert := range [...]mem.Ptr[int32]{out.Counts, out.ExpertEnds} {
		if perExpert != 0 {
			clear(perExpert.Slice(local))
		}
	}
	if out.Overflow != 0 {
		*out.Overflow.At(0) = 1
	}
	if out.Extents != 0 {
		clear(out.Extents.Slice(local))
	}
	if out.Spans != 0 {
		clear(out.Spans.Slice(local * ranks))
	}
	for source := 0; source < ranks && out.SourceEnds != 0; source++ {
		*out.SourceEnds.At(source * int(out.SourceStride)) = 0
	}
}
