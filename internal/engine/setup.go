package engine

import (
	"context"
	"crypto/rand"
	"fmt"
	"runtime"
	"slices"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/network/proxy"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// card is what each rank tells the others about itself.
type card struct {
	Kind, UUID string
	Heap       int64
	Granule    int64
	// Crowded is set on a CPU that has no core to spare for the proxy.
	Crowded bool `json:",omitempty"`
	// SharesCore is set if the rank's host or process has fewer cores than ranks.
	SharesCore bool `json:",omitempty"`
	// SharesGPU is set if a rank of another process has the same GPU.
	SharesGPU bool `json:",omitempty"`
	// Nonce, from rank 0, tells this group's segments from those of others.
	Nonce string `json:",omitempty"`
}

func (g *Group) setUp(ctx context.Context) error {
	if err := g.member.Agree(ctx, g.openDevice()); err != nil {
		return err
	}
	info := g.device.Info()
	mine := card{Kind: info.Kind, UUID: info.UUID, Heap: g.settings.Heap, Granule: info.Granule}
	if doorbells, _ := g.doorbells(); doorbells == proxy.Inline {
		mine.Crowded = true
	}
	inProcess, onHost := g.neighbours()
	mine.SharesCore = inProcess > runtime.GOMAXPROCS(0) || onHost > runtime.NumCPU()
	if g.member.Rank() == 0 {
		mine.Nonce = rand.Text()
	}
	cards, err := cluster.Gather(ctx, g.member, mine)
	if err != nil {
		return err
	}
	g.nonce = cards[0].Nonce
	budget := round.Budget{HostMailbox: info.Kind == device.CPU}
	for rank, theirs := range cards {
		if err := g.sameAs(cards[0], theirs, rank); err != nil {
			return err
		}
		budget.Granule = max(budget.Granule, theirs.Granule)
	}
	if info.Kind == device.CUDA {
		if err := g.shareGPUs(ctx, cards, &budget); err != nil {
			return err
		}
	}
	budget.Topology = g.wholeTopology()
	budget.HostMailbox = budget.HostMailbox || budget.Nodes() > 1
	err = g.abide(charter{
		Nonce: g.nonce, Kind: info.Kind, Heap: g.budgetBytes(budget), Granule: budget.Granule,
		HostMailbox: budget.HostMailbox, WaveBytes: waveBytes(cards, budget.Nodes()),
	})
	if err == nil {
		g.scheduler.Staged, err = g.chooseNetwork(ctx)
	}
	if err != nil {
		return err
	}
	g.charter.Staged = g.scheduler.Staged
	return g.open(ctx, g.settings.FirstRound)
}

// wholeTopology returns the group's topology while no rank is lost.
func (g *Group) wholeTopology() *round.Topology {
	t := round.NewTopology(g.member.Nodes())
	if g.settings.Shrink {
		return t.WithStandbys()
	}
	return t
}

// A charter holds what the first set-up has settled for the life of the group.
type charter struct {
	Nonce, Kind              string
	Heap, Granule, WaveBytes int64
	HostMailbox, Staged      bool
}

// abide divides the heap by a charter, and fills in the tables' fixed part.
func (g *Group) abide(c charter) (err error) {
	budget := round.Budget{Topology: g.wholeTopology(), Granule: c.Granule, HostMailbox: c.HostMailbox}
	if g.heap, err = budget.Divide(c.Heap); err != nil {
		return err
	}
	g.charter, g.nonce = c, c.Nonce
	g.scheduler = round.Scheduler{
		Budget: budget, Room: g.heap.Room, Staged: c.Staged, WaveBytes: c.WaveBytes, Shrinks: g.settings.Shrink,
		Lockstep: c.Kind == device.CUDA && budget.Nodes() == 1,
	}
	g.fixTables()
	return nil
}

// open is collective, and ends a set-up or a recovery: it makes all that lasts for
// one epoch, and starts the device at a round.
func (g *Group) open(ctx context.Context, first layout.Round) error {
	g.first, g.retired = first, false
	if err := g.mapHeaps(ctx); err != nil {
		return err
	}
	g.resetControl()
	if err := g.connect(ctx); err != nil {
		return err
	}
	monitor := startMonitor(g)
	g.swap(func() { g.monitor = monitor })
	g.member.OnGone(monitor.peerGone)
	if err := g.member.Agree(ctx, g.device.Start(&g.tables, first, g.network.rung)); err != nil {
		return err
	}
	g.epoch = g.member.Epoch() + 1
	return g.startRecorder(ctx)
}

// waveBytes returns the size of the rows of a bulk call's waves, at most.
func waveBytes(cards []card, nodes int) int64 {
	switch kind := cards[0].Kind; {
	case nodes > 1 && slices.ContainsFunc(cards, func(c card) bool { return c.Crowded }):
		return 256 << 10 // Nothing overlaps, and the network's buffers need the cache too.
	case nodes > 1 && kind == device.CPU:
		return 2 << 20 // A wave outlasts the waking of the proxy.
	case kind == device.CPU && slices.ContainsFunc(cards, func(c card) bool { return c.SharesCore }):
		return 1 << 20 // Each wave costs a switch of threads.
	case kind == device.CPU:
		return 256 << 10 // A rank's slots fit in its core's own cache.
	case nodes > 1:
		return 8 << 20 // One wave travels while the next is packed.
	}
	return 64 << 20 // Ranks that drift apart no longer read a row while it is in the cache.
}

// sameAs returns how a rank's card is at odds with rank 0's, if it is.
func (g *Group) sameAs(first, theirs card, rank int) error {
	differ := func(setting string, a, b any) error {
		return fmt.Errorf("%s must be the same on all ranks, but is %v on %s and %v on %s", setting, a, g.name(0), b, g.name(rank))
	}
	switch {
	case theirs.Kind != first.Kind:
		return differ("SHUNTER_DEVICE", first.Kind, theirs.Kind)
	case theirs.Heap != first.Heap:
		return differ("SHUNTER_HEAP", first.Heap, theirs.Heap)
	}
	return nil
}

// DefaultHeap returns the budget of a rank that sets none, on that kind of device.
func DefaultHeap(kind string) int64 {
	if kind == device.CPU {
		return defaultCPUHeap
	}
	return defaultGPUHeap
}

func (g *Group) budgetBytes(budget round.Budget) int64 {
	bytes := g.settings.Heap
	switch {
	case bytes == 0:
		return max(DefaultHeap(g.device.Info().Kind), budget.Minimum())
	case g.settings.RaiseHeap:
		return max(bytes, budget.Minimum())
	}
	return bytes
}
