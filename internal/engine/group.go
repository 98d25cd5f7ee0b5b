package engine

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// Settings describe one rank of a group. Package config reads and checks them.
type Settings = config.Settings

// Group is one rank of a group. Its methods may be called from any goroutine;
// collective ones take turns, and all ranks must make them in the same order.
//
// The state lies in parts, each of which points only to the parts that it uses. The group's
// own methods take the lock, and put the parts to work in the right order. The embedded
// parts also have exported methods, none of which needs the lock.
type Group struct {
	*rankInfo
	control
	memory
	heap
	network
	recorder

	// mu is the group's lock. It is held for the whole of a call, and guards the rest.
	mu      sync.Mutex
	health  health
	calls   callQueue
	commits committer
	shared  sharedBuffers
	placers placers
	shrink  shrink
	// epoch is one more than the latest epoch whose set-up this rank has completed. nextRound
	// is the round at which the rank last left an epoch.
	epoch     uint64
	nextRound layout.Round
	// These are kept so that DispatchLayout and ReadMap allocate nothing.
	dispatchLayout layout.DispatchLayout
	mapReading     layout.MapReading

	endLifetime context.CancelFunc
}

// newGroup connects the parts of a rank that has yet to be set up.
func newGroup(member *cluster.Member, s Settings) *Group {
	r := &rankInfo{rank: member.Rank(), size: member.Size(), member: member, settings: s}
	if s.Mirror != nil {
		r.size = len(mirroredNodes(&s))
	}
	g := &Group{rankInfo: r}
	r.lifetime, g.endLifetime = context.WithCancel(context.Background())
	g.control = control{rankInfo: r}
	g.memory = memory{rankInfo: r}
	g.heap = heap{rankInfo: r, memory: &g.memory}
	g.network = network{rankInfo: r, heap: &g.heap}
	g.recorder = recorder{rankInfo: r, control: &g.control}
	g.health = health{rankInfo: r, control: &g.control, heap: &g.heap, recorder: &g.recorder}
	g.calls = callQueue{rankInfo: r, health: &g.health}
	g.placers = placers{rankInfo: r, memory: &g.memory, recorder: &g.recorder}
	g.commits = committer{rankInfo: r, health: &g.health, placers: &g.placers}
	g.shared = sharedBuffers{rankInfo: r, heap: &g.heap, memory: &g.memory}
	return g
}

// closeGrace is how long Close lets queued calls end by themselves.
const closeGrace = 2 * time.Second

// Close releases everything, memory from Alloc and AllocShared too. It is not
// collective, and ends a call that another goroutine is waiting in. A second
// Close does nothing.
func (g *Group) Close() error {
	var err error
	if g.endLifetime(); !g.mu.TryLock() {
		var monitor *monitorDriver
		g.withEpoch(func() { monitor = g.health.monitor })
		g.control.abort()
		monitor.stop()
		err = g.Member().Close()
		g.mu.Lock()
	}
	defer g.mu.Unlock()
	// A copy holds the memory's lock until the waits that are queued before it have ended.
	defer clock.AfterFunc(closeGrace, g.control.abort).Stop()
	g.memory.mu.Lock()
	defer g.memory.mu.Unlock()
	if g.closed {
		return nil
	}
	g.closed = true
	ctx, cancel := clock.WithTimeout(context.Background(), closeGrace)
	defer cancel()
	if g.device != nil && !g.detached {
		g.device.Stop(ctx)
	}
	err = errors.Join(err, g.network.close(ctx))
	g.health.monitor.stop()
	err = errors.Join(err, g.member.Close())
	g.recorder.stop()
	g.control.forget()
	if g.device == nil {
		return err
	}
	return errors.Join(err, g.shared.close(), g.memory.freeAll(), g.heap.close(), g.device.Close())
}
