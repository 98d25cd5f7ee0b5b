package simulation

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
	"github.com/shunter-ep/shunter/internal/protocol/monitor"
)

// masking is a rank's state in a group that shrinks. Such a group has one epoch, and its
// script ends with a safe point.
type masking struct {
	masked    layout.RankSet
	maskOrder []int
	// passed is set once the rank has left the safe point for a further call, and
	// agreement once it would recover there instead.
	passed    bool
	agreement *monitor.Agreement
}

func (h host) Mask(number int) {
	r := h.r
	r.masked.Add(number)
	r.maskOrder = append(r.maskOrder, number)
	if r.g.ranks[number].stopped && r.g.anyDied {
		r.controlBlock.Dead.Add(number)
	}
	if r.machine != nil {
		r.machine.Drop(number, r.controlBlock.Dead.Has(number))
	}
	masked := func(other int) bool { return r.masked.Has(other) || r.masked.Has(r.number) }
	r.g.ChooseRelays(r.controlBlock, r.number, masked)
	active := r.g.ActiveMask(r.number, masked)
	r.checkNoWriteReads(&active.Excluded)
	r.controlBlock.ActiveMask.Merge(&active)
	r.wakeProxy()
}

func (h host) Masked(number int) bool { return h.r.masked.Has(number) }

func (h host) SafePointsPassed() uint64 {
	if h.r.passed {
		return 1
	}
	return 0
}

// CheckQuorum can prove the death of a rank that was killed, and of no other.
func (h host) CheckQuorum(side, leaving []int, done func(bool)) {
	r, g := h.r, h.r.g
	for _, other := range g.live {
		// A masked rank that has not answered the poll says so when it is asked.
		if other.masked.Has(other.number) && !other.stopped && other.side == r.side {
			leaving = append(leaving, other.number)
		}
	}
	ok := g.hasQuorum(func(other *rank) bool { return slices.Contains(side, other.number) }, leaving)
	var answer func()
	answer = func() {
		if r.paused() {
			g.after(r.thaw-g.now, answer)
		} else if !r.stopped {
			done(ok)
			r.wakeMonitor()
		}
	}
	g.after(g.upTo(pick(g.world, 0, monitor.QuorumTime)), answer)
}

func (g *group) hasQuorum(onSide func(*rank) bool, leaving []int) bool {
	votes := make([]membership.Vote, len(g.ranks))
	for number, r := range g.ranks {
		if onSide(r) {
			votes[number] = membership.For
		} else if r.stopped && g.anyDied || slices.Contains(leaving, number) {
			votes[number] = membership.Void
		}
	}
	return membership.Quorum(votes)
}

// mayGoOn reports whether the ranks that are in touch with this one have a quorum.
func (r *rank) mayGoOn() bool {
	return r.g.hasQuorum(func(other *rank) bool { return !other.stopped && other.side == r.side }, nil)
}

// checkMask requires a culprit, and a side that may go on.
func (r *rank) checkMask(number int, reason *diagnosis.Diagnosis) {
	g := r.g
	if !r.mayBlame(number) || !g.fits(reason.Cause) {
		violate("wrong mask of rank %d: the fault was %q of the ranks %v, but %s", number, g.cause, g.culprits, reason.Loss(anyHost))
	}
	if g.partitioned && !r.mayGoOn() {
		violate("rank %d masks rank %d on the side of a partition that may not go on", r.number, number)
	}
	g.shrunk = true
	g.note(r.number, "masks rank %d", int64(number))
	if g.disconnected {
		g.seen["masks after connections broke"]++
	} else {
		g.seen["masks: "+string(reason.Cause)]++
	}
}

// reachSafePoint follows a rank's last call. It stops there if it knows of a mask.
func (r *rank) reachSafePoint() {
	if r.failed() || r.masked == (layout.RankSet{}) {
		r.passed = true
		r.end()
		return
	}
	r.monitor.EnterSafePoint(func(a monitor.Agreement) {
		if r.passed = a.Vetoed || a.Alone; !r.passed {
			r.agreement = &a
		}
		r.end()
	})
	r.wakeMonitor()
}

// checkSafePoint requires that a recovery would wait only for ranks that come to it, and
// leave out only culprits.
func (g *group) checkSafePoint() {
	for _, r := range g.live {
		if r.agreement == nil {
			continue
		}
		for _, other := range g.live {
			switch skipped := slices.Contains(r.agreement.Skip, other.number); {
			case skipped && !r.mayBlame(other.number):
				violate("rank %d recovers without rank %d, which is sound", r.number, other.number)
			case !skipped && other.passed && other.side == r.side && !other.masked.Has(other.number):
				violate("rank %d recovers with rank %d, which has gone on", r.number, other.number)
			}
		}
		g.seen["recoveries at a safe point"]++
	}
}
