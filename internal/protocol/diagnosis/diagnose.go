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
	// Position is the earliest wait that the fault holds up. Its Kind is 0 if no rank
	// is known to be waiting.
	Position
	// Links are the directions that lose data.
	Links []Link `json:",omitempty"`
	// Awaited, for CauseCancelled, are the ranks that held the cancelled wait up.
	Awaited []int `json:",omitempty"`
	// Detail is the other call, or the failure of the device.
	Detail string `json:",omitempty"`
	// Unready, for CauseAbsent, describes the input signal for which the first of the ranks waits, if any.
	Unready string `json:",omitempty"`
	// Timeout is the deadline of the waits.
	Timeout time.Duration
	// Unshut says that the ranks were masked, but that the transport could not go on without them.
	Unshut bool `json:",omitempty"`
}

// Link is one direction between two ranks, with what the transport has reported
// at the sender or else at the receiver.
type Link struct {
	From, To int
	Report   string `json:",omitempty"`
}

// Diagnose returns the diagnosis that the evidence supports.
//
// The ranks do not report at one instant, so a message that is still on its way looks
// lost. Believe CauseLink only if a later status poll gives it again.
func Diagnose(e Evidence) Diagnosis {
	a := newAnalysis(e)
	d := a.findCause()
	links := d.Links
	// A rank that will send nothing more breaks the group, whoever waits for it. A rank that
	// ended after its own wait had failed does not count as dead. Either another rank is at
	// fault, or it gave up.
	dead := a.ranks(func(w *StatusReport) bool { return w.Presence == Dead && !w.stopped() })
	broken := a.ranks(func(w *StatusReport) bool { return w.Device != "" })
	quit := a.ranks(func(w *StatusReport) bool { return w.Wait != nil && w.Wait.State == Cancelled })
	unready := a.ranks(func(w *StatusReport) bool { return w.Unready != "" && w.stopped() })
	switch {
	case len(dead) > 0:
		d = Diagnosis{Cause: CauseDead, Ranks: dead, Position: a.first()}
	case len(broken) > 0:
		d = Diagnosis{Cause: CauseDevice, Ranks: broken, Position: a.first(), Detail: a.Reports[broken[0]].Device}
	case len(quit) > 0:
		d = Diagnosis{Cause: CauseCancelled, Ranks: quit, Position: a.Reports[quit[0]].Wait.Position, Awaited: d.Ranks}
		if len(links) > 0 {
			d.Awaited = []int{links[0].From}
		}
	case len(unready) > 0:
		d = Diagnosis{Cause: CauseAbsent, Ranks: unready, Position: a.Reports[unready[0]].Wait.Position}
	case d.Cause == "":
		// The mailbox was set between the end of a wait and its report.
		if i := slices.IndexFunc(a.waits, func(w waiter) bool { return w.State >= Expired }); i >= 0 {
			d = Diagnosis{Cause: CauseAbsent, Ranks: slices.Collect(a.waits[i].Missing.Below(len(a.Reports))), Position: a.waits[i].Position}
		}
	}
	if d.Cause == CauseAbsent && len(d.Ranks) > 0 {
		d.Unready = a.Reports[d.Ranks[0]].Unready
	}
	for _, w := range a.Reports {
		if w.Wait != nil && w.Wait.State == Expired {
			d.Timeout = w.Timeout
			break
		}
		d.Timeout = cmp.Or(d.Timeout, w.Timeout)
	}
	return d
}

// stopped reports whether the rank has said that it will send nothing more.
func (w *StatusReport) stopped() bool {
	return w.Device != "" || w.Wait != nil && w.Wait.State >= Cancelled
}

// An analysis is evidence that has been put in order.
type analysis struct {
	Evidence
	// waits are those that have not passed, the earliest first.
	waits []waiter
}

type waiter struct {
	rank int
	Wait
}

func newAnalysis(e Evidence) *analysis {
	a := &analysis{Evidence: Evidence{e.Topology, slices.Clone(e.Reports)}}
	var held []waiter
	for rank := range a.Reports {
		w := &a.Reports[rank]
		if w.Presence == Silent || w.Presence == Lost {
			w.RankStatus = RankStatus{}
		} else if w.Presence != Answered && !w.stopped() {
			// What it has sent stays true, but it waits no longer.
			w.RankStatus = RankStatus{Timeout: w.Timeout, Unsent: w.Unsent, Opened: w.Opened}
		}
		if w.Wait != nil && w.Wait.State != Passed {
			a.waits = append(a.waits, waiter{rank, *w.Wait})
		}
		if len(w.Held) > 0 {
			held = append(held, waiter{rank, Wait{Position: Position{w.Unsent, layout.KindCombine, layout.ScopeNode}, Missing: w.Held}})
		}
	}
	// A relay holds its messages back for its node even while it is in no wait.
	if len(a.waits) > 0 {
		a.waits = append(a.waits, held...)
	}
	slices.SortStableFunc(a.waits, func(a, b waiter) int {
		return cmp.Or(int(int32(a.Round-b.Round)), stage(a.Scope)-stage(b.Scope))
	})
	return a
}

