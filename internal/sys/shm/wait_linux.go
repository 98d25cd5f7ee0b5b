package shm

import (
	"math"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These operations lack FUTEX_PRIVATE_FLAG, so they work across processes.
const (
	futexWait = 0
	futexWake = 1
)

// Wait sleeps while *word is old, until Wake or for at most timeout. It may
// return early, so the caller loads the word again in a loop. It holds a thread
// but lets other goroutines run.
func Wait(word *uint32, old uint32, timeout time.Duration) {
	if timeout <= 0 {
		return
	}
	ts := unix.NsecToTimespec(int64(timeout))
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWait, uintptr(old), uintptr(unsafe.Pointer(&ts)), 0, 0)
}

// Wake ends every Wait on word, in any process. Store the new value first.
func Wake(word *uint32) {
	// Waking never blocks, so the scheduler need not hear of it.
	_, _, _ = unix.RawSyscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWake, math.MaxInt32, 0, 0, 0)
}
