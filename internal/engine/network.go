package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"syscall"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cpu"
	"github.com/shunter-ep/shunter/internal/network/proxy"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/choose"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// network is the rank's way to other nodes. It is nil on a single node.
type network struct {
	choice *choose.Choice
	// bare is the endpoint without Settings.WrapEndpoint. It and the proxy, which
	// owns it, are nil until the rank is connected.
	bare  transport.Endpoint
	proxy *proxy.Proxy
	// pastBytes were sent in earlier epochs.
	pastBytes int64
	closed    bool
}

// chooseNetwork is collective, and returns whether rows are to be staged.
func (g *Group) chooseNetwork(ctx context.Context) (staged bool, _ error) {
	if g.scheduler.Nodes() == 1 {
		return false, nil
	}
	s, info := &g.settings, g.device.Info()
	var trial *transport.Region
	if info.Kind == device.CUDA && s.Transport != choose.TCP && !g.scheduler.Staged {
		segment, err := g.device.Create(fmt.Sprint(g.nonce, " trial ", g.member.Epoch(), " ", g.Rank()), info.Granule, 0)
		if err == nil {
			region, release := g.GPURegion(segment, info.Granule)
			trial = &region
			defer segment.Close()
			defer release()
		}
		if err := g.member.Agree(ctx, err); err != nil {
			return false, err
		}
	}
	log := s.Log
	if g.member.Epoch() > 0 {
		log = slog.New(slog.DiscardHandler) // It has all been said at set-up.
	}
	choice, err := choose.Transport(ctx, transport.Job{
		Rank: g.Rank(), Group: g.member, Secret: g.member.Secret(), Listen: g.member.Address(),
		Rails: s.Rails, GPU: info.BusID, Getenv: s.Getenv, Timeout: max(s.Timeout, s.SetUpTimeout), Log: log,
	}, s.Transport, trial)
	if err != nil {
		return false, err
	}
	n := &network{choice: choice, pastBytes: g.NetworkBytes()}
	g.swap(func() { g.network = n })
	return info.Kind == device.CUDA && !choice.DirectGPU, nil
}

// GPURegion describes a segment of GPU memory to the NICs: as a dma-buf if it
// can be one, and otherwise for nvidia-peermem. Call release once it is registered.
func (g *Group) GPURegion(segment device.Segment, bytes int64) (region transport.Region, release func()) {
	region = transport.Region{Addr: segment.Addr(), Bytes: bytes, GPU: true, Ordinal: g.device.Info().Ordinal, DmabufFD: -1}
	if exporter, ok := segment.(interface{ DMABuf() (int, error) }); ok {
		fd, err := exporter.DMABuf()
		if err == nil {
			region.DmabufFD = fd
			return region, func() { _ = syscall.Close(fd) }
		}
		g.settings.Log.Debug("GPU memory cannot be a dma-buf", "rank", g.Rank(), "reason", err)
	}
	return region, func() {}
}

// connect is collective, and links the rank to other nodes.
func (g *Group) connect(ctx context.Context) error {
	n := g.network
	if n == nil {
		return nil
	}
	local := g.scheduler.Local[g.Rank()]
	regions := []transport.Region{
		proxy.ControlRegion: {Addr: g.control[local].Addr(), Bytes: g.heap.ControlBytes},
		proxy.WireRegion:    {Addr: g.wire[local].Addr(), Bytes: g.heap.WireBytes},
	}
	if n.choice.DirectGPU {
		var release func()
		regions[proxy.WireRegion], release = g.GPURegion(g.wire[local], g.heap.WireBytes)
		defer release()
	}
	bare, err := n.choice.Connect(ctx, g.scheduler.Linked(g.Rank()), regions)
	if err != nil {
		return err
	}
	endpoint := bare
	if wrap := g.settings.WrapEndpoint; wrap != nil {
		endpoint = wrap(g.Rank(), bare)
	}
	doorbells, alone := g.doorbells()
	config := proxy.Config{
		Group: &g.tables, Topology: g.scheduler.Topology, Control: g.control[local].Addr(), First: g.first, Alone: alone,
		SharedPorts: n.choice.Name == choose.Fabric,
		Warn:        func(peer int, cause error) { g.settings.Log.Warn(g.railWarning(peer, cause)) },
	}
	started, err := proxy.Start(config, endpoint, doorbells)
	if err != nil {
		return errors.Join(err, endpoint.Close())
	}
	g.swap(func() { n.proxy = started })
	if doorbells == proxy.Inline {
		g.device.(*cpu.Device).Employ(n.proxy)
	}
	n.bare = bare
	g.recorder.proxy.Store(n.proxy)
	return nil
}

func (g *Group) railWarning(peer int, cause error) string {
	return fmt.Sprintf("shunter: a rail between %s and %s has failed, and the others carry its share: %v; check the ports, cable and switch of that rail",
		g.name(g.Rank()), g.name(peer), cause)
}

