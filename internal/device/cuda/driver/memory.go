package driver

import "github.com/shunter-ep/shunter/internal/sys/mem"

// MemGetInfo returns the GPU's free and total memory in bytes.
func (c *Context) MemGetInfo() (free, total int64, err error) {
	err = c.call(cuMemGetInfo, c.result(0), c.result(1))
	return int64(c.out[0]), int64(c.out[1]), err
}

// MemAlloc returns device memory that is aligned to 256 bytes and not cleared.
// The size must be positive.
func (c *Context) MemAlloc(bytes int64) (mem.Addr, error) {
	err := c.call(cuMemAlloc, c.result(0), uintptr(bytes))
	return mem.Addr(c.out[0]), err
}

// MemFree frees device memory. It waits for every stream of the GPU, so it
// must not be called while a kernel waits for this thread.
func (c *Context) MemFree(a mem.Addr) error { return c.call(cuMemFree, uintptr(a)) }

// MemAllocAsync takes memory from the GPU's pool, for work queued on s from now on.
func (c *Context) MemAllocAsync(bytes int64, s Stream) (mem.Addr, error) {
	err := c.call(cuMemAllocAsync, c.result(0), uintptr(bytes), uintptr(s))
	return mem.Addr(c.out[0]), err
}

// MemFreeAsync returns memory to the pool after the work that is queued on s.
func (c *Context) MemFreeAsync(a mem.Addr, s Stream) error {
	return c.call(cuMemFreeAsync, uintptr(a), uintptr(s))
}

// PoolBytes returns how much of the GPU's pool is in use. Each process has a pool of
// its own, so unlike MemGetInfo this does not depend on other processes.
func (c *Context) PoolBytes() (int64, error) {
	if err := c.call(cuDeviceGetMemPool, c.result(0), uintptr(c.device)); err != nil {
		return 0, err
	}
	err := c.call(cuMemPoolGetAttribute, uintptr(c.out[0]), poolUsedBytes, c.result(1))
	return int64(c.out[1]), err
}

// MemcpyAsync queues a copy in any direction. With host memory that is not
// registered it may block until the stream gets there, and must not be captured.
func (c *Context) MemcpyAsync(dst, src mem.Addr, bytes int64, s Stream) error {
	return c.call(cuMemcpyAsync, uintptr(dst), uintptr(src), uintptr(bytes), uintptr(s))
}

// MemsetD8Async queues a fill of device memory.
func (c *Context) MemsetD8Async(dst mem.Addr, value byte, bytes int64, s Stream) error {
	return c.call(cuMemsetD8Async, uintptr(dst), uintptr(value), uintptr(bytes), uintptr(s))
}

// HostRegister pins mapped host memory for every GPU. A range that overlaps a
// registered one fails with CodeAlreadyRegistered.
func (c *Context) HostRegister(host mem.Addr, bytes int64) error {
	return c.call(cuMemHostRegister, uintptr(host), uintptr(bytes), registerPortable|registerDeviceMap)
}

// HostGetDevicePointer returns the address at which kernels see registered memory.
func (c *Context) HostGetDevicePointer(host mem.Addr) (mem.Addr, error) {
	err := c.call(cuMemHostGetDevicePointer, c.result(0), uintptr(host), 0)
	return mem.Addr(c.out[0]), err
}

// HostUnregister undoes HostRegister. Like MemFree, it may wait for the whole GPU.
func (c *Context) HostUnregister(host mem.Addr) error {
	return c.call(cuMemHostUnregister, uintptr(host))
}

// A PointerInfo says what lies at an address. It is zero for memory that the
// driver does not know, such as ordinary host memory.
type PointerInfo struct {
	OnDevice bool // The address is in the memory of Device.
	Pinned   bool // The address is in registered host memory.
	Device   Device

	// Start and Bytes give the allocation around the address. For mapped
	// memory that is the whole reservation, parts of which may be unmapped.
	Start mem.Addr
	Bytes int64
}

// PointerInfo describes any address.
func (c *Context) PointerInfo(a mem.Addr) (PointerInfo, error) {
	c.keys = [...]int32{pointerMemoryType, pointerOrdinal, pointerRangeStart, pointerRangeSize}
	for i := range c.keys {
		c.pointers[i] = c.result(i)
	}
	err := c.call(cuPointerGetAttributes, uintptr(len(c.keys)), address(&c.keys), address(&c.pointers), uintptr(a))
	kind := uint32(c.out[0])
	if err != nil || kind == 0 {
		return PointerInfo{}, err
	}
	return PointerInfo{
		OnDevice: kind == memoryTypeDevice,
		Pinned:   kind == memoryTypeHost,
		Device:   Device(c.out[1]),
		Start:    mem.Addr(c.out[2]),
		Bytes:    int64(c.out[3]),
	}, nil
}
