package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// Group is one rank of a group. Its methods may be called from any goroutine;
// collective ones take turns, and all ranks must make them in the same order.
type Group struct {
	rank, size int
	settings   Settings
	charter    charter
	device     device.Device
	scheduler  round.Scheduler
	heap       round.Heap
	nonce      string
	recorder   recorder
	shrink     shrink
	// life ends when Close begins.
	life context.Context
	end  context.CancelFunc

	// These last for one epoch, as does the scheduler's topology. They are replaced
	// under both mu and epochMu, so either is enough to read them.
	epochMu sync.Mutex
	member  *cluster.Member
	network *network
	monitor *monitorDriver

	control, mailboxes, slots, wire mapping
	// tables points into the three slices.
	tables  layout.Group
	peers   []layout.Peer
	members []int32
	links   []layout.Link

	// control block is nil once it may be unmapped. controlBlockMu is held, briefly, by those
	// who write to it without holding mu.
	controlBlock   atomic.Pointer[layout.ControlBlock]
	controlBlockMu sync.Mutex
	// aborted is set, under controlBlockMu, once Close or a verdict has ended the waits.
	aborted bool

	// mu is held for the whole of a call.
	mu       sync.Mutex
	closed   bool
	failure  error
	mappings int
	// epoch is one more than the latest that the rank has been wholly set up for,
	// and first is that epoch's first round. retired is set from when the rank leaves
	// an epoch, at the round next, until it opens another.
	epoch       uint64
	first, next layout.Round
	retired     bool
	// exposed is set while a lost rank may be able to write to the shared buffers.
	exposed  bool
	outcomes outcomes
	// serial counts calls, and calls holds the latest two by its parity.
	serial uint64
	calls  [2]call
	survey layout.DispatchLayout

	placers placers
	changes changes

	// memoryMu keeps Close from freeing what others copy; it follows mu.
	memoryMu sync.RWMutex
	owned    sync.Map // of mem.Span, as a set
	shared   map[*Shared]struct{}
	// inherited are shared buffers that AllocShared has yet to hand out.
	inherited []*Shared
}

// Rank returns this rank's number.
func (g *Group) Rank() int { return g.rank }

// Size returns the number of ranks.
func (g *Group) Size() int { return g.size }

// swap calls f, which replaces or reads what lasts for one epoch.
func (g *Group) swap(f func()) {
	g.epochMu.Lock()
	defer g.epochMu.Unlock()
	f()
}

// Topology says which ranks share a node. The caller must not change it.
func (g *Group) Topology() (t *round.Topology) {
	g.swap(func() { t = g.scheduler.Topology })
	return t
}

// Member returns the control plane, for collective calls between rounds. A
// recovery replaces it.
func (g *Group) Member() (m *cluster.Member) {
	g.swap(func() { m = g.member })
	return m
}

// Device returns the rank's device. Only the engine may run steps on it.
func (g *Group) Device() device.Device { return g.device }

// HeapBytes returns what this rank has allocated for its heap.
func (g *Group) HeapBytes() int64 { return g.heap.Bytes() }

// SMs returns the limit on multiprocessors that has been set for all calls, or 0.
func (g *Group) SMs() int { return g.settings.SMs }

// Queue returns the rank's own stream, with the default number of SMs.
func (g *Group) Queue() device.Queue { return device.Queue{Stream: g.device.Stream()} }

func (g *Group) name(rank int) string { return diagnosis.Hosts(g.member.Host).Name(rank) }

// onControlBlock calls f with the control block, unless that has gone.
func (g *Group) onControlBlock(f func(*layout.ControlBlock)) {
	g.controlBlockMu.Lock()
	defer g.controlBlockMu.Unlock()
	if controlBlock := g.controlBlock.Load(); controlBlock != nil {
		f(controlBlock)
	}
}

// abort ends every wait, until a recovery.
func (g *Group) abort() {
	g.onControlBlock(func(controlBlock *layout.ControlBlock) {
		g.aborted = true
		atomic.StoreUint32(&controlBlock.Abort, 1)
	})
}

// withdrawAbort undoes the abort that a device raises when ctx ends. If no wait
// failed for it, it would otherwise break the group in some later, sound call.
func (g *Group) withdrawAbort(ctx context.Context) {
	if ctx.Err() == nil || g.failure != nil {
		return
	}
	g.onControlBlock(func(controlBlock *layout.ControlBlock) {
		if !g.aborted {
			atomic.StoreUint32(&controlBlock.Abort, 0)
		}
	})
}

// closeGrace is how long Close lets queued calls end by themselves.
const closeGrace = 2 * time.Second

// Close releases everything, memory from Alloc and AllocShared too. It is not
// collective, and ends a call that another goroutine is waiting in. A second
// Close does nothing.
func (g *Group) Close() error {
	var err error
	if g.end(); !g.mu.TryLock() {
		var monitor *monitorDriver
		g.swap(func() { monitor = g.monitor })
		g.abort()
		monitor.stop()
		err = g.Member().Close()
		g.mu.Lock()
	}
	defer g.mu.Unlock()
	// A copy holds memoryMu for as long as the waits that are queued before it.
	defer clock.AfterFunc(closeGrace, g.abort).Stop()
	g.memoryMu.Lock()
	defer g.memoryMu.Unlock()
	if g.closed {
		return nil
	}
	g.closed = true
	ctx, cancel := clock.WithTimeout(context.Background(), closeGrace)
	defer cancel()
	if g.device != nil && !g.retired {
		g.device.Stop(ctx)
	}
	err = errors.Join(err, g.network.close(ctx))
	g.monitor.stop()
	err = errors.Join(err, g.member.Close())
	g.recorder.stop()
	g.onControlBlock(func(*layout.ControlBlock) { g.controlBlock.Store(nil) })
	if g.device == nil {
		return err
	}
	return errors.Join(err, g.freeAll(), g.wire.close(), g.slots.close(), g.mailboxes.close(), g.control.close(), g.device.Close())
}