// neighbours counts the ranks in this one's process and on its host, itself included.
func (g *Group) neighbours() (inProcess, onHost int) {
	for rank := range g.Size() {
		if g.member.SameProcess(rank) {
			inProcess++
		}
		if g.member.Host(rank) == g.member.Host(g.Rank()) {
			onHost++
		}
	}
	return inProcess, onHost
}

// doorbells says how the proxy is to learn of a round, which depends on whether each
// rank can have a second core for it, and whether this rank is alone in its process.
func (g *Group) doorbells() (_ proxy.Mode, alone bool) {
	inProcess, onHost := g.neighbours()
	alone, crowded := inProcess == 1, 2*inProcess > runtime.GOMAXPROCS(0)
	switch _, onCPU := g.device.(*cpu.Device); {
	case onCPU && (crowded || 2*onHost > runtime.NumCPU()):
		return proxy.Inline, alone
	case onCPU:
		return proxy.Notified, alone
	case crowded:
		return proxy.Polling, alone
	}
	// A spinning proxy gives way to other processes, but not to other goroutines.
	return proxy.Spinning, alone
}

func (n *network) connected() bool { return n != nil && n.proxy != nil }

func (n *network) rung() {
	if n.connected() {
		n.proxy.Ring()
	}
}

func (n *network) failure() error {
	if !n.connected() {
		return nil
	}
	return n.proxy.Failure()
}

func (n *network) close(ctx context.Context) error {
	if !n.connected() || n.closed {
		return nil
	}
	n.closed = true
	return n.proxy.Close(ctx)
}

// NetworkBytes returns the bytes that this rank has handed to the transport,
// headers included. The last round's may still be on their way there when a
// call returns; they are all counted once every rank has returned from it.
func (g *Group) NetworkBytes() (bytes int64) {
	g.swap(func() {
		if n := g.network; n.connected() {
			bytes = n.pastBytes + n.proxy.Bytes()
		} else if n != nil {
			bytes = n.pastBytes
		}
	})
	return bytes
}

// Transport returns the name of the transport between nodes, or "" on one node.
func (g *Group) Transport() (name string) {
	g.swap(func() {
		if g.network != nil {
			name = g.network.choice.Name
		}
	})
	return name
}

// BareTime is collective, and returns how long the transport alone takes to send
// that many bytes over each of this rank's links while it receives as many. It
// overwrites the slots, so every call must have finished, on every stream.
func (g *Group) BareTime(ctx context.Context, bytesPerLink int64) (time.Duration, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	n := g.network
	if n == nil {
		return 0, errors.New("shunter: a group on one node has no transport to time")
	}
	if g.closed {
		return 0, ErrClosed
	}
	ctx, cancel := clock.WithTimeout(ctx, g.settings.Timeout)
	defer cancel()
	err := g.sync(ctx, g.device.Stream())
	if err == nil && (g.calls[0].pending || g.calls[1].pending) {
		err = errors.New("the transport cannot be timed before every call has been received")
	}
	if err := g.member.Agree(ctx, err); err != nil {
		return 0, err
	}
	sizes, err := cluster.Gather(ctx, g.member, bytesPerLink)
	if err != nil {
		return 0, err
	}
	first := 0
	for g.member.Lost(first) {
		first++
	}
	for rank, bytes := range sizes {
		if !g.member.Lost(rank) && (bytes != sizes[first] || bytes < 0) {
			return 0, fmt.Errorf("shunter: the bytes to time must be the same on all ranks and not negative, but are %d on %s and %d on %s", sizes[first], g.name(first), bytes, g.name(rank))
		}
	}
	defer n.proxy.Resume()
	if err := n.meet(ctx, g, n.proxy.Pause(ctx)); err != nil {
		return 0, err
	}
	half := g.heap.WireBytes / 2
	elapsed, err := transport.Measure(ctx, n.bare, transport.Load{
		Peers: g.scheduler.Linked(g.Rank()), BytesPerPeer: bytesPerLink, WindowBytes: half,
		Src: transport.Place{Region: proxy.WireRegion}, Dst: transport.Place{Region: proxy.WireRegion, Offset: half},
	})
	if err := n.meet(ctx, g, err); err != nil {
		// Writes may still be under way, and a round would take them for its own.
		g.failure = broken(diagnosis.CauseLink, nil, diagnosis.Step{}, err.Error()+thenRecover, err)
		return 0, g.failure
	}
	return elapsed, nil
}

// meet is a barrier for ranks whose proxies are paused. A peer's last write may
// need this rank to poll, so it does until all have come, and then they all stop.
func (n *network) meet(ctx context.Context, g *Group, local error) error {
	verdict := make(chan error, 1)
	go func() {
		verdict <- g.member.Agree(ctx, local)
		n.bare.Wake()
	}()
	var events [16]transport.Event
	for len(verdict) == 0 {
		n.bare.Poll(events[:])
		n.bare.Sleep(10 * time.Millisecond)
	}
	if err := <-verdict; err != nil {
		return err
	}
	return g.member.Agree(ctx, nil)
}
