package tcp

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

// parallelDials bounds the connections that one rank opens at a time.
const parallelDials = 16

// peerInfo says where a rank listens. The session is part of the handshake, so a
// connection meant for another group with the same secret does not get in.
type peerInfo struct {
	Addr    netip.AddrPort
	Session string
}

func (c peerInfo) purpose() string { return "data " + c.Session }

// hello follows the handshake. It holds the dialler's index among the listener's
// peers, and the rail. The listener answers with one byte once it has kept the
// connection, so when all ranks have dialled, all links exist.
type hello [8]byte

func (h *hello) encode(l *link.Link) {
	binary.LittleEndian.PutUint32(h[0:], uint32(l.Peer.RemoteIndex))
	binary.LittleEndian.PutUint32(h[4:], uint32(l.Rail))
}

func (h *hello) decode(y *link.Layout) (*link.Link, error) {
	index, rail := binary.LittleEndian.Uint32(h[0:]), binary.LittleEndian.Uint32(h[4:])
	if index >= uint32(len(y.Peers)) || rail >= uint32(len(y.Peers[index].Links)) {
		return nil, fmt.Errorf("no connection is due from peer number %d on rail %d", index, rail)
	}
	return y.Peers[index].Links[rail], nil
}

// connector makes the connections, and holds them until the data path takes them. A rank
// dials the connections that it sends on.
type connector struct {
	layout   *link.Layout
	peerInfo peerInfo
	listener net.Listener
	cancel   context.CancelFunc
	workers  sync.WaitGroup

	mu    sync.Mutex
	conns [][directions]*net.TCPConn // Indexed like layout.Links.
}

func listen(y *link.Layout) (*connector, error) {
	addr := y.Job.Listen
	if !addr.IsValid() || addr.IsUnspecified() {
		return nil, fmt.Errorf("TCP needs the address of one interface, not %v; name one in NCCL_SOCKET_IFNAME", addr)
	}
	listener, err := nofork.Listen("tcp", netip.AddrPortFrom(addr, 0).String())
	if err != nil {
		return nil, fmt.Errorf("opening the data port: %w", err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	d := &connector{
		layout: y, listener: listener, cancel: cancel, conns: make([][directions]*net.TCPConn, len(y.Links)),
		peerInfo: peerInfo{Addr: listener.Addr().(*net.TCPAddr).AddrPort(), Session: rand.Text()},
	}
	d.workers.Go(func() { d.accept(ctx) })
	return d, nil
}

func (d *connector) accept(ctx context.Context) {
	log := d.layout.Job.Log
	for warned := false; ctx.Err() == nil; {
		conn, err := d.listener.Accept()
		if err != nil {
			if ctx.Err() == nil && !warned {
				log.Warn("cannot accept a data connection; trying again", "rank", d.layout.Job.Rank, "error", limits.Explain(err))
				warned = true
			}
			time.Sleep(time.Millisecond)
			continue
		}
		d.workers.Go(func() {
			if err := d.admit(ctx, conn.(*net.TCPConn)); err != nil {
				log.Debug("dropped a connection to the data port", "from", conn.RemoteAddr(), "error", err)
				_ = conn.Close()
			}
		})
	}
}

func (d *connector) admit(ctx context.Context, conn *net.TCPConn) error {
	ctx, cancel := clock.WithTimeout(ctx, link.ConnectTimeout(d.layout.Job))
	defer cancel()
	defer interrupt(ctx, conn)()
	if err := auth.Accept(conn, d.layout.Job.Secret, d.peerInfo.purpose()); err != nil {
		return err
	}
	var h hello
	if _, err := io.ReadFull(conn, h[:]); err != nil {
		return err
	}
	l, err := h.decode(d.layout)
	if err != nil {
		return err
	}
	if !d.keep(l, incoming, conn) {
		return fmt.Errorf("%v is connected already", l)
	}
	_, err = conn.Write([]byte{1})
	return err
}

// interrupt makes conn's reads and writes fail when ctx ends, until the returned
// function is called.
func interrupt(ctx context.Context, conn net.Conn) func() bool {
	return context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
}

func (d *connector) keep(l *link.Link, direction int, conn *net.TCPConn) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.conns[l.Index][direction] != nil {
		return false
	}
	d.conns[l.Index][direction] = conn
	return true
}

func (d *device) PeerInfo() ([]byte, error) { return json.Marshal(d.connector.peerInfo) }

func (d *device) Join(ctx context.Context, infos [][]byte) ([]byte, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		workers sync.WaitGroup
		once    sync.Once
		first   error
	)
	dials := make(chan struct{}, parallelDials)
	for _, l := range d.layout.Links {
		dials <- struct{}{}
		workers.Go(func() {
			defer func() { <-dials }()
			if err := d.connector.dial(ctx, l, infos[l.Peer.Index]); err != nil {
				once.Do(func() { first = fmt.Errorf("%v: %w", l, err) })
				cancel()
			}
		})
	}
	workers.Wait()
	return nil, first
}

func (d *connector) dial(ctx context.Context, l *link.Link, rawInfo []byte) error {
	var c peerInfo
	if err := json.Unmarshal(rawInfo, &c); err != nil {
		return fmt.Errorf("reading the peer's address: %w", err)
	}
	if !c.Addr.IsValid() {
		return errors.New("the peer gave no address")
	}
	conn, err := nofork.Dial(ctx, "tcp", c.Addr.String())
	if err != nil {
		return limits.Advise(err, "open all TCP ports between the nodes, or choose another interface with NCCL_SOCKET_IFNAME")
	}
	d.keep(l, outgoing, conn.(*net.TCPConn))
	defer interrupt(ctx, conn)()
	if err := auth.Dial(conn, d.layout.Job.Secret, c.purpose()); err != nil {
		return fmt.Errorf("handshake with %v: %w", c.Addr, err)
	}
	var h hello
	h.encode(l)
	if _, err = conn.Write(h[:]); err == nil {
		_, err = io.ReadFull(conn, h[:1])
	}
	if err != nil {
		return fmt.Errorf("%v did not take the connection: %w", c.Addr, err)
	}
	return nil
}

// shut closes the listener and ends every handshake. It may be called again.
func (d *connector) shut() {
	d.cancel()
	_ = d.listener.Close()
	d.workers.Wait()
}

// take returns a descriptor of one socket, which the caller owns, or -1. Package
// net has made it non-blocking and set TCP_NODELAY. Its buffers are left to the
// kernel, which stops tuning them once a size is set.
func (d *connector) take(l *link.Link, direction int) (int, error) {
	conn := d.conns[l.Index][direction]
	if conn == nil {
		return -1, errors.New("the peer did not connect")
	}
	defer conn.Close()
	raw, err := conn.SyscallConn()
	if err != nil {
		return -1, err
	}
	fd := -1
	if err := raw.Control(func(s uintptr) { nofork.Do(func() { fd, err = nofork.Dup(int(s)) }) }); err != nil {
		return -1, err
	}
	if err != nil {
		return -1, err
	}
	return fd, tune(fd)
}

// close frees the listener and all connections that were not taken.
func (d *connector) close() {
	d.shut()
	for _, pair := range d.conns {
		for _, conn := range pair {
			if conn != nil {
				_ = conn.Close()
			}
		}
	}
}
