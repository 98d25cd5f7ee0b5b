package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"syscall"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cpu"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/network/proxy"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/choose"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/affinity"
)

// network is the rank's way to other nodes. It is unused in a group of one node. Its fields
// are replaced in each epoch, under epochMu.
type network struct {
	*rankInfo
	heap *heap

	choice *choose.Choice
	// bare is the endpoint without Settings.WrapEndpoint. It and the proxy, which
	// owns it, are nil until the rank is connected.
	bare  transport.Endpoint
	proxy *proxy.Proxy
	// pastBytes were sent in earlier epochs.
	pastBytes int64
	// stopped is set once the proxy has been closed.
	stopped bool
}

// chooseTransport is collective, and returns whether rows are to be staged.
func (n *network) chooseTransport(ctx context.Context) (staged bool, _ error) {
	if n.scheduler.Nodes() == 1 {
		return false, nil
	}
	if n.settings.Mirror != nil {
		n.choice = &choose.Choice{Name: "paced", DirectGPU: true}
		return false, nil
	}
	s, info := &n.settings, n.device.Info()
	var trial *transport.Region
	if info.Kind == device.CUDA && s.Transport != choose.TCP && !n.params.Staged {
		bytes := n.probeRegionBytes()
		segment, err := n.device.Create(fmt.Sprint(n.params.Nonce, " trial ", n.member.Epoch(), " ", n.Rank()), bytes, 0)
		if err == nil {
			region, release := n.GPURegion(segment, bytes)
			trial = &region
			defer segment.Close()
			defer release()
		}
		if err := n.member.Agree(ctx, err); err != nil {
			return false, err
		}
	}
	log := s.Log
	if n.member.Epoch() > 0 {
		log = slog.New(slog.DiscardHandler) // It has all been said at set-up.
	}
	var inContext func(func()) error
	if gpu, ok := n.device.(*cuda.Device); ok {
		inContext = gpu.InContext
	}
	choice, err := choose.Transport(ctx, transport.Job{
		InGPUContext: inContext,
		Rank:         n.Rank(), Group: n.member, Secret: n.member.Secret(), Listen: n.member.Address(),
		Rails: s.Rails, GPU: info.BusID, Getenv: s.Getenv, Timeout: s.CollectiveTimeout(), Log: log,
	}, s.Transport, trial)
	if err == nil && choice.DirectGPU {
		err = n.confirmGPUDirect(ctx, choice, *trial)
	}
	if err != nil {
		return false, err
	}
	sent := n.NetworkBytes()
	n.withEpoch(func() { n.choice, n.bare, n.proxy, n.pastBytes, n.stopped = choice, nil, nil, sent, false })
	return info.Kind == device.CUDA && !choice.DirectGPU, nil
}

// GPURegion describes a segment of GPU memory to the NICs: as a dma-buf if it
// can be one, and otherwise for nvidia-peermem. Call release once it is registered.
func (n *network) GPURegion(segment device.Segment, bytes int64) (region transport.Region, release func()) {
	region = transport.Region{Addr: segment.Addr(), Bytes: bytes, GPU: true, Ordinal: n.device.Info().Ordinal, DmabufFD: -1}
	if exporter, ok := segment.(interface{ DMABufOverPCIe() (int, error) }); ok {
		region.ExportForPCIe = exporter.DMABufOverPCIe
	}
	if exporter, ok := segment.(interface{ DMABuf() (int, error) }); ok {
		fd, err := exporter.DMABuf()
		if err == nil {
			region.DmabufFD = fd
			return region, func() { _ = syscall.Close(fd) }
		}
		n.settings.Log.Debug("GPU memory cannot be a dma-buf", "rank", n.Rank(), "reason", err)
	}
	return region, func() {}
}

