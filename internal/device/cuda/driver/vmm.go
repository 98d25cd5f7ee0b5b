package driver

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// A Handle is device memory that has no address yet. The memory lives for as
// long as any process has a handle, a mapping or a descriptor of it.
type Handle uint64

func (c *Context) properties(rdma bool) *allocationProperties {
	p := &allocationProperties{kind: allocationPinned, handleTypes: handlePOSIXFD, locationType: locationDevice, device: c.device}
	if rdma {
		p.rdma = 1
	}
	return p
}

// MemGranularity returns the unit of the sizes and addresses of mapped memory.
func (c *Context) MemGranularity() (int64, error) {
	err := cuMemGetAllocationGranularity.call(c.result(0), uintptr(unsafe.Pointer(c.properties(false))), granularityRecommended)
	return int64(c.out[0]), err
}

// MemCreate makes memory that can be exported, and does not clear it. With
// rdma, which needs Properties.RDMA, a NIC can register it.
func (c *Context) MemCreate(bytes int64, rdma bool) (Handle, error) {
	return c.create(bytes, c.properties(rdma))
}

func (c *Context) create(bytes int64, p *allocationProperties) (Handle, error) {
	err := cuMemCreate.call(c.result(0), uintptr(bytes), uintptr(unsafe.Pointer(p)), 0)
	return Handle(c.out[0]), err
}

// MemRelease drops a handle. Its mappings stay valid.
func (c *Context) MemRelease(h Handle) error { return c.call(cuMemRelease, uintptr(h)) }

// MemExport returns a descriptor for MemImport, which the caller closes. The
// handle must come from MemCreate.
func (c *Context) MemExport(h Handle) (fd int, err error) {
	return c.descriptor(c.call(cuMemExportToShareableHandle, c.result(0), uintptr(h), handlePOSIXFD, 0))
}

// MemImport returns a handle of exported memory. The caller still owns fd.
func (c *Context) MemImport(fd int) (Handle, error) {
	// The driver takes the descriptor itself in place of a pointer.
	err := c.call(cuMemImportFromShareableHandle, c.result(0), uintptr(fd), handlePOSIXFD)
	return Handle(c.out[0]), err
}

// MemAddressReserve sets aside addresses, aligned to the granularity.
func (c *Context) MemAddressReserve(bytes int64) (mem.Addr, error) {
	alignment, err := c.MemGranularity()
	if err != nil {
		return 0, err
	}
	err = c.call(cuMemAddressReserve, c.result(0), uintptr(bytes), uintptr(alignment), 0, 0)
	return mem.Addr(c.out[0]), err
}

// MemAddressFree gives back a whole reservation, in which nothing is mapped.
func (c *Context) MemAddressFree(a mem.Addr, bytes int64) error {
	return c.call(cuMemAddressFree, uintptr(a), uintptr(bytes))
}

// MemMap maps all of h at reserved addresses. MemSetAccess must follow.
func (c *Context) MemMap(a mem.Addr, bytes int64, h Handle) error {
	return countMapped(bytes, c.call(cuMemMap, uintptr(a), uintptr(bytes), 0, uintptr(h), 0))
}

// MemSetAccess lets a GPU read and write whole mappings.
func (c *Context) MemSetAccess(a mem.Addr, bytes int64, d Device) error {
	return setAccess(a, bytes, accessDescription{locationType: locationDevice, device: d, flags: accessReadWrite})
}

func setAccess(a mem.Addr, bytes int64, access accessDescription) error {
	return cuMemSetAccess.call(uintptr(a), uintptr(bytes), uintptr(unsafe.Pointer(&access)), 1)
}

// MemUnmap removes whole mappings and keeps their addresses reserved. The
// caller must first wait for the work that uses them.
func (c *Context) MemUnmap(a mem.Addr, bytes int64) error {
	return countMapped(-bytes, c.call(cuMemUnmap, uintptr(a), uintptr(bytes)))
}

var mappedBytes atomic.Int64

// MappedBytes returns how much this process has mapped with MemMap, on all GPUs. The
// driver has no figure of its own for that.
func MappedBytes() int64 { return mappedBytes.Load() }

func countMapped(bytes int64, err error) error {
	if err == nil {
		mappedBytes.Add(bytes)
	}
	return err
}

// DMABuf returns a dma-buf descriptor, which the caller closes, for device
// memory whose address and size are multiples of the host's page size.
func (c *Context) DMABuf(a mem.Addr, bytes int64) (fd int, err error) {
	return c.descriptor(c.call(cuMemGetHandleForAddressRange, c.result(0), uintptr(a), uintptr(bytes), rangeHandleDMABuf, 0))
}

// descriptor returns the descriptor that a call left in the first output. A
// child process that inherited it would keep the memory alive.
func (c *Context) descriptor(err error) (int, error) {
	if err != nil {
		return -1, err
	}
	fd := int(int32(c.out[0]))
	unix.CloseOnExec(fd)
	return fd, nil
}
