package diagnosis

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// Cause is the kind of fault that stalls a round.
type Cause string

// The causes, as callers of the library see them.
const (
	// CauseDead: the ranks' processes ended without closing the group.
	CauseDead Cause = "dead"
	// CauseDevice: the ranks' devices failed.
	CauseDevice Cause = "device"
	// CauseCancelled: the ranks' callers gave up a wait.
	CauseCancelled Cause = "cancelled"
	// CauseClosed: the ranks closed the group, and are missed.
	CauseClosed Cause = "closed"
	// CauseFrozen: the ranks are missed and do not answer.
	CauseFrozen Cause = "frozen"
	// CauseMismatch: the ranks are in another call.
	CauseMismatch Cause = "mismatch"
	// CauseAbsent: the ranks are running, but did not make the call in time.
	CauseAbsent Cause = "absent"
	// CauseLink: a message was sent and has not arrived.
	CauseLink Cause = "link"
	// CauseMasked: a caller has taken the ranks out of a group that shrinks.
	CauseMasked Cause = "masked"
)

// Diagnosis says why a round has stalled. Its Cause is empty if nothing is amiss.
type Diagnosis struct {
	Cause Cause
	// Ranks are at fault, in ascending order. For CauseLink they are the sender
	// and the receiver of the first of Links.
	Ranks []int
	// Step is the earliest wait that the fault holds up. Its Kind is 0 if no rank
	// is known to be waiting.
	Step
	// Links are the directions that lose data.
	Links []Link `json:",omitempty"`
	// Awaited, for CauseCancelled, are the ranks that held the cancelled wait up.
	Awaited []int `json:",omitempty"`
	// Detail is the other call, or the failure of the device.
	Detail string `json:",omitempty"`
	// Timeout is the deadline of the waits.
	Timeout time.Duration
}

// Link is one direction between two ranks, with what the transport has reported
// at the sender or else at the receiver.
type Link struct {
	From, To int
	Report   string `json:",omitempty"`
}

// Diagnose returns the verdict on the evidence.
//
// Ranks do not testify at one instant, so a message that is still on its way looks
// lost. Believe CauseLink only if a later roll call gives it again.
func Diagnose(e Evidence) Diagnosis {
	h := newHearing(e)
	v := h.trace()
	links := v.Links
	// A rank that will send nothing more dooms the group, whoever waits for it. One
	// that ended after its own wait had failed is a victim, or else gave up.
	dead := h.ranks(func(w *StatusReport) bool { return w.Presence == Dead && !w.stopped() })
	broken := h.ranks(func(w *StatusReport) bool { return w.Device != "" })
	quit := h.ranks(func(w *StatusReport) bool { return w.Wait != nil && w.Wait.State == Cancelled })
	switch {
	case len(dead) > 0:
		v = Diagnosis{Cause: CauseDead, Ranks: dead, Step: h.first()}
	case len(broken) > 0:
		v = Diagnosis{Cause: CauseDevice, Ranks: broken, Step: h.first(), Detail: h.Reports[broken[0]].Device}
	case len(quit) > 0:
		v = Diagnosis{Cause: CauseCancelled, Ranks: quit, Step: h.Reports[quit[0]].Wait.Step, Awaited: v.Ranks}
		if len(links) > 0 {
			v.Awaited = []int{links[0].From}
		}
	case v.Cause == "":
		// The mailbox came between the end of a wait and its report.
		if i := slices.IndexFunc(h.waits, func(w waiter) bool { return w.State >= Expired }); i >= 0 {
			v = Diagnosis{Cause: CauseAbsent, Ranks: slices.Collect(h.waits[i].Missing.Below(len(h.Reports))), Step: h.waits[i].Step}
		}
	}
	for _, w := range h.Reports {
		if w.Wait != nil && w.Wait.State == Expired {
			v.Timeout = w.Timeout
			break
		}
		v.Timeout = cmp.Or(v.Timeout, w.Timeout)
	}
	return v
}

// stopped reports whether the rank has said that it will send nothing more.
func (w *StatusReport) stopped() bool {
	return w.Device != "" || w.Wait != nil && w.Wait.State >= Cancelled
}

// A hearing is evidence that has been put in order.
type hearing struct {
	Evidence
	// waits are those that have not passed, the earliest first.
	waits []waiter
}

type waiter struct {
	rank int
	Wait
}

func newHearing(e Evidence) *hearing {
	h := &hearing{Evidence: Evidence{e.Topology, slices.Clone(e.Reports)}}
	var held []waiter
	for rank := range h.Reports {
		w := &h.Reports[rank]
		if w.Presence == Silent || w.Presence == Lost {
			w.RankStatus = RankStatus{}
		} else if w.Presence != Answered && !w.stopped() {
			// What it has sent stays true, but it waits no longer.
			w.RankStatus = RankStatus{Timeout: w.Timeout, Unsent: w.Unsent}
		}
		if w.Wait != nil && w.Wait.State != Passed {
			h.waits = append(h.waits, waiter{rank, *w.Wait})
		}
		if len(w.Held) > 0 {
			held = append(held, waiter{rank, Wait{Step: Step{w.Unsent, layout.KindCombine, layout.ScopeNode}, Missing: w.Held}})
		}
	}
	// A relay holds its messages back for its node even while it is in no wait.
	if len(h.waits) > 0 {
		h.waits = append(h.waits, held...)
	}
	slices.SortStableFunc(h.waits, func(a, b waiter) int {
		return cmp.Or(int(int32(a.Round-b.Round)), stage(a.Scope)-stage(b.Scope))
	})
	return h
}

