package simulation

import (
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/monitor"
)

// watch is a rank's monitor, and when that runs.
type watch struct {
	monitor *monitor.Machine
	// gossipDelay is the rank's part of the time that news takes to or from it.
	gossipDelay time.Duration
	// stepAt is when the monitor runs next. Events for other times are void.
	stepAt time.Duration
	// diagnosis is the one that has ended the rank's waits, and failedAt the running time
	// at which a wait failed.
	diagnosis *diagnosis.Diagnosis
	failedAt  time.Duration
}

func (r *rank) startMonitor() {
	g := r.g
	r.monitor = monitor.New(monitor.Config{Tables: &r.tables, Topology: g.Topology, First: g.first, Timeout: timeout, Shrink: g.Shrinks}, view{r}, host{r})
	r.gossipDelay, r.stepAt = g.upTo(pick(g.world, 100*time.Microsecond, 5*time.Millisecond)), never
	r.stepMonitorIn(g.upTo(time.Second / 2))
}

func (r *rank) wakeMonitor() { r.stepMonitorIn(r.g.upTo(time.Millisecond)) }

func (r *rank) stepMonitorIn(d time.Duration) {
	if at := r.g.now + d; at < r.stepAt && !r.stopped {
		r.stepAt = at
		r.g.after(d, r.stepMonitor)
	}
}

func (r *rank) stepMonitor() {
	if r.stepAt != r.g.now {
		return
	}
	if r.stepAt = never; r.stopped || r.paused() {
		return
	}
	// A real wait keeps the control block up to date, and ends by itself.
	r.poke()
	now := r.runningTime()
	rest := r.monitor.Step(now, time.Duration(r.clock.Resumed()))
	if r.poke(); r.blocked {
		rest = min(rest, r.waitStart+r.g.waitTime()-now)
	}
	if r.failedAt != 0 && r.diagnosis == nil && now-r.failedAt > monitor.DiagnosisTime {
		violate("rank %d has had no diagnosis in time", r.number)
	}
	r.stepMonitorIn(rest)
}

// host is one rank's monitor.Host.
type host struct{ r *rank }

func (h host) Describe(t *diagnosis.RankStatus) {
	if err := h.r.machine.Failure(); err != nil {
		t.Network = err.Error()
	}
}

func (h host) Fail(v *diagnosis.Diagnosis) {
	h.r.checkAgreement(v)
	h.r.diagnosis, h.r.controlBlock.Abort = v, 1
}

func (h host) WarnOfDelay(v *diagnosis.Diagnosis) { h.r.checkWarning(v) }

func (host) WarnOfLoss(*diagnosis.Diagnosis) {}
