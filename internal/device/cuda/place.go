package cuda

import (
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/mem"
)

// Place implements device.Device.
func (d *Device) Place(p *layout.Placing, q device.Queue) error {
	if err := d.steps.Enter(); err != nil {
		return err
	}
	defer d.steps.Leave()
	k := d.kernels.place
	return d.start(k, ceilDiv(int(p.Tokens)*int(p.TopK), k.warps*lanes), 0, driver.Stream(q.Stream), mem.BytesOf(p))
}
