package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"sync"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
)

// group is a rank that the caller knows by a number.
type group struct {
	*engine.Group
	onCPU bool
	waits atomic.Pointer[waits]
	// reported counts the errors that calls have returned, and reportedBroken is set
	// once one of them has said that the group is broken.
	reported       atomic.Int64
	reportedBroken atomic.Bool
	// calls is held for reading by every call, so that the watchdog can exclude them.
	calls  sync.RWMutex
	closed chan struct{}
	shared sharedBuffers
}

// waits is the context of the calls that began since the last interrupt.
type waits struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
}

func newWaits() *waits {
	ctx, cancel := context.WithCancelCause(context.Background())
	return &waits{ctx, cancel}
}

var (
	// groups is replaced as a whole, so that calls take no lock to read it.
	groups   atomic.Pointer[map[int64]*group]
	groupsMu sync.Mutex
	// lastNumber numbers groups and their set-ups. No number is used twice.
	lastNumber atomic.Int64
)

func findGroup(number int64) *group {
	if all := groups.Load(); all != nil {
		return (*all)[number]
	}
	return nil
}

// swapGroup gives a number to g, which may be nil, and returns what had it.
func swapGroup(number int64, g *group) *group {
	groupsMu.Lock()
	defer groupsMu.Unlock()
	all := map[int64]*group{}
	if old := groups.Load(); old != nil {
		maps.Copy(all, *old)
	}
	old := all[number]
	if delete(all, number); g != nil {
		all[number] = g
	}
	groups.Store(&all)
	return old
}

func newGroup(rank *engine.Group) *group {
	g := &group{Group: rank, onCPU: rank.Device().Info().Kind == device.CPU, closed: make(chan struct{})}
	g.waits.Store(newWaits())
	return g
}

var errInterrupted = errors.New("the wait was interrupted")

// context returns the context for a call that begins now.
func (g *group) context() context.Context { return g.waits.Load().ctx }

// interrupt fails the calls that are waiting.
func (g *group) interrupt() { g.waits.Swap(newWaits()).cancel(errInterrupted) }

// closeGroup releases a group, and prints a failure that would otherwise be lost.
func closeGroup(number int64) error {
	g := swapGroup(number, nil)
	if g == nil {
		return nil
	}
	close(g.closed)
	handling.Store(false)
	if g.hasUnreported() {
		g.interrupt()
		if err := g.Check(); err != nil {
			fmt.Fprintln(os.Stderr, err)
		}
	}
	return g.Close()
}
