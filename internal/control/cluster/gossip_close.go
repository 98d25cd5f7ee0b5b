package cluster

import (
	"context"
	"maps"
	"slices"

	"github.com/shunter-ep/shunter/internal/sys/clock"
)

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
