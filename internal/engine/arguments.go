package engine

import (
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// checker checks the arguments of a call, and keeps the first error that it finds.
type checker struct{ err error }

func (k *checker) fail(err error) {
	if k.err == nil {
		k.err = err
	}
}

// span returns the address of a buffer that must have that many bytes.
func (k *checker) span(name string, s mem.Span, bytes, align int64) mem.Addr {
	switch {
	case bytes == 0 || k.err != nil:
	case s.Bytes < bytes:
		k.fail(fmt.Errorf("%d bytes are needed for %s, but %d were given", bytes, name, s.Bytes))
	case s.Addr == 0:
		k.fail(fmt.Errorf("the address of %s is null", name))
	case int64(s.Addr)%align != 0:
		k.fail(fmt.Errorf("the address of %s is not a multiple of %d", name, align))
	}
	return s.Addr
}

// array returns the address of a buffer that must hold that many elements.
func array[T any](k *checker, name string, s mem.Span, elements int64) mem.Ptr[T] {
	return mem.Ptr[T](k.span(name, s, elements*mem.SizeOf[T](), mem.SizeOf[T]()))
}

// optional is array for a buffer that the zero Span leaves out.
func optional[T any](k *checker, name string, s mem.Span, elements int64) mem.Ptr[T] {
	if s == (mem.Span{}) {
		return 0
	}
	return array[T](k, name, s, elements)
}

// apart refuses a call whose output would overwrite what it has yet to read.
func (k *checker) apart(in, out mem.Addr, inBytes, outBytes int64) {
	if (mem.Span{Addr: in, Bytes: inBytes}).Overlaps(mem.Span{Addr: out, Bytes: outBytes}) {
		k.fail(errors.New("its input and its output overlap"))
	}
}

// within returns the offset of a buffer in this rank's part of a shared one.
func (k *checker) within(name string, shared *Shared, at mem.Addr, bytes int64) int64 {
	if bytes == 0 {
		return 0
	}
	if !shared.Span.Holds(mem.Span{Addr: at, Bytes: bytes}) {
		k.fail(fmt.Errorf("%s must lie in the shared buffer", name))
	}
	// Ranks reach each other's rows with the accesses that suit their own.
	offset := int64(at - shared.Span.Addr)
	if offset%16 != 0 {
		k.fail(fmt.Errorf("the offset of %s in the shared buffer is %d, not a multiple of 16", name, offset))
	}
	return offset
}

// bind makes a call use a shared buffer in place of the slots.
func (b *sharedBuffers) bind(c *call, shared *Shared, args *checker) {
	if _, live := b.all[shared]; !live {
		args.fail(errors.New("its shared buffer was freed, or belongs to another group"))
	} else if shared.stale {
		args.fail(errors.New("the other ranks freed its shared buffer while this one was lost"))
	}
	if b.params.Paths.Peer == PathHost {
		return // Other GPUs cannot reach the buffer, so its rows take the slots as any others do.
	}
	c.Signature().Flags |= layout.Direct
	c.Signature().Shared, c.SharedBases = layout.Short(int64(shared.Number)), mem.Ptr[mem.Addr](shared.bases.Addr)
}
