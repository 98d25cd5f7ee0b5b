package verbs

import (
	"errors"

	"github.com/shunter-ep/shunter/internal/network/transport/link"
)

// rail is the queue pairs of one link. A bond keeps each pair on one of its ports, and a
// RoCE switch keeps it on one path, so it takes several to use them all. They fail together.
type rail struct {
	port  *port
	link  *link.Link
	pairs []*pair
	// next is the pair that wins a tie, and unfinished counts the writes of all pairs.
	next, unfinished int

	remoteAddrs []uint64 // By region.
	remoteKeys  []uint32
}

// choose returns the pair for a write, which is the one with the fewest unfinished bytes.
// A write of no bytes takes the one with the most. It may be the proxy's ping, which must
// not get through while any pair of the rail is stuck.
func (r *rail) choose(bytes int64) *pair {
	best := r.next
	for i := 1; i < len(r.pairs); i++ {
		index := (r.next + i) % len(r.pairs)
		if load, least := r.pairs[index].bytes, r.pairs[best].bytes; bytes > 0 && load < least || bytes == 0 && load > least {
			best = index
		}
	}
	r.next = (best + 1) % len(r.pairs)
	return r.pairs[best]
}

// shut puts the pairs into the error state, in which they neither read nor fill a region.
func (r *rail) shut() (err error) {
	for _, q := range r.pairs {
		err = errors.Join(err, q.modify(0, ibvQPAttr{state: qpStateError}))
	}
	return err
}

// fail ends the link.
func (r *rail) fail(cause error) {
	if r.link.Err == nil {
		_ = r.shut() // A dead device touches no region anyway.
		r.port.device.layout.Fail(r.link, cause)
	}
}

// hasSpare reports whether the peer has a working rail on a port that is up.
func (r *rail) hasSpare() bool {
	for _, l := range r.link.Peer.Links {
		if l.Err == nil && !r.port.device.ports[l.Port].down {
			return true
		}
	}
	return false
}
