package socket

import (
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"

	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

// ErrOtherUser is wrapped by the error of CheckUser.
var ErrOtherUser = errors.New("the peer runs as another user")

// ListenUnix listens at a Unix socket with a new, random name. Closing the listener
// removes the name.
func ListenUnix() (net.Listener, error) {
	name, err := newSocketName()
	if err != nil {
		return nil, err
	}
	listener, err := nofork.Listen("unix", name)
	if err != nil {
		return nil, errors.Join(err, removeSocketName(name))
	}
	return unixListener{listener, name}, nil
}

type unixListener struct {
	net.Listener
	name string
}

func (l unixListener) Close() error { return errors.Join(l.Listener.Close(), removeSocketName(l.name)) }

// CheckUser returns an error unless the process at the other end has this one's user.
func CheckUser(conn *net.UnixConn) error {
	return WithFD(conn, func(fd int) error {
		uid, err := peerUID(fd)
		if err == nil && uid != os.Geteuid() {
			return fmt.Errorf("%w: its uid is %d, not %d", ErrOtherUser, uid, os.Geteuid())
		}
		return err
	})
}

// WithFD runs f with the descriptor of c, which stays open meanwhile.
func WithFD(c syscall.Conn, f func(fd int) error) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = f(int(fd)) }); closed != nil {
		return closed
	}
	return err
}
