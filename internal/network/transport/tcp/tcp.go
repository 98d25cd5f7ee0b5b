// Package tcp is the transport over plain sockets. After set-up it has no
// goroutine: the caller's Write and Poll make non-blocking system calls, straight
// from the source and into the destination.
//
// A link has one connection for each direction. Input to a closed socket resets it
// and discards its unsent bytes, so with a single connection a rank that closes or
// exits could lose writes that were reported Sent. A socket that only sends has no
// input, and the kernel delivers what it holds.
package tcp

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/poller"
)

var errGPU = errors.New("TCP cannot reach GPU memory")

type driver struct{ ports []link.Port }

// New returns the driver for a rank.
func New(job transport.Job) link.Driver {
	var d driver
	for range max(1, job.Rails) {
		d.ports = append(d.ports, link.Port{Name: job.Listen.String(), Speed: 1})
	}
	return d
}

func (d driver) Ports() []link.Port { return d.ports }

func (driver) TryGPU(transport.Region) error { return errGPU }

func (driver) Open(y *link.Layout) (link.Device, error) {
	for i, r := range y.Regions {
		if r.GPU {
			return nil, fmt.Errorf("region %d: %w", i, errGPU)
		}
	}
	d := &device{layout: y, streams: make([]stream, len(y.Links))}
	for i, l := range y.Links {
		d.streams[i] = stream{link: l, fds: [directions]int{-1, -1}}
	}
	var err error
	if d.Poller, err = poller.New(); err != nil {
		return nil, err
	}
	if d.connector, err = listen(y); err != nil {
		return nil, errors.Join(err, d.Poller.Close())
	}
	return d, nil
}

// device is an open transport. Wake is the poller's.
type device struct {
	*poller.Poller
	layout    *link.Layout
	connector *connector
	streams   []stream // Indexed like layout.Links.
	// deferred lists the streams that may hold a small write.
	deferred []*stream
	vector   vector
	// lookahead takes headers and small writes, so that they cost one read
	// together. It is empty between reads, so all streams share it.
	lookahead [lookaheadBytes]byte
}

// The directions of a link. A socket's id in the poller is its link's index times
// directions, plus its own direction.
const (
	incoming = iota
	outgoing
	directions
)

// stream is the two connections of one link.
type stream struct {
	link *link.Link
	fds  [directions]int // They are -1 before Start and after a failure.
	sender
	receiver
}

// Start closes the listener and takes the sockets out of package net's hands.
func (d *device) Start([][]byte) (err error) {
	d.connector.shut()
	for i := range d.streams {
		s := &d.streams[i]
		for direction := range s.fds {
			if s.fds[direction], err = d.connector.take(s.link, direction); err != nil {
				return fmt.Errorf("%v: %w", s.link, err)
			}
		}
		if err := d.Add(s.fds[incoming], i*directions+incoming); err != nil {
			return fmt.Errorf("%v: %w", s.link, err)
		}
	}
	return nil
}

func (d *device) Sleep(timeout time.Duration) {
	if len(d.deferred) == 0 {
		d.Poller.Sleep(timeout)
	}
}

func (d *device) Progress() {
	d.sendDeferred()
	for _, id := range d.Poll() {
		switch s := &d.streams[id/directions]; {
		case s.link.Err != nil:
		case id%directions == incoming:
			d.receive(s)
		default:
			d.send(s)
		}
	}
}

func (d *device) fail(s *stream, cause error) {
	d.layout.Fail(s.link, cause)
	d.closeSockets(s)
}

func (d *device) Shut(l *link.Link) error {
	d.closeSockets(&d.streams[l.Index])
	return nil
}

func (d *device) closeSockets(s *stream) {
	for direction, fd := range s.fds {
		if fd >= 0 {
			d.Remove(fd)
			_ = unix.Close(fd)
			s.fds[direction] = -1
		}
	}
}

func (d *device) Close() error {
	d.sendDeferred()
	d.connector.close()
	for i := range d.streams {
		d.closeSockets(&d.streams[i])
	}
	return d.Poller.Close()
}

// again reports whether a system call merely could not go on yet.
func again(err error) bool {
	return errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR)
}

// hungUp reports whether an error means that the peer has closed its socket.
func hungUp(err error) bool {
	return errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
}
