package proxy

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// yield offers the core to other threads, and returns at once if none wants it.
func yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// doze sleeps without telling the runtime, which would wake more threads. The
// goroutine keeps its processor, as if it were spinning.
func doze(d time.Duration) {
	ts := unix.NsecToTimespec(int64(d))
	_, _, _ = unix.RawSyscall(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&ts)), 0, 0)
}
