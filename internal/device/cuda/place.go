package cuda

import (
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Place implements device.Device.
func (d *Device) Place(p *layout.Placing, q device.Queue) error {
	if err := d.placing.Enter(); err != nil {
		return err
	}
	defer d.placing.Leave()
	k, stream := d.kernels.place, driver.Stream(q.Stream)
	launch := (*driver.Context).Launch
	if d.kernels.bulk && d.params.Group.Gated == 0 {
		launch = (*driver.Context).LaunchDependent
	}
	err := launch(d.placing, k.function, ceilDiv(int(p.Tokens)*int(p.TopK), k.warps*lanes), k.warps*lanes, k.sharedBytes, stream, mem.BytesOf(p))
	if err != nil || q.Lasting || stream == d.stream {
		return err
	}
	// Follow must cover this kernel too.
	chain, err := d.order.join(d.placing, stream)
	if err != nil {
		return err
	}
	return d.order.extend(d.placing, chain, stream, false)
}
