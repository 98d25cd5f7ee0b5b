package choose

import (
	"cmp"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/sys/affinity"
)

// placedDriver runs a driver's set-up on the cores near its NICs, so that its queues lie
// in their memory. For libfabric it also enters the rank's CUDA context. The EFA provider
// calls cudaMalloc as it starts, which would otherwise leave a context on GPU 0.
type placedDriver struct {
	link.Driver
	cores        []int
	inGPUContext func(func()) error
}

func (d placedDriver) run(f func() error) (err error) {
	defer affinity.Bind(d.cores)()
	if d.inGPUContext == nil {
		return f()
	}
	entering := d.inGPUContext(func() { err = f() })
	return cmp.Or(err, entering)
}

func (d placedDriver) TryGPU(trial transport.Region) error {
	return d.run(func() error { return d.Driver.TryGPU(trial) })
}

func (d placedDriver) Open(y *link.Layout) (device link.Device, err error) {
	err = d.run(func() (err error) {
		device, err = d.Driver.Open(y)
		return err
	})
	return device, err
}
