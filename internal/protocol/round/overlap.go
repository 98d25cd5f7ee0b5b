package round

import (
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// A link is far slower than memory, and would stand idle while a rank packs or sums. So a large
// wave is moved in two parts, within its one round:
//
//	dispatch: pack early, wait, deliver early | pack rest, wait until settled, deliver rest
//	combine:  return | sum early, wait, sum rest
//
// A device may run the steps on both sides of a bar at the same time. It need not, since no step
// waits for a later one. Each rank chooses the size of its parts for itself.

// large reports whether a call's waves are worth the extra steps. All ranks find the same.
func (s *Scheduler) large(c *layout.Call) bool {
	return s.OverlapBytes > 0 && int64(c.Signature().WaveTokens)*int64(c.Signature().RowBytes) >= s.OverlapBytes
}

// overlaps reports whether a call moves its waves in two parts. For a dispatch, all ranks
// find the same. They need not for a combine, whose early sum relies on nothing.
func (s *Scheduler) overlaps(c *layout.Call, split bool) bool {
	switch signature := c.Signature(); {
	case !s.large(c) || s.Nodes() > 1 || s.Shrinks || signature.Has(layout.Direct):
		return false
	case signature.Kind == layout.KindDispatch:
		return true
	}
	// The two sums may both do a token, which must not change what the second reads.
	bytes := int64(c.Plan.Tokens) * int64(c.Signature().RowBytes)
	for _, bias := range c.Biases {
		if bias != 0 && bias < c.Out.Add(bytes) && c.Out < bias.Add(bytes) {
			return false
		}
	}
	// Only a wait can say how long it has waited for each rank.
	return !split && c.Waited == 0 && c.Addends == 0
}

// overlap lists the steps of a call whose waves are moved in two parts.
func (s *Scheduler) overlap(c *layout.Call, split bool, out *Schedule) {
	// A send half must pack all tokens, and a rank with few has nothing to gain.
	packsWhole := split || int64(c.Plan.Tokens)*int64(c.Signature().RowBytes) < s.OverlapBytes
	out.Sent, out.Relayed = len(out.Steps)+1, len(out.Steps)+1
	var lastWait int
	for wave := range c.Waves {
		add := func(op layout.Op, part layout.Part, signals layout.Signals, scope layout.Scope) {
			out.Steps = append(out.Steps, layout.Step{Op: op, Part: part, Signals: signals, Scope: scope, Wave: wave})
		}
		if c.Signature().Kind == layout.KindCombine {
			add(layout.OpReturn, layout.PartEarly, layout.SignalNode, 0)
			add(layout.OpSum, layout.PartEarly, 0, 0)
			add(layout.OpWait, layout.PartRest, 0, layout.ScopeAll)
			lastWait = len(out.Steps) - 1
			// The rest of a wave is left to the next early sum, and is only due before the send after that.
			if wave > 0 {
				out.Steps = append(out.Steps, layout.Step{Op: layout.OpSum, Part: layout.PartRest, Wave: wave - 1})
			}
			if wave == c.Waves-1 {
				add(layout.OpSum, layout.PartRest, 0, 0)
			}
			continue
		}
		if packsWhole {
			add(layout.OpPack, layout.PartWhole, layout.SignalNode|layout.SignalSettled, 0)
		} else {
			add(layout.OpPack, layout.PartEarly, layout.SignalNode, 0)
		}
		add(layout.OpWait, layout.PartWhole, 0, layout.ScopeAll)
		add(layout.OpDeliver, layout.PartEarly, 0, 0)
		if !packsWhole {
			add(layout.OpPack, layout.PartRest, layout.SignalSettled, 0)
		}
		lastWait = len(out.Steps)
		add(layout.OpWait, layout.PartRest, 0, layout.ScopeSettled)
		add(layout.OpDeliver, layout.PartRest, 0, 0)
	}
	out.Steps[lastWait].Last = 1
}

// Ready returns how many of this rank's first tokens have their rows of a round from all ranks.
func Ready(g *layout.Group, active *layout.ActiveMask, r layout.Round) int {
	ready := uint32(layout.MaxTokens)
	for rank, peer := range g.Peers.Slice(int(g.Ranks)) {
		if mailbox := peer.Mailbox.At(r.Slot()); !active.Excluded.Has(rank) && atomic.LoadUint32(&mailbox.Tag) != r.Tag() {
			ready = min(ready, atomic.LoadUint32(&mailbox.Ready)&^layout.ReadyEnding)
		}
	}
	return int(ready)
}

// AnnounceReady tells a rank how many of its first tokens have their rows of a round from this one.
func AnnounceReady(g *layout.Group, rank int, r layout.Round, tokens int) {
	atomic.StoreUint32(&g.Peers.At(rank).Post.At(r.Slot()).Ready, uint32(tokens))
}
