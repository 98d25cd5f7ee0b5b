package shm

import (
	"sync/atomic"
	"time"
)

// pollInterval bounds how late a sleeper notices a new value.
const pollInterval = 100 * time.Microsecond

// Wait sleeps briefly if *word is old, for at most timeout. The caller loads the
// word again in a loop.
func Wait(word *uint32, old uint32, timeout time.Duration) {
	if atomic.LoadUint32(word) == old {
		time.Sleep(min(timeout, pollInterval))
	}
}

// Wake does nothing, since Wait polls.
func Wake(*uint32) {}
