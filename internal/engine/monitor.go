package engine

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/monitor"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// flushTime bounds the wait for a verdict to be passed on.
const flushTime = 100 * time.Millisecond

// monitorDriver is the goroutine that drives a rank's monitor for one epoch, and is its
// monitor.Host. It adds no work to a call, and never uses the device.
type monitorDriver struct {
	g      *Group
	gossip gossip
	// verdict is set once, just before ruled ends.
	verdict atomic.Pointer[Error]
	ruled   context.Context
	rule    context.CancelFunc
	// call names the collective call that is not a round, and device has the device's failure.
	call, device atomic.Pointer[string]

	// mu guards the machine, and what it has asked for that must not be done under mu.
	mu      sync.Mutex
	machine *monitor.Machine
	pending []func()

	poked   chan struct{}
	life    context.Context
	end     context.CancelFunc
	running sync.WaitGroup
}

func startMonitor(g *Group) *monitorDriver {
	m := &monitorDriver{g: g, gossip: gossip{g.member}, poked: make(chan struct{}, 1)}
	m.machine = monitor.New(monitor.Config{
		Tables: &g.tables, Topology: g.scheduler.Topology, First: g.first, Timeout: g.settings.Timeout, Shrink: g.settings.Shrink,
	}, m.gossip, m)
	m.ruled, m.rule = context.WithCancel(context.Background())
	m.life, m.end = context.WithCancel(context.Background())
	m.running.Go(m.run)
	return m
}

// stop returns once the monitor no longer reads the control block.
func (m *monitorDriver) stop() {
	if m != nil {
		m.end()
		m.running.Wait()
	}
}

func (m *monitorDriver) run() {
	timer := time.NewTimer(time.Hour)
	defer timer.Stop()
	for {
		_, changed := m.gossip.member.LatestPoll()
		timer.Reset(clock.UntilTick(m.step()))
		select {
		case <-timer.C:
		case <-changed:
		case <-m.poked:
		case <-m.life.Done():
			m.tell((*monitor.Machine).Stop)
			return
		}
	}
}

func (m *monitorDriver) step() time.Duration {
	m.mu.Lock()
	if failure := m.device.Load(); failure != nil {
		m.machine.DeviceFailed(*failure)
	}
	rest := m.machine.Step(time.Duration(clock.Now()), time.Duration(clock.Resumed()))
	pending := m.pending
	m.pending = nil
	m.mu.Unlock()
	for _, do := range pending {
		do()
	}
	return rest
}

// tell calls the machine from any goroutine, and has a step follow.
func (m *monitorDriver) tell(f func(*monitor.Machine)) {
	m.mu.Lock()
	f(m.machine)
	m.mu.Unlock()
	m.poke()
}

// poke has the monitor take a step at once.
func (m *monitorDriver) poke() {
	select {
	case m.poked <- struct{}{}:
	default:
	}
}

func (m *monitorDriver) peerGone(rank int, clean bool) {
	m.tell(func(machine *monitor.Machine) { machine.PeerGone(rank, clean) })
}

// hear returns what holds the group up now, and makes that the group's verdict if it has
// the cause fatal. It returns false if the group has a verdict or is being closed.
func (m *monitorDriver) hear(fatal diagnosis.Cause) (v diagnosis.Diagnosis, ok bool) {
	reply := make(chan diagnosis.Diagnosis, 1)
	m.tell(func(machine *monitor.Machine) { machine.Diagnose(fatal, func(v diagnosis.Diagnosis) { reply <- v }) })
	select {
	case v, ok = <-reply:
	case <-m.ruled.Done():
	case <-m.life.Done():
	}
	return v, ok
}

// pronounce gives all ranks a verdict that breaks the group, unless they have one.
func (m *monitorDriver) pronounce(v *diagnosis.Diagnosis) { m.gossip.PublishDiagnosis(v) }

// await returns the group's verdict, or nil if none comes in time.
func (m *monitorDriver) await(ctx context.Context) *Error {
	m.poke()
	ctx, cancel := clock.WithTimeout(ctx, monitor.DiagnosisTime)
	defer cancel()
	select {
	case <-m.ruled.Done():
	case <-m.life.Done():
	case <-ctx.Done():
	}
	return m.verdict.Load()
}

// latestWait returns the wait that failed, or else the latest that was long.
func (g *Group) latestWait() (diagnosis.Wait, bool) { return monitor.LatestWait(&g.tables) }

func (m *monitorDriver) Describe(t *diagnosis.RankStatus) {
	if call := m.call.Load(); call != nil {
		t.Call = *call
	}
	if m.g.tables.LinkCount > 0 {
		if err := m.g.network.failure(); err != nil {
			t.Network = err.Error()
		}
	}
}

func (m *monitorDriver) Fail(v *diagnosis.Diagnosis) {
	m.pending = append(m.pending, func() {
		// The process may exit on the error, and must not take the verdict with it.
		ctx, cancel := clock.WithTimeout(context.Background(), flushTime)
		defer cancel()
		m.gossip.member.Flush(ctx)
		m.verdict.Store(m.g.brokenBy(v))
		m.g.abort()
		m.rule()
		// A rank that is in no call leaves its trace too.
		_ = m.g.recordFailure(m.verdict.Load())
	})
}

func (m *monitorDriver) WarnOfDelay(v *diagnosis.Diagnosis) { m.g.settings.Log.Warn(m.g.warning(v)) }

func (m *monitorDriver) WarnOfLoss(v *diagnosis.Diagnosis) { m.g.settings.Log.Warn(m.g.lossWarning(v)) }

func (m *monitorDriver) Mask(rank int) { m.g.evict(rank, true) }

func (m *monitorDriver) Masked(rank int) bool { return m.g.shrink.evicted.Has(rank) }

func (m *monitorDriver) SafePointsPassed() uint64 { return m.g.shrink.passed.Load() }

func (m *monitorDriver) CheckQuorum(side, leaving []int, done func(ok bool)) {
	m.running.Go(func() {
		ctx, cancel := clock.WithTimeout(m.life, monitor.QuorumTime)
		defer cancel()
		if ok := m.gossip.member.HasQuorum(ctx, side, leaving); m.life.Err() == nil {
			m.tell(func(*monitor.Machine) { done(ok) })
		}
	})
}
