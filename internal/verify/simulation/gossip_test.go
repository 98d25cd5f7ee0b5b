package simulation

import (
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/monitor"
)

// silentTime is when a rank that sends no heartbeats counts as silent.
const silentTime = 3500 * time.Millisecond

// gossip is all that the monitors have published. Nothing is copied between ranks: each
// sees an entry once that has had the time to reach it.
type gossip struct {
	polls, findings, troubles, diagnoses topic
	// These have a topic for each rank.
	answers, masks, readiness []topic
}

// topic holds entries in the order of their publication.
type topic []entry

type entry struct {
	at     time.Duration
	from   *rank
	number uint64
	value  any
}

func newGossip(ranks int) gossip {
	return gossip{answers: make([]topic, ranks), masks: make([]topic, ranks), readiness: make([]topic, ranks)}
}

// view is one rank's monitor.Gossip.
type view struct{ r *rank }

// arrival returns when something that a rank gave out at a time reaches this one.
func (v view) arrival(from *rank, at time.Duration) time.Duration {
	switch r := v.r; {
	case from == r:
		return 0
	case from.side != r.side && at+from.gossipDelay > r.g.partitionedAt:
		return never
	default:
		return at + from.gossipDelay + r.gossipDelay
	}
}

// latest returns the entry with the highest number that came here first.
func (v view) latest(t topic) (best entry) {
	read, first := v.r.newsTime(), never
	for _, e := range t {
		if at := v.arrival(e.from, e.at); at <= read && (e.number > best.number || e.number == best.number && at < first) {
			best, first = e, at
		}
	}
	return best
}

// publish reports whether an entry is news here, and wakes the monitors that it reaches.
func (v view) publish(t *topic, number uint64, value any) bool {
	r := v.r
	if number <= v.latest(*t).number {
		return false
	}
	repeat := slices.ContainsFunc(*t, func(e entry) bool { return e.number >= number && e.from.side == r.side })
	*t = append(*t, entry{r.g.now, r, number, value})
	if r.wakeMonitor(); !repeat {
		r.spread((*rank).wakeMonitor)
	}
	return true
}

// spread calls f for the other ranks when news from this one reaches them.
func (r *rank) spread(f func(*rank)) {
	for _, other := range r.g.live {
		if at := (view{other}).arrival(r, r.g.now); other != r && at != never {
			r.g.after(at-r.g.now, func() { f(other) })
		}
	}
}

func (v view) Peer(number int) monitor.Peer {
	g, other := v.r.g, v.r.g.ranks[number]
	if other == nil {
		return monitor.Peer{State: monitor.Lost}
	}
	p := monitor.Peer{Poll: v.answer(number).number}
	if g.Shrinks {
		p.Masked, p.Readiness = v.MaskReason(number) != nil, monitor.Readiness(v.latest(g.readiness[number]).number)
	}
	switch read, apart := v.r.newsTime(), other.side != v.r.side; {
	case other.stopped && g.anyDied && v.arrival(other, other.stoppedAt) <= read, apart && g.disconnected:
		p.State = monitor.Dead
	case other.stopped && read-other.stoppedAt > silentTime, apart && read-g.partitionedAt > silentTime:
		p.State = monitor.Silent
	}
	return p
}

func (view) SameProcess(int) bool { return false }

func (v view) LatestPoll() uint64 { return v.latest(v.r.g.polls).number }

func (v view) answer(number int) entry {
	for _, e := range slices.Backward(v.r.g.answers[number]) {
		if v.arrival(e.from, e.at) <= v.r.newsTime() {
			return e
		}
	}
	return entry{}
}

func (v view) Answer(poll uint64, s monitor.Status) {
	r, g := v.r, v.r.g
	g.answers[r.number] = append(g.answers[r.number], entry{g.now, r, poll, &s})
	if v.publish(&g.polls, poll, nil) {
		g.note(r.number, "opens poll %d", int64(poll))
	}
}

func (v view) Status(number int) (monitor.Status, bool) {
	if s, ok := v.answer(number).value.(*monitor.Status); ok {
		return *s, true
	}
	return monitor.Status{}, false
}

func (v view) Finding(after uint64) (monitor.Finding, bool) {
	f, _ := v.latest(v.r.g.findings).value.(monitor.Finding)
	return f, f.Poll > after
}

func (v view) PublishFinding(f monitor.Finding) bool {
	v.r.g.note(v.r.number, "concludes poll %d, with %d ranks late", int64(f.Poll), int64(len(f.Ranks)))
	return v.publish(&v.r.g.findings, f.Poll, f)
}

func (v view) Trouble() monitor.Trouble { return monitor.Trouble(v.latest(v.r.g.troubles).number) }

func (v view) PublishTrouble(t monitor.Trouble) bool {
	return v.publish(&v.r.g.troubles, uint64(t), nil)
}

func (v view) Diagnosis() *diagnosis.Diagnosis {
	d, _ := v.latest(v.r.g.diagnoses).value.(*diagnosis.Diagnosis)
	return d
}

func (v view) PublishDiagnosis(d *diagnosis.Diagnosis) {
	if v.publish(&v.r.g.diagnoses, 1, d) {
		v.r.checkDiagnosis(d)
	}
}

func (v view) MaskReason(number int) *diagnosis.Diagnosis {
	reason, _ := v.latest(v.r.g.masks[number]).value.(*diagnosis.Diagnosis)
	return reason
}

func (v view) PublishMask(number int, reason *diagnosis.Diagnosis) bool {
	news := v.publish(&v.r.g.masks[number], 1, reason)
	if news {
		v.r.checkMask(number, reason)
	}
	return news
}

func (v view) PublishReadiness(r monitor.Readiness) {
	v.publish(&v.r.g.readiness[v.r.number], uint64(r), nil)
}
