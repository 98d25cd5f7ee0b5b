package monitor

import (
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
)

const (
	// resumeTime is how long a rank that has been paused reads gossip before it concludes a
	// poll.
	resumeTime = 300 * time.Millisecond
	// A poll ends when all ranks that are not known to be gone or silent have answered,
	// when none has for quietTime, or after longestPoll.
	quietTime   = longestTick + resumeTime
	longestPoll = 2500 * time.Millisecond
	// shortPoll is how long a poll stays open once a rank is known to be dead. It is also how
	// old a poll may be and still serve a request.
	shortPoll = 100 * time.Millisecond
	// retryTime is when a poll that has had no result is opened anew.
	retryTime = longestPoll + 2*resumeTime
	// transitTime is how long a message may be under way before its link is blamed.
	transitTime = 250 * time.Millisecond
	// reminderTime is how long a rank that a warning has named gets no other.
	reminderTime = 10 * time.Minute

	// DiagnosisTime is how long a rank whose wait has failed may have to wait for the
	// diagnosis. It covers the loss of one coordinator.
	DiagnosisTime = 2*retryTime + time.Second
)

// poll is a monitor's part in polls.
type poll struct {
	// answered is the latest poll, seen at the time opened. concluded is the latest that
	// has had a finding.
	answered, concluded uint64
	opened              time.Duration
	// answers counts those to it, of which the last came at the time heard.
	answers int
	heard   time.Duration
	// candidate is set while this rank may turn out to be its coordinator, and
	// checkingQuorum while a coordinator waits for its host.
	candidate, checkingQuorum bool
	// suspect is a diagnosis of a link, which a poll at the time recheckAt must confirm.
	suspect   diagnosis.Diagnosis
	recheckAt time.Duration
	// warnedOf holds when each rank was last named in a warning.
	warnedOf map[int]time.Duration
	requests []request
}

type request struct {
	fatal diagnosis.Cause
	reply func(diagnosis.Diagnosis)
	// served is set once a poll has been found or opened for it.
	served bool
}

// Diagnose asks what holds the group up now. A later Step calls reply with this rank's own
// diagnosis from a fresh poll, unless the group fails first. If that diagnosis has the
// cause fatal, it breaks the whole group instead.
func (m *Machine) Diagnose(fatal diagnosis.Cause, reply func(diagnosis.Diagnosis)) {
	m.requests = append(m.requests, request{fatal: fatal, reply: reply})
}

func (m *Machine) reply(d diagnosis.Diagnosis) {
	for _, r := range m.requests {
		r.reply(d)
	}
	m.requests = nil
}

// answer gives this rank's status in a poll, unless it has.
func (m *Machine) answer(poll uint64) {
	if poll > m.answered {
		m.gossip.Answer(poll, m.status())
		m.answered, m.opened, m.answers, m.candidate, m.recheckAt = poll, m.now, 0, true, 0
	}
}

// wantsPoll reports whether a request or a suspect link needs a new poll.
func (m *Machine) wantsPoll() bool {
	wanted := m.recheckAt != 0 && m.now >= m.recheckAt
	for i := range m.requests {
		r := &m.requests[i]
		wanted = wanted || !r.served && (m.answered == 0 || m.now-m.opened >= shortPoll)
		r.served = true
	}
	return wanted
}

// coordinate diagnoses the latest poll once it is over, if this rank is the coordinator or
// its caller has asked.
func (m *Machine) coordinate() {
	m.candidate = m.candidate && m.concluded < m.answered
	// lowest is set if no lower rank may yet answer.
	lowest := true
	for rank := 0; rank < m.rank && m.candidate; rank++ {
		p := m.peer(rank)
		m.candidate = p.Poll < m.answered || p.gone()
		lowest = lowest && p.State != Present
	}
	if !m.candidate && len(m.requests) == 0 || m.checkingQuorum || m.justResumed() {
		return
	}
	over := m.pollIsOver()
	if !over && (!m.candidate || !lowest || !m.death || m.now-m.opened < shortPoll) {
		return
	}
	r := m.collect()
	if !over && (!r.final || r.diagnosis.Cause != diagnosis.CauseDead) {
		return
	}
	if slices.ContainsFunc(m.requests, func(q request) bool { return q.fatal != "" && q.fatal == r.diagnosis.Cause }) {
		m.gossip.PublishDiagnosis(&r.diagnosis)
		return
	}
	if m.reply(r.diagnosis); m.candidate {
		m.candidate = false
		m.conclude(r)
	}
}

