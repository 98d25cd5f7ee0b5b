package cluster

import (
	"bufio"
	"bytes"
	"time"

	"github.com/shunter-ep/shunter/internal/sys/clock"
)

const (
	// beatTime is the time between a rank's heartbeats.
	beatTime = time.Second
	// silentBeats is how many a rank must miss in a row to count as silent.
	silentBeats = 3
)

var encodedBeat = frame{kind: frameBeat}.appendTo(nil)

// takeBeat waits for the next frame, and takes it if it is a heartbeat. Unlike
// readFrame it allocates nothing. A broken connection is left for that to find.
func takeBeat(in *bufio.Reader) bool {
	if header, _ := in.Peek(headerBytes); !bytes.Equal(header, encodedBeat) {
		return false
	}
	_, _ = in.Discard(headerBytes)
	return true
}

// saysSilent reads the number of a pulse. A watcher raises it to an odd one, and
// only the rank itself to an even one.
func saysSilent(pulse uint64) bool { return pulse%2 == 1 }

// beat sends heartbeats to the ranks that watch this one, and reports the silence
// of those that it watches. It counts its own turns and reads no clock, so a pause
// that stops both ends costs two beats at most, however long it is.
func (m *mesh) beat() {
	timer := time.NewTimer(m.beatTime)
	defer timer.Stop()
	for ; ; timer.Reset(clock.UntilTick(m.beatTime)) {
		select {
		case <-timer.C:
		case <-m.life.Done():
			return
		}
		for _, rank := range m.beatOnce() {
			pulse := m.gossip.bulletin(key{framePulse, rank}).number
			m.flood(nil, frame{kind: framePulse, rank: rank, number: pulse | 1})
		}
	}
}

// beatOnce returns the ranks that have just fallen silent.
func (m *mesh) beatOnce() (silent []int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for l := range m.links {
		// Beats must not pile up behind a watcher that is frozen itself.
		if l.watcher && l.unwritten.Load() == 0 {
			l.send(encodedBeat)
		}
	}
	for rank := range m.missed {
		if !m.gossip.isPresent(rank) {
			delete(m.missed, rank)
		} else if m.missed[rank]++; m.missed[rank] == silentBeats+1 {
			silent = append(silent, rank)
		}
	}
	return silent
}

// expectBeat starts the count of a rank's missed heartbeats anew.
func (m *mesh) expectBeat(rank int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.missed[rank] = 0
}
