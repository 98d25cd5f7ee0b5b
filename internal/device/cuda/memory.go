package cuda

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

// settle waits for the device's own stream. Every wait on it has a deadline.
func (d *Device) settle(c *driver.Context) error {
	return c.Synchronize(context.Background(), d.stream)
}

// Alloc implements device.Device. It uses the GPU's pool, because freeing other
// memory waits for the whole GPU, where another rank may be waiting for this one.
func (d *Device) Alloc(bytes int64) (mem.Span, error) {
	s := mem.Span{Bytes: bytes}
	err := d.withMemory(func(c *driver.Context) (err error) {
		if s.Addr, err = c.MemAllocAsync(bytes, d.stream); err != nil {
			return d.explain(c, bytes, err)
		}
		return d.settle(c)
	})
	if err != nil {
		return mem.Span{}, err
	}
	return s, nil
}

func (d *Device) allocZeroed(bytes int64) (mem.Span, error) {
	s, err := d.Alloc(bytes)
	if err != nil {
		return s, err
	}
	return s, d.withMemory(func(c *driver.Context) error {
		return errors.Join(c.MemsetD8Async(s.Addr, 0, s.Bytes, d.stream), d.settle(c))
	})
}

// explain adds the numbers to a lack of memory.
func (d *Device) explain(c *driver.Context, bytes int64, err error) error {
	if free, total, infoErr := c.MemGetInfo(); infoErr == nil && driver.HasCode(err, driver.CodeOutOfMemory) {
		return fmt.Errorf("%d bytes do not fit on GPU %d, where %d of %d are free: %w", bytes, d.info.Ordinal, free, total, err)
	}
	return err
}

// Free implements device.Device.
func (d *Device) Free(s mem.Span) error {
	return d.withMemory(func(c *driver.Context) error { return c.MemFreeAsync(s.Addr, d.stream) })
}

// Copy implements device.Device.
func (d *Device) Copy(dst, src mem.Addr, bytes int64) error {
	return d.withMemory(func(c *driver.Context) error { return d.copyWhenIdle(c, dst, src, bytes) })
}

// copyWhenIdle queues a copy behind no step, and waits for it. A copy of ordinary
// host memory blocks inside the driver until its turn, which could keep out the
// rank that the stream is waiting for.
func (d *Device) copyWhenIdle(c *driver.Context, dst, src mem.Addr, bytes int64) (err error) {
	for queued := false; ; {
		if err = cmp.Or(err, d.settle(c)); queued || err != nil {
			return err
		}
		d.streamMu.Lock()
		if queued, err = c.StreamQuery(d.stream); queued {
			err = c.MemcpyAsync(dst, src, bytes, d.stream)
		}
		d.streamMu.Unlock()
	}
}

func upload[T any](d *Device, to mem.Ptr[T], values []T) error {
	return mem.Pinned(values, func(host mem.Addr) error { return d.Copy(mem.Addr(to), host, int64(len(values))*mem.SizeOf[T]()) })
}

// mapped is device memory at an address of this process.
type mapped struct {
	mem.Span
	// file is nil if the memory came from another process.
	file *os.File
}

var mappings registry[*mapped]

// segment is one rank's use of mapped memory.
type segment struct {
	*mapped
	device *Device
	key    string
}

// create makes memory that others can open, and gives m its descriptor.
func (d *Device) create(c *driver.Context, m *mapped, bytes int64) (driver.Handle, error) {
	handle, err := c.MemCreate(bytes, d.properties.RDMA)
	if err != nil && d.properties.RDMA {
		// Some drivers offer memory for NICs and then refuse it. Rows are then staged.
		handle, err = c.MemCreate(bytes, false)
	}
	if err != nil {
		return 0, d.explain(c, bytes, err)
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
	s, err := d.acquire(key, bytes, func(c *driver.Context, m *mapped) (driver.Handle, error) { return d.create(c, m, bytes) })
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
		err = errors.Join(c.MemMap(addr, bytes, handle), c.MemRelease(handle))
	}
	if err != nil {
		return nil, errors.Join(err, m.discard(c))
	}
	return m, nil
}

// discard gives back the addresses and the descriptor of memory that is not mapped.
func (m *mapped) discard(c *driver.Context) error {
	err := c.MemAddressFree(m.Addr, m.Bytes)
	if m.file != nil {
		err = errors.Join(err, m.file.Close())
	}
	return err
}

func (s *segment) Addr() mem.Addr { return s.Span.Addr }
func (s *segment) File() *os.File { return s.file }
func (s *segment) Close() error   { return s.device.withMemory(s.release) }

func (s *segment) release(c *driver.Context) error {
	return mappings.release(s.key, func(m *mapped) error { return errors.Join(c.MemUnmap(m.Addr, m.Bytes), m.discard(c)) })
}

// Renew implements device.Device.
func (d *Device) Renew(own device.Segment) error {
	s := own.(*segment)
	return d.withMemory(func(c *driver.Context) error {
		fresh := &mapped{}
		handle, err := d.create(c, fresh, s.Bytes)
		if err != nil {
			return err
		}
		if err = d.copyInto(c, handle, s.Span); err == nil {
			err = cmp.Or(c.MemUnmap(s.Span.Addr, s.Bytes), c.MemMap(s.Span.Addr, s.Bytes, handle), c.MemSetAccess(s.Span.Addr, s.Bytes, c.Device()))
			s.file, fresh.file = fresh.file, s.file
		}
		return errors.Join(err, fresh.file.Close(), c.MemRelease(handle))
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

var pins registry[struct{}]

// pinned is a host segment that GPUs can use.
type pinned struct {
	device.Segment
	device *Device
}

// Pin implements device.Device.
func (d *Device) Pin(host device.Segment, bytes int64) (device.Segment, error) {
	err := d.withMemory(func(c *driver.Context) error {
		_, err := pins.acquire(fmt.Sprint(host.Addr()), func() (struct{}, error) { return struct{}{}, pin(c, host.Addr(), bytes) })
		return err
	})
	if err != nil {
		return nil, errors.Join(err, host.Close())
	}
	return pinned{host, d}, nil
}

func pin(c *driver.Context, host mem.Addr, bytes int64) error {
	if err := c.HostRegister(host, bytes); err != nil {
		return err
	}
	seen, err := c.HostGetDevicePointer(host)
	if err == nil && seen != host {
		err = errors.New("the GPU cannot use pinned memory at its host address")
	}
	if err != nil {
		return errors.Join(err, c.HostUnregister(host))
	}
	return nil
}

func (p pinned) Close() error {
	err := p.device.withMemory(func(c *driver.Context) error {
		return pins.release(fmt.Sprint(p.Addr()), func(struct{}) error { return c.HostUnregister(p.Addr()) })
	})
	return errors.Join(err, p.Segment.Close())
}
