// Package monitor decides when a rank's long or failed wait is worth a warning, an error
// or a mask, and has all ranks come to the same result.
//
// A rank whose wait is long or has failed opens a status poll, which every rank answers
// with its status. The lowest rank that answers is the coordinator. It passes the answers
// to package diagnosis and publishes the result, so that one warning is logged and all
// ranks return the same error.
//
// The Machine does no I/O and reads no clock. The engine drives it from a goroutine, and
// the simulation from its scheduler.
package monitor

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

const (
	// A wait is worth a warning after a quarter of the timeout, or longestWarnTime.
	longestWarnTime = 5 * time.Second
	// A device's stores wake nobody, so the monitor looks at the control block four times
	// before a warning is due, but with these bounds on the time between looks.
	shortestTick = 100 * time.Millisecond
	longestTick  = time.Second
	// troubleTick applies once some rank will send nothing more, and pollTick while
	// answers are being counted.
	troubleTick = 50 * time.Millisecond
	pollTick    = 10 * time.Millisecond
	// remoteGrace is how long the last message of a rank on another node may trail the
	// news that it has gone.
	remoteGrace = 500 * time.Millisecond
)

// Config describes a rank in one epoch.
type Config struct {
	// Tables must point to host memory that stays mapped for as long as Step is called.
	Tables   *layout.Group
	Topology *round.Topology
	// First is the epoch's first round.
	First   layout.Round
	Timeout time.Duration
	// Shrink has ranks that would break a round masked instead.
	Shrink bool
}

// Machine is one rank's monitor for one epoch. Its methods must not overlap, and Step
// must follow soon after any other. Only Step and Stop touch the tables.
type Machine struct {
	Config
	gossip     Gossip
	host       Host
	rank, size int

	// These are as Step was told. For all times here, zero means never.
	now, resumed time.Duration
	// failed is set once Host.Fail has been called.
	failed bool
	// device is the failure of this rank's device, and quit is set once the others have
	// been told of that or of a cancelled wait.
	device string
	quit   bool
	// departures are yet to be shown on the control block, and death is set if a rank has died.
	departures []departure
	death      bool
	// troubled is when this rank learned that some rank will send nothing more, and alarmed is
	// when its own wait was found to have failed.
	troubled, alarmed time.Duration

	stall
	poll
	// maskedAt is when this rank last learned of a mask.
	maskedAt  time.Duration
	safePoint *safePoint
}

// stall is the wait that the rank is in, if that is long.
type stall struct {
	position diagnosis.Position
	// since is when the monitor first saw the wait. unexplainedSince is the same, or when the
	// latest finding came. It is zero if there is no such wait.
	since, unexplainedSince time.Duration
	// explained is set once a finding has named the ranks that hold it up.
	explained bool
}

type departure struct {
	rank  int
	grace time.Duration
	// due is set by the first Step after the news.
	due time.Duration
}

// New returns a monitor that has seen nothing yet.
func New(c Config, gossip Gossip, host Host) *Machine {
	return &Machine{Config: c, gossip: gossip, host: host, rank: int(c.Tables.Rank), size: int(c.Tables.Ranks)}
}

// PeerGone says that another rank has closed the group, if clean, or else that its
// connection has broken. The waits that need it then end, unless the group shrinks.
func (m *Machine) PeerGone(rank int, clean bool) {
	if m.Shrink {
		return
	}
	d := departure{rank: rank}
	switch {
	case !m.remote(rank):
	case clean:
		// It has sent all that it meant to, which a slow network may yet hold.
		d.grace = max(remoteGrace, m.Timeout/10)
	default:
		d.grace = remoteGrace
	}
	m.departures, m.death = append(m.departures, d), m.death || !clean
}

// DeviceFailed says that this rank's device has failed, and how.
func (m *Machine) DeviceFailed(failure string) { m.device = failure }

// Step does all that is due, and returns the longest time until the next Step. One is
// also due whenever the gossip changes, other than by an answer to the latest poll.
//
// now is above zero, and on a clock that leaves out pauses of the process. resumed is
// when the latest pause ended.
func (m *Machine) Step(now, resumed time.Duration) time.Duration {
	m.now, m.resumed = now, resumed
	return min(m.showDepartures(), m.stepSafePoint(), m.watch())
}

// Stop publishes a last status, which says what this rank has sent. If a message is missed
// later, that shows whether this rank or its link is at fault.
func (m *Machine) Stop() {
	if m.Tables.LinkCount > 0 {
		m.gossip.Answer(m.answered, m.status())
	}
}

