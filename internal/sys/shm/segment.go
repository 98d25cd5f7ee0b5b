// Package shm provides memory outside the Go heap: segments that processes
// share by passing a descriptor, private mappings, and sleeping on a shared word.
//
// A segment has no name. It goes away with its last descriptor and mapping, so
// a killed process leaves nothing behind. A forked child gets neither.
package shm

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

// Segment is one reference to shared memory. A process holds one mapping and
// one descriptor for the memory, however many Segments refer to it.
type Segment struct {
	mapping *mapping
	bytes   int64
	closed  atomic.Bool
}

type fileID struct{ device, inode uint64 }

type mapping struct {
	id   fileID
	file *os.File
	// data lies in the addresses of room.
	room, data []byte
	refs       int // It is guarded by mapped.
}

// mapped holds this process's mappings. byFile spares goroutine ranks a system
// call for each pair of them.
var mapped = struct {
	sync.Mutex
	byID   map[fileID]*mapping
	byFile map[*os.File]*mapping
}{byID: map[fileID]*mapping{}, byFile: map[*os.File]*mapping{}}

// commitBytes is how much is committed between two looks at the free memory.
const commitBytes = 32 << 20

// Create returns a zeroed, page-aligned segment. Its pages are committed now, so
// a lack of memory is an error here and not a signal at a later access.
func Create(bytes int64) (*Segment, error) {
	s, err := create(bytes)
	if err != nil {
		return nil, fmt.Errorf("create %d bytes of shared memory: %w", bytes, explain(err))
	}
	return s, nil
}

// explain names the limit that a system call has met.
func explain(err error) error {
	if _, ok := errors.AsType[*os.SyscallError](err); ok {
		return limits.Explain(err)
	}
	return err
}

var errSize = errors.New("the size must be positive")

func create(bytes int64) (*Segment, error) {
	if bytes <= 0 {
		return nil, errSize
	}
	if err := checkRoom(bytes); err != nil {
		return nil, err
	}
	var file *os.File
	var err error
	nofork.Do(func() {
		if file, err = newFile(bytes); err == nil {
			nofork.MarkConn(file)
		}
	})
	if err != nil {
		return nil, err
	}
	defer file.Close()
	s, err := open(file, bytes)
	if err != nil {
		return nil, err
	}
	// When memory runs out the kernel kills a process sooner than it fails a
	// call, and other ranks allocate at the same time. So look before each step.
	for at := int64(0); at < bytes && err == nil; at += commitBytes {
		if at > 0 {
			err = checkRoom(bytes - at)
		}
		if err == nil {
			err = commit(file, at, s.Bytes()[at:min(at+commitBytes, bytes)])
		}
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func checkRoom(bytes int64) error {
	if free := Available(); bytes > free {
		return fmt.Errorf("%s more are needed and %s are available; ask for less, or run fewer ranks on this host: %w",
			humanize.IBytes(uint64(bytes)), humanize.IBytes(uint64(free)), unix.ENOMEM)
	}
	return nil
}

// Open returns the first bytes of the segment whose descriptor is fd. The caller
// keeps fd and may close it at once.
func Open(fd *os.File, bytes int64) (*Segment, error) {
	s, err := open(fd, bytes)
	if err != nil {
		return nil, fmt.Errorf("open %d bytes of shared memory: %w", bytes, explain(err))
	}
	return s, nil
}

func open(fd *os.File, bytes int64) (*Segment, error) {
	if bytes <= 0 {
		return nil, errSize
	}
	mapped.Lock()
	defer mapped.Unlock()
	m := mapped.byFile[fd]
	if m == nil {
		var err error
		if m, err = findOrMap(fd); err != nil {
			return nil, err
		}
	}
	m.refs++
	if size := len(m.data); bytes > int64(size) {
		return nil, errors.Join(fmt.Errorf("the segment has only %d bytes", size), m.release())
	}
	return &Segment{mapping: m, bytes: bytes}, nil
}

// findOrMap returns the mapping of the whole of file. The caller holds mapped.
func findOrMap(file *os.File) (m *mapping, err error) {
	raw, err := file.SyscallConn()
	if err != nil {
		return nil, err
	}
	if closed := raw.Control(func(fd uintptr) { nofork.Do(func() { m, err = findOrMapFD(int(fd)) }) }); closed != nil {
		return nil, closed
	}
	return m, err
}

func findOrMapFD(fd int) (*mapping, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return nil, os.NewSyscallError("fstat", err)
	}
	id := fileID{uint64(stat.Dev), stat.Ino} //nolint:unconvert // Dev is narrower on macOS.
	if m := mapped.byID[id]; m != nil {
		return m, nil
	}
	if !isSegment(fd, &stat) {
		return nil, errors.New("the descriptor is not that of a segment")
	}
	own, err := nofork.Dup(fd)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(own), "shunter-segment")
	room, data, err := mapAligned(own, int(stat.Size))
	if err != nil {
		return nil, errors.Join(os.NewSyscallError("mmap", err), file.Close())
	}
	nofork.Mark(own, data)
	adviseHuge(data)
	m := &mapping{id: id, file: file, room: room, data: data}
	mapped.byID[id], mapped.byFile[file] = m, m
	return m, nil
}

