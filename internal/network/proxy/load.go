package proxy

import (
	"sync/atomic"
	"time"
)

// Load is what one rail has carried to one peer since the proxy was started.
type Load struct {
	Peer, Rail int
	// Name gives the local and the remote port.
	Name string
	// Bytes counts those of the pieces that the transport has accepted.
	Bytes int64
	// Busy is how long the rail has had unfinished writes. A busy interval counts once it is
	// over.
	Busy time.Duration
	// Down says that the rail has failed, or that the peer has closed it. Failed
	// says that this rank has seen it fail.
	Down, Failed bool
}

// meter is the part of a rail that other goroutines read.
type meter struct {
	carried, busy atomic.Int64
	down, failed  atomic.Bool
}

// Loads appends the load of every rail, by peer and then by rail.
func (m *Machine) Loads(loads []Load) []Load {
	for i := range m.links {
		l := &m.links[i]
		for j := range l.rails {
			r := &l.rails[j]
			loads = append(loads, Load{l.rank, j, r.name, r.carried.Load(), time.Duration(r.busy.Load()), r.down.Load(), r.failed.Load()})
		}
	}
	return loads
}

// Bytes returns the bytes of all the pieces that the transport has accepted.
func (m *Machine) Bytes() (bytes int64) {
	for i := range m.links {
		rails := m.links[i].rails
		for j := range rails {
			bytes += rails[j].carried.Load()
		}
	}
	return bytes
}