// forever is the time until a Step that nothing calls for.
const forever = time.Hour

func (m *Machine) remote(rank int) bool { return m.Topology.Node[rank] != m.Topology.Node[m.rank] }

func (m *Machine) warnTime() time.Duration { return min(m.Timeout/4, longestWarnTime) }

// showDepartures ends the waits that need a rank which will send nothing more.
func (m *Machine) showDepartures() time.Duration {
	next := forever
	for i := range m.departures {
		d := &m.departures[i]
		if d.due == 0 {
			d.due = m.now + d.grace
		}
		if d.due <= m.now {
			m.control().Gone.Add(d.rank)
		} else {
			next = min(next, d.due-m.now)
		}
	}
	m.departures = slices.DeleteFunc(m.departures, func(d departure) bool { return d.due <= m.now })
	return next
}

func (m *Machine) watch() time.Duration {
	latest := m.gossip.LatestPoll()
	if !m.failed {
		if v := m.gossip.Diagnosis(); v != nil {
			m.fail(v)
		}
	}
	if m.failed {
		m.answer(latest)
		m.requests = nil
		return forever
	}
	m.adoptFinding()
	m.answer(latest)
	unsettled := m.Shrink && m.followMasks()
	if m.masked(m.rank) {
		m.watchAlone()
		return troubleTick
	}
	if unshut := atomic.LoadUint32(&m.control().Unshut); unshut != 0 {
		d := m.reasonForMask(int(unshut) - 1)
		d.Unshut = true
		m.gossip.PublishDiagnosis(&d)
		return pollTick
	}
	if m.observe() || m.wantsPoll() {
		m.answer(latest + 1)
	}
	switch m.coordinate(); {
	case m.candidate || len(m.requests) > 0 || m.recheckAt != 0:
		return pollTick
	case m.troubled != 0 || unsettled:
		return troubleTick
	}
	return min(max(m.warnTime()/4, shortestTick), longestTick)
}

func (m *Machine) fail(v *diagnosis.Diagnosis) {
	m.failed = true
	m.host.Fail(v)
}

// observe follows the rank's own waits, and reports whether they call for a new poll.
func (m *Machine) observe() bool {
	if m.troubled == 0 && (m.death || m.gossip.Trouble() != 0) {
		m.troubled = m.now
	}
	wait, ok := LatestWait(m.Tables)
	if !m.quit && (ok && wait.State == diagnosis.Cancelled || m.device != "") {
		m.quit = true
		m.gossip.Answer(m.answered, m.status())
		if m.Shrink {
			m.maskSelf(wait)
		} else {
			m.gossip.PublishTrouble(troubleQuit)
		}
	}
	switch {
	case !ok || wait.State == diagnosis.Passed || wait.State == diagnosis.Cancelled:
		m.unexplainedSince = 0
		return false
	case m.stateOf(wait) >= diagnosis.Expired:
		if m.alarmed == 0 {
			m.alarmed = m.now
			return m.gossip.PublishTrouble(troubleAlarm)
		}
		// The coordinator may have frozen or died since it answered.
		return m.now-max(m.alarmed, m.opened) > retryTime
	case !m.follows(wait):
		m.stall = stall{position: wait.Position, since: m.now, unexplainedSince: m.now}
	}
	due := !m.explained && m.now-m.unexplainedSince+layout.StallNs >= m.warnTime()
	if m.Shrink {
		m.maskClosed(wait)
		due = due || m.needsMask(wait)
	}
	return due && (m.concluded >= m.answered || m.now-m.opened > retryTime)
}

// follows reports whether a wait is the one whose length the monitor knows.
func (m *Machine) follows(wait diagnosis.Wait) bool {
	return m.unexplainedSince != 0 && wait.Position == m.position
}

// stateOf returns the state of a wait. Once some rank will send nothing more and its last
// message has had time to arrive, a wait that still goes on counts as Hopeless. That holds
// even if the wait has that rank's header, because the rank may be the relay of others. A
// wait for shared buffers depends on no relay, and is exempt.
func (m *Machine) stateOf(wait diagnosis.Wait) diagnosis.State {
	if wait.State == diagnosis.Waiting && wait.Scope != layout.ScopeSettled && m.troubled != 0 && m.now-m.troubled >= remoteGrace {
		return diagnosis.Hopeless
	}
	return wait.State
}
