package engine

import (
	"context"
	"encoding/json"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/clock"
	"github.com/shunter-ep/shunter/internal/cluster"
	"github.com/shunter-ep/shunter/internal/diagnosis"
	"github.com/shunter-ep/shunter/internal/layout"
)

// A rank whose wait is long or has failed opens a roll call, which every rank's
// monitor answers with its testimony. The lowest rank that answers is the chair:
// it judges the evidence and announces the result, so that one warning is logged
// and all ranks return the same error.

// The topics of the notices between monitors.
const (
	// topicVerdict has the verdict that breaks the group.
	topicVerdict cluster.Topic = iota
	// topicFinding has the finding of a roll call that broke nothing, under its number.
	topicFinding
	// topicTrouble has no body. Its number is troubleQuit or troubleAlarm.
	topicTrouble
)

const (
	// troubleQuit says that a rank has given up a wait or lost its device.
	troubleQuit = 1 + iota
	// troubleAlarm says that a rank needs a verdict, and is opening a roll call.
	troubleAlarm
)

const (
	// A wait is worth a warning after a quarter of the timeout, or longestPatience.
	longestPatience = 5 * time.Second
	// A device's stores wake nobody, so a monitor looks at the board four times
	// within that patience, but with these bounds on the time between looks.
	shortestTick = 100 * time.Millisecond
	longestTick  = time.Second
	// doomedTick applies once some rank will send nothing more, and hearingTick
	// while answers are being counted.
	doomedTick  = 50 * time.Millisecond
	hearingTick = 10 * time.Millisecond
	// oversleep is how late a monitor must wake to conclude that its process was
	// paused. It then takes as long to catch up on the news before it judges.
	oversleep = 300 * time.Millisecond
)

// monitor is the goroutine that watches a rank's board and speaks for the rank
// in roll calls. It adds no work to a call, and never uses the device.
type monitor struct {
	g *Group
	// verdict is set once, just before ruled ends.
	verdict atomic.Pointer[Error]
	ruled   context.Context
	rule    context.CancelFunc

	// These are what other goroutines tell the monitor.
	call, device atomic.Pointer[string]
	bereaved     atomic.Bool
	poked        chan struct{}
	petitions    chan petition

	stopOnce sync.Once
	stopping chan struct{}
	stopped  chan struct{}

	// The rest belongs to the goroutine. Times are on its own clock, which starts
	// above zero and leaves pauses out. Zero means never.
	now, resumed time.Duration
	// step is the wait that has been seen to last since stalled.
	step    diagnosis.Step
	stalled time.Duration
	// explained is set once a finding has dealt with that wait.
	explained bool
	// doomed is when it learned that some rank will send nothing more, and alarmed
	// when this rank came to need a verdict.
	doomed, alarmed time.Duration
	quit            bool
	// since is when it first saw the wait at the step lasting, in a group that shrinks.
	// struckAt is when it last learned of a strike.
	since, struckAt time.Duration
	hearing
}

func startMonitor(g *Group) *monitor {
	m := &monitor{
		g: g, now: 1, poked: make(chan struct{}, 1), petitions: make(chan petition),
		stopping: make(chan struct{}), stopped: make(chan struct{}),
	}
	m.ruled, m.rule = context.WithCancel(context.Background())
	go m.run()
	return m
}

// stop returns once the monitor no longer reads the board.
func (m *monitor) stop() {
	if m != nil {
		m.stopOnce.Do(func() { close(m.stopping) })
		<-m.stopped
	}
}

// farGrace is how long the last message of a rank on another node may trail
// the news that it has gone.
const farGrace = 500 * time.Millisecond

// markGone ends the waits that need a rank which will send nothing more.
func (m *monitor) markGone(rank int, clean bool) {
	g := m.g
	mark := func() {
		g.onBoard(func(board *layout.Board) {
			select {
			case <-m.stopping: // The board may be a later epoch's.
			default:
				board.Gone.Add(rank)
			}
		})
	}
	if g.settings.Shrink {
		m.poke()
		return
	}
	if !clean {
		m.bereaved.Store(true)
		m.poke()
	}
	switch {
	case g.peers[rank].Lane < 0:
		mark()
	case clean:
		// It has sent all that it meant to, which a slow network may yet hold.
		time.AfterFunc(max(farGrace, g.settings.Timeout/10), mark)
	default:
		time.AfterFunc(farGrace, mark)
	}
}

// poke has the monitor look at once.
func (m *monitor) poke() {
	select {
	case m.poked <- struct{}{}:
	default:
	}
}

func (m *monitor) patience() time.Duration { return min(m.g.settings.Timeout/4, longestPatience) }

