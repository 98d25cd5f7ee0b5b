package driver

import "github.com/shunter-ep/shunter/internal/sys/mem"

const rangeFlagPCIe = 1 // CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE

// DMABufOverPCIe is DMABuf for a NIC that is to reach the memory over PCIe, where the GPU
// is also joined to its CPU by C2C. It needs the driver of CUDA 12.8 or later.
func (c *Context) DMABufOverPCIe(a mem.Addr, bytes int64) (fd int, err error) {
	return c.descriptor(c.call(cuMemGetHandleForAddressRange, c.result(0), uintptr(a), uintptr(bytes), rangeHandleDMABuf, rangeFlagPCIe))
}
