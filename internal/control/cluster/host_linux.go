package cluster

import (
	"crypto/rand"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// bootID names this run of the kernel, or is empty if that is hidden.
func bootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}

// networkID names this network namespace within one boot, or is empty if that is
// hidden.
func networkID() string {
	id, _ := os.Readlink("/proc/self/ns/net")
	return id
}

// socketPrefix begins every name from newSocketName.
const socketPrefix = "@shunter-"

// newSocketName returns an abstract name, which goes away with its socket.
func newSocketName() (string, error) { return socketPrefix + rand.Text(), nil }

func removeSocketName(string) error { return nil }

func peerUID(fd int) (int, error) {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, os.NewSyscallError("getsockopt", err)
	}
	return int(cred.Uid), nil
}
