package engine

import (
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// maxBytes is beyond any memory, and far from overflowing a sum of sizes.
const maxBytes = 1 << 50

func checkBytes(bytes int64) error {
	if bytes < 0 || bytes > maxBytes {
		return fmt.Errorf("cannot allocate %d bytes", bytes)
	}
	return nil
}

// withMemory calls f unless the group is closed, which it then stays until f ends.
func (g *Group) withMemory(f func() error) error {
	g.memoryMu.RLock()
	defer g.memoryMu.RUnlock()
	if g.closed {
		return ErrClosed
	}
	return f()
}

// Alloc returns memory on the rank's device, for callers without an allocator.
// It is not cleared. Zero bytes give the zero Span.
func (g *Group) Alloc(bytes int64) (s mem.Span, err error) {
	if err := checkBytes(bytes); err != nil || bytes == 0 {
		return s, err
	}
	err = g.withMemory(func() (err error) {
		if s, err = g.device.Alloc(bytes); err == nil {
			g.owned.Store(s, nil)
		}
		return err
	})
	return s, err
}

// Free releases memory from Alloc, once the rank's own stream is done with it.
// After Close there is nothing left to release.
func (g *Group) Free(s mem.Span) error {
	g.memoryMu.RLock()
	defer g.memoryMu.RUnlock()
	if _, owned := g.owned.LoadAndDelete(s); !owned {
		return nil
	}
	return g.device.Free(s)
}

// Follow makes later copies and releases of memory wait for the calls that have been
// queued on the caller's streams.
func (g *Group) Follow() error {
	if gpu, ok := g.device.(*cuda.Device); ok {
		return g.withMemory(gpu.Follow)
	}
	return nil
}

// Write copies data to the device, after the work on the rank's own stream.
func (g *Group) Write(to mem.Addr, data []byte) error {
	return g.copy(data, func(host mem.Addr) error { return g.device.Copy(to, host, int64(len(data))) })
}

// Read fills data from the device, after the work on the rank's own stream.
func (g *Group) Read(data []byte, from mem.Addr) error {
	return g.copy(data, func(host mem.Addr) error { return g.device.Copy(host, from, int64(len(data))) })
}

func (g *Group) copy(data []byte, move func(host mem.Addr) error) error {
	return g.withMemory(func() error { return mem.Pinned(data, move) })
}

// freeAll releases what callers have not.
func (g *Group) freeAll() (err error) {
	for s := range g.shared {
		err = errors.Join(err, s.segments.close())
	}
	clear(g.shared)
	g.owned.Range(func(s, _ any) bool {
		err = errors.Join(err, g.device.Free(s.(mem.Span)))
		return true
	})
	g.owned.Clear()
	return err
}
