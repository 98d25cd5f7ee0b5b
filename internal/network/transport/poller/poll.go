//go:build !linux || portable

package poller

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/sys/limits"
)

// Poller is the portable twin of the epoll set, built on poll(2), whose timeouts
// are whole milliseconds. The build tag "portable" selects it on Linux.
type Poller struct {
	// fds[0] is the pipe that Wake writes to. The ids run parallel to fds.
	fds    []unix.PollFd
	ids    []int
	ready  []int
	pipe   [2]*os.File
	woken  atomic.Bool
	buffer [1]byte
}

var wakeByte = []byte{1}

// New returns a Poller that watches nothing.
func New() (*Poller, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, fmt.Errorf("creating a pipe: %w", limits.Explain(err))
	}
	p := &Poller{pipe: [2]*os.File{r, w}, ready: make([]int, 0, batch)}
	return p, p.Add(int(r.Fd()), -1)
}

// Add watches fd for input, under an id that is not negative.
func (p *Poller) Add(fd, id int) error { return p.add(fd, id, unix.POLLIN) }

// AddOutput is Add for room to write.
func (p *Poller) AddOutput(fd, id int) error { return p.add(fd, id, unix.POLLOUT) }

func (p *Poller) add(fd, id int, events int16) error {
	p.fds = append(p.fds, unix.PollFd{Fd: int32(fd), Events: events})
	p.ids = append(p.ids, id)
	return nil
}

// Remove stops watching fd, if it is watched.
func (p *Poller) Remove(fd int) {
	if i := slices.IndexFunc(p.fds, func(f unix.PollFd) bool { return int(f.Fd) == fd }); i >= 0 {
		p.fds, p.ids = slices.Delete(p.fds, i, i+1), slices.Delete(p.ids, i, i+1)
	}
}

// Poll returns the ids of descriptors that are ready now. The result is good until
// the next call.
func (p *Poller) Poll() []int {
	p.ready = p.ready[:0]
	if n, _ := unix.Poll(p.fds[1:], 0); n <= 0 {
		return nil
	}
	for i, f := range p.fds[1:] {
		if f.Revents != 0 {
			p.ready = append(p.ready, p.ids[i+1])
		}
	}
	return p.ready
}

// Sleep blocks until a descriptor is ready, Wake is called or timeout passes.
func (p *Poller) Sleep(timeout time.Duration) {
	ms := (min(max(timeout, 0), time.Hour) + time.Millisecond - 1) / time.Millisecond
	if n, _ := unix.Poll(p.fds, int(ms)); n > 0 && p.fds[0].Revents != 0 {
		_, _ = p.pipe[0].Read(p.buffer[:])
		p.woken.Store(false)
	}
}

// Wake ends the current Sleep, or else the next. It is harmless after Close.
func (p *Poller) Wake() {
	if !p.woken.Swap(true) {
		_, _ = p.pipe[1].Write(wakeByte)
	}
}

// Close frees the Poller, but not the descriptors that it watched.
func (p *Poller) Close() error { return errors.Join(p.pipe[1].Close(), p.pipe[0].Close()) }
