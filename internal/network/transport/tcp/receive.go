package tcp

import (
	"fmt"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
)

const (
	// lookaheadBytes is the most of any write that is copied a second time.
	lookaheadBytes = 16 << 10
	// readsPerTurn keeps a busy stream from starving the others.
	readsPerTurn = 4
)

// receiver is the incoming half of a stream: a parser that can stop at any byte.
type receiver struct {
	header header
	have   int // The bytes of header that have come.
	// Once the header is whole, rest is the memory that is still to be filled.
	rest []byte
	tag  transport.Tag
}

// receive reads the rest of the current write into its destination, and whatever
// follows it into the lookahead.
func (d *device) receive(s *stream) {
	for range readsPerTurn {
		direct := len(s.rest)
		d.vector.reset()
		d.vector.add(s.rest)
		d.vector.add(d.lookahead[:])
		n, err := d.vector.read(s.fds[incoming])
		if again(err) {
			return
		}
		if err != nil && !hungUp(err) {
			d.fail(s, fmt.Errorf("receiving: %w", err))
			return
		}
		if n == 0 {
			d.fail(s, transport.ErrPeerClosed)
			return
		}
		s.filled(d.layout, s.link, min(n, direct))
		if err := s.parse(d.layout, s.link, d.lookahead[:max(n-direct, 0)]); err != nil {
			d.fail(s, err)
			return
		}
		if n < direct+lookaheadBytes {
			return
		}
	}
}

// filled notes that the first n bytes of rest are in place.
func (r *receiver) filled(y *link.Layout, from *link.Link, n int) {
	r.rest = r.rest[n:]
	if r.have == headerBytes && len(r.rest) == 0 {
		r.have = 0
		y.Arrived(from, r.tag)
	}
}

// parse consumes all of data, the next bytes of the stream.
func (r *receiver) parse(y *link.Layout, from *link.Link, data []byte) (err error) {
	for len(data) > 0 {
		if r.have < headerBytes {
			n := copy(r.header[r.have:], data)
			r.have, data = r.have+n, data[n:]
			if r.have < headerBytes {
				break
			}
			if r.tag, r.rest, err = r.header.decode(y.Regions); err != nil {
				return err
			}
		}
		n := copy(r.rest, data)
		data = data[n:]
		r.filled(y, from, n)
	}
	return nil
}
