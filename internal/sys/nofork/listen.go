package nofork

import (
	"errors"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/sys/limits"
)

const (
	// shortageTime is how long a listener waits for a descriptor to come free before
	// it turns connections away, and retryTime how often it looks.
	shortageTime = 500 * time.Millisecond
	retryTime    = 10 * time.Millisecond
	// noticeTime bounds the exchange with a connection that is turned away.
	noticeTime = 100 * time.Millisecond
)

// socket is a *net.TCPListener or a *net.UnixListener.
type socket interface {
	net.Listener
	syscall.Conn
	File() (*os.File, error)
	SetDeadline(time.Time) error
}

// listener waits for a connection outside Do and accepts it inside, which package net
// does in one call.
type listener struct {
	socket
	// shortSince is when descriptors ran out. Only Accept uses it.
	shortSince time.Time

	mu sync.Mutex
	// duplicate is a second descriptor of the socket, on which Accept waits. Closing it makes
	// room for a connection that is to be told of a shortage.
	duplicate *os.File
}

// Listen listens over "tcp" or "unix" as package net does, with sockets that forked
// children close. A lack of descriptors or ports is explained, as by package limits.
//
// Only one goroutine may call Accept. While the process has no descriptor left, Accept
// sends each peer a [limits.Notice], hangs up and returns the error, so that the
// peer is not left to think that the listener is frozen or behind a firewall.
func Listen(network, address string) (net.Listener, error) {
	l := new(listener)
	var err error
	Do(func() {
		var opened net.Listener
		if opened, err = net.Listen(network, address); err == nil {
			l.socket = opened.(socket)
			MarkConn(l.socket)
		}
	})
	if errors.Is(err, syscall.EADDRINUSE) && strings.HasSuffix(address, ":0") {
		return nil, limits.Ports(err)
	}
	if err == nil {
		if _, err = l.openDuplicate(); err == nil {
			return l, nil
		}
		l.Close()
	}
	return nil, limits.Explain(err)
}

func (l *listener) openDuplicate() (_ *os.File, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.duplicate == nil {
		Do(func() {
			if l.duplicate, err = l.File(); err == nil {
				MarkConn(l.duplicate)
			}
		})
	}
	return l.duplicate, err
}

func (l *listener) closeDuplicate() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.duplicate != nil {
		l.duplicate.Close()
		l.duplicate = nil
	}
}

func (l *listener) Close() error {
	defer l.closeDuplicate()
	return l.socket.Close()
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		conn, err := l.next()
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded):
			continue
		case !errors.Is(err, syscall.EMFILE) && !errors.Is(err, syscall.ENFILE):
			l.shortSince = time.Time{}
			return conn, err
		case l.shortSince.IsZero():
			l.shortSince = time.Now()
		case time.Since(l.shortSince) > shortageTime:
			l.reject()
			return nil, err
		}
		time.Sleep(retryTime)
	}
}

// next waits until a connection is queued or the listener is closed, and then accepts.
func (l *listener) next() (net.Conn, error) {
	duplicate, err := l.openDuplicate()
	if err != nil {
		return nil, err
	}
	AwaitInput(duplicate)
	return l.accept()
}

// AwaitInput returns once a read of c would not wait, so that the read can be made within Do.
func AwaitInput(c syscall.Conn) {
	if raw, err := c.SyscallConn(); err == nil {
		_ = raw.Read(func(fd uintptr) bool {
			for {
				if ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0); !errors.Is(err, unix.EINTR) {
					return ready != 0
				}
			}
		})
	}
}

// accept takes a queued connection. It gives up soon if there is none after all.
func (l *listener) accept() (conn net.Conn, err error) {
	Do(func() {
		_ = l.SetDeadline(time.Now().Add(retryTime))
		if conn, err = l.socket.Accept(); err == nil {
			MarkConn(conn.(syscall.Conn))
		}
	})
	return conn, err
}

func (l *listener) reject() {
	l.closeDuplicate()
	if conn, err := l.accept(); err == nil {
		_ = conn.SetDeadline(time.Now().Add(noticeTime))
		_, _ = conn.Write(limits.Notice())
		// Closing before the peer has written would fail its write, and hide the notice.
		_, _ = conn.Read(make([]byte, 1<<10))
		conn.Close()
	}
	// Taking the descriptor back at once keeps it from the rest of the process.
	_, _ = l.openDuplicate()
}
