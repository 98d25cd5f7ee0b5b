package tcp

import (
	"fmt"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

const (
	// queueDepth is the most writes that wait for room in one socket.
	queueDepth = 128
	// gatherFrames is the most frames in one system call.
	gatherFrames = 32
	// A write of up to smallBytes waits for the next on its link, or else for the
	// next Poll, so that a header and its rows take one system call and one packet.
	smallBytes = 512
)

// sender is the outgoing half of a stream.
type sender struct {
	queue link.Queue[frame]
	// written counts the bytes of the first frame that the socket has taken.
	written int
	// blocked says that the socket is full and the poller watches for room.
	blocked bool
	// peerClosed says that the peer has closed its end. What it sent before is still to be
	// read, so the link fails only at the end of the input.
	peerClosed bool
	// deferred says that the stream is in the device's list of those to send.
	deferred bool
}

type frame struct {
	header  header
	payload []byte
	tag     transport.Tag
}

func (d *device) Post(l *link.Link, w transport.Write) error {
	s := &d.streams[l.Index]
	if s.queue.Len() == queueDepth {
		return transport.ErrFull
	}
	f := frame{tag: w.Tag, payload: mem.Slice[byte](d.layout.Regions[w.Src.Region].Addr.Add(w.Src.Offset), int(w.Bytes))}
	f.header.encode(w)
	s.queue.Push(f)
	switch {
	case s.blocked || s.peerClosed:
	case w.Bytes > smallBytes || s.queue.Len() > 1:
		d.send(s)
	case !s.deferred:
		s.deferred = true
		d.deferred = append(d.deferred, s)
	}
	return nil
}

// sendDeferred sends the small writes that no other has followed.
func (d *device) sendDeferred() {
	for _, s := range d.deferred {
		if s.deferred = false; s.queue.Len() > 0 && !s.blocked && !s.peerClosed && s.link.Err == nil {
			d.send(s)
		}
	}
	d.deferred = d.deferred[:0]
}

// send hands the socket as much of the queue as one system call will take.
func (d *device) send(s *stream) {
	d.vector.reset()
	for i, skip := 0, s.written; i < min(s.queue.Len(), gatherFrames); i, skip = i+1, 0 {
		f := s.queue.At(i)
		d.vector.add(f.header[min(skip, headerBytes):])
		d.vector.add(f.payload[max(skip-headerBytes, 0):])
	}
	n, err := d.vector.write(s.fds[outgoing])
	if s.peerClosed = hungUp(err); err != nil && !s.peerClosed && !again(err) {
		d.fail(s, fmt.Errorf("sending: %w", err))
		return
	}
	s.written += n
	for s.queue.Len() > 0 && s.written >= headerBytes+len(s.queue.At(0).payload) {
		f := s.queue.Pop()
		s.written -= headerBytes + len(f.payload)
		d.layout.Sent(s.link, f.tag, int64(len(f.payload)))
	}
	if blocked := s.queue.Len() > 0 && !s.peerClosed; blocked != s.blocked {
		s.blocked = blocked
		if !blocked {
			d.Remove(s.fds[outgoing])
		} else if err := d.AddOutput(s.fds[outgoing], s.link.Index*directions+outgoing); err != nil {
			d.fail(s, fmt.Errorf("watching the socket: %w", err))
		}
	}
}
