package tcp

import (
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// vector is a list of buffers for one system call. The sockets never block, so
// the calls are made raw, and the runtime does not hand the processor to another
// thread during a long copy.
type vector struct {
	iovecs  [2 * gatherFrames]unix.Iovec
	n       int
	message unix.Msghdr
}

func (v *vector) reset() { v.n = 0 }

func (v *vector) add(b []byte) {
	if len(b) > 0 {
		v.iovecs[v.n].Base = &b[0]
		v.iovecs[v.n].SetLen(len(b))
		v.n++
	}
}

func (v *vector) write(fd int) (int, error) { return v.call(unix.SYS_SENDMSG, fd, unix.MSG_NOSIGNAL) }

func (v *vector) read(fd int) (int, error) { return v.call(unix.SYS_RECVMSG, fd, 0) }

func (v *vector) call(number uintptr, fd int, flags uintptr) (int, error) {
	v.message.Iov = &v.iovecs[0]
	v.message.SetIovlen(v.n)
	n, _, errno := unix.RawSyscall(number, uintptr(fd), uintptr(unsafe.Pointer(&v.message)), flags)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

// tune replaces BBR where that is the system's congestion control. BBR paces its
// packets and slows down now and then to probe, which suits long flows, not bursts.
// Any other choice is the administrator's, and stays. Reno is always allowed.
func tune(fd int) error {
	if name, _ := unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION); strings.HasPrefix(name, "bbr") {
		if unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "cubic") != nil {
			_ = unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
		}
	}
	return nil
}
