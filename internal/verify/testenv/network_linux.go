package testenv

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// unshareNetwork returns the only handle to a new network namespace.
func unshareNetwork() (*os.File, error) {
	const current = "/proc/thread-self/ns/net"
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	original, err := os.Open(current)
	if err != nil {
		return nil, err
	}
	defer original.Close()
	// Entering the present namespace shows that the way back is open.
	if err := unix.Setns(int(original.Fd()), unix.CLONE_NEWNET); err != nil {
		return nil, err
	}
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return nil, err
	}
	handle, err := os.Open(current)
	if err := unix.Setns(int(original.Fd()), unix.CLONE_NEWNET); err != nil {
		panic("a thread is stranded in a test's network namespace: " + err.Error())
	}
	return handle, err
}
