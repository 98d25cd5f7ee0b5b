package cuda

import (
	"math"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// These rates and times were measured on Hopper. A faster GPU only gets more SMs than it needs.
const (
	// smRate is the bytes a second that an SM reads or writes in a step, whichever it does more of.
	smRate = 48e9
	// packRate is the most that all SMs together pack in a second.
	packRate = 1.2e12
	// handoverSeconds pass from the end of a pack until its rows begin to cross the link.
	handoverSeconds = 26e-6
)

const (
	// usualSMs should fill Hopper's NVLink, going by smRate. They serve where no link
	// has been measured, and are the fastest choice for ranks that share a GPU.
	usualSMs = 16
	// fewestSMs is the least that a call takes of its own accord.
	fewestSMs = 6
	// smallBytes is the most bytes of the tokens that come to a rank, per SM, for which a step
	// that has the whole GPU is bound by latency rather than by throughput.
	smallBytes = 256 << 10
)

// allotment says how many SMs the steps of one call take.
type allotment struct {
	// sms is the most that the call uses at any time. While two steps overlap, the one that
	// uses the link has linkSMs of them.
	sms, linkSMs int
	// whole is set if the call need not leave SMs to anybody else.
	whole bool
	// small is set if it is also bound by latency.
	small bool
}

// gpuShare is what a rank has of its GPU, and of a link.
type gpuShare struct {
	// sharers counts the ranks of this process on the GPU.
	sms, sharers int
	// linkRate is the bytes a second that the rank can read from its peers, or 0 if unknown.
	linkRate float64
}

// allot chooses the SMs for a call between that many ranks.
func (g gpuShare) allot(c *layout.Call, ranks int, q device.Queue) allotment {
	// One SM is left to the block with which the previous kernel ends.
	most, signature := max(g.sms-1, 1), c.Signature()
	a := allotment{sms: min(q.SMs, most), whole: q.SMs == 0 || q.SMs >= most}
	if q.SMs == 0 {
		// Ranks that share the GPU call at once, and are quickest if together they fill it twice.
		a.sms = min(ceilDiv(2*most, max(g.sharers, 1)), most)
	}
	a.small = a.whole && int64(signature.WaveTokens)*min(int64(ranks), int64(signature.TopK))*int64(signature.RowBytes) < int64(a.sms)*smallBytes
	filling := g.linkRate * localPerLinkByte(signature, ranks) / smRate
	switch {
	case q.SMs != 0 || a.small:
	case q.Overlaps && g.linkRate > 0:
		// The local pass has to keep up with the link. A sum reads all that crosses it.
		local := g.linkRate / smRate
		if signature.Kind != layout.KindCombine {
			local /= 2
		}
		a.sms, a.whole = min(max(int(math.Ceil(1.2*filling+local)), fewestSMs), a.sms), false
	case q.Overlaps || g.sharers > 1:
		a.sms, a.whole = min(usualSMs, a.sms), false
	}
	switch {
	case g.linkRate == 0:
		a.linkSMs = a.sms / 2
	case a.whole:
		// More rows in flight hide a real link's latency, but each then lands later.
		a.linkSMs = min(int(math.Ceil(2.5*filling)), a.sms*2/3)
	default:
		a.linkSMs = min(max(int(math.Round(filling)), 1), a.sms*7/8)
	}
	return a
}

// ranksPerToken returns the ranks that a token goes to, if it chooses evenly.
func ranksPerToken(signature *layout.Signature, ranks int) float64 {
	return float64(ranks) * (1 - math.Pow(1-1/float64(ranks), float64(signature.TopK)))
}

// A return that sums reads faster than an SM writes.
const summingSpeedup = 1.15

// localPerLinkByte returns the bytes that a deliver writes, or a return reads, for each byte on the link.
func localPerLinkByte(signature *layout.Signature, ranks int) float64 {
	bytes := 1.0
	if signature.Has(layout.ByExpert) && (signature.Kind == layout.KindDispatch || signature.Has(layout.SumRanks)) {
		bytes = float64(signature.TopK) / ranksPerToken(signature, ranks)
	}
	if signature.Kind == layout.KindCombine && bytes > 1 {
		bytes = max(bytes/summingSpeedup, 1)
	}
	if signature.Kind == layout.KindDispatch && ranks > 1 {
		bytes *= float64(ranks) / float64(ranks-1)
	}
	return bytes
}

// earlyTokens returns how many of a wave's tokens a dispatch packs first: just enough to keep
// the link busy while it packs the others.
func (g gpuShare) earlyTokens(c *layout.Call, ranks, tokens int, a allotment) int {
	early, signature := tokens/2, c.Signature()
	if g.linkRate > 0 && ranks > 1 {
		bytes := float64(tokens) * float64(signature.TokenBytes())
		rate := min(g.linkRate, float64(a.linkSMs)*smRate/localPerLinkByte(signature, ranks))
		link := bytes * ranksPerToken(signature, ranks) * float64(ranks-1) / float64(ranks) / rate
		if signature.Cast != layout.CastNone {
			bytes *= 16 / float64(c.Format.Bits)
		}
		pack := bytes / min(float64(a.sms-a.linkSMs)*smRate, packRate)
		if a.whole {
			early = int(float64(tokens) * (pack + handoverSeconds) / (pack + link))
		} else {
			// Packing starts a little later than the link, and an idle link costs more than idle SMs.
			early = int(float64(tokens) * 1.12 * pack / (pack + link))
		}
	}
	if c.Geometry.MapWords != 0 {
		return ceilDiv(early, lanes) * lanes
	}
	return early
}
