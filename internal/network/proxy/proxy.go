package proxy

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/sys/affinity"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// Mode says how a proxy learns that its doorbell has rung.
type Mode int

const (
	// Notified is for a device that calls Ring after each doorbell, and wakes those who
	// sleep on its node's mailboxes.
	Notified Mode = iota
	// Inline is Notified for a rank that has no core to spare. It moves its own
	// messages in Ring and Progress, and the goroutine only finishes what is left at
	// Release.
	Inline
	// Polling is for a device that only stores to memory. The proxy naps.
	Polling
	// Spinning is Polling with a core to spare: the proxy spins while it is in use.
	Spinning
)

const (
	// spinTime covers the gaps between the calls of a model that is running.
	spinTime = 100 * time.Millisecond
	// The proxy sleeps for one part in napShare of the time for which it has been idle, so the
	// sleep adds little to a gap between calls. The longest nap leaves room to wake within a
	// millisecond.
	napShare    = 8
	shortestNap = 20 * time.Microsecond
	longestNap  = 850 * time.Microsecond
	// Waking that often takes a few percent of a core, so a group that has been
	// idle for dormantTime naps longer. Ring and the network still wake it at
	// once; only the first replay of a graph waits for the nap's end.
	dormantTime = 2 * time.Second
	dormantNap  = 6 * time.Millisecond
	// mailboxNap bounds how late a proxy that sleeps on a mailbox notices that it must stop.
	mailboxNap = 10 * time.Millisecond
	// failedGrace is how long a rank whose wait has failed goes on sending.
	failedGrace = 50 * time.Millisecond
	// longSleep is for a proxy that will be woken.
	longSleep = time.Minute
)

// Proxy is a goroutine that drives a Machine over an endpoint. Its methods must not
// overlap, apart from Bytes, Loads, Failure, Drop and, unless the mode is Inline, Ring.
type Proxy struct {
	machine  *Machine
	endpoint transport.Endpoint
	mode     Mode
	alone    bool
	cores    []int
	start    time.Time
	events   [64]transport.Event

	rung, stop atomic.Bool
	sleeper    sleeper
	// driver is held by whoever uses the machine and the endpoint. Under Inline that may be
	// the rank: inline says that the rank holds it, and wanted that the rank is waiting for
	// it. A value on leftovers has the goroutine take over.
	driver    sync.Mutex
	inline    bool
	wanted    atomic.Bool
	leftovers chan struct{}
	// stopped is closed when the goroutine has ended, and nil while paused.
	stopped chan struct{}
	// drop is the request of whoever holds dropping. closed is closed with the endpoint.
	dropping  sync.Mutex
	drop      atomic.Pointer[drop]
	closed    chan struct{}
	closeOnce sync.Once
}

// Start takes the endpoint over, unless it fails.
func Start(c Config, endpoint transport.Endpoint, mode Mode) (*Proxy, error) {
	machine, err := NewMachine(c, endpoint, shm.Wake)
	if err != nil {
		return nil, err
	}
	p := &Proxy{machine: machine, endpoint: endpoint, mode: mode, alone: c.Alone, cores: c.Cores, start: time.Now(), leftovers: make(chan struct{}, 1)}
	p.closed = make(chan struct{})
	p.Resume()
	return p, nil
}

// Ring says that the doorbell has rung, or is about to.
func (p *Proxy) Ring() {
	if p.mode == Inline && p.tryInline() {
		p.progress()
		return
	}
	p.rung.Store(true)
	p.wake()
}

func (p *Proxy) wake() {
	p.sleeper.wake()
	p.endpoint.Wake()
}

// Bytes returns the bytes of all the pieces that the transport has accepted.
func (p *Proxy) Bytes() int64 { return p.machine.Bytes() }

// Loads appends the load of every rail, by peer and then by rail.
func (p *Proxy) Loads(loads []Load) []Load { return p.machine.Loads(loads) }

// Failure is that of the Machine.
func (p *Proxy) Failure() error { return p.machine.Failure() }

// Resume undoes Pause.
func (p *Proxy) Resume() {
	if p.stopped != nil {
		return
	}
	stopped := make(chan struct{})
	p.stopped = stopped
	p.stop.Store(false)
	go func() {
		defer close(stopped)
		if p.mode == Inline {
			p.finishLeftovers()
		} else {
			p.run()
		}
	}()
}

