package cuda

import (
	"context"
	_ "embed" // The kernel is embedded as PTX.
	"errors"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

//go:generate nvcc -std=c++17 -ptx -arch=compute_80 -o kernels/probe_ampere.ptx kernels/probe.cu
//go:generate nvcc -std=c++17 -ptx -arch=compute_90 -o kernels/probe_hopper.ptx kernels/probe.cu

var (
	//go:embed kernels/probe_ampere.ptx
	ampereProbePTX string
	//go:embed kernels/probe_hopper.ptx
	hopperProbePTX string
)

// ProbeBytes is the size of a Transfer.
const ProbeBytes = 4096

// A Transfer copies ProbeBytes between two addresses that are multiples of 16.
type Transfer struct{ To, From mem.Addr }

// Probe makes the transfers with a kernel, which uses the same instructions as the steps do,
// and waits for them. A copy engine may reach memory that a kernel does not.
func (d *Device) Probe(ctx context.Context, transfers []Transfer) error {
	ptx := ampereProbePTX
	if d.info.Kernels == hopper {
		ptx = hopperProbePTX
	}
	return d.withMemory(func(c *driver.Context) error {
		module, err := c.LoadModule(ptx)
		if err != nil {
			return err
		}
		probe, err := c.Function(module, "shunter_probe")
		for i := 0; i < len(transfers) && err == nil; i++ {
			err = c.Launch(probe, 1, lanes, ProbeBytes, d.stream, mem.BytesOf(&transfers[i]))
		}
		// Unloading would wait for a kernel that hangs.
		if late := c.Synchronize(ctx, d.stream); late != nil {
			return errors.Join(err, late)
		}
		return errors.Join(err, c.UnloadModule(module))
	})
}
