package round

import (
	"math"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// Demand describes the dispatches and combines that a heap is meant for.
type Demand struct {
	// Tokens is the cap of each rank, and Hidden the BF16 values of a row.
	Tokens, Hidden, TopK, Experts int
	// SumRanks is set if a combine returns a row per rank, not per choice.
	SumRanks bool
}

// calls returns the signatures of the calls that take the most room: a dispatch with a
// scale for every 32 values, a combine whose relays sum, and perhaps one whose relays do not.
func (d Demand) calls(forwards bool) []layout.Signature {
	dispatch := layout.Signature{
		Kind: layout.KindDispatch, Flags: layout.ByExpert | layout.Weighted,
		TopK: int32(d.TopK), Experts: int32(d.Experts), RowBytes: int32(2 * d.Hidden),
	}
	relayed := dispatch
	dispatch.ScaleWords = int32(d.Hidden / 32)
	relayed.Kind, relayed.Flags = layout.KindCombine, layout.SumsWeights|layout.SumRanks.If(d.SumRanks)
	forwarded := relayed
	forwarded.Flags |= layout.Forward.If(forwards)
	return []layout.Signature{dispatch, relayed, forwarded}
}

// Need returns the room in which each call of a demand takes one wave, even after
// the loss of a relay.
func (b Budget) Need(d Demand) Room { return b.need(d, b.Forwards) }

func (t *Topology) need(d Demand, forwards bool) (room Room) {
	for _, signature := range d.calls(forwards) {
		_, need := t.arrange(&signature, int64(d.Tokens), t.SpareChannels)
		room = room.atLeast(need)
	}
	return room
}

// WaveTokens is the inverse of Need: it returns the most tokens for which the room
// is enough. The demand's own number of tokens does not matter.
func (b Budget) WaveTokens(d Demand, room Room) int64 {
	tokens := int64(math.MaxInt32)
	for _, signature := range d.calls(b.Forwards) {
		tokens = min(tokens, b.fit(&signature, room, b.SpareChannels))
	}
	return tokens
}

// A call of several waves cannot overlap with other work, which a decode relies
// on. For a larger call, waves cost little.
const (
	decodeTokens   = 512
	mostDecodeHint = 4 << 30
	mostBulkHint   = 1 << 30
)

// granules are the units in which the CPU and the GPUs allocate.
var granules = [...]int64{page, 2 << 20}

// Hint returns a budget that gives the demand the room that it needs on any device,
// up to a limit. Set-up accepts every hint.
func (b Budget) Hint(d Demand) (bytes int64) {
	limit := int64(mostBulkHint)
	if d.Tokens <= decodeTokens {
		limit = mostDecodeHint
	}
	for _, b.Granule = range granules {
		for _, b.HostMailbox = range [...]bool{false, true} {
			bytes = max(bytes, min(b.Enough(b.Need(d)), limit), b.Minimum())
		}
	}
	return bytes
}
