package cluster

import (
	"net"
	"sync"
	"sync/atomic"
)

type linkRole uint64

const (
	ringLink linkRole = iota // It carries gossip, and heartbeats to the end that dialled.
	treeLink                 // It carries gossip and the parts of collectives.
	// An extraLink is a ringLink past a suspected rank. The end that dialled may drop it at any
	// time, so only that end takes its loss for a death.
	extraLink
)

// A link is a connection to a neighbour. Sending only queues, so a frozen
// neighbour blocks nobody.
type link struct {
	peer int
	role linkRole
	conn *net.TCPConn
	done chan struct{} // It is closed once the link has left the mesh.
	// watcher is set if the peer expects this rank's heartbeats on the link.
	watcher bool
	// mayEnd is set if the link's end says nothing about the peer. The mesh's mu guards it.
	mayEnd bool
	// heartbeats counts those that have arrived.
	heartbeats atomic.Uint64
	// unwritten counts the frames that the kernel has yet to take.
	unwritten atomic.Int64

	mu       sync.Mutex
	queue    net.Buffers
	finished bool
	wake     chan struct{}
}

func newLink(conn net.Conn, peer int, role linkRole) *link {
	return &link{peer: peer, role: role, conn: conn.(*net.TCPConn), done: make(chan struct{}), wake: make(chan struct{}, 1)}
}

// send queues an encoded frame, which must not change afterwards.
func (l *link) send(encoded []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.finished {
		l.queue = append(l.queue, encoded)
		l.unwritten.Add(1)
		l.signal()
	}
}

// finish ends the sending half after what is already queued.
func (l *link) finish() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.finished = true
	l.signal()
}

func (l *link) signal() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// write drains the queue until the link is finished or broken. It reports no
// error, since the reading half sees the same fault.
func (l *link) write() {
	defer l.finish()
	// The two lists are used in turn, so that a heartbeat allocates nothing.
	var taken, batch net.Buffers
	for range l.wake {
		l.mu.Lock()
		last := l.finished
		taken, l.queue = l.queue, taken[:0]
		l.mu.Unlock()
		batch = taken
		_, err := batch.WriteTo(l.conn)
		clear(taken)
		l.unwritten.Add(-int64(len(taken)))
		if err != nil || last {
			_ = l.conn.CloseWrite()
			return
		}
	}
}
