package shunter

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Buffer names a range of host or GPU memory. Like a slice, it is a small value
// whose copies name the same memory.
//
// The zero Buffer leaves an argument out. Any other gives it, even an empty one,
// which is how a rank without tokens makes the same call as the others.
type Buffer struct {
	span     mem.Span
	location location
	// slice keeps the memory from FromSlice alive.
	slice []byte
	// block is set for memory that a group has allocated.
	block *block
	// invalid says why the buffer names no memory.
	invalid error
}

type location uint8

const (
	nowhere location = iota
	onHost
	onGPU
)

// block is one allocation of a group.
type block struct {
	group  *Group
	span   mem.Span
	shared *engine.Shared
	// freed is set under both of the group's locks, so either will do to read it.
	freed bool
	// queued is the number of the latest call on a caller's stream that used the block.
	queued atomic.Uint64
}

// follow makes the group's own stream wait for the calls that may still be using the block.
func (b *block) follow() error {
	if g := b.group; b.queued.Load() > g.synced.Load() && !g.closed.Load() {
		return g.engine.Follow()
	}
	return nil
}

// Number is an element of a slice that can be used as memory.
type Number interface {
	~int8 | ~int16 | ~int32 | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~float32 | ~float64
}

// escape.on is never set, but the compiler cannot know that. It therefore keeps a slice that
// might be stored here off the stack, where its address could change.
var escape struct {
	on    bool
	slice []byte
}

// FromSlice returns the memory of s, without copying it, for a group on the CPU.
// The Buffer keeps s alive, and so does a call that has yet to finish.
func FromSlice[T Number](s []T) Buffer {
	bytes := mem.Bytes(s)
	if escape.on {
		escape.slice = bytes
	}
	return Buffer{span: mem.Span{Addr: mem.Of(bytes), Bytes: int64(len(bytes))}, location: onHost, slice: bytes}
}

// FromDevicePointer returns GPU memory that the caller has allocated, and keeps
// valid for as long as calls use it.
func FromDevicePointer(pointer uintptr, bytes int) Buffer {
	if bytes < 0 || pointer == 0 && bytes > 0 {
		return Buffer{location: onGPU, invalid: fmt.Errorf("was made from the address %#x with %d bytes", pointer, bytes)}
	}
	return Buffer{span: mem.Span{Addr: mem.Addr(pointer), Bytes: int64(bytes)}, location: onGPU}
}

func (g *Group) buffer(span mem.Span, shared *engine.Shared) Buffer {
	b := Buffer{span: span, location: onHost, block: &block{group: g, span: span, shared: shared}}
	if g.onGPU {
		b.location = onGPU
	}
	return b
}

// Alloc returns memory on the rank's device, which is not cleared. It lasts until
// Free or Close, and only this group's calls take it. Alloc is not collective.
func (g *Group) Alloc(bytes int) (Buffer, error) {
	span, err := g.engine.Alloc(int64(bytes))
	if err != nil {
		return Buffer{}, public(err)
	}
	return g.buffer(span, nil), nil
}

// AllocShared is collective, and returns memory that the ranks of a node can reach
// on each other. Sizes may differ between ranks. A dispatch by rank into it, or a
// combine out of it, moves each row once instead of twice.
//
// If one rank's Out of a dispatch, or In of a combine, lies in a shared buffer, all
// ranks' must lie in the same one, at offsets that are multiples of 16. So must
// OutScales.
func (g *Group) AllocShared(ctx context.Context, bytes int) (Buffer, error) {
	shared, err := g.engine.AllocShared(ctx, int64(bytes))
	if err != nil {
		return Buffer{}, public(err)
	}
	return g.buffer(shared.Span, shared), nil
}

// Len returns the buffer's size in bytes.
func (b Buffer) Len() int { return int(b.span.Bytes) }

// Pointer returns the buffer's address, for the caller's own kernels.
func (b Buffer) Pointer() uintptr { return uintptr(b.span.Addr) }

// Slice returns the bytes from start up to but not including end. If they are out
// of range, it returns an empty Buffer that every call refuses with that reason.
func (b Buffer) Slice(start, end int) Buffer {
	if b.invalid == nil && (start < 0 || end < start || end > b.Len()) {
		return Buffer{location: max(b.location, onHost), invalid: fmt.Errorf("is the slice [%d:%d] of a buffer of %d bytes", start, end, b.Len())}
	}
	if b.invalid == nil {
		b.span = mem.Span{Addr: b.span.Addr.Add(int64(start)), Bytes: int64(end - start)}
	}
	return b
}

