package socket

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// UnixPrefix begins every name from ListenUnix.
const UnixPrefix = "/tmp/shunter-"

// newSocketName returns a path in a new private directory. That lies in /tmp, as
// a socket's path has at most 104 bytes and TMPDIR may be longer.
func newSocketName() (string, error) {
	dir, err := os.MkdirTemp(filepath.Split(UnixPrefix))
	return filepath.Join(dir, "socket"), err
}

func removeSocketName(name string) error { return os.RemoveAll(filepath.Dir(name)) }

func peerUID(fd int) (int, error) {
	cred, err := unix.GetsockoptXucred(fd, unix.SOL_LOCAL, unix.LOCAL_PEERCRED)
	if err != nil {
		return 0, os.NewSyscallError("getsockopt", err)
	}
	return int(cred.Uid), nil
}
