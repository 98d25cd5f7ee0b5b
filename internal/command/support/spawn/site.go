package spawn

import (
	"cmp"
	"errors"
	"runtime"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// Site is what a command knows of its ranks and this host before it allocates.
type Site struct {
	// Device is device.CPU or device.CUDA.
	Device string
	// Nodes has the node of every rank, and Here lists the ranks of this host.
	Nodes, Here []int
	// Processes is set if each rank has its own. Launched is set if a launcher
	// started them, and so each prepares the job for itself.
	Processes, Launched bool
	// HeapBytes is what each rank has yet to allocate for its heap.
	HeapBytes int64
	// HostBytes is the host's free memory. GPUBytes is that of the first of the
	// GPUs, which the ranks of this host take in turn.
	HostBytes, GPUBytes int64
	GPUs                int
}

// prepareSite describes the ranks that this process is about to start, and puts them
// in the settings. Until release is called it holds the GPU's context, which is
// slow to make again.
func prepareSite(f *Flags, s *engine.Settings) (site *Site, release func(), err error) {
	site, release = &Site{Device: device.CPU, Processes: f.Processes}, func() {}
	if s.Device != device.CPU {
		switch err := cuda.Load(!f.Processes); {
		case err == nil:
			hold, err := site.inspect(0)
			if err != nil {
				return nil, nil, err
			}
			release = func() { _ = hold.Close() }
		case s.Device == device.CUDA || !errors.Is(err, cuda.ErrNoGPU):
			return nil, nil, err
		}
	}
	sizes, err := f.nodeSizes(s.RanksPerNode, func(nodes int) int {
		if site.Device == device.CUDA {
			return max(8/nodes, 1)
		}
		return max(min(runtime.GOMAXPROCS(0), 8)/nodes, 2)
	})
	if err != nil {
		release()
		return nil, nil, err
	}
	for node, size := range sizes {
		for range size {
			site.Here, site.Nodes = append(site.Here, len(site.Nodes)), append(site.Nodes, node)
		}
	}
	s.Device, s.Size = site.Device, len(site.Nodes)
	SetNodes(s, sizes)
	site.HeapBytes, site.HostBytes = cmp.Or(s.Heap, config.DefaultHeap(site.Device)), shm.Available()
	return site, release, nil
}

// inspect notes a GPU's free memory, and returns a hold on its context.
func (s *Site) inspect(ordinal int) (*driver.Context, error) {
	gpu, err := driver.GetDevice(ordinal)
	if err != nil {
		return nil, err
	}
	hold, err := driver.Open(gpu)
	if err != nil {
		return nil, err
	}
	if err = hold.Enter(); err == nil {
		s.GPUBytes, _, err = hold.MemGetInfo()
		hold.Leave()
	}
	if err == nil {
		s.GPUs, err = driver.DeviceCount()
	}
	if err != nil {
		return nil, errors.Join(err, hold.Close())
	}
	s.Device = device.CUDA
	return hold, nil
}

// joined describes a group that a launcher's processes have made.
func joined(g *engine.Group) (*Site, error) {
	member, info := g.Member(), g.Device().Info()
	site := &Site{Device: info.Kind, Nodes: g.Topology().Node, Processes: true, Launched: true, HostBytes: shm.Available()}
	for rank := range g.Size() {
		if member.Host(rank) == member.Host(g.Rank()) {
			site.Here = append(site.Here, rank)
		}
	}
	if info.Kind == device.CPU {
		return site, nil
	}
	hold, err := site.inspect(info.Ordinal)
	if err != nil {
		return nil, err
	}
	// A process that is shown one GPU may have it to itself.
	if site.GPUs == 1 {
		site.GPUs = len(site.Here)
	}
	return site, hold.Close()
}
