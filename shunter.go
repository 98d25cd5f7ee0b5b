package shunter

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
)

// The limits of a group and its calls. Anything beyond them is refused.
const (
	MaxRanks   = 1 << 10
	MaxExperts = 1 << 14
	MaxTopK    = 1024
	// MaxTokens is per rank.
	MaxTokens = 1 << 20
	// MaxRowBytes is per token, so a row of BF16 has at most half as many values.
	MaxRowBytes = 1 << 20
)

// The kinds of device.
const (
	CPU  = "cpu"
	CUDA = "cuda"
)

// Config describes one rank of a group. A field that is left zero is read from
// the variable named beside it, and otherwise takes its default.
type Config struct {
	// Rank and Size come from torchrun, mpirun or srun if Size is 0. Without a
	// launcher, the group then has one rank.
	Rank, Size int
	// Addr is the host:port at which rank 0 meets the others (SHUNTER_ADDR).
	// Secret admits them, and is required off loopback (SHUNTER_SECRET). Without it,
	// only processes of the same user and job are admitted.
	Addr, Secret string
	// AllGather, if set, takes the place of Addr and Secret. It returns every
	// rank's message in rank order; their lengths differ. Only Join calls it.
	AllGather func(ctx context.Context, mine []byte) ([][]byte, error)
	// Invitation, from a rank of a running group, makes this process take the place of
	// that group's lost rank Rank (SHUNTER_INVITATION). Join then returns once the group
	// has recovered with it. Size may be 0, and Addr and AllGather are not used.
	Invitation string

	// Device is CPU, CUDA or "auto", which takes a GPU if there is one
	// (SHUNTER_DEVICE).
	Device string
	// Kernels forces a code path: "hopper", "ampere", "avx512", "avx2" or
	// "portable" (SHUNTER_KERNELS).
	Kernels string
	// GPU is the number of the GPU to use, such as new(0). If it is nil, the ranks
	// of a host take its GPUs in turn.
	GPU *int
	// Heap is the most bytes that the rank allocates for rows in transit
	// (SHUNTER_HEAP). A larger call runs in waves. The default is 1 GiB on a GPU
	// and 64 MiB on the CPU. It must be the same on all ranks.
	Heap int64
	// Timeout bounds every wait for another rank (SHUNTER_TIMEOUT, 300 s).
	Timeout time.Duration
	// Transport is "auto", "verbs", "fabric" or "tcp" (SHUNTER_TRANSPORT).
	Transport string
	// RanksPerNode splits each host into nodes of that many consecutive ranks
	// (SHUNTER_RANKS_PER_NODE).
	RanksPerNode int
	// Rails limits the network ports in use (SHUNTER_RAILS).
	Rails int
	// SMs limits the GPU's multiprocessors that move rows (SHUNTER_SMS). By
	// default each step chooses: a call that overlaps with nothing may take all.
	SMs int
	// Trace is the directory into which the rank writes its flight recorder when the
	// group breaks, or "off" (SHUNTER_TRACE). The default is one in os.TempDir.
	Trace string
	// Metrics is the port on loopback, or the host:port, at which to serve metrics
	// for Prometheus (SHUNTER_METRICS). The default is "off".
	Metrics string
	// Logger is told what set-up has chosen. The default is slog.Default.
	Logger *slog.Logger
}

func (c *Config) settings() engine.Settings {
	return engine.Settings{
		Rank: c.Rank, Size: c.Size, Addr: c.Addr, Secret: c.Secret, AllGather: c.AllGather,
		Device: c.Device, Kernels: c.Kernels, GPU: c.GPU, Heap: c.Heap, Timeout: c.Timeout,
		Transport: c.Transport, RanksPerNode: c.RanksPerNode, Rails: c.Rails, SMs: c.SMs, Log: c.Logger,
		Trace: c.Trace, Metrics: c.Metrics, Invitation: c.Invitation,
	}
}