func (h *hearing) ranks(match func(*StatusReport) bool) (ranks []int) {
	for rank := range h.Reports {
		if match(&h.Reports[rank]) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (h *hearing) first() Step {
	if len(h.waits) == 0 {
		return Step{}
	}
	return h.waits[0].Step
}

// A charge is why one wait lacks one rank's mailbox. The weightier come first.
type charge int

const (
	closed charge = iota
	frozen
	elsewhere
	absent
	lost
	// late is for a rank that has sent its mailbox since the wait last looked, and
	// delayed for one that was itself kept waiting just before. Neither explains a
	// stall that lasts.
	late
	delayed
	// none is for a rank that is only waiting.
	none
)

var causes = [...]Cause{
	closed: CauseClosed, frozen: CauseFrozen, elsewhere: CauseMismatch,
	absent: CauseAbsent, lost: CauseLink, late: CauseAbsent, delayed: CauseAbsent,
}

// trace finds the weightiest charge of the earliest round that has one. What is
// missed in later rounds either follows from it or may simply not be due yet.
func (h *hearing) trace() Diagnosis {
	var step Step
	weightiest, accused := none, map[Link]bool{}
	for _, w := range h.waits {
		if weightiest < late && w.Round != step.Round {
			break
		}
		for missed := range w.Missing.Below(len(h.Reports)) {
			charge, link := h.explain(w, missed)
			if charge < weightiest {
				weightiest, step = charge, w.Step
				clear(accused)
			}
			if charge == weightiest && w.Round == step.Round {
				accused[link] = true
			}
		}
	}
	if weightiest == none {
		return Diagnosis{}
	}
	v := Diagnosis{Cause: causes[weightiest], Step: step}
	for _, link := range slices.SortedFunc(maps.Keys(accused), func(a, b Link) int { return cmp.Or(a.From-b.From, a.To-b.To) }) {
		if weightiest == lost {
			link.Report = cmp.Or(h.Reports[link.From].Network, h.Reports[link.To].Network)
			v.Links = append(v.Links, link)
		} else {
			v.Ranks = append(v.Ranks, link.From)
		}
	}
	switch weightiest {
	case lost:
		v.Ranks = []int{v.Links[0].From, v.Links[0].To}
	case elsewhere:
		v.Detail = h.Reports[v.Ranks[0]].Call
	}
	return v
}

// explain says why a wait lacks a rank's mailbox. The accused rank is the link's
// From; its To is set only if the charge is that the mailbox was lost.
func (h *hearing) explain(w waiter, missed int) (charge, Link) {
	sender, node := &h.Reports[missed], h.Topology.Node[w.rank]
	if sender.Presence == Lost {
		return none, Link{}
	}
	near := h.Topology.Node[missed] == node
	// due is the step before which the sender had to give its signal.
	due := w.Step
	if near && due.Scope == layout.ScopeAll {
		due.Scope = layout.ScopeNode
	}
	// Only a rank that has testified has a timeout.
	sent := !near && sender.Timeout != 0 && earlier(w.Round, sender.Unsent)
	if charge, ok := sender.gone(); ok && !sent {
		return charge, Link{From: missed}
	}
	if !sent {
		return sender.excuse(due, near), Link{From: missed}
	}
	// It has sent the round. Its messages go to the waiter, if the two have a link,
	// and to its relay on the waiter's node.
	for _, to := range []int{w.rank, h.Topology.Via(missed, node)} {
		receiver := &h.Reports[to]
		if charge, ok := receiver.gone(); ok {
			return charge, Link{From: to}
		}
		if !earlier(w.Round, receiver.Unsent) || receiver.Presence != Answered {
			// A relay need not take messages in before it has sent its own.
			return none, Link{}
		}
		if slices.ContainsFunc(receiver.Undelivered, func(d MissingMessage) bool { return d.Rank == missed && !earlier(w.Round, d.Round) }) {
			return lost, Link{From: missed, To: to}
		}
	}
	if sender.delayed(due) {
		return delayed, Link{From: missed}
	}
	return late, Link{From: missed}
}

// gone returns the charge against a rank that has not spoken for itself.
func (w *StatusReport) gone() (charge, bool) {
	switch {
	case w.Presence == Lost:
		return none, true
	case w.Presence == Silent:
		return frozen, true
	case w.Presence != Answered && !w.stopped():
		return closed, true
	}
	return none, false
}

// excuse returns the charge against a running rank that has not given a signal
// which was due before a step.
func (w *StatusReport) excuse(due Step, near bool) charge {
	waiting := w.Wait != nil && w.Wait.State != Passed
	switch {
	case waiting && w.Wait.before(due), !near && len(w.Held) > 0 && !earlier(due.Round, w.Unsent):
		return none
	case w.delayed(due):
		return delayed
	case waiting:
		// It is in a later wait, so it has come since.
		return late
	case w.Call != "":
		return elsewhere
	}
	return absent
}

// delayed reports whether the rank has just come out of a long wait of the same
// round that kept it from its signal.
func (w *StatusReport) delayed(due Step) bool {
	return w.Wait != nil && w.Wait.State == Passed && w.Wait.Round == due.Round && w.Wait.before(due)
}