func (m *monitor) run() {
	defer close(m.stopped)
	timer := time.NewTimer(longestTick)
	defer timer.Stop()
	for {
		start := time.Now()
		call, stirred := m.g.member.Roll()
		tick := m.look(call)
		timer.Reset(tick)
		select {
		case <-timer.C:
		case <-stirred:
		case <-m.poked:
		case p := <-m.petitions:
			m.petitioners = append(m.petitioners, p)
		case <-m.stopping:
			// What it has sent shows later whether a rank that has left or its link failed.
			if len(m.g.links) > 0 {
				m.g.member.Answer(m.answered, m.testimony())
			}
			return
		}
		elapsed := time.Since(start)
		if m.now += min(elapsed, tick+oversleep); elapsed > tick+oversleep {
			m.resumed = m.now
		}
	}
}

// look does what is due, given the latest roll call, and returns how long it may rest.
func (m *monitor) look(call uint64) time.Duration {
	if m.adoptVerdict() {
		m.answer(call)
		m.petitioners = nil
		return time.Hour
	}
	m.adoptFinding()
	m.answer(call)
	unsettled := m.g.settings.Shrink && m.followStrikes()
	if m.g.shrink.struck.Has(m.g.rank) {
		m.standAside()
		return doomedTick
	}
	if m.observe() || m.wantsRoll() {
		m.answer(call + 1)
	}
	switch m.preside(); {
	case m.presiding || len(m.petitioners) > 0 || m.recall != 0:
		return hearingTick
	case m.doomed != 0 || unsettled:
		return doomedTick
	}
	return clock.UntilTick(min(max(m.patience()/4, shortestTick), longestTick))
}

// observe follows the rank's own waits, and reports whether they call for a roll call.
func (m *monitor) observe() bool {
	member := m.g.member
	if trouble, _ := member.Notice(topicTrouble); m.doomed == 0 && (trouble != 0 || m.bereaved.Load()) {
		m.doomed = m.now
	}
	wait, ok := m.g.latestWait()
	if !m.quit && (ok && wait.State == diagnosis.Cancelled || m.device.Load() != nil) {
		m.quit = true
		member.Answer(m.answered, m.testimony())
		if m.g.settings.Shrink {
			m.withdraw(wait)
		} else {
			member.Announce(topicTrouble, troubleQuit, nil)
		}
	}
	switch {
	case !ok || wait.State == diagnosis.Passed || wait.State == diagnosis.Cancelled:
		m.stalled = 0
		return false
	case m.judged(wait) >= diagnosis.Expired:
		if m.alarmed == 0 {
			m.alarmed = m.now
			return member.Announce(topicTrouble, troubleAlarm, nil)
		}
		// The chair may have frozen or died since it answered.
		return m.now-max(m.alarmed, m.opened) > retryTime
	case m.stalled == 0 || wait.Step != m.step:
		m.step, m.stalled, m.since, m.explained = wait.Step, m.now, m.now, false
	}
	if m.g.settings.Shrink {
		m.strikeGone(wait)
		m.explained = m.explained && !m.overdue(wait)
	}
	due := m.now-m.stalled+layout.StallNs >= m.patience() || m.overdue(wait) && m.now-m.opened >= briefRoll
	return !m.explained && due && (m.concluded >= m.answered || m.now-m.opened > retryTime)
}

// judged returns the state of a wait, which is hopeless too if it goes on after
// the last message of a lost rank has had time to arrive. That rank may be a relay
// whose own letter is there. A wait for shared buffers depends on no relay.
func (m *monitor) judged(wait diagnosis.Wait) diagnosis.State {
	if wait.State == diagnosis.Waiting && wait.Scope != layout.ScopeSettled && m.doomed != 0 && m.now-m.doomed >= farGrace {
		return diagnosis.Hopeless
	}
	return wait.State
}

func (m *monitor) testimony() []byte {
	t := m.g.testify()
	if t.Wait != nil {
		if t.Wait.State = m.judged(*t.Wait); m.overdue(*t.Wait) {
			t.Wait.State, t.Wait.Overdue = diagnosis.Expired, true
		}
	}
	if call := m.call.Load(); call != nil {
		t.Call = *call
	}
	if failure := m.device.Load(); failure != nil {
		t.Device = *failure
	}
	return encode(t)
}

// adoptVerdict ends this rank's waits once there is a verdict, and reports if so.
func (m *monitor) adoptVerdict() bool {
	if m.verdict.Load() != nil {
		return true
	}
	number, body := m.g.member.Notice(topicVerdict)
	if number == 0 {
		return false
	}
	// Declaring it allocates, which a look at a sound group must not.
	var v diagnosis.Verdict
	if json.Unmarshal(body, &v) != nil {
		return false
	}
	// The process may exit on the error, and must not take the verdict with it.
	ctx, cancel := context.WithTimeout(context.Background(), flushTime)
	defer cancel()
	m.g.member.Flush(ctx)
	m.enforce(&v)
	return true
}

// enforce makes a verdict this rank's.
func (m *monitor) enforce(v *diagnosis.Verdict) {
	m.verdict.Store(m.g.brokenBy(v))
	m.g.abort()
	m.rule()
	// A rank that is in no call leaves its trace too.
	_ = m.g.recordFailure(m.verdict.Load())
}

// encode is for types that cannot fail to be encoded.
func encode(value any) []byte {
	encoded, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return encoded
}
