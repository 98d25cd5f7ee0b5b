//go:build linux && !portable

package poller

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/sys/limits"
)

// timerID marks the timer among the caller's descriptors.
const timerID = -1

// Poller is an epoll set that Go's own network poller watches, so a sleeper
// holds no thread. Go rounds an idle process's timers up to a millisecond, so
// the timeout is a timerfd in the set. The system calls never block and are made
// raw, which keeps the runtime's monitor thread asleep.
type Poller struct {
	epoll, timer int
	file         *os.File
	conn         syscall.RawConn
	events       [batch]unix.EpollEvent
	ready        [batch]int

	// check is p.readyOrArm, bound once so that Sleep does not allocate.
	check           func(uintptr) bool
	timeout         unix.ItimerSpec
	armed           bool
	sleeping, woken atomic.Bool
}

// New returns a Poller that watches nothing.
func New() (*Poller, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("creating an epoll set: %w", limits.Explain(err))
	}
	p := &Poller{epoll: epoll, timer: -1}
	p.check = p.readyOrArm
	if err := p.init(); err != nil {
		_ = p.Close()
		return nil, fmt.Errorf("preparing an epoll set: %w", limits.Explain(err))
	}
	return p, nil
}

func (p *Poller) init() error {
	err := unix.SetNonblock(p.epoll, true)
	p.file = os.NewFile(uintptr(p.epoll), "epoll")
	if err != nil {
		return err
	}
	if p.conn, err = p.file.SyscallConn(); err != nil {
		return err
	}
	// This fails if the runtime could not watch the set.
	if err := p.file.SetReadDeadline(time.Time{}); err != nil {
		return err
	}
	if p.timer, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK); err != nil {
		return err
	}
	return p.control(unix.EPOLL_CTL_ADD, p.timer, timerID, unix.EPOLLIN|unix.EPOLLET)
}

func (p *Poller) control(op, fd, id int, events uint32) error {
	return unix.EpollCtl(p.epoll, op, fd, &unix.EpollEvent{Events: events, Fd: int32(id)})
}

// Add watches fd for input, under an id that is not negative.
func (p *Poller) Add(fd, id int) error {
	return p.control(unix.EPOLL_CTL_ADD, fd, id, unix.EPOLLIN)
}

// AddOutput is Add for room to write.
func (p *Poller) AddOutput(fd, id int) error {
	return p.control(unix.EPOLL_CTL_ADD, fd, id, unix.EPOLLOUT)
}

// Remove stops watching fd, if it is watched.
func (p *Poller) Remove(fd int) { _ = p.control(unix.EPOLL_CTL_DEL, fd, 0, 0) }

// Poll returns the ids of descriptors that are ready now. The result is good until
// the next call.
func (p *Poller) Poll() []int {
	ready := p.ready[:0]
	for _, e := range p.events[:p.collect()] {
		if e.Fd != timerID {
			ready = append(ready, int(e.Fd))
		}
	}
	return ready
}

func (p *Poller) collect() int {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.epoll), uintptr(unsafe.Pointer(&p.events)), batch, 0, 0, 0)
	if errno != 0 {
		return 0
	}
	return int(n)
}

// Sleep blocks until a descriptor is ready, Wake is called or timeout passes.
func (p *Poller) Sleep(timeout time.Duration) {
	p.sleeping.Store(true)
	if !p.woken.Load() {
		// A timerfd takes zero to mean never.
		p.timeout.Value, p.armed = unix.NsecToTimespec(max(1, int64(timeout))), false
		if err := p.conn.Read(p.check); err != nil {
			_ = p.file.SetReadDeadline(time.Time{})
		}
	}
	p.sleeping.Store(false)
	p.woken.Store(false)
}

// readyOrArm reports whether Sleep is over. The first time that it is not, it
// starts the timer, whose expiry for an earlier Sleep does not count.
func (p *Poller) readyOrArm(uintptr) bool {
	n := p.collect()
	if p.armed {
		return n > 0
	}
	if n > 1 || n == 1 && p.events[0].Fd != timerID {
		return true
	}
	p.armed = true
	_, _, errno := unix.RawSyscall6(unix.SYS_TIMERFD_SETTIME, uintptr(p.timer), 0, uintptr(unsafe.Pointer(&p.timeout)), 0, 0, 0)
	return errno != 0
}

// Wake ends the current Sleep, or else the next. It is harmless after Close.
func (p *Poller) Wake() {
	// A deadline in the past readies the sleeper without a system call.
	if !p.woken.Swap(true) && p.sleeping.Load() {
		_ = p.file.SetReadDeadline(time.Unix(1, 0))
	}
}

// Close frees the Poller, but not the descriptors that it watched.
func (p *Poller) Close() error {
	err := p.file.Close()
	if p.timer >= 0 {
		err = errors.Join(err, unix.Close(p.timer))
	}
	return err
}
