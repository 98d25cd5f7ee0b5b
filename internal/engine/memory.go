package engine

import (
	"errors"
	"fmt"
	"sync"

	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// memory hands out device memory to callers that have no allocator, and copies to and from it.
type memory struct {
	*rankInfo
	// mu keeps Close from freeing memory that is being copied. It is taken after the group's lock.
	mu    sync.RWMutex
	owned sync.Map // of mem.Span, as a set
}

// maxBytes is beyond any memory, and far from overflowing a sum of sizes.
const maxBytes = 1 << 50

func checkBytes(bytes int64) error {
	if bytes < 0 || bytes > maxBytes {
		return fmt.Errorf("cannot allocate %d bytes", bytes)
	}
	return nil
}

// whileOpen calls f unless the group is closed. Close waits until f has returned.
func (m *memory) whileOpen(f func() error) error {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if m.closed {
		return ErrClosed
	}
	return f()
}

// Alloc returns memory on the rank's device, for callers without an allocator.
// It is not cleared. Zero bytes give the zero Span.
func (m *memory) Alloc(bytes int64) (s mem.Span, err error) {
	if err := checkBytes(bytes); err != nil || bytes == 0 {
		return s, err
	}
	err = m.whileOpen(func() (err error) {
		if s, err = m.device.Alloc(bytes); err == nil {
			m.owned.Store(s, nil)
		}
		return err
	})
	return s, err
}

// Free releases memory from Alloc, once the rank's own stream is done with it.
// After Close there is nothing left to release.
func (m *memory) Free(s mem.Span) error {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if _, owned := m.owned.LoadAndDelete(s); !owned {
		return nil
	}
	return m.device.Free(s)
}

// Follow makes later copies and releases of memory wait for the calls that have been
// queued on the caller's streams.
func (m *memory) Follow() error {
	if gpu, ok := m.device.(*cuda.Device); ok {
		return m.whileOpen(gpu.Follow)
	}
	return nil
}

// Write copies data to the device, after the work on the rank's own stream.
func (m *memory) Write(to mem.Addr, data []byte) error {
	return m.copy(data, func(host mem.Addr) error { return m.device.Copy(to, host, int64(len(data))) })
}

// Read fills data from the device, after the work on the rank's own stream.
func (m *memory) Read(data []byte, from mem.Addr) error {
	return m.copy(data, func(host mem.Addr) error { return m.device.Copy(host, from, int64(len(data))) })
}

func (m *memory) copy(data []byte, move func(host mem.Addr) error) error {
	return m.whileOpen(func() error { return mem.Pinned(data, move) })
}

// freeAll releases the memory that callers have not freed.
func (m *memory) freeAll() (err error) {
	m.owned.Range(func(s, _ any) bool {
		err = errors.Join(err, m.device.Free(s.(mem.Span)))
		return true
	})
	m.owned.Clear()
	return err
}
