package cluster

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/control/socket"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/limits"
)

const (
	// ringWait is how long the ring waits for a rank before it also tries the next.
	ringWait = 200 * time.Millisecond
	// shortestRingWait is the least to which that wait is halved when several ranks in a row
	// do not answer, as when a whole host is frozen.
	shortestRingWait = 10 * time.Millisecond
	// closeGrace applies to a rank that no longer listens. It is how long the message that the
	// rank has closed may take to arrive by another way, before the rank is taken for dead.
	closeGrace = 600 * time.Millisecond
)

// after returns the rank that lies steps further round the ring.
func (m *mesh) after(steps int) int { return m.order[(m.position+steps)%len(m.order)] }

// keepRing keeps a link to the next rank that is still running. So those ranks
// stay connected, and each is watched by another, whichever have gone or frozen.
func (m *mesh) keepRing() {
	watched, wait := []int{m.after(1)}, ringWait
	m.awaitLost(watched)
	for steps := 2; steps < len(m.order) && m.life.Err() == nil; steps++ {
		peer := m.after(steps)
		if !m.gossip.isPresent(peer) {
			continue
		}
		watched = append(watched, peer)
		m.expectHeartbeat(peer)
		linked := make(chan bool, 1)
		m.running.Go(func() { m.watch(peer, linked) })
		select {
		case ok := <-linked:
			if ok {
				wait = ringWait
				m.awaitLost(watched)
			}
		case <-clock.After(wait):
			wait = max(wait/2, shortestRingWait)
		}
	}
}

// awaitLost returns once each of the peers has gone, is silent, or has left a status poll
// unanswered for too long.
func (m *mesh) awaitLost(peers []int) {
	// overdue fires when the poll number called has been open for ringWait. due is the latest
	// poll that has been open that long.
	var called, due uint64
	var overdue <-chan struct{}
	for m.life.Err() == nil {
		poll, changed := m.gossip.latestPoll()
		if !slices.ContainsFunc(peers, func(peer int) bool {
			a := m.gossip.peer(peer)
			return a.Presence == Present && a.Poll >= due
		}) {
			return
		}
		if overdue == nil && poll > called {
			called, overdue = poll, clock.After(ringWait)
		}
		select {
		case <-changed:
		case <-overdue:
			due, overdue = called, nil
		case <-m.life.Done():
		}
	}
}

// watch links to peer or finds that it has gone, and says which on linked. A peer
// that is only slow is tried for as long as the mesh lives.
func (m *mesh) watch(peer int, linked chan<- bool) {
	for {
		_, err := m.dial(m.life, peer, ringLink)
		if err == nil {
			linked <- true
			return
		}
		if limits.Exhausted(err) {
			m.expectHeartbeat(peer) // Without a link, its heartbeats cannot come.
		}
		if socket.Rejected(err) || !m.gossip.isPresent(peer) || !socket.Sleep(m.life, ringWait) {
			break
		}
	}
	linked <- false
	if socket.Sleep(m.life, closeGrace) {
		m.spread(nil, status{rank: peer, state: dead})
	}
}

// close leaves the mesh. A rank that vanished without a word would be taken for dead. So
// close makes sure that its last status reaches a rank that stays, even if all its
// neighbours are closing too. It keeps listening until then, so that ranks which dial it
// learn the same.
func (m *mesh) close(lastStatus status) {
	ctx, cancel := clock.WithTimeout(context.Background(), lingerTimeout)
	defer cancel()
	m.end()
	m.mu.Lock()
	m.spreadLocked(nil, lastStatus)
	m.closing = true
	neighbours := slices.Collect(maps.Keys(m.links))
	for _, l := range neighbours {
		l.finish()
	}
	m.mu.Unlock()

	for _, l := range neighbours {
		awaitEnd(ctx, l)
	}
	for steps := 1; steps < len(m.order) && !m.isHandedOver() && ctx.Err() == nil; steps++ {
		if peer := m.after(steps); m.gossip.isPresent(peer) {
			if l, err := m.dial(ctx, peer, ringLink); err == nil {
				awaitEnd(ctx, l)
			}
		}
	}
	m.server.Close()
	m.running.Wait()
}

// awaitEnd waits for the peer to hang up, and cuts the link if ctx ends first.
func awaitEnd(ctx context.Context, l *link) {
	select {
	case <-l.done:
	case <-ctx.Done():
		l.conn.Close()
	}
}

func (m *mesh) isHandedOver() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.handedOver
}
