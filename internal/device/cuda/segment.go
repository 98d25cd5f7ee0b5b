package cuda

import (
	"cmp"
	"errors"
	"os"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

// mapped is device memory at an address of this process.
type mapped struct {
	mem.Span
	export
}

// export is how other processes open memory that this one has made. It has either a file or a
// fabric handle, and neither if the memory came from another process.
type export struct {
	file   *os.File
	fabric *driver.FabricHandle
	// held keeps the fabric handle valid.
	held driver.Handle
}

func (e *export) close(c *driver.Context) error {
	switch {
	case e.file != nil:
		return e.file.Close()
	case e.fabric != nil:
		return c.MemRelease(e.held)
	}
	return nil
}

var mappings registry[*mapped]

// segment is one rank's use of mapped memory.
type segment struct {
	*mapped
	device *Device
	key    string
}

// createForNICs makes memory that a NIC can register, if the driver can.
func (d *Device) createForNICs(c *driver.Context, bytes int64, create func(int64, bool) (driver.Handle, error)) (driver.Handle, error) {
	handle, err := create(bytes, d.properties.RDMA)
	if err != nil && d.properties.RDMA {
		// Some drivers offer memory for NICs and then refuse it. Rows are then staged.
		handle, err = create(bytes, false)
	}
	if err != nil {
		return 0, d.explain(c, bytes, err)
	}
	return handle, nil
}

// create makes memory that others can open, and gives m its descriptor.
func (d *Device) create(c *driver.Context, m *mapped, bytes int64) (driver.Handle, error) {
	handle, err := d.createForNICs(c, bytes, c.MemCreate)
	if err != nil {
		return 0, err
	}
	var fd int
	nofork.Do(func() {
		if fd, err = c.MemExport(handle); err == nil {
			nofork.Mark(fd, nil)
		}
	})
	if err != nil {
		// The driver does not say when it has run out of descriptors.
		return 0, errors.Join(err, limits.Probe(), c.MemRelease(handle))
	}
	m.file = os.NewFile(uintptr(fd), "GPU memory")
	return handle, nil
}

// Create implements device.Device.
func (d *Device) Create(key string, bytes, clear int64) (device.Segment, error) {
	return d.acquireCleared(key, bytes, clear, func(c *driver.Context, m *mapped) (driver.Handle, error) { return d.create(c, m, bytes) })
}

// acquireCleared is acquire for new memory, of which it zeroes that many leading bytes.
func (d *Device) acquireCleared(key string, bytes, clear int64, obtain func(*driver.Context, *mapped) (driver.Handle, error)) (device.Segment, error) {
	s, err := d.acquire(key, bytes, obtain)
	if err != nil || clear == 0 {
		return s, err
	}
	err = d.withMemory(func(c *driver.Context) error {
		return errors.Join(c.MemsetD8Async(s.Addr(), 0, clear, d.stream), d.settle(c))
	})
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Open implements device.Device.
func (d *Device) Open(key string, file *os.File, bytes int64) (device.Segment, error) {
	return d.acquire(key, bytes, func(c *driver.Context, _ *mapped) (driver.Handle, error) { return c.MemImport(int(file.Fd())) })
}

// acquire maps the memory that obtain gives, unless the process has mapped it
// already, and lets this GPU use it.
func (d *Device) acquire(key string, bytes int64, obtain func(*driver.Context, *mapped) (driver.Handle, error)) (device.Segment, error) {
	s := &segment{device: d, key: key}
	err := d.withMemory(func(c *driver.Context) (err error) {
		s.mapped, err = mappings.acquire(key, func() (*mapped, error) { return mapAnew(c, bytes, obtain) })
		if err != nil {
			return err
		}
		if err := c.MemSetAccess(s.Span.Addr, bytes, c.Device()); err != nil {
			return errors.Join(err, s.release(c))
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return s, nil
}

func mapAnew(c *driver.Context, bytes int64, obtain func(*driver.Context, *mapped) (driver.Handle, error)) (*mapped, error) {
	addr, err := c.MemAddressReserve(bytes)
	if err != nil {
		return nil, err
	}
	m := &mapped{Span: mem.Span{Addr: addr, Bytes: bytes}}
	handle, err := obtain(c, m)
	if err == nil {
		if err = c.MemMap(addr, bytes, handle); m.fabric == nil {
			err = errors.Join(err, c.MemRelease(handle))
		}
	}
	if err != nil {
		return nil, errors.Join(err, m.discard(c))
	}
	return m, nil
}

func (s *segment) Addr() mem.Addr { return s.Span.Addr }
func (s *segment) File() *os.File { return s.file }
func (s *segment) Close() error   { return s.device.withMemory(s.release) }

func (s *segment) release(c *driver.Context) error {
	return mappings.release(s.key, func(m *mapped) error { return errors.Join(c.MemUnmap(m.Addr, m.Bytes), m.discard(c)) })
}

// DMABuf returns a descriptor by which a NIC can register the segment. The
// caller closes it.
func (s *segment) DMABuf() (fd int, err error) {
	if !s.device.properties.DMABuf {
		return -1, errors.New("the GPU's driver offers no dma-buf")
	}
	err = s.device.withMemory(func(c *driver.Context) (err error) {
		fd, err = c.DMABuf(s.Span.Addr, s.Bytes)
		return err
	})
	return fd, err
}

// discard gives back the addresses and the export of memory that is not mapped.
func (m *mapped) discard(c *driver.Context) error {
	return errors.Join(c.MemAddressFree(m.Addr, m.Bytes), m.close(c))
}

// Renew implements device.Device.
func (d *Device) Renew(own device.Segment) error {
	s, create := own.(*segment), d.create
	if s.fabric != nil {
		create = d.createFabric
	}
	return d.withMemory(func(c *driver.Context) error {
		spare := &mapped{}
		handle, err := create(c, spare, s.Bytes)
		if err != nil {
			return err
		}
		if err = d.copyInto(c, handle, s.Span); err == nil {
			err = cmp.Or(c.MemUnmap(s.Span.Addr, s.Bytes), c.MemMap(s.Span.Addr, s.Bytes, handle), c.MemSetAccess(s.Span.Addr, s.Bytes, c.Device()))
			s.export, spare.export = spare.export, s.export
		}
		if s.fabric == nil {
			err = errors.Join(err, c.MemRelease(handle))
		}
		return errors.Join(err, spare.close(c))
	})
}

// copyInto fills memory that has no address.
func (d *Device) copyInto(c *driver.Context, to driver.Handle, from mem.Span) error {
	addr, err := c.MemAddressReserve(from.Bytes)
	if err != nil {
		return err
	}
	if err = c.MemMap(addr, from.Bytes, to); err == nil {
		if err = c.MemSetAccess(addr, from.Bytes, c.Device()); err == nil {
			err = errors.Join(c.MemcpyAsync(addr, from.Addr, from.Bytes, d.stream), d.settle(c))
		}
		err = errors.Join(err, c.MemUnmap(addr, from.Bytes))
	}
	return errors.Join(err, c.MemAddressFree(addr, from.Bytes))
}