// given reports whether b is not the zero Buffer.
func (b *Buffer) given() bool { return b.location != nowhere }

func (b *Buffer) shared() *engine.Shared {
	if b.block == nil {
		return nil
	}
	return b.block.shared
}

var errFreed = errors.New("has been freed")

// Free releases the whole allocation that b is part of. For a shared buffer it is collective,
// and refused unless all ranks name the same one.
//
// Like Read, it waits for the calls that use the memory. Free does nothing the second time,
// after Close, or for memory that no group allocated.
func (b Buffer) Free(ctx context.Context) error {
	if b.block == nil {
		return nil
	}
	g := b.block.group
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.free(ctx, b.block)
}

func (g *Group) free(ctx context.Context, b *block) error {
	if g.inFlight(b) && !g.closed.Load() {
		return errors.New("shunter: a split call still uses the memory; Finish that call first")
	}
	if err := b.follow(); err != nil {
		return public(err)
	}
	g.memoryMu.Lock()
	freed := b.freed
	b.freed = true
	g.memoryMu.Unlock()
	switch {
	case freed:
		return nil
	case b.shared != nil:
		err := g.engine.FreeShared(ctx, b.shared)
		if errors.Is(err, engine.ErrRefused) {
			g.memoryMu.Lock()
			b.freed = false
			g.memoryMu.Unlock()
		}
		return public(err)
	}
	return public(g.engine.Free(b.span))
}

// Read fills dst from the start of src. On a GPU it waits for the calls that have been
// given the buffer, on any Stream, and returns when it is done. It cannot see the
// caller's own kernels or the replays of a graph.
func Read[T Number](dst []T, src Buffer) error {
	bytes := mem.Bytes(dst)
	return src.access(len(bytes),
		func(g *engine.Group) error { return g.Read(bytes, src.span.Addr) },
		func(host []byte) { copy(bytes, host) })
}

// Write copies src to the start of dst, in the manner of Read.
func Write[T Number](dst Buffer, src []T) error {
	bytes := mem.Bytes(src)
	return dst.access(len(bytes),
		func(g *engine.Group) error { return g.Write(dst.span.Addr, bytes) },
		func(host []byte) { copy(host, bytes) })
}

// View returns host memory as a slice, without copying it. The slice must not be
// used after Free or Close.
func View[T Number](b Buffer) ([]T, error) {
	size := mem.SizeOf[T]()
	if b.location == onGPU {
		return nil, errors.New("shunter: the buffer is GPU memory; use Read and Write")
	}
	if err := b.access(0, func(*engine.Group) error { return nil }, func([]byte) {}); err != nil {
		return nil, err
	}
	if int64(b.span.Addr)%size != 0 || b.span.Bytes%size != 0 {
		return nil, fmt.Errorf("shunter: the buffer's address %#x and its %d bytes must be multiples of %d", b.span.Addr, b.span.Bytes, size)
	}
	view := mem.Slice[T](b.span.Addr, int(b.span.Bytes/size))
	runtime.KeepAlive(b.slice)
	return view, nil
}

// access checks that b has that many bytes, and calls the function for its kind.
func (b *Buffer) access(bytes int, allocated func(*engine.Group) error, slice func([]byte)) error {
	switch {
	case b.invalid != nil:
		return fmt.Errorf("shunter: the buffer %w", b.invalid)
	case bytes > b.Len():
		return fmt.Errorf("shunter: the slice has %d bytes, but the buffer has only %d", bytes, b.Len())
	case b.block == nil && b.location == onGPU:
		return errors.New("shunter: the buffer was made from a device pointer; copy it with the library that allocated it")
	case b.block == nil:
		slice(b.slice[b.span.Addr-mem.Of(b.slice):])
		return nil
	}
	g := b.block.group
	g.memoryMu.RLock()
	defer g.memoryMu.RUnlock()
	switch {
	case g.closed.Load():
		return ErrClosed
	case b.block.freed:
		return fmt.Errorf("shunter: the buffer %w", errFreed)
	}
	if err := b.block.follow(); err != nil {
		return public(err)
	}
	return public(allocated(g.engine))
}
