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
// scale for every 32 values, and a combine with and without relays that sum.
func (d Demand) calls() [3]layout.Signature {
	dispatch := layout.Signature{
		Kind: layout.KindDispatch, Flags: layout.ByExpert | layout.Weighted,
		TopK: int32(d.TopK), Experts: int32(d.Experts), RowBytes: int32(2 * d.Hidden),
	}
	forwarded, relayed := dispatch, dispatch
	dispatch.ScaleWords = int32(d.Hidden / 32)
	forwarded.Kind, forwarded.Flags = layout.KindCombine, layout.SumsWeights|layout.Forward|layout.SumRanks.If(d.SumRanks)
	relayed.Kind, relayed.Flags = layout.KindCombine, layout.SumsWeights|layout.SumRanks
	return [...]layout.Signature{dispatch, forwarded, relayed}
}

func (r Room) atLeast(other Room) Room { return Room{max(r.Slot, other.Slot), max(r.Wire, other.Wire)} }

// Need returns the room in which each call of a demand takes one wave, even after
// the loss of a relay.
func (t *Topology) Need(d Demand) (room Room) {
	for _, signature := range d.calls() {
		_, need := t.arrange(&signature, int64(d.Tokens), channels{t.SpareChannels, true})
		room = room.atLeast(need)
	}
	return room
}

// WaveTokens is the inverse of Need: it returns the most tokens for which the room
// is enough. The demand's own number of tokens does not matter.
func (t *Topology) WaveTokens(d Demand, room Room) int64 {
	tokens := int64(math.MaxInt32)
	for _, signature := range d.calls() {
		tokens = min(tokens, t.fit(&signature, room, channels{t.SpareChannels, true}))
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
func (t *Topology) Hint(d Demand) (bytes int64) {
	limit := int64(mostBulkHint)
	if d.Tokens <= decodeTokens {
		limit = mostDecodeHint
	}
	for _, granule := range granules {
		for _, hostMailbox := range [...]bool{false, true} {
			b := Budget{Topology: t, Granule: granule, HostMailbox: hostMailbox}
			bytes = max(bytes, min(b.Enough(t.Need(d)), limit), b.Minimum())
		}
	}
	return bytes
}
