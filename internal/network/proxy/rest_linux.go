package proxy

import (
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// yield offers the core to other threads, and returns at once if none wants it.
func yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// sleeper sleeps without telling the runtime, which would wake more threads. The goroutine
// keeps its processor, as if it were spinning.
type sleeper struct{ state atomic.Uint32 }

// The states of a sleeper.
const (
	awake = iota
	asleep
	woken
)

// These are the futex operations for a word of one process.
const (
	futexWait = 128
	futexWake = 129
)

// sleep returns after at most d, and reports whether wake has ended it.
func (s *sleeper) sleep(d time.Duration) bool {
	if s.state.CompareAndSwap(awake, asleep) {
		ts := unix.NsecToTimespec(int64(d))
		_, _, _ = unix.RawSyscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&s.state)), futexWait, asleep, uintptr(unsafe.Pointer(&ts)), 0, 0)
	}
	return s.state.Swap(awake) == woken
}

// wake ends the current sleep, or else the next.
func (s *sleeper) wake() {
	if s.state.Swap(woken) == asleep {
		_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&s.state)), futexWake, 1)
	}
}
