package round

import (
	"fmt"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// Scheduler turns calls into steps for one group.
type Scheduler struct {
	Budget
	Room Room
	// WaveBytes, if not 0, is the size of the rows of a wave beyond which more
	// waves are faster: they stay in the cache, or overlap with the network.
	WaveBytes int64
	// Lockstep finishes each wave before it sends the next. Ranks then read a
	// wave at the same time, which pays where they share a cache.
	Lockstep bool
	// OverlapBytes, if not 0, is the size of the rows of a wave from which it is moved in two
	// parts. That pays on one node whose ranks have a link between them.
	OverlapBytes int64
	// Shrinks is set if ranks may be evicted during a round.
	Shrinks bool
}

// Request is what the scheduler needs to know of a call beyond its signature.
type Request struct {
	// MostTokens is the largest number of tokens that any rank may have.
	MostTokens int64
	// Exact is set if some rank does have that many.
	Exact bool
	// Route makes the plan first.
	Route bool
	// Split asks for a receive half that the caller starts later.
	Split bool
}

// Schedule is the list of steps of one call. Its storage is reused.
type Schedule struct {
	Steps []layout.Step
	// Sent counts the steps of the send half. The rest are the receive half. Other ranks need
	// those before Relayed, so they must come before any wait of a later call.
	Sent, Relayed int
}

// Schedule completes the call's signature and geometry, and lists its steps. The
// number of waves follows from facts that all ranks share.
func (s *Scheduler) Schedule(c *layout.Call, r Request, out *Schedule) error {
	signature := c.Signature()
	// In a group that shrinks, only the caller's own steps follow the active mask, so no relay is deferred.
	returning := signature.Kind == layout.KindCombine && s.Nodes() > 1
	signature.Flags |= layout.Forward.If(returning && (r.Split && s.Shrinks || !signature.Has(layout.SumNodes)))
	if r.Split || s.Shrinks {
		// Readers of a shared buffer hold each other up until all are done, and its
		// writers must all count the same ranks.
		signature.Flags &^= layout.Direct
		signature.Shared = 0
	}
	err := s.divide(c, r)
	if signature.Has(layout.SumNodes) && signature.Has(layout.Forward) && (err != nil || c.Waves > 1) {
		signature.Flags &^= layout.Forward
		err = s.divide(c, r)
	}
	if err != nil {
		return err
	}
	// A call of several waves runs whole: its later waves would deadlock with
	// the send half of another call.
	split := r.Split && c.Waves == 1
	c.Options |= layout.InPlace.If(!split && signature.Cast == layout.CastNone && c.InputSignals.Words == 0)
	out.Steps = out.Steps[:0]
	if r.Route {
		out.Steps = append(out.Steps, layout.Step{Op: layout.OpRoute})
	}
	if s.large(c) && s.mayMap(signature) {
		c.Geometry.MapWords = (signature.WaveTokens + 31) / 32
	}
	if s.overlaps(c, split) {
		s.overlap(c, split, out)
	} else {
		s.send(c, 0, out)
		out.Sent, out.Relayed = len(out.Steps), len(out.Steps)
		if split && s.Nodes() > 1 && signature.Relays() {
			out.Sent -= 2
			out.Steps[out.Sent-1].Signals |= layout.SignalDeferred
		}
		s.receive(c, r.Exact, out)
	}
	if !split {
		out.Sent, out.Relayed = len(out.Steps), len(out.Steps)
	}
	return nil
}

// Refusal lists the steps of a call that only tells the others its header.
func (s *Scheduler) Refusal(c *layout.Call, out *Schedule) {
	c.Waves = 1
	out.Steps = append(out.Steps[:0],
		layout.Step{Signals: layout.SignalNode | s.links()},
		layout.Step{Op: layout.OpWait, Last: 1})
	out.Sent, out.Relayed = len(out.Steps), len(out.Steps)
}

// divide cuts the call into waves and lays out the slot.
//
// A graph may keep a call with a cap past the loss of a relay. Such a call gets
// all the relay channels that fit beside its waves, and in any case the spare ones, unless
// those would cut its only wave in two and the group has no standbys. While that is enough, it is laid out the
// same before and after, so that ranks can still mix graphs and eager calls.
func (s *Scheduler) divide(c *layout.Call, r Request) error {
	if r.Exact || s.Nodes() == 1 {
		return s.divideFor(c, r, s.MostChannels)
	}
	err := s.divideFor(c, r, s.SpareChannels)
	if err != nil || c.Waves > 1 && !s.Standbys {
		if s.divideFor(c, r, s.WholeChannels) == nil && c.Waves == 1 {
			err = nil
		} else if err == nil {
			err = s.divideFor(c, r, s.SpareChannels)
		}
	}
	if err == nil {
		signature := c.Signature()
		tokens := int64(signature.WaveTokens)
		if count := s.fitChannels(signature, s.Room, tokens); count >= s.MostChannels {
			c.Geometry, _ = s.arrange(signature, tokens, count)
			return nil
		}
	}
	return s.divideFor(c, r, s.MostChannels)
}

// divideFor cuts the call into waves of equal size, for that many relay channels.
func (s *Scheduler) divideFor(c *layout.Call, r Request, count int) error {
	signature := c.Signature()
	want := max(r.MostTokens, 1)
	if r.Exact && s.WaveBytes > 0 && (s.Nodes() > 1 || !signature.Has(layout.Direct)) {
		want = min(want, max(s.WaveBytes/int64(max(signature.RowBytes, 1)), 1))
	}
	room := s.fit(signature, s.Room, count)
	if room == 0 {
		_, need := s.arrange(signature, 1, count)
		return fmt.Errorf("one token of %d bytes with top-k %d does not fit in a slot: set SHUNTER_HEAP to at least %d on all ranks",
			signature.RowBytes, signature.TopK, s.Enough(need))
	}
	tokens := min(room, want)
	waves := max((r.MostTokens+tokens-1)/tokens, 1)
	tokens = (r.MostTokens + waves - 1) / waves
	c.Waves, signature.WaveTokens = int32(waves), int32(tokens)
	c.Geometry, _ = s.arrange(signature, tokens, count)
	return nil
}

func (s *Scheduler) links() layout.Signals {
	if s.Nodes() > 1 {
		return layout.SignalLinks
	}
	return 0
}

// send lists the steps that put one wave on its way.
func (s *Scheduler) send(c *layout.Call, wave int32, out *Schedule) {
	signature := c.Signature()
	step := layout.Step{Op: layout.OpPack, Signals: layout.SignalNode | s.links(), Wave: wave}
	if signature.Kind != layout.KindCombine {
		out.Steps = append(out.Steps, step)
		return
	}
	if s.Shrinks {
		out.Steps = append(out.Steps, layout.Step{Op: layout.OpClaim, Wave: wave})
	}
	step.Op = layout.OpReturn
	if s.Nodes() == 1 && signature.Has(layout.Direct) {
		step.Op = layout.OpNone
	}
	if s.Nodes() == 1 || signature.Has(layout.Forward) {
		out.Steps = append(out.Steps, step)
		return
	}
	step.Signals |= layout.SignalOpened
	wait := layout.Step{Op: layout.OpWait, Scope: layout.ScopeNode, Wave: wave}
	if signature.RelaysWeigh() {
		wait.Scope = layout.ScopeRelay
	}
	out.Steps = append(out.Steps, step, wait, layout.Step{Op: layout.OpRelay, Signals: layout.SignalRelayed, Wave: wave})
}

// receive lists the steps after the first wave's send. No other wave is sent before all headers
// of the first are known to agree. From then on, unless in lockstep, each is sent before
// the previous one is waited for, and after the one before that is finished.
//
// Between nodes the headers come well before the rows, and have a wait of their own. They also
// show how many waves the tokens need, which under a cap may be fewer than are listed.
func (s *Scheduler) receive(c *layout.Call, exact bool, out *Schedule) {
	signature := c.Signature()
	finish := layout.OpDeliver
	if signature.Kind == layout.KindCombine {
		finish = layout.OpSum
	}
	early := c.Waves > 1 && s.Nodes() > 1 && !s.Shrinks && !signature.Has(layout.Direct)
	// bound has the steps from the given one on left out of a call of fewer waves.
	bound := func(first int, waves int32) {
		for i := first; i < len(out.Steps) && early && waves > 1; i++ {
			out.Steps[i].MinWaves = waves
		}
	}
	lastWait := len(out.Steps)
	if out.Steps = append(out.Steps, layout.Step{Op: layout.OpWait}); early {
		out.Steps[lastWait].Scope = layout.ScopeHeaders
	}
	for wave := int32(0); wave < c.Waves && signature.Kind != layout.KindCount; wave++ {
		sent, first := wave+1, len(out.Steps)
		if s.Lockstep {
			sent = wave
		}
		if sent > 0 && sent < c.Waves {
			s.send(c, sent, out)
		}
		bound(first, sent+1)
		if first = len(out.Steps); wave > 0 || early {
			lastWait = len(out.Steps)
			out.Steps = append(out.Steps, layout.Step{Op: layout.OpWait, Wave: wave})
		}
		out.Steps = append(out.Steps, layout.Step{Op: finish, Wave: wave})
		if bound(first, wave+1); wave == 0 && !exact {
			bound(first, 2)
		}
	}
	if early && !exact {
		// If one wave is enough, the device passes over the others while that is on the network.
		lastWait = len(out.Steps)
		out.Steps = append(out.Steps, layout.Step{Op: layout.OpWait, MaxWaves: 1}, layout.Step{Op: finish, MaxWaves: 1})
	}
	if signature.Has(layout.Direct) {
		lastWait = len(out.Steps)
		out.Steps[lastWait-1].Signals = layout.SignalSettled
		out.Steps = append(out.Steps, layout.Step{Op: layout.OpWait, Scope: layout.ScopeSettled, Wave: c.Waves - 1})
	}
	out.Steps[lastWait].Last = 1
}
