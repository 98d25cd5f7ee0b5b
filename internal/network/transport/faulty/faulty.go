// Package faulty wraps an endpoint in a bad network, which delays, reorders,
// repeats and loses writes, and kills rails. A seed fixes its choices for a given order of writes
// and events; that order itself depends on timing.
package faulty

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
)

const (
	// Any stands in a Link for every peer or every rail.
	Any = -1
	// maxHeld bounds the writes that are held back or await their Sent event.
	maxHeld = 1024
	// retry is how soon a held write is offered again to a full link.
	retry = 50 * time.Microsecond
)

// ErrKilled is the failure of a link in Faults.Dead.
var ErrKilled = errors.New("killed by an injected fault")

// Link names the outgoing direction of a link, or of several with Any.
type Link struct{ Peer, Rail int }

// Faults says how the network misbehaves. The zero value is a sound network.
type Faults struct {
	// Delay holds back each write. Every link has its own fixed delay, up to this.
	Delay time.Duration
	// Reorder holds back each write by a further random time, up to this.
	Reorder time.Duration
	// StallChance is the probability that a write, or the repeat of an arrival,
	// is held for Stall more.
	StallChance float64
	Stall       time.Duration
	// SentDelay holds back each Sent event by a random time, up to this.
	SentDelay time.Duration
	// RepeatChance is the probability that an arrival is reported a second time.
	RepeatChance float64
	// DropChance is the probability that a write is lost, and writes that start
	// on a link in Cut are all lost. A lost write is reported Sent all the same.
	DropChance float64
	Cut        []Link
	// Dead links fail with ErrKilled when they are next written to.
	Dead []Link
	// Slow links hold back each write by Slowness more.
	Slow     []Link
	Slowness time.Duration
}

func takes(w transport.Write, links []Link) bool {
	return slices.ContainsFunc(links, func(l Link) bool {
		return (l.Peer == Any || l.Peer == w.Peer) && (l.Rail == Any || l.Rail == w.Rail)
	})
}

// Endpoint is a transport.Endpoint with faults. A held write reads its source
// only when it is let go, as a NIC would.
type Endpoint struct {
	transport.Endpoint
	seed   uint64
	random *rand.Rand
	faults atomic.Pointer[Faults]
	start  time.Time
	writes delayQueue[transport.Write]
	events delayQueue[transport.Event]
	// check is the inner endpoint's test of a write, which lets Write refuse at
	// once what would be refused later.
	check  func(transport.Write) error
	closed bool
}

// Wrap takes over inner. Give each rank its own seed.
func Wrap(inner transport.Endpoint, seed uint64, faults Faults) *Endpoint {
	e := &Endpoint{Endpoint: inner, seed: seed, random: rand.New(rand.NewPCG(seed, 0)), start: time.Now()}
	e.check = func(transport.Write) error { return nil }
	if checker, ok := inner.(interface{ Check(transport.Write) error }); ok {
		e.check = checker.Check
	}
	e.Set(faults)
	return e
}

// Set changes the faults for later writes and events. Any goroutine may call it.
func (e *Endpoint) Set(faults Faults) {
	faults.Cut, faults.Dead, faults.Slow = slices.Clone(faults.Cut), slices.Clone(faults.Dead), slices.Clone(faults.Slow)
	e.faults.Store(&faults)
}

// Write implements transport.Endpoint.
func (e *Endpoint) Write(w transport.Write) error {
	if e.closed {
		return transport.ErrClosed
	}
	if err := e.check(w); err != nil {
		return err
	}
	if e.writes.len()+e.events.len() >= maxHeld {
		return transport.ErrFull
	}
	f := e.faults.Load()
	delay := e.linkDelay(w, f.Delay) + e.jitter(f)
	if takes(w, f.Slow) {
		delay += f.Slowness
	}
	switch {
	case takes(w, f.Dead):
		return e.Shut(w.Peer, w.Rail, ErrKilled)
	case e.chance(f.DropChance) || takes(w, f.Cut):
		e.events.add(e.now()+delay, transport.Event{Kind: transport.Sent, Peer: w.Peer, Rail: w.Rail, Tag: w.Tag, Bytes: w.Bytes})
	case delay == 0:
		return e.Endpoint.Write(w)
	default:
		e.writes.add(e.now()+delay, w)
	}
	return nil
}

// Poll implements transport.Endpoint.
func (e *Endpoint) Poll(events []transport.Event) int {
	if e.closed {
		return 0
	}
	now, f := e.now(), e.faults.Load()
	for e.writes.due(now) {
		// Any other error means a dead link, which the inner endpoint reports.
		if w := e.writes.take(); errors.Is(e.Endpoint.Write(w), transport.ErrFull) {
			e.writes.add(now+retry, w)
		}
	}
	n := 0
	for ; n < len(events) && e.events.due(now); n++ {
		events[n] = e.events.take()
	}
	fresh := events[n:]
	for _, event := range fresh[:e.Endpoint.Poll(fresh)] {
		switch {
		case event.Kind == transport.Sent && f.SentDelay > 0:
			e.events.add(now+e.upTo(f.SentDelay), event)
			continue
		case event.Kind == transport.Arrived && e.chance(f.RepeatChance):
			e.events.add(now+e.upTo(f.Delay)+e.jitter(f), event)
		case event.Kind == transport.Failed:
			e.events.remove(func(held transport.Event) bool {
				return held.Kind == transport.Sent && held.Peer == event.Peer && held.Rail == event.Rail
			})
		}
		events[n] = event
		n++
	}
	return n
}

// Sleep implements transport.Endpoint.
func (e *Endpoint) Sleep(timeout time.Duration) {
	e.Endpoint.Sleep(min(timeout, min(e.writes.next(), e.events.next())-e.now()))
}

// Close implements transport.Endpoint. Writes that are still held are lost.
func (e *Endpoint) Close() error {
	e.closed = true
	return e.Endpoint.Close()
}

func (e *Endpoint) now() time.Duration { return time.Since(e.start) }

func (e *Endpoint) chance(p float64) bool { return p > 0 && e.random.Float64() < p }

func (e *Endpoint) upTo(limit time.Duration) time.Duration {
	return time.Duration(e.random.Float64() * float64(limit))
}

func (e *Endpoint) jitter(f *Faults) time.Duration {
	if e.chance(f.StallChance) {
		return f.Stall + e.upTo(f.Reorder)
	}
	return e.upTo(f.Reorder)
}

// linkDelay returns the share of limit that the seed gives to w's link.
func (e *Endpoint) linkDelay(w transport.Write, limit time.Duration) time.Duration {
	var hash rand.PCG
	hash.Seed(e.seed, uint64(w.Peer)*transport.MaxRails+uint64(w.Rail))
	return limit * time.Duration(1+hash.Uint64()%16) / 16
}
