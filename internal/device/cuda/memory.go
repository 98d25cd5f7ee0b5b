package cuda

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/sys/mem"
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
