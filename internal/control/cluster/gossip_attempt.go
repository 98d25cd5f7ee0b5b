package cluster

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/control/socket"
	"github.com/shunter-ep/shunter/internal/sys/limits"
)

// closeGrace applies to a rank that no longer listens. It is how long the message that the
// rank has closed may take to arrive by another way, before the rank is taken for dead.
const closeGrace = 600 * time.Millisecond

var errDropped = errors.New("the link is no longer needed")

// An attempt is one of the ring's sockets: first a dial, and then the link that it made.
type attempt struct {
	link     atomic.Pointer[link]
	rejected atomic.Bool // The peer no longer listens, and will be reported as gone.
	cancel   context.CancelCauseFunc
	done     chan struct{}
}

// startAttempt links to peer or finds that it has gone, and then signals on wake. A peer
// that is only slow is tried until the attempt is ended.
func (m *mesh) startAttempt(peer int, role linkRole, wake chan<- struct{}) *attempt {
	ctx, cancel := context.WithCancelCause(m.life)
	a := &attempt{cancel: cancel, done: make(chan struct{})}
	m.running.Go(func() {
		defer close(a.done)
		l, rejected := m.dialPatiently(ctx, peer, role)
		a.link.Store(l)
		a.rejected.Store(rejected)
		select {
		case wake <- struct{}{}:
		default:
		}
		if rejected {
			m.running.Go(func() {
				if socket.Sleep(m.life, closeGrace) {
					m.spread(nil, status{rank: peer, state: dead})
				}
			})
		} else if l != nil {
			if <-ctx.Done(); errors.Is(context.Cause(ctx), errDropped) {
				m.drop(l)
			}
		}
	})
	return a
}

// drop ends an attempt whose role is extraLink, and returns once its socket is closed.
func (a *attempt) drop() {
	a.cancel(errDropped)
	<-a.done
}

// dialPatiently dials until it has a link, the peer rejects it, or ctx ends.
func (m *mesh) dialPatiently(ctx context.Context, peer int, role linkRole) (l *link, rejected bool) {
	for {
		l, err := m.dial(ctx, peer, role)
		if socket.Rejected(err) {
			// A running rank also hangs up, on a handshake that an outage has held up for too long.
			l, err = m.dial(ctx, peer, role)
		}
		if err == nil {
			m.noteHeartbeat(peer)
			return l, false
		}
		if socket.Rejected(err) {
			return nil, true
		}
		if limits.Exhausted(err) {
			m.noteHeartbeat(peer) // Without a link, its heartbeats cannot come.
		}
		if !socket.Sleep(ctx, ringWait) {
			return nil, false
		}
	}
}

// drop closes an extra link that this rank has dialled. It needs no word from the peer,
// which may be frozen or out of reach.
func (m *mesh) drop(l *link) {
	m.mu.Lock()
	l.mayEnd = true
	m.mu.Unlock()
	l.conn.Close()
	<-l.done
}
