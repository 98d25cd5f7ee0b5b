package link

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/network/transport"
)

// endpoint guards a Device: only valid writes reach it, and no call but Wake
// reaches it after Close.
type endpoint struct {
	layout      *Layout
	device      Device
	byRank      []*Peer
	regions     []transport.Region // The caller's only.
	probeMemory []byte
	closed      bool
	// leftOut has the links that have failed their test in an earlier try.
	leftOut map[railID]bool
}

func (e *endpoint) Write(w transport.Write) error {
	if err := e.Check(w); err != nil {
		return err
	}
	return e.device.Post(e.byRank[w.Peer].Links[w.Rail], w)
}

// Check returns the error, other than ErrFull, that Write would return. It lets
// a wrapper that holds writes back refuse them at once.
func (e *endpoint) Check(w transport.Write) error {
	if err := e.checkLink(w.Peer, w.Rail); err != nil {
		return err
	}
	p := e.byRank[w.Peer]
	switch regions := uint(len(e.regions)); {
	case w.Tag > transport.MaxTag:
		return fmt.Errorf("%w: the tag %d is over the limit of %d", transport.ErrRefused, w.Tag, transport.MaxTag)
	case w.Bytes > transport.MaxWriteBytes:
		return fmt.Errorf("%w: %d bytes are over the limit of %d", transport.ErrRefused, w.Bytes, transport.MaxWriteBytes)
	case uint(w.Src.Region) >= regions || uint(w.Dst.Region) >= regions:
		return fmt.Errorf("%w: it goes from region %d to region %d, and there are %d", transport.ErrRefused, w.Src.Region, w.Dst.Region, regions)
	case !Within(w.Src.Offset, w.Bytes, e.regions[w.Src.Region].Bytes):
		return outside(w.Src, w.Bytes, e.layout.Job.Rank, e.regions[w.Src.Region].Bytes)
	case !Within(w.Dst.Offset, w.Bytes, p.regionBytes[w.Dst.Region]):
		return outside(w.Dst, w.Bytes, w.Peer, p.regionBytes[w.Dst.Region])
	}
	return p.Links[w.Rail].Err
}

func (e *endpoint) checkLink(peer, rail int) error {
	if e.closed {
		return transport.ErrClosed
	}
	if rails := len(e.Rails(peer)); rail < 0 || rail >= rails {
		return fmt.Errorf("%w: there is no rail %d among the %d to rank %d", transport.ErrRefused, rail, rails, peer)
	}
	return nil
}

func outside(at transport.Place, bytes int64, rank int, regionBytes int64) error {
	return fmt.Errorf("%w: %d bytes at offset %d lie outside region %d of rank %d, which has %d bytes",
		transport.ErrRefused, bytes, at.Offset, at.Region, rank, regionBytes)
}

func (e *endpoint) Poll(events []transport.Event) int {
	if e.closed {
		return 0
	}
	// A caller that is behind takes the backlog first, which bounds the queue.
	queue := &e.layout.Events
	if queue.Len() < len(events) {
		e.device.Progress()
	}
	n := min(queue.Len(), len(events))
	for i := range n {
		events[i] = queue.Pop()
	}
	return n
}

func (e *endpoint) Sleep(timeout time.Duration) {
	if !e.closed && timeout > 0 && e.layout.Events.Len() == 0 {
		e.device.Sleep(timeout)
	}
}

func (e *endpoint) Wake() { e.device.Wake() }

func (e *endpoint) Rails(peer int) []transport.Rail {
	if peer < 0 || peer >= len(e.byRank) || e.byRank[peer] == nil {
		return nil
	}
	return e.byRank[peer].rails
}

func (e *endpoint) Shut(peer, rail int, cause error) error {
	if err := e.checkLink(peer, rail); err != nil {
		return err
	}
	l := e.byRank[peer].Links[rail]
	e.layout.Fail(l, cause)
	if err := e.device.Shut(l); err != nil {
		return fmt.Errorf("shutting %v: %w", l, err)
	}
	return nil
}

func (e *endpoint) Close() error {
	if e.closed {
		return nil
	}
	e.closed = true
	var err error
	if e.device != nil {
		err = e.device.Close()
	}
	if e.probeMemory != nil {
		err = errors.Join(err, unix.Munmap(e.probeMemory))
	}
	return err
}
