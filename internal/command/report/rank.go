package report

import (
	"cmp"

	"github.com/shunter-ep/shunter/internal/observe/trace"
)

// Two kinds of round.
const planning, combine = "plan", "combine"

// rank is a trace with what follows from it alone.
type rank struct {
	*trace.Trace
	// byNumber has the rounds that the rank has sent.
	byNumber map[uint32]rankRound
	// offsetNs moves the rank's times to the timeline.
	offsetNs int64
}

// rankRound is a rank's part in a round that it has sent.
type rankRound struct {
	*trace.Round
	// sentNs is when the header went out, and receivedNs when the wait for all other
	// ranks' headers ended. The latter is valid only if received is set.
	sentNs, receivedNs int64
	received           bool
	// waitNs is the time of the round's waits.
	waitNs int64
	// ownNs is the time since the previous round's send in which the rank did not
	// wait, and outsideNs the part of that between steps. Both are valid only if timed is set.
	ownNs, outsideNs int64
	timed            bool
	// load is that of the dispatch which the round belongs to, or nil. A combine
	// belongs to the latest before it, and a plan to the next.
	load *trace.Load
}

func newRank(t *trace.Trace) *rank {
	r := &rank{Trace: t, byNumber: map[uint32]rankRound{}}
	var load *trace.Load
	for i := range t.Rounds {
		load = cmp.Or(t.Rounds[i].Load, load)
		now, sent := rankRound{Round: &t.Rounds[i], load: load}, false
		if now.Kind == planning {
			now.load = t.Rounds[min(i+1, len(t.Rounds)-1)].Load
		}
		for _, step := range now.Steps {
			switch {
			case step.Sends():
				now.sentNs, sent = step.EndNs(), true
			case step.Waits():
				now.waitNs += step.Ns
			}
			// The last waits before a failure may have ended without their headers.
			if step.Name == trace.Wait && (t.Failure == nil || i < len(t.Rounds)-2) {
				now.receivedNs, now.received = step.EndNs(), true
			}
		}
		if before, ok := r.byNumber[now.Number-1]; ok && sent {
			now.timeSince(before.sentNs, t.Rounds[max(i-overlapping, 0):i+1])
		}
		if sent {
			r.byNumber[now.Number] = now
		}
	}
	return r
}

// overlapping is how many earlier rounds may still take steps between two sends.
const overlapping = 2

func (t *rankRound) timeSince(fromNs int64, rounds []trace.Round) {
	t.ownNs, t.outsideNs, t.timed = t.sentNs-fromNs, t.sentNs-fromNs, true
	for _, round := range rounds {
		for _, step := range round.Steps {
			within := max(min(step.EndNs(), t.sentNs)-max(step.BeginNs, fromNs), 0)
			if t.outsideNs -= within; step.Waits() {
				t.ownNs -= within
			}
		}
	}
}
