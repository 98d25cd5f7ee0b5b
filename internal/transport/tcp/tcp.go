// Package tcp is the transport over plain sockets, with one connection for each
// link. After set-up it has no goroutine: the caller's Write and Poll make
// non-blocking system calls, straight from the source and into the destination.
package tcp

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/transport"
	"github.com/shunter-ep/shunter/internal/transport/link"
	"github.com/shunter-ep/shunter/internal/transport/poller"
)

// linger is the longest that Close waits for peers to take what was sent.
const linger = 500 * time.Millisecond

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
		d.streams[i] = stream{link: l, fd: -1}
	}
	var err error
	if d.Poller, err = poller.New(); err != nil {
		return nil, err
	}
	if d.door, err = listen(y); err != nil {
		return nil, errors.Join(err, d.Poller.Close())
	}
	return d, nil
}

// device is an open transport. Sleep and Wake are the poller's.
type device struct {
	*poller.Poller
	layout  *link.Layout
	door    *door
	streams []stream // Indexed like layout.Links.
	vector  vector
	// lookahead takes headers and small writes, so that they cost one read
	// together. It is empty between reads, so all streams share it.
	lookahead [lookaheadBytes]byte
}

// stream is the connection of one link.
type stream struct {
	link *link.Link
	fd   int // It is -1 before Start and after a failure.
	sender
	receiver
}

// Start closes the listener and takes the sockets out of package net's hands.
func (d *device) Start() error {
	d.door.shut()
	for i := range d.streams {
		s := &d.streams[i]
		var err error
		if s.fd, err = d.door.take(s.link); err == nil {
			err = d.Add(s.fd, i)
		}
		if err != nil {
			return fmt.Errorf("%v: %w", s.link, err)
		}
	}
	return nil
}

func (d *device) Progress() {
	for _, ready := range d.Poll() {
		s := &d.streams[ready.ID]
		if ready.Readable {
			d.receive(s)
		}
		if ready.Writable && s.blocked && s.fd >= 0 {
			d.send(s)
		}
	}
}

func (d *device) fail(s *stream, cause error) {
	d.layout.Fail(s.link, cause)
	d.closeSocket(s)
}

func (d *device) closeSocket(s *stream) {
	if s.fd >= 0 {
		d.Remove(s.fd)
		_ = unix.Close(s.fd)
		s.fd = -1
	}
}

// Close must not reset a connection that still holds bytes for the peer. Input
// that is unread at close(2), or comes after it, causes a reset, so a socket
// stays open and discards its input until the peer has acknowledged everything.
// After the linger the kernel goes on delivering alone, unless the peer writes.
func (d *device) Close() error {
	d.door.close()
	deadline := time.Now().Add(linger)
	for pause := 50 * time.Microsecond; ; pause = min(2*pause, 10*time.Millisecond) {
		waiting, expired := false, time.Now().After(deadline)
		for i := range d.streams {
			if s := &d.streams[i]; s.fd >= 0 {
				if open := d.discardInput(s, deadline); open && !expired && unacknowledged(s.fd) > 0 {
					waiting = true
				} else {
					d.closeSocket(s)
				}
			}
		}
		if !waiting {
			return d.Poller.Close()
		}
		time.Sleep(pause)
	}
}

// discardInput empties a socket and reports whether the peer is still there.
func (d *device) discardInput(s *stream, deadline time.Time) bool {
	for {
		n, err := unix.Read(s.fd, d.lookahead[:])
		if n <= 0 {
			return again(err)
		}
		if time.Since(deadline) > linger {
			return false
		}
	}
}

// again reports whether a system call merely could not go on yet.
func again(err error) bool {
	return errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR)
}
