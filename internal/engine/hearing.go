package engine

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/cluster"
	"github.com/shunter-ep/shunter/internal/diagnosis"
)

const (
	// A roll call ends when all ranks that are not known to be gone or silent have
	// answered, when none has for quietTime, or after longestRoll. A rank that
	// was paused for quietTime is sure to notice, and so will not preside in haste.
	quietTime   = longestTick + oversleep
	longestRoll = 2500 * time.Millisecond
	// briefRoll is enough once a rank is known to be dead, and is also how old a
	// roll call may be and still serve a petition.
	briefRoll = 100 * time.Millisecond
	// retryTime is when a roll call that has had no result is opened anew.
	retryTime = longestRoll + 2*oversleep
	// transitTime is how long a message may be under way before its link is blamed.
	transitTime = 250 * time.Millisecond
	// flushTime bounds the wait for a verdict to be passed on.
	flushTime = 100 * time.Millisecond
	// verdictTime bounds a call's wait for the verdict. It covers a lost chair.
	verdictTime = 2*retryTime + time.Second
	// reminderTime is how long a rank that a warning has named gets no other.
	reminderTime = 10 * time.Minute
)

// hearing is a monitor's part in roll calls.
type hearing struct {
	// answered is the latest roll call, seen at the time opened. concluded is the
	// latest that has had a finding.
	answered, concluded uint64
	opened              time.Duration
	// answers counts those to it, of which the last came at the time heard.
	answers int
	heard   time.Duration
	// presiding is set while this rank may turn out to be the chair.
	presiding bool
	// suspect is a verdict on a link, which the roll call at the time recall must confirm.
	suspect diagnosis.Verdict
	recall  time.Duration
	// named holds when each rank was last named in a warning.
	named       map[int]time.Duration
	petitioners []petition
}

// A finding is the result of a roll call that breaks nothing.
type finding struct {
	// Ranks hold the group up, if any do. Logged is set if the chair has warned of them.
	Ranks  []int
	Logged bool
}

// A petition asks for this rank's own verdict on a fresh roll call.
type petition struct {
	// reply has room for the verdict.
	reply chan diagnosis.Verdict
	// binding makes a verdict of this cause that of the whole group.
	binding diagnosis.Cause
	// served is set once a roll call has been found or opened for it.
	served bool
}

// hear returns what holds the group up now. It returns false if the group has a
// verdict or is being closed.
func (m *monitor) hear(binding diagnosis.Cause) (diagnosis.Verdict, bool) {
	p := petition{reply: make(chan diagnosis.Verdict, 1), binding: binding}
	for petitions := m.petitions; ; petitions = nil {
		select {
		case petitions <- p:
		case v := <-p.reply:
			return v, true
		case <-m.ruled.Done():
			return diagnosis.Verdict{}, false
		case <-m.stopped:
			return diagnosis.Verdict{}, false
		}
	}
}

// await returns the group's verdict, or nil if none comes in time.
func (m *monitor) await(ctx context.Context) *Error {
	m.poke()
	// Counting short sleeps leaves out the time for which the process is paused.
	for range verdictTime / oversleep {
		select {
		case <-time.After(oversleep):
			continue
		case <-m.ruled.Done():
		case <-m.stopped:
		case <-ctx.Done():
		}
		break
	}
	return m.verdict.Load()
}

// answer testifies in a roll call, unless this rank has.
func (m *monitor) answer(call uint64) {
	if call <= m.answered {
		return
	}
	m.g.member.Answer(call, m.testimony())
	m.answered, m.opened, m.answers, m.presiding, m.recall = call, m.now, 0, true, 0
}

// wantsRoll reports whether a petition or a suspect link needs a new roll call.
func (m *monitor) wantsRoll() bool {
	wanted := m.recall != 0 && m.now >= m.recall
	for i := range m.petitioners {
		p := &m.petitioners[i]
		wanted = wanted || !p.served && (m.answered == 0 || m.now-m.opened >= briefRoll)
		p.served = true
	}
	return wanted
}

