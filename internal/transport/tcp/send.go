package tcp

import (
	"fmt"

	"github.com/shunter-ep/shunter/internal/mem"
	"github.com/shunter-ep/shunter/internal/transport"
	"github.com/shunter-ep/shunter/internal/transport/link"
)

const (
	// queueDepth is the most writes that wait for room in one socket.
	queueDepth = 128
	// gatherFrames is the most frames in one system call.
	gatherFrames = 32
)

// sender is the outgoing half of a stream.
type sender struct {
	queue link.Queue[frame]
	// written counts the bytes of the first frame that the socket has taken.
	written int
	// blocked says that the socket is full and the poller watches for room.
	blocked bool
	// unheard says that the peer has closed its end. What it sent before is still
	// to be read, so the link fails only at the end of the input.
	unheard bool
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
	if !s.blocked && !s.unheard {
		d.send(s)
	}
	return nil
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
	if s.unheard = hungUp(err); err != nil && !s.unheard && !again(err) {
		d.fail(s, fmt.Errorf("sending: %w", err))
		return
	}
	s.written += n
	for s.queue.Len() > 0 && s.written >= headerBytes+len(s.queue.At(0).payload) {
		f := s.queue.Pop()
		s.written -= headerBytes + len(f.payload)
		d.layout.Sent(s.link, f.tag, int64(len(f.payload)))
	}
	if blocked := s.queue.Len() > 0 && !s.unheard; blocked != s.blocked {
		s.blocked = blocked
		if !blocked {
			d.Remove(s.fds[outgoing])
		} else if err := d.AddOutput(s.fds[outgoing], s.link.Index*directions+outgoing); err != nil {
			d.fail(s, fmt.Errorf("watching the socket: %w", err))
		}
	}
}
