package nofork

import (
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// marked reports whether a child would close the descriptor.
func marked(t *testing.T, c any) (is bool) {
	raw, err := c.(syscall.Conn).SyscallConn()
	if err != nil {
		t.Fatal(err)
	}
	mu.Lock()
	defer mu.Unlock()
	_ = raw.Control(func(fd uintptr) {
		var stat unix.Stat_t
		is = unix.Fstat(int(fd), &stat) == nil && int(fd) < len(entries) && entries[fd].inode == stat.Ino
	})
	return is
}

func TestBothEndsAndTheListenerAreMarked(t *testing.T) {
	l, err := Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	_, port, _ := net.SplitHostPort(l.Addr().String())
	dialled, err := Dial(t.Context(), "tcp", "localhost:"+port)
	if err != nil {
		t.Fatal(err)
	}
	defer dialled.Close()
	accepted, err := l.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer accepted.Close()
	for name, c := range map[string]any{"the listener": l, "its duplicate": l.(*listener).duplicate, "the dialled end": dialled, "the accepted end": accepted} {
		if !marked(t, c) {
			t.Errorf("%s is not marked", name)
		}
	}
	time.AfterFunc(10*time.Millisecond, func() { l.Close() })
	if _, err := l.Accept(); !errors.Is(err, net.ErrClosed) {
		t.Errorf("closing ended Accept with %v", err)
	}
	if n := table.opening.Load(); n != 0 {
		t.Errorf("a fork would wait for %d calls that have ended", n)
	}
}

func TestNothingIsOpenedDuringAFork(t *testing.T) {
	table.forking.Add(1)
	time.AfterFunc(20*time.Millisecond, func() { table.forking.Add(-1) })
	Do(func() {
		if table.forking.Load() != 0 {
			t.Error("Do ran during the fork")
		}
	})
}
