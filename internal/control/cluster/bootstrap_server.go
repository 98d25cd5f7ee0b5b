package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/control/frame"
	"github.com/shunter-ep/shunter/internal/control/socket"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

const (
	// portGrace is how long rank 0 waits for its port to come free.
	portGrace = time.Second
	// refusalGrace is how long rank 0 stays, after a fault, to tell late ranks.
	refusalGrace = 2 * time.Second
)

// A rendezvousServer is rank 0's side of the rendezvous.
type rendezvousServer struct {
	cfg    Config
	secret auth.Secret
	// server has the TCP port. Without a secret, the ranks go on from there to private.
	server, private *socket.Server
	events          chan event
	wrongSecrets    atomic.Int64
	// lastRejection is the reason why a process of another user or job was last rejected.
	lastRejection atomic.Pointer[error]

	// The rest belongs to the goroutine that calls gather.
	clients  []*clientConn // By rank; nil for rank 0 and for ranks that have not come.
	hosts    hostNames
	complete bool // Every rank has come, and the listener is closed.
}

// A clientConn is a connection that has proved the secret, or its user and job.
type clientConn struct {
	conn  net.Conn
	hello frame.Frame
}

// An event is a client's message for a phase, or the end of its connection.
type event struct {
	from    *clientConn
	message frame.Frame
	err     error
}

func listenRendezvous(ctx context.Context, cfg Config, address string) (*rendezvousServer, error) {
	listener, err := nofork.Listen("tcp", address)
	for start := clock.Now(); errors.Is(err, syscall.EADDRINUSE) && clock.Since(start) < min(portGrace, cfg.Timeout) && socket.Sleep(ctx, socket.RetryPause); {
		listener, err = nofork.Listen("tcp", address)
	}
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("a second rank 0 or another program listens at %s; choose a free port with SHUNTER_ADDR: %w", cfg.Addr, err)
	}
	if err != nil {
		return nil, fmt.Errorf("rank 0 cannot listen at %s: %w", cfg.Addr, limits.Advise(err, "SHUNTER_ADDR must be an address of its host"))
	}
	s := &rendezvousServer{
		cfg: cfg, secret: auth.ParseSecret(cfg.Secret), events: make(chan event),
		clients: make([]*clientConn, cfg.Size), hosts: make(hostNames, cfg.Size),
	}
	s.hosts[0] = hostName()
	handshake := s.handshake
	if cfg.Secret == "" {
		if handshake, err = s.listenPrivately(); err != nil {
			listener.Close()
			return nil, fmt.Errorf("rank 0 cannot listen for the ranks of its host: %w", err)
		}
	}
	s.server = socket.Serve(listener, handshake)
	return s, nil
}

func (s *rendezvousServer) handshake(ctx context.Context, conn net.Conn) {
	if s.checkSecret(conn) {
		s.readEvents(ctx, conn)
	}
}

func (s *rendezvousServer) checkSecret(conn net.Conn) bool {
	err := auth.Accept(conn, s.secret, rendezvousPurpose)
	if errors.Is(err, auth.ErrSecret) {
		s.wrongSecrets.Add(1)
	}
	return err == nil
}

// readEvents turns one connection into events. A connection that ends or fails before its
// first message never counts as a rank.
func (s *rendezvousServer) readEvents(ctx context.Context, conn net.Conn) {
	hello, err := frame.Read(conn, maxSize)
	if err != nil || hello.Kind != frame.Hello || uint64(hello.Rank) >= hello.Number {
		return
	}
	for c := (&clientConn{conn, hello}); err == nil; {
		var message frame.Frame
		if message, err = frame.Read(conn, maxSize); err == nil && message.Kind != frame.Phase {
			err = message.Unexpected()
		}
		socket.LiftDeadline(ctx)
		select {
		case s.events <- event{c, message, err}:
		case <-ctx.Done():
			return
		}
	}
}

func (s *rendezvousServer) gather(ctx context.Context, mine []byte) ([][]byte, error) {
	all, err := s.collect(ctx, mine)
	if err != nil {
		s.broadcast(refusal(err), replyGrace)
		return nil, err
	}
	// The port is given up before any rank can return from Join, so one that goes
	// on to make another group cannot reach this one by mistake.
	s.server.Listener.Close()
	cmp.Or(s.private, s.server).Listener.Close()
	s.complete = true
	var reply []byte
	for rank, message := range all {
		reply = frame.Frame{Kind: frame.Phase, Rank: rank, Body: message}.AppendTo(reply)
	}
	s.broadcast(reply, min(s.cfg.Timeout, socket.HandshakeTimeout))
	return all, nil
}

