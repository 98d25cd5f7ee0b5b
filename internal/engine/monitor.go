package engine

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/monitor"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// flushTime bounds the wait for a diagnosis to be passed on.
const flushTime = 100 * time.Millisecond

// monitorDriver is the goroutine that drives a rank's monitor for one epoch, and is its
// monitor.Host. It adds no work to a call, and never uses the device.
type monitorDriver struct {
	*rankInfo
	control  *control
	network  *network
	recorder *recorder
	gossip   gossip
	// diagnosed is the error for the diagnosis that has broken the group. It is set once, just
	// before the context failed ends.
	diagnosed  atomic.Pointer[Error]
	failed     context.Context
	markFailed context.CancelFunc
	// call names the collective call in progress, if that is not a round. deviceError is the
	// message of the device's failure.
	call, deviceError atomic.Pointer[string]
	// safePoints counts the safe points that the rank has passed in this epoch.
	safePoints atomic.Uint64

	// mu guards the machine and pending, which has the actions that the machine has asked for
	// and that must run without mu.
	mu      sync.Mutex
	machine *monitor.Machine
	pending []func()

	woken     chan struct{}
	untilStop context.Context
	end       context.CancelFunc
	running   sync.WaitGroup
}

func startMonitor(g *Group, first layout.Round) *monitorDriver {
	m := &monitorDriver{
		rankInfo: g.rankInfo, control: &g.control, network: &g.network, recorder: &g.recorder,
		gossip: gossip{g.member}, woken: make(chan struct{}, 1),
	}
	tables, topology := &g.heap.tables, g.scheduler.Topology
	if g.settings.Mirror != nil {
		// Only this rank can be asked for its status.
		tables, topology = &layout.Group{Ranks: 1, ControlBlock: tables.ControlBlock}, round.NewTopology(g.member.Nodes())
	}
	m.machine = monitor.New(monitor.Config{
		Tables: tables, Topology: topology, First: first, Timeout: g.settings.Timeout, Shrink: g.settings.Shrink,
	}, m.gossip, m)
	m.failed, m.markFailed = context.WithCancel(context.Background())
	m.untilStop, m.end = context.WithCancel(context.Background())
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
		timer.Reset(clock.UntilTick(m.advance()))
		select {
		case <-timer.C:
		case <-changed:
		case <-m.woken:
		case <-m.untilStop.Done():
			m.tell((*monitor.Machine).Stop)
			return
		}
	}
}

func (m *monitorDriver) advance() time.Duration {
	m.mu.Lock()
	if failure := m.deviceError.Load(); failure != nil {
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

// tell calls the machine from any goroutine, and then wakes the monitor.
func (m *monitorDriver) tell(f func(*monitor.Machine)) {
	m.mu.Lock()
	f(m.machine)
	m.mu.Unlock()
	m.wake()
}

// wake has the monitor run its machine at once.
func (m *monitorDriver) wake() {
	select {
	case m.woken <- struct{}{}:
	default:
	}
}

func (m *monitorDriver) peerGone(rank int, clean bool) {
	m.tell(func(machine *monitor.Machine) { machine.PeerGone(rank, clean) })
}

// diagnose returns what holds the group up now. If the cause is fatal, that diagnosis breaks
// the group. It returns false if the group already has a diagnosis or is being closed.
func (m *monitorDriver) diagnose(fatal diagnosis.Cause) (v diagnosis.Diagnosis, ok bool) {
	reply := make(chan diagnosis.Diagnosis, 1)
	m.tell(func(machine *monitor.Machine) { machine.Diagnose(fatal, func(v diagnosis.Diagnosis) { reply <- v }) })
	select {
	case v, ok = <-reply:
	case <-m.failed.Done():
	case <-m.untilStop.Done():
	}
	return v, ok
}

// publish gives all ranks a diagnosis that breaks the group, unless they have one.
func (m *monitorDriver) publish(v *diagnosis.Diagnosis) { m.gossip.PublishDiagnosis(v) }

// await returns the group's diagnosis, or nil if none comes in time.
func (m *monitorDriver) await(ctx context.Context) *Error {
	m.wake()
	ctx, cancel := clock.WithTimeout(ctx, monitor.DiagnosisTime)
	defer cancel()
	select {
	case <-m.failed.Done():
	case <-m.untilStop.Done():
	case <-ctx.Done():
	}
	return m.diagnosed.Load()
}

func (m *monitorDriver) Describe(t *diagnosis.RankStatus) {
	if call := m.call.Load(); call != nil {
		t.Call = *call
	}
	if err := m.network.failure(); err != nil {
		t.Network = err.Error()
	}
}

func (m *monitorDriver) Fail(v *diagnosis.Diagnosis) {
	m.pending = append(m.pending, func() {
		// The process may exit on the error, so the other ranks must get the diagnosis first.
		ctx, cancel := clock.WithTimeout(context.Background(), flushTime)
		defer cancel()
		m.gossip.member.Flush(ctx)
		m.diagnosed.Store(m.brokenBy(v))
		m.control.abort()
		m.markFailed()
		// A rank that is in no call leaves its trace too.
		_ = m.recorder.recordFailure(m.diagnosed.Load())
	})
}

func (m *monitorDriver) WarnOfDelay(v *diagnosis.Diagnosis) { m.settings.Log.Warn(m.warning(v)) }

func (m *monitorDriver) WarnOfLoss(v *diagnosis.Diagnosis) { m.settings.Log.Warn(m.lossWarning(v)) }

func (m *monitorDriver) Mask(rank int) { m.control.evict(rank, true) }

func (m *monitorDriver) Masked(rank int) bool { return m.control.evicted.Has(rank) }

func (m *monitorDriver) SafePointsPassed() uint64 { return m.safePoints.Load() }

func (m *monitorDriver) CheckQuorum(side, leaving []int, done func(ok bool)) {
	m.running.Go(func() {
		ctx, cancel := clock.WithTimeout(m.untilStop, monitor.QuorumTime)
		defer cancel()
		if ok := m.gossip.member.HasQuorum(ctx, side, leaving); m.untilStop.Err() == nil {
			m.tell(func(*monitor.Machine) { done(ok) })
		}
	})
}
