package cpu

import (
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/placement"
)

// Place implements device.Device.
func (d *Device) Place(p *layout.Placing, _ device.Queue) error {
	placement.Place(p)
	return nil
}
