package driver

import (
	"runtime"
	"unsafe"
)

// MaxParamBytes is the size of the largest struct that a kernel may take.
const MaxParamBytes = 2048

// A Context is a hold on a GPU's primary context, which PyTorch and every other
// Context of that GPU share, as they do its streams, modules and memory.
//
// One goroutine uses a Context at a time, and calls every method but Device and
// Close between Enter and Leave. Enter, Leave, PointerInfo, CaptureInfo, the
// queries and all that queue work on a stream allocate nothing, unless the race
// detector is on.
type Context struct {
	device   Device
	handle   uintptr
	previous uintptr // What was current before the outermost Enter.
	depth    int

	// The driver reads and writes these by address. A Context is always on the
	// heap, where nothing moves.
	args      [11]uintptr
	out       [4]uint64
	pointers  [4]uintptr
	keys      [4]int32
	config    launchConfig
	attribute launchAttribute
	params    [MaxParamBytes]byte
}

// Open retains the GPU's primary context, and creates it if need be.
func Open(d Device) (*Context, error) {
	c := &Context{device: d}
	if err := cuDevicePrimaryCtxRetain.call(uintptr(unsafe.Pointer(&c.handle)), uintptr(d)); err != nil {
		return nil, err
	}
	return c, nil
}

// Close releases the hold. The last one in the process destroys all that the
// primary context owns. A second Close does nothing.
func (c *Context) Close() error {
	if c.handle == 0 {
		return nil
	}
	c.handle = 0
	return cuDevicePrimaryCtxRelease.call(uintptr(c.device))
}

// Device returns the context's GPU.
func (c *Context) Device() Device { return c.device }

// Enter locks the goroutine to its thread and makes the context current there.
// If it succeeds, the same goroutine must call Leave. Pairs may nest.
func (c *Context) Enter() error {
	if c.depth > 0 {
		c.depth++
		return nil
	}
	runtime.LockOSThread()
	err := c.call(cuCtxGetCurrent, address(&c.previous))
	if err == nil && c.previous != c.handle {
		err = c.call(cuCtxSetCurrent, c.handle)
	}
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	c.depth = 1
	return nil
}

// Leave gives the thread back with the context that it had before Enter.
func (c *Context) Leave() {
	if c.depth == 0 {
		panic("driver: Leave without Enter")
	}
	if c.depth--; c.depth > 0 {
		return
	}
	if c.previous != c.handle {
		// This fails only if that context or the driver is gone, and then
		// there is nothing to restore.
		c.invoke(cuCtxSetCurrent, c.previous)
	}
	runtime.UnlockOSThread()
}

// invoke calls s without allocating. Addresses among args must lie within c.
func (c *Context) invoke(s *symbol, args ...uintptr) Code {
	code := s.invoke(c.args[:copy(c.args[:], args)])
	runtime.KeepAlive(c)
	return code
}

func (c *Context) call(s *symbol, args ...uintptr) error { return s.check(c.invoke(s, args...)) }

// result clears the i-th output and returns its address. CUDA's hosts are
// little-endian, so an output of 32 bits reads back correctly too.
func (c *Context) result(i int) uintptr {
	c.out[i] = 0
	return address(&c.out[i])
}

// address is only for the fields of a Context.
func address[T any](field *T) uintptr { return uintptr(unsafe.Pointer(field)) }