// hugePage is the size of a huge page where small ones have 4 KiB.
const hugePage = 2 << 20

// mapAligned maps a file at a multiple of hugePage, within addresses that it sets
// aside. Unmapping those unmaps the file.
func mapAligned(fd, bytes int) (room, data []byte, err error) {
	room, err = unix.Mmap(-1, 0, bytes+hugePage, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, nil, err
	}
	data = room[-mem.Of(room)%hugePage:][:bytes]
	_, err = unix.MmapPtr(fd, 0, mem.Of(data).Pointer(), uintptr(bytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED)
	if err != nil {
		return nil, nil, errors.Join(err, unix.Munmap(room))
	}
	return room, data, nil
}

// release drops a reference. The caller holds mapped.
func (m *mapping) release() (err error) {
	if m.refs--; m.refs > 0 {
		return nil
	}
	delete(mapped.byID, m.id)
	delete(mapped.byFile, m.file)
	nofork.Do(func() { err = errors.Join(unix.Munmap(m.room), m.file.Close()) })
	return err
}

// Renew moves the memory into a fresh segment at the same address, for all who
// use it in this process. Other processes are left with the old one.
func (s *Segment) Renew() error {
	m := s.mapping
	fresh, err := Create(int64(len(m.data)))
	if err != nil {
		return err
	}
	copy(fresh.Bytes(), m.data)
	mapped.Lock()
	f := fresh.mapping
	nofork.Do(func() {
		_, err = unix.MmapPtr(int(f.file.Fd()), 0, mem.Of(m.data).Pointer(), uintptr(len(m.data)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED)
		if err == nil {
			nofork.Mark(int(f.file.Fd()), m.data)
			nofork.Mark(int(m.file.Fd()), f.data)
		}
	})
	if err == nil {
		adviseHuge(m.data)
		// The mapping that is about to be released takes the old file with it.
		m.id, f.id, m.file, f.file = f.id, m.id, f.file, m.file
		mapped.byID[m.id], mapped.byFile[m.file] = m, m
	}
	mapped.Unlock()
	return errors.Join(explain(os.NewSyscallError("mmap", err)), fresh.Close())
}

// Addr returns the address of the segment in this process.
func (s *Segment) Addr() mem.Addr { return mem.Of(s.mapping.data) }

// Bytes returns the segment's memory, which is valid until Close.
func (s *Segment) Bytes() []byte { return s.mapping.data[:s.bytes:s.bytes] }

// File returns the descriptor to pass to Open in another rank. It belongs to
// the segment: do not close it.
func (s *Segment) File() *os.File { return s.mapping.file }

// Close drops this reference, and unmaps the memory if it was the last in this
// process. A second call does nothing.
func (s *Segment) Close() error {
	if s.closed.Swap(true) {
		return nil
	}
	mapped.Lock()
	defer mapped.Unlock()
	return s.mapping.release()
}
