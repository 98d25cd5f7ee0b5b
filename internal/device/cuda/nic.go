package cuda

import "github.com/shunter-ep/shunter/internal/device/cuda/driver"

// InContext calls f with the GPU's context current, for a network library that calls
// CUDA itself. f must not call the device.
func (d *Device) InContext(f func()) error {
	return d.withMemory(func(*driver.Context) error {
		f()
		return nil
	})
}

// DMABufOverPCIe is DMABuf for a NIC that shares a PCIe switch with the GPU, where the
// usual way to the GPU leads through its CPU.
func (s *segment) DMABufOverPCIe() (fd int, err error) {
	err = s.device.withMemory(func(c *driver.Context) (err error) {
		fd, err = c.DMABufOverPCIe(s.Span.Addr, s.Bytes)
		return err
	})
	return fd, err
}
