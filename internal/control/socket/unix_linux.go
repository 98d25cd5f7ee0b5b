package socket

import (
	"crypto/rand"
	"os"

	"golang.org/x/sys/unix"
)

// UnixPrefix begins every name from ListenUnix.
const UnixPrefix = "@shunter-"

// newSocketName returns an abstract name, which goes away with its socket.
func newSocketName() (string, error) { return UnixPrefix + rand.Text(), nil }

func removeSocketName(string) error { return nil }

func peerUID(fd int) (int, error) {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, os.NewSyscallError("getsockopt", err)
	}
	return int(cred.Uid), nil
}