// connect is collective, and links the rank to other nodes.
func (n *network) connect(ctx context.Context, first layout.Round) error {
	if n.choice == nil {
		return nil
	}
	local := n.scheduler.Local[n.Rank()]
	regions := []transport.Region{
		proxy.ControlRegion: {Addr: n.heap.controlWords[local].Addr(), Bytes: n.heap.ControlBytes},
		proxy.WireRegion:    {Addr: n.heap.wire[local].Addr(), Bytes: n.heap.WireBytes},
	}
	if n.choice.DirectGPU {
		var release func()
		regions[proxy.WireRegion], release = n.GPURegion(n.heap.wire[local], n.heap.WireBytes)
		defer release()
	}
	bare, err := n.newEndpoint(ctx, regions)
	if err != nil {
		return err
	}
	endpoint := bare
	if wrap := n.settings.WrapEndpoint; wrap != nil {
		endpoint = wrap(n.Rank(), bare)
	}
	doorbells, alone := n.doorbells()
	config := proxy.Config{
		Group: &n.heap.tables, Relay: n.device.Relay, Control: n.heap.controlWords[local].Addr(), First: first, Alone: alone,
		Cores: n.choice.Cores, SharedPorts: n.choice.Name == choose.Fabric,
		Warn: func(peer int, cause error) { n.settings.Log.Warn(n.railWarning(peer, cause)) },
	}
	if doorbells == proxy.Polling && alone && local == 0 && n.member.Epoch() == 0 {
		n.settings.Log.Warn(oneCoreWarning, "rank", n.Rank())
	}
	started, err := proxy.Start(config, endpoint, doorbells)
	if err != nil {
		return errors.Join(err, endpoint.Close())
	}
	n.withEpoch(func() { n.proxy = started })
	if doorbells == proxy.Inline {
		n.device.(*cpu.Device).Employ(n.proxy)
	}
	n.bare = bare
	return nil
}

func (n *network) newEndpoint(ctx context.Context, regions []transport.Region) (transport.Endpoint, error) {
	if mirror := n.settings.Mirror; mirror != nil {
		return mirror.Connect(n.device, regions)
	}
	return n.choice.Connect(ctx, n.scheduler.Linked(n.Rank()), regions)
}

const oneCoreWarning = "shunter: this process may use only one core, so its proxy shares that with the caller and delays every round; " +
	"give each rank four cores or more, as with srun --cpus-per-task 4 or mpirun --bind-to none, and leave GOMAXPROCS unset"

func (n *network) railWarning(peer int, cause error) string {
	return fmt.Sprintf("shunter: a rail between %s and %s has failed, and the others carry its share: %v; check the ports, cable and switch of that rail",
		n.name(n.Rank()), n.name(peer), cause)
}

// doorbells says how the proxy learns that a round is ready, which depends on whether each
// rank has a second core for it. It also reports whether this rank is alone in its process.
func (n *network) doorbells() (_ proxy.Mode, alone bool) {
	inProcess, onHost := n.neighbours()
	alone, crowded := inProcess == 1, n.crowded()
	switch _, onCPU := n.device.(*cpu.Device); {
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

// nearNICs keeps the calling goroutine on the cores of the rank's NICs until it calls leave,
// so that the host memory which it allocates meanwhile comes from their NUMA node.
func (n *network) nearNICs() (leave func()) {
	if n.choice == nil {
		return func() {}
	}
	return affinity.Bind(n.choice.Cores)
}

func (n *network) connected() bool { return n.proxy != nil }

func (n *network) failure() error {
	if !n.connected() {
		return nil
	}
	return n.proxy.Failure()
}

func (n *network) close(ctx context.Context) error {
	if !n.connected() || n.stopped {
		return nil
	}
	n.stopped = true
	return n.proxy.Close(ctx)
}

// doorbell returns the function with which the device tells the proxy that a round is ready to send.
func (n *network) doorbell() func() {
	if !n.connected() {
		return func() {}
	}
	return n.proxy.Ring
}

// NetworkBytes returns the bytes that this rank has handed to the transport,
// headers included. The last round's may still be on their way there when a
// call returns; they are all counted once every rank has returned from it.
func (n *network) NetworkBytes() (bytes int64) {
	n.withEpoch(func() {
		if bytes = n.pastBytes; n.connected() {
			bytes += n.proxy.Bytes()
		}
	})
	return bytes
}

// Transport returns the name of the transport between nodes, or "" on one node.
func (n *network) Transport() (name string) {
	n.withEpoch(func() {
		if n.choice != nil {
			name = n.choice.Name
		}
	})
	return name
}
