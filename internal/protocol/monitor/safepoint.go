package monitor

import (
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
)

// A safe point is a call before which a group that has masked ranks can recover. All ranks
// number their safe points alike, from 0. They recover at one only if all of them stop
// there. A rank does not stop if it has learned of the mask too late, or if it is
// replaying a CUDA graph.

// Readiness is 2n+1 for a rank that has stopped at safe point n, and a higher number once
// it cannot do so.
type Readiness uint64

func readyAt(n uint64) Readiness { return Readiness(2*n + 1) }

// Agreement is how the wait at a safe point has ended.
type Agreement struct {
	// Vetoed is set if some rank is past the safe point, or will not come because the group
	// is broken. There is then no recovery.
	Vetoed bool
	// Alone is set if this rank is masked itself, and so has waited for nobody.
	Alone bool
	// Skip has the ranks for which a recovery is not to wait: those that are masked, and
	// those that have not come by the deadline.
	Skip []int
}

type safePoint struct {
	readiness Readiness
	done      func(Agreement)
	// since is set by the first Step.
	since                  time.Duration
	warned, checkingQuorum bool
}

// EnterSafePoint says that the caller has stopped at its next safe point. The Machine
// calls done once all ranks that count have stopped there too, or cannot.
func (m *Machine) EnterSafePoint(done func(Agreement)) {
	m.safePoint = &safePoint{readiness: readyAt(m.host.SafePointsPassed()), done: done}
	m.gossip.PublishReadiness(m.safePoint.readiness)
}

// LeaveSafePoint says that the caller has given up waiting there.
func (m *Machine) LeaveSafePoint() { m.safePoint = nil }

// answerReadiness vetoes the latest safe point at which a rank has stopped, if this rank
// is past it or waits in a round, as it would in a graph. It reports whether this rank
// had yet to answer.
func (m *Machine) answerReadiness(highest Readiness) bool {
	if highest%2 == 0 || m.gossip.Peer(m.rank).Readiness >= highest {
		return false
	}
	if wait, ok := LatestWait(m.Tables); ok && wait.State == diagnosis.Waiting || readyAt(m.host.SafePointsPassed()) > highest {
		m.gossip.PublishReadiness(highest + 1)
	}
	return true
}

func (m *Machine) stepSafePoint() time.Duration {
	s := m.safePoint
	if s == nil || s.checkingQuorum {
		return forever
	}
	if s.since == 0 {
		s.since = m.now
	}
	switch a, ready, late := m.sortRanks(s.readiness); {
	case a.Vetoed || late == nil:
		m.endSafePoint(a)
	case m.failed:
		m.endSafePoint(Agreement{Vetoed: true})
	case m.justResumed():
	case m.now-s.since >= m.Timeout:
		m.maskLate(a, ready, late)
	case m.now-s.since >= m.warnTime() && !s.warned:
		if s.warned = true; ready[0] == m.rank {
			m.host.WarnOfDelay(m.lateness(late...))
		}
	}
	return troubleTick
}

func (m *Machine) endSafePoint(a Agreement) {
	m.safePoint.done(a)
	m.safePoint = nil
}

// sortRanks says where the ranks stand at a safe point, apart from those that have gone.
func (m *Machine) sortRanks(readiness Readiness) (a Agreement, ready, late []int) {
	a.Alone = m.masked(m.rank) || m.gossip.Peer(m.rank).Masked
	for rank := range m.size {
		switch p := m.gossip.Peer(rank); {
		case a.Alone || p.Masked || m.masked(rank):
			a.Skip = append(a.Skip, rank)
		case p.Readiness >= readiness:
			ready, a.Vetoed = append(ready, rank), a.Vetoed || p.Readiness > readiness
		case !p.gone():
			late = append(late, rank)
		}
	}
	return a, ready, late
}

// maskLate masks the ranks that have missed a safe point. A side without a quorum
// publishes no mask, because that could reach the other side once the network is back. Its
// recovery then fails for the same lack of a quorum.
func (m *Machine) maskLate(a Agreement, ready, late []int) {
	s := m.safePoint
	s.checkingQuorum, a.Skip = true, append(a.Skip, late...)
	leaving := slices.DeleteFunc(slices.Clone(a.Skip), func(rank int) bool { return m.gossip.Peer(rank).State != Present })
	m.host.CheckQuorum(ready, leaving, func(ok bool) {
		if m.safePoint != s {
			return
		}
		if a.Vetoed = m.failed; ok && !a.Vetoed {
			for _, rank := range late {
				m.publishMask(m.lateness(rank), rank)
			}
		}
		m.endSafePoint(a)
	})
}

// lateness returns the diagnosis of ranks that are running, or may be, and have not come.
func (m *Machine) lateness(ranks ...int) *diagnosis.Diagnosis {
	d := &diagnosis.Diagnosis{Cause: diagnosis.CauseFrozen, Ranks: ranks, Timeout: m.Timeout}
	if slices.ContainsFunc(ranks, func(rank int) bool { return m.gossip.Peer(rank).State != Silent }) {
		d.Cause = diagnosis.CauseAbsent
	}
	return d
}