// collect waits for every rank's message, until the earliest of their deadlines.
func (s *rendezvousServer) collect(ctx context.Context, mine []byte) ([][]byte, error) {
	start := clock.Now()
	deadline := start.Add(s.cfg.Timeout)
	got := map[int][]byte{0: mine}
	timer := clock.NewTimer(s.cfg.Timeout)
	defer timer.Stop()
	for len(got) < s.cfg.Size {
		var e event
		select {
		case e = <-s.events:
		case err := <-s.server.Shortage:
			return nil, s.rejectForShortage(ctx, err)
		case err := <-cmp.Or(s.private, s.server).Shortage:
			return nil, s.rejectForShortage(ctx, err)
		case <-ctx.Done():
			return nil, s.absenceError(got, start, context.Cause(ctx))
		case <-timer.C:
			return nil, s.absenceError(got, start, context.DeadlineExceeded)
		}
		rank := e.from.hello.Rank
		admitted := rank < s.cfg.Size && s.clients[rank] == e.from
		switch {
		case !admitted && (e.err != nil || s.complete):
			e.from.conn.Close()
			continue
		case e.err != nil && s.complete:
			return nil, fmt.Errorf("%s left during set-up; look at the output there: %w", s.hosts.one(rank), e.err)
		case e.err != nil:
			// Its place is free again, for the same rank started anew.
			s.clients[rank] = nil
			delete(got, rank)
			continue
		case !admitted:
			if err := s.admit(e.from); err != nil {
				s.reject(ctx, err, e.from)
				return nil, err
			}
		}
		got[rank] = e.message.Body
		if e.message.Number < uint64(max(clock.Until(deadline).Milliseconds(), 0)) {
			deadline = clock.Now().Add(time.Duration(e.message.Number) * time.Millisecond)
			timer.Reset(clock.Until(deadline))
		}
	}
	all := make([][]byte, s.cfg.Size)
	for rank, message := range got {
		all[rank] = message
	}
	return all, nil
}

func (s *rendezvousServer) admit(c *clientConn) error {
	rank, host := c.hello.Rank, fmt.Sprintf("%.255s", c.hello.Body)
	if c.hello.Number != uint64(s.cfg.Size) {
		return fmt.Errorf("the group's size is %d for %s but %d for rank %d on %s: start every rank with the same size",
			s.cfg.Size, s.hosts.one(0), c.hello.Number, rank, host)
	}
	if rank == 0 || s.clients[rank] != nil {
		return fmt.Errorf("rank %d came twice, from %s and from %s: give each process its own rank, and each job its own port",
			rank, s.hosts[rank], host)
	}
	s.clients[rank], s.hosts[rank] = c, host
	return nil
}

// rejectForShortage ends a rendezvous for which rank 0 has too few descriptors.
func (s *rendezvousServer) rejectForShortage(ctx context.Context, shortage error) error {
	err := fmt.Errorf("%s needs a connection from each of the %d ranks: %w", s.hosts.one(0), s.cfg.Size, shortage)
	s.reject(ctx, err)
	return err
}

// reject sends the reason to all clients, and to the ranks that connect soon after. Those
// would otherwise wait for rank 0 until their deadline.
func (s *rendezvousServer) reject(ctx context.Context, reason error, culprits ...*clientConn) {
	ctx, cancel := clock.WithTimeout(ctx, min(refusalGrace, s.cfg.Timeout))
	defer cancel()
	message := refusal(reason)
	s.broadcast(message, replyGrace)
	clear(s.clients)
	for _, c := range culprits {
		c.send(message, replyGrace)
	}
	for {
		select {
		case e := <-s.events:
			if e.err == nil {
				e.from.send(message, replyGrace)
			}
		case <-ctx.Done():
			return
		}
	}
}

func (s *rendezvousServer) absenceError(got map[int][]byte, start clock.Time, cause error) error {
	var missing []int
	for rank := range s.cfg.Size {
		if _, ok := got[rank]; !ok {
			missing = append(missing, rank)
		}
	}
	advice := "check that every rank was started and can reach that address, or raise SHUNTER_TIMEOUT"
	if s.complete {
		advice = "look at the output there"
	} else if n := s.wrongSecrets.Load(); n > 0 {
		advice = fmt.Sprintf("connections with a different secret: %d; give every rank the same SHUNTER_SECRET", n)
	} else if reason := s.lastRejection.Load(); reason != nil {
		advice = fmt.Sprintf("a process was turned away, as %v; %s", *reason, advice)
	}
	return fmt.Errorf("%s did not arrive at %s within %v; %s: %w",
		s.hosts.many(missing), s.cfg.Addr, clock.Since(start).Round(10*time.Millisecond), advice, cause)
}

func refusal(reason error) []byte {
	return frame.Frame{Kind: frame.Refusal, Body: []byte(errorText(reason))}.AppendTo(nil)
}

func (s *rendezvousServer) broadcast(encoded []byte, timeout time.Duration) {
	var sending sync.WaitGroup
	for _, c := range s.clients {
		if c != nil {
			sending.Go(func() { c.send(encoded, timeout) })
		}
	}
	sending.Wait()
}

// send closes the connection if it fails, which the next phase then reports.
func (c *clientConn) send(encoded []byte, timeout time.Duration) {
	defer clock.SetDeadline(c.conn.SetWriteDeadline, timeout)()
	if _, err := c.conn.Write(encoded); err != nil {
		c.conn.Close()
	}
}

func (*rendezvousServer) contact() netip.Addr { return netip.Addr{} }

func (s *rendezvousServer) close() {
	if s.server.Close(); s.private != nil {
		s.private.Close()
	}
}
