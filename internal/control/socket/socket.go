// Package socket accepts and dials the control plane's TCP and Unix connections, with
// deadlines that end a handshake which does not finish.
package socket

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

const (
	// HandshakeTimeout is how long a new connection has to prove itself and say
	// what it wants.
	HandshakeTimeout = 20 * time.Second
	// RetryPause is the usual time between two tries to listen or dial.
	RetryPause = 20 * time.Millisecond
)

// A Server accepts connections, each on its own goroutine, so that a slow or
// stray one holds up nobody.
type Server struct {
	Listener net.Listener
	cancel   context.CancelFunc
	running  sync.WaitGroup
	// Shortage gets the reason when a connection is rejected for lack of descriptors.
	Shortage chan error
}

// Serve calls handle for each connection to listener. The connection has a deadline of
// HandshakeTimeout until handle calls LiftDeadline. It is closed when handle returns or
// the server closes, which also ends the context.
func Serve(listener net.Listener, handle func(context.Context, net.Conn)) *Server {
	ctx, cancel := context.WithCancel(context.Background())
	s := &Server{Listener: listener, cancel: cancel, Shortage: make(chan error, 1)}
	s.running.Go(func() {
		for {
			conn, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if err != nil {
				if err = limits.Explain(err); limits.Exhausted(err) && len(s.Shortage) == 0 {
					s.Shortage <- err
				}
				Sleep(ctx, time.Millisecond)
				continue
			}
			s.running.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(ctx, func() { conn.Close() })()
				lift := clock.SetDeadline(conn.SetDeadline, HandshakeTimeout)
				defer lift()
				handle(context.WithValue(ctx, liftKey{}, lift), conn)
			})
		}
	})
	return s
}

type liftKey struct{}

// LiftDeadline removes the deadline of a connection, given the context that Serve passed
// with it.
func LiftDeadline(ctx context.Context) {
	if lift, ok := ctx.Value(liftKey{}).(func()); ok {
		lift()
	}
}

// Close closes the listener and all connections, and waits for their handlers.
func (s *Server) Close() error {
	err := s.Listener.Close()
	s.cancel()
	s.running.Wait()
	return err
}

// Dial connects and runs handshake, all within ctx.
func Dial(ctx context.Context, network, address string, handshake func(net.Conn) error) (net.Conn, error) {
	conn, err := nofork.Dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	if err := During(ctx, conn, func() error { return handshake(conn) }); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// During runs f, which uses conn. If ctx ends first, it closes conn and returns
// the reason.
func During(ctx context.Context, conn net.Conn, f func() error) error {
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	err := f()
	if !stop() {
		return context.Cause(ctx)
	}
	return err
}

// Rejected reports whether err shows that the rank is no longer at the address
// that was dialled, as opposed to being slow or out of reach.
func Rejected(err error) bool {
	for _, sign := range []error{
		syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EPIPE, io.EOF, io.ErrUnexpectedEOF, auth.ErrSecret, auth.ErrProtocol,
	} {
		if errors.Is(err, sign) {
			return true
		}
	}
	return false
}

// Sleep waits for d, and reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
