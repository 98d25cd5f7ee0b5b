package tcp

import (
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

// suppressSigpipe has nothing to do where each write can ask for that.
func suppressSigpipe(int) error { return nil }
