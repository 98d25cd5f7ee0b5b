// Package engine is one rank of a group: it sets the rank up, checks each call,
// has package round turn it into steps, and gives those to the device.
//
// Calls on a GPU only queue work. Their failures come back from Sync, from
// Check, or from a later call, which is then made all the same.
package engine

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/shunter-ep/shunter/internal/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cpu"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/proxy"
	"github.com/shunter-ep/shunter/internal/round"
)

// Join makes the caller one rank of a group, and returns once all ranks have.
func Join(ctx context.Context, s Settings) (*Group, error) {
	if err := s.Resolve(); err != nil {
		return nil, err
	}
	if s.Size == 0 {
		launch, ok, err := cluster.FromLauncher(s.Getenv)
		if err != nil {
			return nil, err
		}
		if s.Size = 1; ok {
			s.Rank, s.Size, s.Addr = launch.Rank, launch.Size, cmp.Or(s.Addr, launch.Addr)
		}
	}
	config, err := s.cluster()
	if err != nil {
		return nil, err
	}
	member, err := cluster.Join(ctx, config)
	if err != nil {
		return nil, err
	}
	return start(ctx, member, s)
}

// JoinLocal returns all Size ranks of a group, for goroutines of this process.
func JoinLocal(ctx context.Context, s Settings) ([]*Group, error) {
	if err := s.Resolve(); err != nil {
		return nil, err
	}
	config, err := s.cluster()
	if err != nil {
		return nil, err
	}
	members, err := cluster.Local(ctx, config)
	if err != nil {
		return nil, err
	}
	groups, failures := make([]*Group, s.Size), make([]error, s.Size)
	var joining sync.WaitGroup
	for rank, member := range members {
		joining.Go(func() { groups[rank], failures[rank] = start(ctx, member, s) })
	}
	joining.Wait()
	if err = cmp.Or(failures...); err == nil {
		return groups, nil
	}
	for _, g := range groups {
		if g != nil {
			_ = g.Close()
		}
	}
	return nil, err
}

func (s *Settings) cluster() (cluster.Config, error) {
	if s.Size < 1 || s.Size > layout.MaxRanks {
		return cluster.Config{}, fmt.Errorf("the number of ranks is %d, but must be from 1 to %d", s.Size, layout.MaxRanks)
	}
	return cluster.Config{
		Rank: s.Rank, Size: s.Size, Addr: s.Addr, Secret: s.Secret, AllGather: s.AllGather,
		Timeout: s.Timeout, RanksPerNode: s.RanksPerNode, NodeSizes: s.NodeSizes,
		Settings: s.shared(), Getenv: s.Getenv,
	}, nil
}

