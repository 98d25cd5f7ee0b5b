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

	"github.com/shunter-ep/shunter/internal/protocol/membership"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/limits"
)

// A doorConn is a membership.Conn on a socket. Sending only queues, so a frozen peer
// blocks nobody.
type doorConn struct {
	door *door
	// life ends when the node closes the connection, or the door closes.
	life context.Context
	end  context.CancelFunc
	wake chan struct{}

	// The door's mu guards these. The queue counts as unwritten only while it is served.
	queue  net.Buffers
	served bool
}

func (d *door) newConn() *doorConn {
	c := &doorConn{door: d, wake: make(chan struct{}, 1)}
	c.life, c.end = context.WithCancel(d.life)
	return c
}

// dial is the node's, and so runs under the door's mu.
func (d *door) dial(to membership.Contact) membership.Conn {
	c := d.newConn()
	if d.life.Err() != nil {
		return c
	}
	d.running.Go(func() {
		conn, err := d.knock(c.life, d.secret, to.Rank, to.Address)
		if err != nil {
			c.ended(err)
			return
		}
		defer conn.Close()
		defer context.AfterFunc(d.life, func() { conn.Close() })()
		d.use(func(now time.Duration) { d.node.Receive(now, c, &membership.Message{Kind: membership.KindHeartbeat}) })
		c.serve(c.life, conn)
	})
	return c
}

// Send queues a message.
func (c *doorConn) Send(m *membership.Message) {
	d := c.door
	if c.life.Err() != nil {
		return
	}
	if d.last != m {
		d.last, d.encoded = m, jsonFrame(frameMembership, m).appendTo(nil)
	}
	if c.queue = append(c.queue, d.encoded); c.served {
		d.unwritten++
	}
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// Close ends the connection once the queue has been written, or gives up dialling.
func (c *doorConn) Close() { c.end() }

// serve gives the node what arrives, until the connection ends.
func (c *doorConn) serve(ctx context.Context, conn net.Conn) {
	d := c.door
	d.use(func(time.Duration) { c.served, d.unwritten = true, d.unwritten+len(c.queue) })
	var writing sync.WaitGroup
	defer writing.Wait()
	defer conn.Close()
	defer c.end()
	read := make(chan struct{})
	defer close(read)
	writing.Go(func() { c.write(conn, read) })
	for in := bufio.NewReader(conn); ; {
		f, err := readFrame(in, 1)
		var m membership.Message
		if err == nil && (f.kind != frameMembership || json.Unmarshal(f.body, &m) != nil) {
			err = f.unexpected()
		}
		if err != nil {
			c.ended(err)
			return
		}
		greeted(ctx) // From its first message on, the node times the connection.
		d.use(func(now time.Duration) {
			if c.life.Err() == nil {
				d.node.Receive(now, c, &m)
			}
		})
	}
}

// write sends the queue until the connection is closed. It reports no error, since the
// reading half sees the same fault, and then closes the channel read.
func (c *doorConn) write(conn net.Conn, read <-chan struct{}) {
	d := c.door
	for last := false; !last; {
		select {
		case <-c.wake:
		case <-c.life.Done():
		}
		d.mu.Lock()
		batch, count := c.queue, len(c.queue)
		c.queue, last = nil, c.life.Err() != nil
		d.mu.Unlock()
		_, _ = batch.WriteTo(conn)
		d.use(func(time.Duration) { d.unwritten -= count })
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
func (c *doorConn) ended(err error) {
	how := membership.Broken
	switch err = limits.Explain(err); {
	case limits.Remote(err):
		how = membership.PeerExhausted
	case limits.Exhausted(err):
		how = membership.Exhausted
	case turnedAway(err) || errors.Is(err, io.ErrClosedPipe):
		how = membership.Rejected
	}
	c.door.use(func(now time.Duration) {
		if c.life.Err() == nil {
			c.door.node.End(now, c, how, err)
		}
	})
}