// Pause stops the goroutine, and then sends what has been rung, until ctx ends. It
// does not wait for peers that are gone, nor for long once a wait has failed. The
// caller may use the endpoint until Resume.
func (p *Proxy) Pause(ctx context.Context) error {
	if p.stopped != nil {
		p.stop.Store(true)
		p.wake()
		p.handOver()
		<-p.stopped
		p.stopped = nil
	}
	m, controlBlock := p.machine, p.machine.group.ControlBlock.At(0)
	for start := time.Now(); ; {
		m.dropGone()
		busy, failed := p.progress(), atomic.LoadUint32(&controlBlock.Failed) != 0
		// Once a wait has failed, the mailbox that holds a round back will never be set.
		abandoned := controlBlock.Broken()
		switch {
		case m.drained(abandoned) && (!m.Rung() || abandoned):
			return nil
		case ctx.Err() != nil:
			return fmt.Errorf("rank %d could not send its last messages: %w", m.group.Rank, ctx.Err())
		case failed && time.Since(start) > failedGrace:
			return fmt.Errorf("rank %d could not send its last messages after a failed round", m.group.Rank)
		case !busy:
			p.endpoint.Sleep(longestNap)
		}
	}
}

// Close pauses, and closes the endpoint, after which nothing lands in the regions.
// If ctx has ended it waits for no peer. A message that it gives up on is for the
// peer that misses it to report.
func (p *Proxy) Close(ctx context.Context) error {
	defer p.closeOnce.Do(func() { close(p.closed) })
	_ = p.Pause(ctx)
	return p.endpoint.Close()
}

// progress does all that can be done without waiting, and reports whether there was
// anything.
func (p *Proxy) progress() bool {
	p.serveDrop()
	p.machine.Tick(time.Since(p.start))
	busy := p.machine.Send()
	n := p.endpoint.Poll(p.events[:])
	if n > 0 {
		p.machine.Tick(time.Since(p.start))
	}
	for _, event := range p.events[:n] {
		p.machine.Handle(event)
	}
	return busy || n > 0
}

func (p *Proxy) run() {
	if p.mode == Spinning {
		defer affinity.Bind(p.cores)()
	}
	active := time.Now().Add(-spinTime)
	for !p.stop.Load() {
		if rung := p.rung.Swap(false); p.progress() || rung {
			active = time.Now()
		} else {
			p.rest(time.Since(active), longSleep)
		}
	}
}

func napAfter(idle time.Duration) time.Duration {
	return min(max(idle/napShare, shortestNap), longestNap)
}

// rest waits until there may be work, given how long the proxy has been idle. A proxy that
// can count on being woken sleeps for the time longest.
func (p *Proxy) rest(idle, longest time.Duration) {
	m, nap := p.machine, napAfter(idle)
	switch mailbox := m.Held(); {
	case p.mode == Spinning && idle < spinTime:
		yield()
	case (p.mode == Spinning || p.mode == Polling) && idle > dormantTime && !m.Rung():
		p.endpoint.Sleep(dormantNap)
	case p.mode == Spinning && m.Quiet():
		p.sleeper.sleep(nap)
	case p.mode == Spinning || p.mode == Polling:
		p.endpoint.Sleep(nap)
	case mailbox != nil && m.Quiet():
		atomic.AddUint32(&mailbox.Sleepers, 1)
		if old := atomic.LoadUint32(&mailbox.Opened); old != m.next.Tag() {
			shm.Wait(&mailbox.Opened, old, mailboxNap)
		}
		atomic.AddUint32(&mailbox.Sleepers, ^uint32(0))
	case mailbox != nil:
		p.endpoint.Sleep(nap)
	case m.Rung():
		// The mailbox was set after the last look, so there is work.
	case !m.Flushed():
		// A transport may find room in a queue without an event to say so.
		p.endpoint.Sleep(mailboxNap)
	case m.CheckInterval() > 0 && !m.Quiet():
		p.endpoint.Sleep(min(longest, m.CheckInterval()))
	default:
		p.endpoint.Sleep(longest)
	}
}
