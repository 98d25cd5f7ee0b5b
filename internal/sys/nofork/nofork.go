// Package nofork keeps a rank's sockets and shared memory out of forked children.
//
// Close-on-exec is not enough, because the workers of a Python program never exec. A
// child that held a copy of a socket would keep it open after the rank had closed it or
// died, and the other ranks would take the rank for frozen.
//
// This package only keeps a table of such descriptors. The fork handlers of
// cmd/libshunter read it: they delay a fork while a descriptor is being opened, and
// close those of the table in the child.
package nofork

import (
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/sys/limits"
)

// An entry identifies the file that a descriptor had when it was marked. A child
// closes the descriptor only if it still has that file, so closing one needs no care.
type entry struct {
	device, inode uint64
	// address and bytes are the file's mapping, if it has one.
	address, bytes uint64
}

// table has the layout of struct table in cmd/libshunter/fork.c.
var table struct {
	// forking counts the forks that have begun, and opening the calls of Do that are
	// running. Each side raises its own count and then reads the other's.
	forking, opening atomic.Int32
	// first and length describe entries.
	first  *entry
	length int64
}

var (
	// entries is indexed by descriptor.
	entries []entry
	mu      sync.Mutex
)

// Table returns the address of the table, which never changes, for the fork handlers.
func Table() uintptr { return uintptr(unsafe.Pointer(&table)) }

// Do runs f at a time when the process is not forking, and delays any fork until f
// has returned. So f must be brief, and must neither fork nor call Do.
func Do(f func()) {
	begin()
	defer end()
	f()
}

func begin() {
	for table.opening.Add(1); table.forking.Load() > 0; table.opening.Add(1) {
		end()
		time.Sleep(100 * time.Microsecond)
	}
}

func end() { table.opening.Add(-1) }

// Mark has forked children close a descriptor, and lose access to the memory that is
// mapped from it, if any. Call it within the Do that opens the descriptor or changes the
// mapping. The descriptor must be closed within the Do that unmaps the memory.
func Mark(fd int, mapping []byte) {
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil {
		return // It is not open, so no child gets it.
	}
	mu.Lock()
	defer mu.Unlock()
	if fd >= len(entries) {
		entries = append(entries, make([]entry, fd+1-len(entries))...)
		table.first, table.length = &entries[0], int64(len(entries))
	}
	address := uintptr(unsafe.Pointer(unsafe.SliceData(mapping)))
	entries[fd] = entry{uint64(stat.Dev), stat.Ino, uint64(address), uint64(len(mapping))} //nolint:unconvert // Dev is narrower on macOS.
}

// Dup returns a marked copy of a descriptor. Call it within Do.
func Dup(fd int) (int, error) {
	fd, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return -1, limits.Explain(os.NewSyscallError("dup", err))
	}
	Mark(fd, nil)
	return fd, nil
}

// MarkConn is Mark for a connection, a listener or a file, without a mapping.
func MarkConn(c syscall.Conn) {
	if raw, err := c.SyscallConn(); err == nil {
		markRaw(raw)
	}
}

func markRaw(raw syscall.RawConn) { _ = raw.Control(func(fd uintptr) { Mark(int(fd), nil) }) }
