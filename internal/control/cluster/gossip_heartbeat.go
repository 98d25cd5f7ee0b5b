package cluster

import (
	"bufio"
	"bytes"
	"time"

	"github.com/shunter-ep/shunter/internal/control/frame"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

const (
	// heartbeatInterval is the time between a rank's heartbeats.
	heartbeatInterval = time.Second
	// silentHeartbeats is how many a rank must miss in a row to count as silent.
	silentHeartbeats = 3
)

var encodedHeartbeat = frame.Frame{Kind: frame.Heartbeat}.AppendTo(nil)

// takeHeartbeat waits for the next frame, and takes it if it is a heartbeat. Unlike
// Read it allocates nothing. A broken connection is left for that to find.
func takeHeartbeat(in *bufio.Reader) bool {
	if header, _ := in.Peek(frame.HeaderBytes); !bytes.Equal(header, encodedHeartbeat) {
		return false
	}
	_, _ = in.Discard(frame.HeaderBytes)
	return true
}

// saysSilent reports whether the number of a suspicion entry marks its rank as silent. A
// rank that misses the heartbeats raises the number to an odd one. Only the suspected rank
// raises it to an even one, when it runs again.
func saysSilent(suspicion uint64) bool { return suspicion%2 == 1 }

// wakings returns how often a rank has said that it runs again.
func (m *mesh) wakings(rank int) uint64 {
	return m.gossip.entry(entryKey{frame.Suspicion, rank}).Number / 2
}

// runHeartbeats sends heartbeats to the ranks that watch this one, and reports the silence
// of those that it watches. It counts its own turns instead of reading a clock. So a pause
// that stops both ranks counts as two missed heartbeats at most, however long it is.
func (m *mesh) runHeartbeats() {
	timer := time.NewTimer(m.heartbeatInterval)
	defer timer.Stop()
	for ; ; timer.Reset(clock.UntilTick(m.heartbeatInterval)) {
		select {
		case <-timer.C:
		case <-m.life.Done():
			return
		}
		for _, rank := range m.heartbeatOnce() {
			suspicion := m.gossip.entry(entryKey{frame.Suspicion, rank}).Number
			m.flood(nil, frame.Frame{Kind: frame.Suspicion, Rank: rank, Number: suspicion | 1})
		}
	}
}

// heartbeatOnce returns the ranks that have just fallen silent.
func (m *mesh) heartbeatOnce() (silent []int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for l := range m.links {
		// Heartbeats must not pile up behind a watcher that is frozen itself.
		if l.watcher && l.unwritten.Load() == 0 {
			l.send(encodedHeartbeat)
		}
	}
	for rank := range m.missed {
		if !m.gossip.isPresent(rank) {
			delete(m.missed, rank)
		} else if m.missed[rank]++; m.missed[rank] == silentHeartbeats+1 {
			silent = append(silent, rank)
		}
	}
	return silent
}

// expectHeartbeat starts the count of a rank's missed heartbeats anew.
func (m *mesh) expectHeartbeat(rank int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.missed[rank] = 0
}

// noteHeartbeat is expectHeartbeat for a rank that is still watched. A heartbeat may be read
// just after its link was dropped.
func (m *mesh) noteHeartbeat(rank int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, watched := m.missed[rank]; watched {
		m.missed[rank] = 0
	}
}

// forgetHeartbeats stops counting a rank's missed heartbeats.
func (m *mesh) forgetHeartbeats(rank int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.missed, rank)
}

// missesHeartbeats reports whether a rank is silent toward this one, whatever others hear.
func (m *mesh) missesHeartbeats(rank int) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.missed[rank] > silentHeartbeats
}
