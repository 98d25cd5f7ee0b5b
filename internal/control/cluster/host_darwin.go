package cluster

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// bootID names this run of the kernel, or is empty if that is hidden.
func bootID() string {
	id, _ := unix.Sysctl("kern.bootsessionuuid")
	return id
}

// networkID is the same for all processes, since macOS has no namespaces.
func networkID() string { return "host" }

// socketPrefix begins every name from newSocketName.
const socketPrefix = "/tmp/shunter-"

// newSocketName returns a path in a new private directory. That lies in /tmp, as
// a socket's path has at most 104 bytes and TMPDIR may be longer.
func newSocketName() (string, error) {
	dir, err := os.MkdirTemp(filepath.Split(socketPrefix))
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
