package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
)

// group is a rank that the caller knows by a number.
type group struct {
	*engine.Group
	onCPU bool
	waits atomic.Pointer[waits]
	// told counts the errors that the caller has been given, and toldBroken is
	// set once one was final.
	told       atomic.Int64
	toldBroken atomic.Bool
	closed     chan struct{}
	shared     sharedBuffers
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
	// lastNumber numbers groups and joinings. No number is used twice.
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

// interrupt fails the calls that are waiting.
func (g *group) interrupt() { g.waits.Swap(newWaits()).cancel(errInterrupted) }

func (g *group) noteTold(err error) {
	g.told.Add(1)
	if errors.Is(err, engine.ErrBroken) {
		g.toldBroken.Store(true)
	}
}

// untold reports whether a round has failed without the caller's knowledge.
func (g *group) untold() bool { return !g.toldBroken.Load() && g.Troubled() }

// watch returns a failure that has stayed uncollected for the deadline, or nil
// once the group is closed. A caller that only replays graphs never collects
// one, and would go on computing with spoiled rows.
func (g *group) watch(deadline time.Duration) error {
	ticker := time.NewTicker(min(deadline/4+1, time.Second))
	defer ticker.Stop()
	since, told := time.Now(), g.told.Load()
	for {
		select {
		case <-g.closed:
			return nil
		case <-ticker.C:
		}
		if now := g.told.Load(); now != told || !g.untold() {
			since, told = time.Now(), now
		} else if time.Since(since) >= deadline {
			if err := g.Check(); err != nil && !errors.Is(err, engine.ErrClosed) {
				return err
			}
		}
	}
}

// guard ends the process if watch finds a failure.
func (g *group) guard(deadline time.Duration) {
	if err := g.watch(deadline); err != nil {
		fmt.Fprintf(os.Stderr, "%v\nshunter: no call collected this failure within %v, so the process ends\n", err, deadline)
		os.Exit(1)
	}
}

// closeGroup releases a group, and prints a failure that would otherwise be lost.
func closeGroup(number int64) error {
	g := swapGroup(number, nil)
	if g == nil {
		return nil
	}
	close(g.closed)
	if g.untold() {
		g.interrupt()
		if err := g.Check(); err != nil {
			fmt.Fprintln(os.Stderr, err)
		}
	}
	return g.Close()
}
