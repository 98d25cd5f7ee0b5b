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
	k, stream := d.kernels.place, driver.Stream(q.Stream)
	err := d.start(k, ceilDiv(int(p.Tokens)*int(p.TopK), k.warps*lanes), 0, stream, mem.BytesOf(p))
	if err != nil || q.Lasting || stream == d.stream {
		return err
	}
	// Follow must cover this kernel too.
	chain, err := d.order.join(d.steps, stream)
	if err != nil {
		return err
	}
	return d.order.extend(d.steps, chain, stream, false)
}