// preside judges the latest roll call once it is over, if that falls to this rank.
func (m *monitor) preside() {
	member := m.g.member
	m.presiding = m.presiding && m.concluded < m.answered
	// lowest is set if no lower rank may yet answer.
	lowest := true
	for rank := 0; rank < member.Rank() && m.presiding; rank++ {
		a := m.attendance(rank)
		m.presiding = a.Call < m.answered || a.Presence >= cluster.Closed
		lowest = lowest && a.Presence != cluster.Present
	}
	if !m.presiding && len(m.petitioners) == 0 || m.resumed != 0 && m.now-m.resumed < oversleep {
		return
	}
	over := m.rollOver()
	if !over && (!m.presiding || !lowest || !m.bereaved.Load() || m.now-m.opened < briefRoll) {
		return
	}
	evidence, final := m.evidence()
	v := diagnosis.Judge(evidence)
	if !over && (!final || v.Cause != diagnosis.CauseDead) {
		return
	}
	if slices.ContainsFunc(m.petitioners, func(p petition) bool { return p.binding != "" && p.binding == v.Cause }) {
		m.pronounce(&v)
		return
	}
	for _, p := range m.petitioners {
		p.reply <- v
	}
	m.petitioners = nil
	if m.presiding {
		m.presiding = false
		m.conclude(evidence, &v, final)
	}
}

// attendance is the member's, but that a rank which is struck off counts as lost.
func (m *monitor) attendance(rank int) cluster.Attendance {
	if m.g.shrink.struck.Has(rank) {
		return cluster.Attendance{Presence: cluster.Lost}
	}
	return m.g.member.Attendance(rank)
}

// rollOver reports whether no more answers are to be expected.
func (m *monitor) rollOver() bool {
	member := m.g.member
	answers, awaited, here := 0, false, false
	for rank := range member.Size() {
		switch a := m.attendance(rank); {
		case a.Call >= m.answered:
			answers++
		case a.Presence == cluster.Present:
			// A rank of this very process is slow at worst.
			awaited, here = true, here || member.SameProcess(rank)
		}
	}
	if answers > m.answers {
		m.answers, m.heard = answers, m.now
	}
	return !awaited || m.now-m.opened >= longestRoll || !here && m.now-max(m.heard, m.resumed) >= quietTime
}

// evidence collects the answers, and reports whether a rank needs a verdict.
func (m *monitor) evidence() (e diagnosis.Evidence, final bool) {
	member := m.g.member
	e = diagnosis.Evidence{Topology: m.g.Topology(), Witnesses: make([]diagnosis.Witness, member.Size())}
	for rank := range e.Witnesses {
		w, a := &e.Witnesses[rank], m.attendance(rank)
		readable := json.Unmarshal(a.Answer, &w.Testimony) == nil
		switch {
		case a.Presence == cluster.Lost:
			w.Presence = diagnosis.Lost
		case a.Presence == cluster.Dead:
			w.Presence = diagnosis.Dead
		case a.Presence == cluster.Closed:
			w.Presence = diagnosis.Closed
		case a.Call < m.answered || !readable:
			w.Presence = diagnosis.Silent
		default:
			final = final || w.Wait != nil && w.Wait.State >= diagnosis.Expired
		}
	}
	return e, final
}

// conclude is the chair's: it breaks the group, warns, or only ends the roll call.
func (m *monitor) conclude(e diagnosis.Evidence, v *diagnosis.Verdict, final bool) {
	confirmed := m.suspect.Round == v.Round && slices.Equal(m.suspect.Ranks, v.Ranks)
	if v.Cause == diagnosis.CauseLink && !confirmed {
		m.suspect, m.recall = *v, m.now+transitTime
		return
	}
	if final && m.g.settings.Shrink && m.strikeCulprits(e, v) {
		m.g.member.Announce(topicFinding, m.answered, encode(finding{}))
		return
	}
	if final {
		m.pronounce(v)
		return
	}
	var f finding
	// The other causes end the round soon, and a petition may come before its time.
	switch v.Cause {
	case diagnosis.CauseAbsent, diagnosis.CauseFrozen, diagnosis.CauseMismatch, diagnosis.CauseLink:
		f.Ranks = v.Ranks
	}
	f.Logged = slices.ContainsFunc(f.Ranks, func(rank int) bool {
		at, ok := m.named[rank]
		return !ok || m.now-at >= reminderTime
	})
	if m.g.member.Announce(topicFinding, m.answered, encode(f)) && f.Logged {
		m.g.settings.Log.Warn(m.g.warning(v))
	}
}

func (m *monitor) pronounce(v *diagnosis.Verdict) { m.g.member.Announce(topicVerdict, 1, encode(v)) }

// adoptFinding takes note of the latest finding, so that no rank warns again.
func (m *monitor) adoptFinding() {
	number, body := m.g.member.Notice(topicFinding)
	if number <= m.concluded {
		return
	}
	var f finding
	_ = json.Unmarshal(body, &f) // One that cannot be read explains nothing.
	m.concluded, m.explained = number, len(f.Ranks) > 0
	if m.stalled != 0 {
		m.stalled = m.now
	}
	if m.named == nil {
		m.named = map[int]time.Duration{}
	}
	for _, rank := range f.Ranks {
		if f.Logged {
			m.named[rank] = m.now
		}
	}
}
