package bench

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// pcieCopyBytes is large enough for a copy to reach the rate of the link.
const pcieCopyBytes = 64 << 20

// pcieRates are those of one GPU's copy engine to and from pinned memory, in GB/s.
type pcieRates struct {
	ToHost   float64 `json:"to_host_gbps"`
	FromHost float64 `json:"from_host_gbps"`
}

// pcieFigures compares the calls with the PCIe link, for one node whose slots lie in host
// memory. Each row crosses that link twice: to its slot, and from there to each reader.
func (c *localRanks) pcieFigures(ctx context.Context, result *report, t rowCounts) error {
	if c.ranks[0].Paths().Peer != engine.PathHost || c.nodes() > 1 {
		return nil
	}
	c.progress.Begin("measuring the PCIe rate")
	var rates pcieRates
	var err error
	if c.ranks[0].Rank() == 0 {
		rates, err = c.measurePCIe(ctx)
	}
	if err := c.agree(ctx, err); err != nil {
		return err
	}
	uuids, err := gather(ctx, c, func(r *rank) string { return r.Device().Info().UUID })
	slices.Sort(uuids)
	gpus := float64(len(slices.Compact(uuids)))
	floor := func(least ideal) *float64 {
		return new((ratio(float64(least.toSlots), rates.ToHost) + ratio(float64(least.peer), rates.FromHost)) / 1e3 / gpus)
	}
	result.PCIe, result.Dispatch.PCIeUs, result.Combine.PCIeUs = &rates, floor(c.idealDispatch(t)), floor(c.idealCombine(t))
	return err
}

func (c *localRanks) measurePCIe(ctx context.Context) (rates pcieRates, err error) {
	g, r := c.gpus, c.ranks[0]
	host, err := device.HostSegment(shm.Create(pcieCopyBytes))
	if err == nil {
		host, err = r.Device().Pin(host, pcieCopyBytes)
	}
	if err != nil {
		return rates, err
	}
	onGPU, err := r.Alloc(pcieCopyBytes)
	best := func(to, from mem.Addr) float64 {
		move := func() error { return g.cuda.MemcpyAsync(to, from, pcieCopyBytes, g.stream) }
		var times samples
		if err == nil {
			times, err = c.repeat(ctx, nil, copies, func() (time.Duration, error) { return g.alone(ctx, move) })
		}
		if err != nil {
			return 0
		}
		return ratio(pcieCopyBytes/1e3, micros(times[0]))
	}
	rates = pcieRates{ToHost: best(host.Addr(), onGPU.Addr), FromHost: best(onGPU.Addr, host.Addr())}
	return rates, errors.Join(err, r.Free(onGPU), host.Close())
}
