package cuda

import (
	"errors"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/mem"
)

// startRecorder gives the kernels the flight recorder, which it makes the first time.
func (d *Device) startRecorder() (err error) {
	if d.recorder.Bytes == 0 {
		if d.recorder, err = d.Alloc(mem.SizeOf[layout.Recorder]()); err != nil {
			return err
		}
		err = d.withMemory(func(c *driver.Context) error {
			return errors.Join(c.MemsetD8Async(d.recorder.Addr, 0, d.recorder.Bytes, d.stream), d.settle(c))
		})
	}
	d.params.Group.Recorder = mem.Ptr[layout.Recorder](d.recorder.Addr)
	return err
}

func (d *Device) freeRecorder() error {
	if d.recorder.Bytes == 0 {
		return nil
	}
	return d.Free(d.recorder)
}

// Record implements device.Device. It may come at any time, so it must not spoil
// a graph that the process is capturing.
func (d *Device) Record(to []byte) error {
	return d.withMemory(func(c *driver.Context) error {
		return c.BesideCaptures(func() error {
			if capturing, _, err := c.CaptureInfo(d.stream); capturing || err != nil {
				return errors.Join(errors.New("the rank's own stream cannot copy now"), err)
			}
			return mem.Pinned(to, func(host mem.Addr) error {
				return d.copyWhenIdle(c, host, d.recorder.Addr, min(int64(len(to)), d.recorder.Bytes))
			})
		})
	})
}
