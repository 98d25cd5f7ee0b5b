package cluster

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/limits"
)

const (
	// patience is how long the ring waits for a rank before it also tries the next.
	patience = 200 * time.Millisecond
	// leastPatience is what is left of it after several ranks in a row have not
	// answered, as when a whole host is frozen.
	leastPatience = 10 * time.Millisecond
	// farewellGrace is how long the farewell of a rank that no longer listens has
	// to arrive by another way, before that rank is taken for dead.
	farewellGrace = 600 * time.Millisecond
)

// after returns the rank that lies steps further round the ring.
func (m *mesh) after(steps int) int { return m.order[(m.seat+steps)%len(m.order)] }

// keepRing keeps a link to the next rank that is still running. So those ranks
// stay connected, and each is watched by another, whichever have gone or frozen.
func (m *mesh) keepRing() {
	watched, wait := []int{m.after(1)}, patience
	m.awaitLost(watched)
	for steps := 2; steps < len(m.order) && m.life.Err() == nil; steps++ {
		peer := m.after(steps)
		if !m.gossip.isPresent(peer) {
			continue
		}
		watched = append(watched, peer)
		m.expectBeat(peer)
		linked := make(chan bool, 1)
		m.running.Go(func() { m.watch(peer, linked) })
		select {
		case ok := <-linked:
			if ok {
				wait = patience
				m.awaitLost(watched)
			}
		case <-clock.After(wait):
			wait = max(wait/2, leastPatience)
		}
	}
}

// awaitLost returns once each of the peers has gone, is silent, or has left a roll
// call unanswered for too long.
func (m *mesh) awaitLost(peers []int) {
	// overdue fires when the roll call called has had its time, and due is the
	// last one that has.
	var called, due uint64
	var overdue <-chan struct{}
	for m.life.Err() == nil {
		call, stirred := m.gossip.roll()
		if !slices.ContainsFunc(peers, func(peer int) bool {
			a := m.gossip.attendance(peer)
			return a.Presence == Present && a.Poll >= due
		}) {
			return
		}
		if overdue == nil && call > called {
			called, overdue = call, clock.After(patience)
		}
		select {
		case <-stirred:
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
			m.expectBeat(peer) // Without a link, its heartbeats cannot come.
		}
		if turnedAway(err) || !m.gossip.isPresent(peer) || !sleep(m.life, patience) {
			break
		}
	}
	linked <- false
	if sleep(m.life, farewellGrace) {
		m.spread(nil, status{rank: peer, state: dead})
	}
}

// close leaves the mesh. A rank that vanished unannounced would be taken for dead,
// so it makes sure that the farewell reaches a rank that stays, even if all its
// neighbours are closing too. It listens until then, to tell those who look for it.
func (m *mesh) close(farewell status) {
	ctx, cancel := clock.WithTimeout(context.Background(), lingerTimeout)
	defer cancel()
	m.end()
	m.mu.Lock()
	m.spreadLocked(nil, farewell)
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
	m.server.close()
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
