package driver

import (
	"unsafe"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// A FabricHandle names memory to every process whose GPU is in the same NVLink domain, on any
// host. It is plain bytes. Both processes need access to the same IMEX channel.
type FabricHandle [fabricHandleBytes]byte

// MemCreateFabric is MemCreate for memory that MemExportFabric takes. It fails with
// CodeNotPermitted in a process that has no IMEX channel.
func (c *Context) MemCreateFabric(bytes int64, rdma bool) (Handle, error) {
	p := c.properties(rdma)
	p.handleTypes = handleFabric
	return c.create(bytes, p)
}

// MemCreateHostFabric is MemCreateFabric for pinned host memory on a NUMA node.
func (c *Context) MemCreateHostFabric(bytes int64, numa int) (Handle, error) {
	return c.create(bytes, &allocationProperties{kind: allocationPinned, handleTypes: handleFabric, locationType: locationHostNUMA, device: Device(numa)})
}

// MemSetHostAccess lets this host's CPUs read and write a mapping of memory from
// MemCreateHostFabric.
func (c *Context) MemSetHostAccess(a mem.Addr, bytes int64, numa int) error {
	return setAccess(a, bytes, accessDescription{locationType: locationHostNUMA, device: Device(numa), flags: accessReadWrite})
}

// MemExportFabric returns the fabric handle of memory. It can be imported for as long as h
// has not been released.
func (c *Context) MemExportFabric(h Handle) (*FabricHandle, error) {
	exported := new(FabricHandle)
	return exported, cuMemExportToShareableHandle.call(uintptr(unsafe.Pointer(exported)), uintptr(h), handleFabric, 0)
}

// MemImportFabric returns a handle of exported memory.
func (c *Context) MemImportFabric(exported *FabricHandle) (Handle, error) {
	err := cuMemImportFromShareableHandle.call(c.result(0), uintptr(unsafe.Pointer(exported)), handleFabric)
	return Handle(c.out[0]), err
}