// Group is one rank of a group. Its methods may be called from any goroutine, and
// take turns. All ranks must make their collective calls in the same order.
type Group struct {
	engine *engine.Group
	onGPU  bool
	closed atomic.Bool

	// mu is held for the whole of a call, and while memory is freed.
	mu sync.Mutex
	// current is the call being made. splitCalls are the split calls that have not
	// been finished, the older first.
	current    call
	splitCalls [2]call

	// queued counts the calls on the caller's streams, and latest is the stream of the
	// last. Those up to synced are known to have ended.
	queued, synced, latest atomic.Uint64

	// memoryMu keeps memory from being freed while it is copied; it is taken after mu.
	memoryMu sync.RWMutex
}

func newGroup(e *engine.Group) *Group {
	return &Group{engine: e, onGPU: e.Device().Info().Kind == device.CUDA}
}

// Join makes the caller one rank of a group, and returns once all ranks have
// joined. The context covers only the joining.
func Join(ctx context.Context, c Config) (*Group, error) {
	e, err := engine.Join(ctx, c.settings())
	if err != nil {
		return nil, public(err)
	}
	return newGroup(e), nil
}

// JoinLocal returns all c.Size ranks of a group, for goroutines of this process.
// It ignores Rank, Addr, Secret and AllGather. Each rank must be closed.
func JoinLocal(ctx context.Context, c Config) ([]*Group, error) {
	engines, err := engine.JoinLocal(ctx, c.settings())
	if err != nil {
		return nil, public(err)
	}
	groups := make([]*Group, len(engines))
	for rank, e := range engines {
		groups[rank] = newGroup(e)
	}
	return groups, nil
}

// Rank returns this rank's number, from 0.
func (g *Group) Rank() int { return g.engine.Rank() }

// Size returns the number of ranks.
func (g *Group) Size() int { return g.engine.Size() }

// Device describes where a rank's rows lie.
type Device struct {
	// Kind is CPU or CUDA, Name is the product, and Kernels is the code path.
	Kind, Name, Kernels string
	// GPU is the GPU's number in this process.
	GPU int
}

// Device returns the device that the rank has taken.
func (g *Group) Device() Device {
	info := g.engine.Device().Info()
	return Device{Kind: info.Kind, Name: info.Name, Kernels: info.Kernels, GPU: info.Ordinal}
}

// HeapBytes returns what the rank has allocated for its heap. It never grows.
func (g *Group) HeapBytes() int64 { return g.engine.HeapBytes() }

// Stream is a CUDA stream: a CUstream or cudaStream_t of the GPU's primary context.
//
// Given the zero Stream, a call runs on the group's own stream and returns when it
// is done. Given any other, it only queues its work, which a CUDA graph can
// capture, and its failure comes back from Sync or from a later call. CUDA's legacy
// default stream is Stream(1). On the CPU every call returns when it is done.
type Stream uintptr

func (g *Group) queue(s Stream) device.Queue {
	if s == 0 {
		return g.engine.Queue()
	}
	return device.Queue{Stream: device.Stream(s)}
}

// Sync waits for the work on a stream, and returns any failure of the calls that
// have ended. If ctx ends first, the calls that still wait break the group.
func (g *Group) Sync(ctx context.Context, s Stream) error {
	queued, latest := g.queued.Load(), Stream(g.latest.Load())
	err := g.engine.Sync(ctx, g.queue(s).Stream)
	// A group's calls run in order, so the end of the latest is the end of all.
	if err == nil && s == latest {
		g.synced.Store(queued)
	}
	return public(err)
}

// result returns the result of a call, after waiting for it if it has no stream.
func (g *Group) result(ctx context.Context, s Stream, err error) error {
	if s != 0 && g.onGPU {
		g.latest.Store(uint64(s))
		g.current.mark(g.queued.Add(1))
	} else if g.onGPU {
		// Waiting after a refusal keeps its report from reaching the next call.
		if late := g.engine.Sync(ctx, g.queue(s).Stream); err == nil || errors.Is(late, ErrBroken) {
			err = late
		}
	}
	return public(err)
}

// Close releases all that the rank holds, its buffers and plans too. It is not
// collective, and ends a call in which another goroutine is waiting. A second Close
// does nothing. It cannot see the replays of a graph, so wait for those first.
func (g *Group) Close() error {
	g.closed.Store(true)
	return public(g.engine.Close())
}
