package proxy

import "golang.org/x/sys/unix"

// yield offers the core to other threads, and returns at once if none wants it.
func yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
