package cuda

import (
	"errors"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Record implements device.Device. It may come at any time, so it must not poison
// a graph that the process is capturing.
func (d *Device) Record(to []byte) error {
	return d.withMemory(func(c *driver.Context) error {
		return c.BesideCaptures(func() error {
			if capturing, _, err := c.CaptureInfo(d.stream); capturing || err != nil {
				return errors.Join(errors.New("the rank's own stream cannot copy now"), err)
			}
			return mem.Pinned(to, func(host mem.Addr) error {
				return d.copyWhenIdle(c, host, d.recorder, min(int64(len(to)), mem.SizeOf[layout.Recorder]()))
			})
		})
	})
}
