package engine

import (
	"slices"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/diagnosis"
	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/mem"
)

// The functions here read host memory only, and take no lock, so they work
// while a call waits and whatever state the device is in. The group's control
// words must stay mapped meanwhile.

// testify returns what this rank has sent, received and is waiting for.
func (g *Group) testify() diagnosis.Testimony {
	t := diagnosis.Testimony{Timeout: g.settings.Timeout}
	if wait, ok := g.latestWait(); ok {
		wait.Missing = slices.Clone(wait.Missing)
		t.Wait = &wait
	}
	if len(g.links) == 0 {
		return t
	}
	t.Unsent, t.Held = g.unsent()
	for i, link := range g.links {
		// No rank sends a round before it has finished the last but one.
		for r := t.Unsent - 2; r != t.Unsent; r++ {
			if g.begun(r) && !g.unheard(int(link.Rank)) && !reached(g.tables.LinkMail.Add(i*layout.Slots), r) {
				t.Unheard = append(t.Unheard, diagnosis.Debt{Rank: int(link.Rank), Round: r})
				break
			}
		}
	}
	if err := g.network.failure(); err != nil {
		t.Network = err.Error()
	}
	return t
}

// latestWait returns the wait that failed, or else the latest that was long. Its
// Missing points into the board.
func (g *Group) latestWait() (_ diagnosis.Wait, ok bool) {
	board := g.tables.Board.At(0)
	words, stall := (g.tables.Ranks+31)/32, &board.Stall
	waiting := atomic.LoadUint32(&stall.Waiting) != 0
	if r := &board.Failure; atomic.LoadUint32(&board.Failed) != 0 {
		wait := diagnosis.Wait{Step: diagnosis.Step{Round: r.Round, Kind: r.Kind, Scope: r.Scope}, State: diagnosis.Expired, Missing: r.Missing[:words]}
		switch r.Verdict {
		case layout.VerdictAborted:
			wait.State = diagnosis.Cancelled
		case layout.VerdictGone:
			wait.State = diagnosis.Hopeless
		}
		return wait, true
	}
	wait := diagnosis.Wait{Step: diagnosis.Step{Round: stall.Round, Kind: stall.Kind, Scope: stall.Scope}, State: diagnosis.Passed}
	if waiting {
		wait.State, wait.Missing = diagnosis.Waiting, stall.Missing[:words]
	}
	return wait, wait.Kind != 0
}

// unsent returns the first round that the proxy may not send yet, and the ranks
// of the node that keep it back, if this rank has come to it.
func (g *Group) unsent() (layout.Round, diagnosis.Set) {
	board, next, rung := g.tables.Board.At(0), g.first, false
	for slot := range layout.Slots {
		if r, ok := roundOf(&board.Bells[slot], slot); ok && (!rung || int32(r-next) >= 0) {
			next, rung = r+1, true
		}
	}
	for r := next - 2; r != next; r++ {
		if g.begun(r) && board.AfterNode[r.Slot()] != 0 {
			if held := g.unposted(r); held != nil {
				return r, held
			}
		}
	}
	// A relay that sums rings only after it has waited for its node.
	if held := g.unposted(next); !held.Has(int(g.tables.Rank)) {
		return next, held
	}
	return next, nil
}

// begun reports whether this rank has rung for a round that is at most two
// behind its latest. Those before the group's first round it has not.
func (g *Group) begun(r layout.Round) bool {
	return atomic.LoadUint32(&g.tables.Board.At(0).Bells[r.Slot()]) != 0
}

// unposted returns the ranks of this node whose letters for a round are missing.
func (g *Group) unposted(r layout.Round) (ranks diagnosis.Set) {
	for _, member := range g.members {
		if !g.unheard(int(member)) && !reached(g.peers[member].Mail, r) {
			ranks.Add(int(member))
		}
	}
	return ranks
}

func (g *Group) unheard(rank int) bool { return g.tables.Board.At(0).Roster.Unheard.Has(rank) }

// roundOf returns the round whose tag is in a slot's word, unless that is fresh.
func roundOf(word *uint32, slot int) (_ layout.Round, ok bool) {
	tag := atomic.LoadUint32(word)
	return layout.Round(tag&^(layout.Slots-1)) + layout.Round(slot), tag != 0
}

// reached reports whether a sender's mail, by slot, shows a round or a later one.
func reached(mail mem.Ptr[layout.Mail], r layout.Round) bool {
	shown, ok := roundOf(&mail.At(r.Slot()).Tag, r.Slot())
	return ok && int32(shown-r) >= 0
}
