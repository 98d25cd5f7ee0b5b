package engine

import (
	"context"
	"crypto/rand"
	"fmt"
	"runtime"
	"slices"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/network/proxy"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// peerInfo is what each rank tells the others about itself at set-up.
type peerInfo struct {
	Kind    string
	Heap    int64
	Granule int64
	// Crowded is set on a CPU that has no core to spare for the proxy.
	Crowded bool `json:",omitempty"`
	// SharesCore is set if the rank's host or process has fewer cores than ranks.
	SharesCore bool `json:",omitempty"`
	// GPU names the rank's GPU.
	GPU string `json:",omitempty"`
	// Concurrent is set if the device can run two steps at the same time.
	Concurrent bool `json:",omitempty"`
	// Nonce, from rank 0, tells this group's segments from those of others.
	Nonce string `json:",omitempty"`
}

func (g *Group) setUp(ctx context.Context) error {
	if err := g.member.Agree(ctx, g.openDevice()); err != nil {
		return err
	}
	info := g.device.Info()
	mine := peerInfo{Kind: info.Kind, GPU: info.UUID, Heap: g.settings.Heap, Granule: info.Granule, Concurrent: info.Concurrent}
	if doorbells, _ := g.network.doorbells(); doorbells == proxy.Inline {
		mine.Crowded = true
	}
	inProcess, onHost := g.neighbours()
	mine.SharesCore = inProcess > runtime.GOMAXPROCS(0) || onHost > runtime.NumCPU()
	if g.member.Rank() == 0 {
		mine.Nonce = rand.Text()
	}
	infos, err := cluster.Gather(ctx, g.member, mine)
	if err != nil {
		return err
	}
	g.params.Nonce = infos[0].Nonce
	budget := round.Budget{HostMailbox: info.Kind == device.CPU, Forwards: g.settings.Forwarding()}
	for rank, theirs := range infos {
		if err := g.sameAs(infos[0], theirs, rank); err != nil {
			return err
		}
		budget.Granule = max(budget.Granule, theirs.Granule)
	}
	if info.Kind == device.CUDA {
		g.params.Granule = budget.Granule
		if budget.HostMailbox, err = g.joinGPUs(ctx); err != nil {
			return err
		}
	}
	budget.Topology = g.wholeTopology()
	budget.HostMailbox = budget.HostMailbox || budget.Nodes() > 1
	params := parameters{
		Nonce: g.params.Nonce, Kind: info.Kind, Heap: g.budgetBytes(budget), Granule: budget.Granule,
		HostMailbox: budget.HostMailbox, WaveBytes: waveBytes(infos, budget.Nodes()),
		// Ranks that cannot reach each other's GPU memory cannot read a relay's rows there either.
		Paths: g.params.Paths, Staged: g.params.Paths.Peer == PathHost,
	}
	params.chooseOverlap(&g.settings, infos, budget.Topology)
	err = g.adopt(params)
	if err == nil {
		g.params.Staged, err = g.network.chooseTransport(ctx)
	}
	if err != nil {
		return err
	}
	g.params.Paths.GPUDirect = info.Kind == device.CUDA && budget.Nodes() > 1 && !g.params.Staged
	return g.open(ctx, g.settings.FirstRound)
}

// parameters are what the first set-up has decided for the life of the group.
type parameters struct {
	Nonce, Kind              string
	Heap, Granule, WaveBytes int64
	HostMailbox, Staged      bool
	Paths                    Paths
	// Linked is set if every rank has a GPU of its own, and some share a node.
	Linked bool
	// Streams is as in a layout.Group.
	Streams      bool
	OverlapBytes int64
}

// adopt divides the heap as the parameters say, and fills in the fixed part of the tables.
func (g *Group) adopt(c parameters) (err error) {
	budget := round.Budget{Topology: g.wholeTopology(), Granule: c.Granule, HostMailbox: c.HostMailbox, Forwards: g.settings.Forwarding()}
	if g.heap.Heap, err = budget.Divide(c.Heap); err != nil {
		return err
	}
	g.params = c
	g.scheduler = round.Scheduler{
		Budget: budget, Room: g.heap.Room, WaveBytes: c.WaveBytes, OverlapBytes: c.OverlapBytes, Shrinks: g.settings.Shrink,
		Lockstep: c.Kind == device.CUDA && budget.Nodes() == 1,
	}
	g.heap.fixTables()
	return nil
}

// open is collective, and is the last stage of a set-up or a recovery. It makes everything
// that lasts for one epoch, and starts the device at the given round.
func (g *Group) open(ctx context.Context, first layout.Round) error {
	defer g.network.nearNICs()()
	g.detached = false
	if err := g.heap.mapAll(ctx); err != nil {
		return err
	}
	g.control.reset(g.heap.tables.ControlBlock.At(0))
	if err := g.network.connect(ctx, first); err != nil {
		return err
	}
	g.recorder.proxy.Store(g.network.proxy)
	g.control.proxy.Store(g.network.proxy)
	monitor := startMonitor(g, first)
	g.withEpoch(func() { g.health.monitor = monitor })
	g.member.OnGone(monitor.peerGone)
	if err := g.member.Agree(ctx, g.device.Start(&g.heap.tables, first, g.network.doorbell())); err != nil {
		return err
	}
	if g.params.Linked && g.settings.Mirror == nil {
		if err := g.member.Agree(ctx, g.measureLink(ctx)); err != nil {
			return err
		}
	}
	g.epoch = g.member.Epoch() + 1
	return g.recorder.start(ctx, g.Transport())
}

// waveBytes returns the most bytes of rows that one wave of a large call may have.
func waveBytes(infos []peerInfo, nodes int) int64 {
	switch kind := infos[0].Kind; {
	case nodes > 1 && slices.ContainsFunc(infos, func(c peerInfo) bool { return c.Crowded }):
		return 256 << 10 // Nothing overlaps, and the network's buffers need the cache too.
	case nodes > 1 && kind == device.CPU:
		return 2 << 20 // A wave outlasts the waking of the proxy.
	case kind == device.CPU && slices.ContainsFunc(infos, func(c peerInfo) bool { return c.SharesCore }):
		return 1 << 20 // Each wave costs a switch of threads.
	case kind == device.CPU:
		return 256 << 10 // A rank's slots fit in its core's own cache.
	case nodes > 1:
		return 8 << 20 // One wave travels while the next is packed.
	}
	return 64 << 20 // Ranks that drift apart no longer read a row while it is in the cache.
}

// sameAs returns an error if a rank differs from rank 0 in a setting that must be the same.
func (r *rankInfo) sameAs(first, theirs peerInfo, rank int) error {
	differ := func(setting string, a, b any) error {
		return fmt.Errorf("%s must be the same on all ranks, but is %v on %s and %v on %s", setting, a, r.name(0), b, r.name(rank))
	}
	switch {
	case theirs.Kind != first.Kind:
		return differ("SHUNTER_DEVICE", first.Kind, theirs.Kind)
	case theirs.Heap != first.Heap:
		return differ("SHUNTER_HEAP", first.Heap, theirs.Heap)
	}
	return nil
}

func (r *rankInfo) budgetBytes(budget round.Budget) int64 {
	bytes := r.settings.Heap
	switch {
	case bytes == 0:
		return max(config.DefaultHeap(r.device.Info().Kind), budget.Minimum())
	case r.settings.RaiseHeap:
		return max(bytes, budget.Minimum())
	}
	return bytes
}
