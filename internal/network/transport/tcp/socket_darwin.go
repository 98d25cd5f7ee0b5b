package tcp

import "golang.org/x/sys/unix"

// vector is a list of buffers for one system call. It holds no more than package
// unix converts without allocating; the caller offers the others again.
type vector struct {
	buffers [8][]byte
	n       int
}

func (v *vector) reset() { v.n = 0 }

func (v *vector) add(b []byte) {
	if len(b) > 0 && v.n < len(v.buffers) {
		v.buffers[v.n] = b
		v.n++
	}
}

func (v *vector) write(fd int) (int, error) {
	n, err := unix.Writev(fd, v.buffers[:v.n])
	return max(n, 0), err
}

func (v *vector) read(fd int) (int, error) {
	n, err := unix.Readv(fd, v.buffers[:v.n])
	return max(n, 0), err
}

// tune keeps a write to a closed peer from raising SIGPIPE.
func tune(fd int) error {
	return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_NOSIGPIPE, 1)
}
