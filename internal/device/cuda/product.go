package cuda

import (
	_ "embed" // The kernel is embedded as PTX.
	"errors"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

//go:generate nvcc -std=c++17 -ptx -arch=compute_80 -o kernels/product.ptx kernels/product.cu

//go:embed kernels/product.ptx
var productPTX string

// A Product stands in for the experts' matrix product in a benchmark. Its methods need the GPU's context to be current.
type Product struct {
	// Blocks is the number of SMs that it takes, and so what a signal shows once its expert is finished.
	Blocks int

	context     *driver.Context
	module      driver.Module
	function    driver.Function
	sharedBytes int
}

// NewProduct returns one that leaves that many SMs to others.
func (d *Device) NewProduct(c *driver.Context, spareSMs int) (*Product, error) {
	properties, err := c.Device().Properties()
	if err != nil {
		return nil, err
	}
	// With all the shared memory of an SM, a block has it to itself, as a real product's does.
	p := &Product{Blocks: max(d.share.sms-spareSMs, 1), context: c, sharedBytes: properties.SharedBytes}
	if p.module, err = c.LoadModule(productPTX); err != nil {
		return nil, err
	}
	if p.function, err = c.Function(p.module, "shunter_product"); err == nil {
		err = c.SetMaxDynamicShared(p.function, p.sharedBytes)
	}
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

// Launch queues the kernel.
func (p *Product) Launch(work *layout.Product, s driver.Stream) error {
	return p.context.Launch(p.function, p.Blocks, lanes, p.sharedBytes, s, mem.BytesOf(work))
}

// Close unloads it.
func (p *Product) Close() error { return p.context.UnloadModule(p.module) }