// start sets a rank up. It takes the member over.
func start(ctx context.Context, member *cluster.Member, s Settings) (*Group, error) {
	g := &Group{member: member, settings: s}
	if err := g.setUp(ctx); err != nil {
		return nil, errors.Join(err, g.Close())
	}
	if err := g.startRecorder(ctx); err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

// card is what each rank tells the others about itself.
type card struct {
	Kind, UUID string
	Heap       int64
	Granule    int64
	// Crowded is set on a CPU that has no core to spare for the proxy.
	Crowded bool `json:",omitempty"`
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
	if bells, _ := g.bells(); bells == proxy.Carried {
		mine.Crowded = true
	}
	if g.member.Rank() == 0 {
		mine.Nonce = rand.Text()
	}
	cards, err := gather(ctx, g.member, mine)
	if err != nil {
		return err
	}
	g.nonce = cards[0].Nonce
	budget := round.Budget{HostMail: info.Kind == device.CPU}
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
	budget.Topology = round.NewTopology(g.member.Nodes())
	budget.HostMail = budget.HostMail || budget.Nodes() > 1
	if g.heap, err = budget.Divide(g.budgetBytes(budget)); err != nil {
		return err
	}
	g.scheduler = round.Scheduler{Budget: budget, Room: g.heap.Room}
	if err := g.chooseNetwork(ctx); err != nil {
		return err
	}
	g.scheduler.WaveBytes = waveBytes(cards, budget.Nodes())
	g.scheduler.Lockstep = info.Kind == device.CUDA && budget.Nodes() == 1
	if err := g.mapHeaps(ctx); err != nil {
		return err
	}
	if err := g.connect(ctx); err != nil {
		return err
	}
	g.monitor = startMonitor(g)
	g.member.OnGone(g.markGone)
	return g.member.Agree(ctx, g.device.Start(&g.tables, g.settings.FirstRound, g.network.rung))
}

// waveBytes returns the size of the rows of a bulk call's waves, at most.
func waveBytes(cards []card, nodes int) int64 {
	switch kind := cards[0].Kind; {
	case nodes > 1 && slices.ContainsFunc(cards, func(c card) bool { return c.Crowded }):
		return 256 << 10 // Nothing overlaps, and the network's buffers need the cache too.
	case nodes > 1 && kind == device.CPU:
		return 2 << 20 // A wave outlasts the waking of the proxy.
	case kind == device.CPU:
		return 1 << 20 // A wave is still in the cache when its readers come.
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

func (g *Group) openDevice() error {
	s, kernels := &g.settings, g.settings.Kernels
	if kernels == Auto {
		kernels = ""
	}
	if s.Device != device.CPU {
		options := cuda.Options{Kernels: kernels, Ordinal: s.GPU}
		for rank := range g.member.Size() {
			if rank < g.member.Rank() && g.member.Host(rank) == g.member.Host(g.member.Rank()) {
				options.Turn++
			}
			options.Crowded = options.Crowded || rank != g.member.Rank() && g.member.SameProcess(rank)
		}
		gpu, err := cuda.Open(options)
		if err == nil {
			g.device = gpu
			return nil
		}
		if s.Device == device.CUDA || !errors.Is(err, cuda.ErrNoGPU) {
			return err
		}
	}
	host, err := cpu.Open(kernels)
	if err == nil {
		g.device = host
	}
	return err
}

// shareGPUs keeps ranks apart whose GPUs cannot reach each other, and settles
// how ranks that have one GPU between them wait.
func (g *Group) shareGPUs(ctx context.Context, cards []card, budget *round.Budget) error {
	unreachable, err := g.tryPeers(ctx, cards, budget.Granule)
	if err != nil {
		return err
	}
	if err := g.member.Split(ctx, func(rank int) bool { return !unreachable[rank] }); err != nil {
		return err
	}
	mine, together := cards[g.member.Rank()], 0
	for rank, theirs := range cards {
		switch {
		case theirs.UUID != mine.UUID:
		case g.member.SameProcess(rank):
			together++
		default:
			mine.SharesGPU = true
			g.tables.Gated = 1
		}
	}
	if err := g.member.Agree(ctx, cuda.CheckQueues(together)); err != nil {
		return err
	}
	cards, err = gather(ctx, g.member, mine)
	for _, theirs := range cards {
		budget.HostMail = budget.HostMail || theirs.SharesGPU
	}
	return err
}

// tryPeers is collective, and marks the ranks of this node whose GPU's memory
// this rank cannot use. Only mapping some shows that for a GPU that it cannot see.
func (g *Group) tryPeers(ctx context.Context, cards []card, bytes int64) ([]bool, error) {
	unreachable, uuid := make([]bool, len(cards)), cards[g.Rank()].UUID
	if !slices.ContainsFunc(cards, func(theirs card) bool { return theirs.UUID != uuid }) {
		return unreachable, nil
	}
	key := func(rank int) string { return fmt.Sprint(g.nonce, " peer ", rank) }
	own, err := g.device.Create(key(g.Rank()), bytes, 0)
	if err == nil {
		defer own.Close()
	}
	if err := g.member.Agree(ctx, err); err != nil {
		return nil, err
	}
	var cause error
	err = g.member.Share(ctx, []*os.File{own.File()}, func(rank int, files []*os.File) error {
		if cards[rank].UUID == uuid {
			return nil
		}
		failure := errors.New("the GPUs have no peer access")
		if g.device.Reaches(cards[rank].UUID) {
			var theirs device.Segment
			if theirs, failure = g.device.Open(key(rank), files[0], bytes); failure == nil {
				return theirs.Close()
			}
		}
		unreachable[rank], cause = true, cmp.Or(cause, failure)
		return nil
	})
	if cause != nil {
		g.settings.Log.Warn("ranks of one host cannot map each other's GPU memory, so their rows go through the network",
			"rank", g.Rank(), "peer", slices.Index(unreachable, true), "reason", cause)
	}
	return unreachable, err
}

// gather returns every rank's value, in rank order.
func gather[T any](ctx context.Context, member *cluster.Member, mine T) ([]T, error) {
	message, err := json.Marshal(mine)
	if err != nil {
		return nil, err
	}
	messages, err := member.AllGather(ctx, message)
	if err != nil {
		return nil, err
	}
	all := make([]T, len(messages))
	for rank, message := range messages {
		if err := json.Unmarshal(message, &all[rank]); err != nil {
			return nil, fmt.Errorf("rank %d is at another point of set-up: %w", rank, err)
		}
	}
	return all, nil
}
