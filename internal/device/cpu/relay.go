package cpu

import (
	"math"
	"sync"

	"github.com/shunter-ep/shunter/internal/device/cpu/simd"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// relaysInPlace reports whether a relay reads its own experts' rows where they lie.
func relaysInPlace(c *layout.Call) bool {
	return c.Options&layout.InPlace != 0 && c.Signature().Flags&(layout.SumRanks|layout.Forward|layout.SumsWeights) == layout.SumRanks
}

// relay sums the rows that this node has for each token of this rank's relay channels.
func (d *Device) relay(c *layout.Call, wave int32, r layout.Round) {
	g, geometry, signature := d.group, &c.Geometry, c.Signature()
	stream := streams(c, int64(signature.WaveTokens))
	for _, link := range g.Links.Slice(int(g.LinkCount)) {
		source, ok := g.Source(c, &d.state.ActiveMask, int(link.Rank))
		if !ok || source.Via != g.Rank {
			continue
		}
		block, staging := g.BlockOf(c, &source, r), g.Wire(&source, r).Add(geometry.OutAt+int64(link.Channel)*geometry.StagingBytes)
		relayed, first, end := round.RelayedWindow(c, int(link.Channel), wave)
		// This rank's arrivals from the source are in the order of their positions.
		own, ownEnd := round.ArrivalWindow(c, int(link.Rank), wave)
		if !relaysInPlace(c) {
			own = ownEnd
		}
		for i := first; i < end; i++ {
			token := relayed.At(i)
			d.terms = d.terms[:0]
			for row := range token.Returns {
				if own < ownEnd && d.appendOwn(c, own, token.ReturnAt+row) {
					own++
					continue
				}
				position, weight := uint32(token.ReturnAt+row), math.Float32bits(1)
				if signature.RelaysWeigh() {
					weight = *geometry.WeightAt(staging, position)
				}
				if weight != layout.NoWeight {
					d.terms = append(d.terms, simd.Term{Row: geometry.RingRow(block, position, geometry.BlockRows), Weight: math.Float32frombits(weight)})
				}
			}
			to := geometry.RingRow(staging, uint32(i), signature.WaveTokens)
			d.simd.Sum(to, signature.Element, d.terms, int(c.Hidden), stream)
			if signature.Has(layout.SumsWeights) {
				d.sumWeights(c, mem.Ptr[float32](to.Add(int64(geometry.WeightsAt))))
			}
		}
	}
}

// appendOwn appends this rank's sum for an arrival to d.terms, if that is the row
// at the given position of its block, and reports whether it is.
func (d *Device) appendOwn(c *layout.Call, index int, position int32) bool {
	signature, words := c.Signature(), int(c.Plan.ArrivalWords)
	columns := c.Plan.Arrivals.Add(index * words).Slice(words)
	switch first := len(d.terms); {
	case columns[layout.ArrivalReturn] != position:
		return false
	case signature.Has(layout.ByExpert):
		if d.appendExpertRows(c, columns[layout.ArrivalRows:]); len(d.terms) > first {
			d.terms[first].Open, d.terms[len(d.terms)-1].Close = 1, 1
		}
	default:
		d.terms = append(d.terms, simd.Term{Row: c.In.Add(int64(index) * int64(signature.RowBytes)), Weight: 1})
	}
	return true
}

// stageWeights writes the weights of a wave's choices for the relays that apply them.
func (d *Device) stageWeights(c *layout.Call, wave int32, r layout.Round) {
	g, signature := d.group, c.Signature()
	first, end := c.WaveRange(wave)
	wire := g.Wire(g.Peers.At(int(g.Rank)), r)
	for token := first; token < end && g.Nodes > 1 && signature.RelaysWeigh(); token++ {
		for _, choice := range choicesOf(c, token) {
			if choice.Expert == layout.NoExpert || int32(choice.Node) == g.Node {
				continue
			}
			index, weight := token*int(signature.TopK)+int(choice.Column), float32(1)
			if c.Weights != 0 {
				weight = *c.Weights.At(index)
			}
			bits := math.Float32bits(weight)
			if c.IDs != 0 && *c.IDs.At(index) == -1 {
				bits = layout.NoWeight
			} else if weight != weight {
				bits = layout.NaN32
			}
			staging := wire.Add(layout.Other(int32(choice.Node), g.Node) * c.Geometry.StagingBytes)
			*c.Geometry.WeightAt(staging, choice.ReturnAt+layout.ReturnIndex(choice.Place)) = bits
		}
	}
}

// deferredRelays has the relays of split calls. Each is run by whichever comes to it first, the
// proxy or the caller's receive half.
type deferredRelays struct {
	mu sync.Mutex
	// device has the proxy's own scratch space.
	device Device
	relays [layout.RelayBuffers]struct {
		call  layout.Call
		round layout.Round
		owner int
	}
}

func (k *deferredRelays) start(of *Device) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.device.group, k.device.state.ActiveMask = of.group, of.state.ActiveMask
	clear(k.relays[:])
}

func (k *deferredRelays) keep(c *layout.Call, r layout.Round) {
	k.mu.Lock()
	defer k.mu.Unlock()
	relay := &k.relays[r%layout.RelayBuffers]
	relay.call, relay.round, relay.owner = *c, r, layout.RelayByNone
}

// takeBack keeps the proxy from running a round's relay, and reports whether it has already.
func (k *deferredRelays) takeBack(r layout.Round) (done bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	relay := &k.relays[r%layout.RelayBuffers]
	done, relay.owner = relay.owner == layout.RelayByProxy, layout.RelayByStep
	return done
}

// takeAllBack is for a broken group, whose steps pass over their relays. The caller may free a
// plan as soon as its call has failed.
func (k *deferredRelays) takeAllBack() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for i := range k.relays {
		k.relays[i].owner = layout.RelayByStep
	}
}

// Relay implements device.Device.
func (d *Device) Relay(r layout.Round) {
	k := d.deferred
	k.mu.Lock()
	defer k.mu.Unlock()
	relay := &k.relays[r%layout.RelayBuffers]
	if relay.owner != layout.RelayByNone || relay.round != r {
		return
	}
	if relay.owner = layout.RelayByProxy; round.Sound(k.device.group, &relay.call, 0) {
		k.device.move(&relay.call, layout.Step{Op: layout.OpRelay}, r)
	}
	round.Release(k.device.group, r, shm.Wake)
}
