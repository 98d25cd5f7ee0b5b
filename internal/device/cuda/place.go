package cuda

import (
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Place implements device.Device.
func (d *Device) Place(p *layout.Placing, q device.Queue) error {
	k := d.kernels.place
	return d.convert(d.placing, k, ceilDiv(int(p.Tokens)*int(p.TopK), k.warps*lanes), mem.BytesOf(p), q)
}

// ReadMap implements device.Device.
func (d *Device) ReadMap(m *layout.MapReading, q device.Queue) error {
	k := d.kernels.readMap
	return d.convert(d.steps, k, ceilDiv(int(m.Tokens), k.warps), mem.BytesOf(m), q)
}

// WriteMap implements device.Device.
func (d *Device) WriteMap(m *layout.MapReading, q device.Queue) error {
	k := d.kernels.writeMap
	return d.convert(d.steps, k, ceilDiv(int(m.Tokens), k.warps), mem.BytesOf(m), q)
}

// convert launches a kernel that converts ids or weights between calls.
func (d *Device) convert(c *driver.Context, k kernel, blocks int, argument []byte, q device.Queue) error {
	if err := c.Enter(); err != nil {
		return err
	}
	defer c.Leave()
	launch, stream := (*driver.Context).Launch, driver.Stream(q.Stream)
	if d.kernels.bulk && d.params.Group.Gated == 0 {
		launch = (*driver.Context).LaunchDependent
	}
	err := launch(c, k.function, blocks, k.warps*lanes, k.sharedBytes, stream, argument)
	if err != nil || q.Lasting || stream == d.stream {
		return err
	}
	// Follow must cover this kernel too.
	chain, err := d.order.join(c, stream)
	if err != nil {
		return err
	}
	return d.order.extend(c, chain, stream, false)
}