func (m *Machine) justResumed() bool { return m.resumed != 0 && m.now-m.resumed < resumeTime }

// peer returns what the gossip says of a rank, except that a masked rank counts as lost.
func (m *Machine) peer(rank int) Peer {
	if m.masked(rank) {
		return Peer{State: Lost}
	}
	return m.gossip.Peer(rank)
}

// pollIsOver reports whether no more answers are to be expected.
func (m *Machine) pollIsOver() bool {
	answers, awaited, here := 0, false, false
	for rank := range m.size {
		switch p := m.peer(rank); {
		case p.Poll >= m.answered:
			answers++
		case p.State == Present:
			// A rank of this very process is slow at worst.
			awaited, here = true, here || m.gossip.SameProcess(rank)
		}
	}
	if answers > m.answers {
		m.answers, m.heard = answers, m.now
	}
	return !awaited || m.now-m.opened >= longestPoll || !here && m.now-max(m.heard, m.resumed) >= quietTime
}

// result is what the answers to a poll come to.
type result struct {
	poll      uint64
	diagnosis diagnosis.Diagnosis
	// final is set if some wait is past hope or its deadline, and failed if one of those
	// cannot be saved by a mask.
	final, failed bool
	// dead has the ranks that some wait needs masked for that reason, in ascending order.
	dead []int
}

func (m *Machine) collect() *result {
	r := &result{poll: m.answered}
	e := diagnosis.Evidence{Topology: m.Topology, Reports: make([]diagnosis.StatusReport, m.size)}
	for rank := range e.Reports {
		w, p := &e.Reports[rank], m.peer(rank)
		s, ok := m.gossip.Status(rank)
		switch w.RankStatus = s.RankStatus; {
		case p.State == Lost:
			w.Presence, w.RankStatus = diagnosis.Lost, diagnosis.RankStatus{}
		case p.State == Dead:
			w.Presence = diagnosis.Dead
		case p.State == Closed:
			w.Presence = diagnosis.Closed
		case p.Poll < m.answered || !ok:
			w.Presence = diagnosis.Silent
		default:
			expired := s.Wait != nil && s.Wait.State >= diagnosis.Expired
			r.final, r.failed = r.final || expired, r.failed || expired && !s.Wait.Overdue
			r.dead = append(r.dead, s.Dead...)
		}
	}
	slices.Sort(r.dead)
	r.dead = slices.DeleteFunc(slices.Compact(r.dead), m.masked)
	r.diagnosis = diagnosis.Diagnose(e)
	return r
}

// conclude acts on a poll as its coordinator. It breaks the group, masks, warns, or only
// ends the poll.
func (m *Machine) conclude(r *result) {
	d := &r.diagnosis
	switch confirmed := m.suspect.Round == d.Round && slices.Equal(m.suspect.Ranks, d.Ranks); {
	case len(r.dead) > 0 && !r.failed:
		m.maskDead(r)
	case d.Cause == diagnosis.CauseLink && !confirmed:
		m.suspect, m.recheckAt = *d, m.now+transitTime
	case r.final && m.Shrink:
		m.maskCulprits(r)
	case r.final:
		m.gossip.PublishDiagnosis(d)
	default:
		m.report(r.poll, d)
	}
}

// report ends a poll that breaks nothing, with a warning if some rank is newly late.
func (m *Machine) report(poll uint64, d *diagnosis.Diagnosis) {
	f := Finding{Poll: poll}
	// The other causes end the round soon, and a request may come before its time.
	switch d.Cause {
	case diagnosis.CauseAbsent, diagnosis.CauseFrozen, diagnosis.CauseMismatch, diagnosis.CauseLink:
		f.Ranks = d.Ranks
	}
	f.Logged = slices.ContainsFunc(f.Ranks, func(rank int) bool {
		at, ok := m.warnedOf[rank]
		return !ok || m.now-at >= reminderTime
	})
	if m.gossip.PublishFinding(f) && f.Logged {
		m.host.WarnOfDelay(d)
	}
}

// adoptFinding takes note of the latest finding, so that no rank warns again.
func (m *Machine) adoptFinding() {
	f, ok := m.gossip.Finding(m.concluded)
	if !ok {
		return
	}
	m.concluded, m.explained = f.Poll, len(f.Ranks) > 0
	if m.unexplainedSince != 0 {
		m.unexplainedSince = m.now
	}
	if !f.Logged {
		return
	}
	if m.warnedOf == nil {
		m.warnedOf = map[int]time.Duration{}
	}
	for _, rank := range f.Ranks {
		m.warnedOf[rank] = m.now
	}
}