func (a *analysis) ranks(match func(*StatusReport) bool) (ranks []int) {
	for rank := range a.Reports {
		if match(&a.Reports[rank]) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (a *analysis) first() Position {
	if len(a.waits) == 0 {
		return Position{}
	}
	return a.waits[0].Position
}

// A reason is why one wait lacks one rank's header. The more serious come first.
type reason int

const (
	closed reason = iota
	frozen
	elsewhere
	absent
	lost
	// late is for a rank that has sent its header since the wait last looked, and delayed for
	// one that was itself kept waiting just before. Neither explains a stall that lasts.
	late
	delayed
	// none is for a rank that is only waiting.
	none
)

var causes = [...]Cause{
	closed: CauseClosed, frozen: CauseFrozen, elsewhere: CauseMismatch,
	absent: CauseAbsent, lost: CauseLink, late: CauseAbsent, delayed: CauseAbsent,
}

// findCause finds the most serious reason in the earliest round that has one. What is
// missing in later rounds either follows from it or may not be due yet.
func (a *analysis) findCause() Diagnosis {
	var position Position
	worst, atFault := none, map[Link]bool{}
	for _, w := range a.waits {
		if worst < late && w.Round != position.Round {
			break
		}
		for missed := range w.Missing.Below(len(a.Reports)) {
			reason, link := a.explain(w, missed)
			if reason < worst {
				worst, position = reason, w.Position
				clear(atFault)
			}
			if reason == worst && w.Round == position.Round {
				atFault[link] = true
			}
		}
	}
	if worst == none {
		return Diagnosis{}
	}
	d := Diagnosis{Cause: causes[worst], Position: position}
	for _, link := range slices.SortedFunc(maps.Keys(atFault), func(a, b Link) int { return cmp.Or(a.From-b.From, a.To-b.To) }) {
		if worst == lost {
			link.Report = cmp.Or(a.Reports[link.From].Network, a.Reports[link.To].Network)
			d.Links = append(d.Links, link)
		} else {
			d.Ranks = append(d.Ranks, link.From)
		}
	}
	switch worst {
	case lost:
		d.Ranks = []int{d.Links[0].From, d.Links[0].To}
	case elsewhere:
		d.Detail = a.Reports[d.Ranks[0]].Call
	}
	return d
}

// explain says why a wait lacks a rank's header. The rank at fault is the link's From. Its
// To is set only if the reason is that the message was lost.
func (a *analysis) explain(w waiter, missed int) (reason, Link) {
	sender, node := &a.Reports[missed], a.Topology.Node[w.rank]
	if sender.Presence == Lost {
		return none, Link{}
	}
	near := a.Topology.Node[missed] == node
	// due is the step before which the sender had to give its signal.
	due := w.Position
	whole, unsent := due.Scope == layout.ScopeAll, sender.Unsent
	if !whole {
		unsent = sender.Unopened()
	}
	// A rank opens a round before any of its waits, and tags it for its node after its relay.
	if whole && near {
		due.Scope = layout.ScopeHeaders
	} else if due.Scope == layout.ScopeHeaders {
		due.Scope = layout.ScopeNode
	}
	// Only a rank that has given a status report has a timeout.
	sent := !near && sender.Timeout != 0 && earlier(w.Round, unsent)
	if reason, ok := sender.gone(); ok && !sent {
		return reason, Link{From: missed}
	}
	if !sent {
		return sender.whyUnsent(missed, due, near), Link{From: missed}
	}
	// It has sent the round. Its messages go to the waiter, if the two have a link,
	// and to its relay on the waiter's node.
	for _, to := range []int{w.rank, a.Topology.Via(missed, node)} {
		receiver := &a.Reports[to]
		if reason, ok := receiver.gone(); ok {
			return reason, Link{From: to}
		}
		if !earlier(w.Round, receiver.Unopened()) || receiver.Presence != Answered {
			// A relay need not take messages in before it has sent its own.
			return none, Link{}
		}
		if slices.ContainsFunc(receiver.Undelivered, func(m MissingMessage) bool {
			return m.Rank == missed && (earlier(m.Round, w.Round) || m.Round == w.Round && (whole || !m.Opened))
		}) {
			return lost, Link{From: missed, To: to}
		}
	}
	if sender.delayed(due) {
		return delayed, Link{From: missed}
	}
	return late, Link{From: missed}
}

// gone returns the reason for a rank that has not answered the poll.
func (w *StatusReport) gone() (reason, bool) {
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

// whyUnsent returns the reason why a running rank has not sent a header that was due
// before a wait.
func (w *StatusReport) whyUnsent(rank int, due Position, near bool) reason {
	waiting := w.Wait != nil && w.Wait.State != Passed
	// A rank that has sent its headers, but has not returned its own rows, holds itself back.
	held := len(w.Held) > 0 && !w.Held.Has(rank)
	switch {
	case waiting && w.Wait.before(due), (!near || w.Opened) && held && !earlier(due.Round, w.Unsent):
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
func (w *StatusReport) delayed(due Position) bool {
	return w.Wait != nil && w.Wait.State == Passed && w.Wait.Round == due.Round && w.Wait.before(due)
}
