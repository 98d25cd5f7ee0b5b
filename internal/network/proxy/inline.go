package proxy

import (
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// Where threads outnumber cores, handing each message to another goroutine costs more than
// sending it, and that goroutine may wait a whole time slice for its turn. So under Inline
// the rank's own goroutine drives the machine while it is in a call. The proxy's goroutine
// only finishes what is left when the call returns.

// Between the waves of a large call, a rank yields its core instead of sleeping. The rank
// that it waits for then gets the core at once, and need not wake it. A yield can cost a
// time slice, so small messages do not use it.
const (
	bulkBytes = 64 << 10
	yieldTime = 3 * time.Millisecond
)

func (p *Proxy) tryInline() bool {
	p.inline = p.inline || p.driver.TryLock()
	return p.inline
}

// Progress moves messages for a rank that has been waiting for round n for the time
// waited. If nothing moves and the rank is waiting for the network, Progress sleeps for up
// to nap. It returns false if it neither moved a message nor slept.
func (p *Proxy) Progress(scope layout.Scope, n layout.Round, waited, nap time.Duration) bool {
	if !p.tryInline() {
		p.wanted.Store(true)
		p.endpoint.Wake()
		p.driver.Lock()
		p.wanted.Store(false)
		p.inline = true
		return true
	}
	switch m := p.machine; {
	case p.progress():
	case p.alone && m.latestBytes >= bulkBytes && waited < yieldTime:
		yield()
	case nap == 0:
		return false
	case scope == layout.ScopeAll && !m.Received(n) && m.Held() == nil:
		p.rest(waited, nap)
	case !m.Flushed() || m.Rung() || scope != layout.ScopeNode && !m.Received(n):
		// Both the network and the node's mailboxes need watching, so take turns.
		p.endpoint.Sleep(napAfter(waited))
	default:
		return false
	}
	return true
}

// Release says that the rank is leaving its call.
func (p *Proxy) Release() {
	// The goroutine may have been about to stop when Ring left a round to it.
	left := p.rung.Swap(false)
	if p.inline {
		left, p.inline = !p.done(), false
		p.driver.Unlock()
	}
	if left {
		p.handOver()
	}
}

func (p *Proxy) handOver() {
	select {
	case p.leftovers <- struct{}{}:
	default:
	}
}

// done reports whether the network can be left alone until the next doorbell.
func (p *Proxy) done() bool { return !p.machine.Rung() && p.machine.Quiet() && p.drop.Load() == nil }

func (p *Proxy) finishLeftovers() {
	// A peer may need pieces again while this rank is between calls.
	var checks <-chan time.Time
	if period := p.machine.CheckInterval(); period > 0 {
		ticker := time.NewTicker(period)
		defer ticker.Stop()
		checks = ticker.C
	}
	for !p.stop.Load() {
		select {
		case <-p.leftovers:
			p.driver.Lock()
		case <-checks:
			if !p.driver.TryLock() {
				continue
			}
			p.progress()
		}
		for active := time.Now(); !p.stop.Load() && !p.wanted.Load() && !p.done(); {
			if p.progress() {
				active = time.Now()
			} else {
				p.rest(time.Since(active), longSleep)
			}
		}
		p.driver.Unlock()
	}
}
