package proxy

import (
	"runtime"
	"sync/atomic"
	"time"
)

func yield() { runtime.Gosched() }

// sleeper serves a proxy for a GPU, which macOS does not have. So wake ends no sleep early.
type sleeper struct{ woken atomic.Bool }

func (s *sleeper) sleep(d time.Duration) bool {
	if !s.woken.Load() {
		time.Sleep(d)
	}
	return s.woken.Swap(false)
}

func (s *sleeper) wake() { s.woken.Store(true) }
