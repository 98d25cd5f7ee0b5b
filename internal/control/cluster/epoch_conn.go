package cluster

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"github.com/shunter-ep/shunter/internal/control/frame"
	"github.com/shunter-ep/shunter/internal/control/socket"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/limits"
)

// A membershipConn is a membership.Conn on a socket. Sending only queues the message, so a
// frozen peer blocks nobody.
type membershipConn struct {
	listener *listener
	// life ends when the node closes the connection, or the listener closes.
	life context.Context
	end  context.CancelFunc
	wake chan struct{}

	// The listener's mu guards these. The queue counts toward the listener's unwritten
	// messages only once served is set.
	queue  net.Buffers
	served bool
}

func (l *listener) newConn() *membershipConn {
	c := &membershipConn{listener: l, wake: make(chan struct{}, 1)}
	c.life, c.end = context.WithCancel(l.life)
	return c
}

// dial begins a connection for the node, which calls it with the listener's mu held.
func (l *listener) dial(to membership.Contact) membership.Conn {
	c := l.newConn()
	if l.life.Err() != nil {
		return c
	}
	l.running.Go(func() {
		conn, err := l.dialListener(c.life, l.secret, to.Rank, to.Address)
		if err != nil {
			c.ended(err)
			return
		}
		defer conn.Close()
		defer context.AfterFunc(l.life, func() { conn.Close() })()
		l.use(func(now time.Duration) { l.node.Receive(now, c, &membership.Message{Kind: membership.KindHeartbeat}) })
		c.serve(c.life, conn)
	})
	return c
}

// Send queues a message.
func (c *membershipConn) Send(m *membership.Message) {
	l := c.listener
	if c.life.Err() != nil {
		return
	}
	if l.last != m {
		l.last, l.encoded = m, jsonFrame(frame.Membership, m).AppendTo(nil)
	}
	if c.queue = append(c.queue, l.encoded); c.served {
		l.unwritten++
	}
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// Close ends the connection once the queue has been written, or gives up dialling.
func (c *membershipConn) Close() { c.end() }

// serve gives the node what arrives, until the connection ends.
func (c *membershipConn) serve(ctx context.Context, conn net.Conn) {
	l := c.listener
	l.use(func(time.Duration) { c.served, l.unwritten = true, l.unwritten+len(c.queue) })
	var writing sync.WaitGroup
	defer writing.Wait()
	defer conn.Close()
	defer c.end()
	read := make(chan struct{})
	defer close(read)
	writing.Go(func() { c.write(conn, read) })
	for in := bufio.NewReader(conn); ; {
		f, err := frame.Read(in, 1)
		var m membership.Message
		if err == nil && (f.Kind != frame.Membership || json.Unmarshal(f.Body, &m) != nil) {
			err = f.Unexpected()
		}
		if err != nil {
			c.ended(err)
			return
		}
		socket.LiftDeadline(ctx) // From its first message on, the node times the connection.
		l.use(func(now time.Duration) {
			if c.life.Err() == nil {
				l.node.Receive(now, c, &m)
			}
		})
	}
}

// write sends the queue until the connection is closed. It reports no error, since the
// reading half sees the same fault, and then closes the channel read.
func (c *membershipConn) write(conn net.Conn, read <-chan struct{}) {
	l := c.listener
	for last := false; !last; {
		select {
		case <-c.wake:
		case <-c.life.Done():
		}
		l.mu.Lock()
		batch, count := c.queue, len(c.queue)
		c.queue, last = nil, c.life.Err() != nil
		l.mu.Unlock()
		_, _ = batch.WriteTo(conn)
		l.use(func(time.Duration) { l.unwritten -= count })
	}
	// Closing a socket with unread heartbeats would reset it, and could lose the last message.
	if half, ok := conn.(interface{ CloseWrite() error }); ok && half.CloseWrite() == nil {
		linger := clock.NewTimer(lingerTimeout)
		defer linger.Stop()
		select {
		case <-read:
		case <-linger.C:
		}
	}
	conn.Close()
}

// ended tells the node why the connection has ended or could not be made.
func (c *membershipConn) ended(err error) {
	how := membership.Broken
	switch err = limits.Explain(err); {
	case limits.Remote(err):
		how = membership.PeerExhausted
	case limits.Exhausted(err):
		how = membership.Exhausted
	case socket.Rejected(err) || errors.Is(err, io.ErrClosedPipe):
		how = membership.Rejected
	}
	c.listener.use(func(now time.Duration) {
		if c.life.Err() == nil {
			c.listener.node.End(now, c, how, err)
		}
	})
}
