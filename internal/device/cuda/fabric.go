package cuda

import (
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/device/cuda/nvml"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// This file has the segments that GPUs of other hosts can map over NVLink. They pass between
// processes as fabric handles, which are plain bytes, in place of descriptors.

// Fabric returns the GPU's NVLink cluster and its clique, as nvml.Fabric does. The cluster is
// empty if the driver has no fabric handles either.
func (d *Device) Fabric() (cluster string, clique uint32) {
	if !d.properties.Fabric {
		return "", 0
	}
	return nvml.Fabric(d.info.BusID)
}

// CreateFabric is Create for a segment that others open with OpenFabric.
func (d *Device) CreateFabric(key string, bytes, clear int64) (device.Segment, error) {
	bytes = mem.Align(bytes, d.info.Granule)
	return d.acquireCleared(key, bytes, clear, func(c *driver.Context, m *mapped) (driver.Handle, error) { return d.createFabric(c, m, bytes) })
}

// CreateHostFabric is CreateFabric for zeroed host memory near the GPU. Of all CPUs, only
// this process's can use it.
func (d *Device) CreateHostFabric(key string, bytes int64) (device.Segment, error) {
	bytes = mem.Align(bytes, d.info.Granule)
	s, err := d.acquire(key, bytes, func(c *driver.Context, m *mapped) (driver.Handle, error) {
		handle, err := c.MemCreateHostFabric(bytes, d.properties.HostNUMA)
		return m.exportFabric(c, handle, err)
	})
	if err != nil {
		return nil, err
	}
	if err := d.withMemory(func(c *driver.Context) error { return c.MemSetHostAccess(s.Addr(), bytes, d.properties.HostNUMA) }); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	clear(mem.Slice[byte](s.Addr(), int(bytes)))
	return s, nil
}

func (d *Device) createFabric(c *driver.Context, m *mapped, bytes int64) (driver.Handle, error) {
	handle, err := d.createForNICs(c, bytes, c.MemCreateFabric)
	return m.exportFabric(c, handle, err)
}

// exportFabric takes the results of making memory, and exports it.
func (e *export) exportFabric(c *driver.Context, handle driver.Handle, err error) (driver.Handle, error) {
	if driver.HasCode(err, driver.CodeNotPermitted) {
		return 0, fmt.Errorf("%w; give the process an IMEX channel in /dev/nvidia-caps-imex-channels", err)
	} else if err != nil {
		return 0, err
	}
	exported, err := c.MemExportFabric(handle)
	if err != nil {
		return 0, errors.Join(err, c.MemRelease(handle))
	}
	e.fabric, e.held = exported, handle
	return handle, nil
}

// FabricHandle returns the handle of a segment from CreateFabric or CreateHostFabric.
func FabricHandle(own device.Segment) []byte { return own.(*segment).fabric[:] }

// OpenFabric maps the segment that has that handle, for this GPU alone.
func (d *Device) OpenFabric(key string, handle []byte, bytes int64) (device.Segment, error) {
	exported := new(driver.FabricHandle)
	if len(handle) != len(exported) {
		return nil, fmt.Errorf("its fabric handle has %d bytes, not %d", len(handle), len(exported))
	}
	copy(exported[:], handle)
	return d.acquire(key, mem.Align(bytes, d.info.Granule), func(c *driver.Context, _ *mapped) (driver.Handle, error) {
		imported, err := c.MemImportFabric(exported)
		if err != nil {
			err = fmt.Errorf("%w; check with nvidia-imex-ctl -N that IMEX runs on all hosts", err)
		}
		return imported, err
	})
}
