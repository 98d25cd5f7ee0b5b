package cluster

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
	// greetingTimeout is how long a new connection has to prove itself and say
	// what it wants.
	greetingTimeout = 20 * time.Second
	retryPause      = 20 * time.Millisecond
)

// A server accepts connections, each on its own goroutine, so that a slow or
// stray one holds up nobody.
type server struct {
	listener net.Listener
	cancel   context.CancelFunc
	running  sync.WaitGroup
	// shortage gets the reason when a connection is turned away for lack of descriptors.
	shortage chan error
}

// serve calls handle for each connection to listener. The connection has a
// deadline of greetingTimeout until handle calls greeted. It is closed when handle
// returns or the server closes, which also ends the context.
func serve(listener net.Listener, handle func(context.Context, net.Conn)) *server {
	ctx, cancel := context.WithCancel(context.Background())
	s := &server{listener: listener, cancel: cancel, shortage: make(chan error, 1)}
	s.running.Go(func() {
		for {
			conn, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if err != nil {
				if err = limits.Explain(err); limits.Exhausted(err) && len(s.shortage) == 0 {
					s.shortage <- err
				}
				sleep(ctx, time.Millisecond)
				continue
			}
			s.running.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(ctx, func() { conn.Close() })()
				lift := clock.SetDeadline(conn.SetDeadline, greetingTimeout)
				defer lift()
				handle(context.WithValue(ctx, liftKey{}, lift), conn)
			})
		}
	})
	return s
}

type liftKey struct{}

// greeted lifts the deadline of a connection, given the context that serve gave with it.
func greeted(ctx context.Context) {
	if lift, ok := ctx.Value(liftKey{}).(func()); ok {
		lift()
	}
}

func (s *server) close() {
	s.listener.Close()
	s.cancel()
	s.running.Wait()
}

// dial connects and runs greet, all within ctx. greet includes the handshake.
func dial(ctx context.Context, network, address string, greet func(net.Conn) error) (net.Conn, error) {
	conn, err := nofork.Dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	if err := during(ctx, conn, func() error { return greet(conn) }); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// during runs f, which uses conn. If ctx ends first, it closes conn and returns
// the reason.
func during(ctx context.Context, conn net.Conn, f func() error) error {
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	err := f()
	if !stop() {
		return context.Cause(ctx)
	}
	return err
}

// turnedAway reports whether err shows that the rank is no longer at the address
// that was dialled, as opposed to being slow or out of reach.
func turnedAway(err error) bool {
	for _, sign := range []error{
		syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EPIPE, io.EOF, io.ErrUnexpectedEOF, auth.ErrSecret, auth.ErrProtocol,
	} {
		if errors.Is(err, sign) {
			return true
		}
	}
	return false
}

// sleep waits for d, and reports false if ctx ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
