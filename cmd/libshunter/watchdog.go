package main

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// A caller that only replays graphs never collects a failure, and would go on computing
// with rows of NaN. The watchdog ends such a process. It never ends one whose caller has
// received the error, or is in a call that may return it.

// handling is set from when the caller is told that a group is broken until it next
// makes a call that succeeds, or closes a group. One lost rank breaks all its groups,
// and the caller may take any time over the first error, say to write a checkpoint.
var handling atomic.Bool

// noteResult must be called with the result of every call.
func (g *group) noteResult(err error) {
	if err == nil {
		if handling.Load() {
			handling.Store(false)
		}
		return
	}
	g.reported.Add(1)
	if errors.Is(err, engine.ErrBroken) {
		g.reportedBroken.Store(true)
		handling.Store(true)
	}
}

// hasUnreported reports whether a round has failed without the caller's knowledge.
func (g *group) hasUnreported() bool { return !g.reportedBroken.Load() && g.Troubled() }

// watch calls end with a failure that has stayed uncollected for the deadline. No
// call runs meanwhile. It returns after that, or once the group is closed.
func (g *group) watch(deadline time.Duration, end func(error)) {
	ticker := time.NewTicker(min(deadline/4+1, time.Second))
	defer ticker.Stop()
	since, reported := clock.Now(), g.reported.Load()
	unnoticed := func() bool { return g.reported.Load() == reported && !handling.Load() && g.hasUnreported() }
	for ended := false; !ended; {
		select {
		case <-g.closed:
			return
		case <-ticker.C:
		}
		if !unnoticed() {
			since, reported = clock.Now(), g.reported.Load()
		} else if clock.Since(since) >= deadline && g.calls.TryLock() {
			// A call may have returned the error just before the lock was taken.
			if unnoticed() {
				if err := g.Check(); err != nil && !errors.Is(err, engine.ErrClosed) {
					end(err)
					ended = true
				}
			}
			g.calls.Unlock()
		}
	}
}

// guard ends the process if watch finds a failure.
func (g *group) guard(deadline time.Duration) {
	g.watch(deadline, func(err error) {
		fmt.Fprintf(os.Stderr, "%v\nshunter: no call collected this failure within %v, so the process ends\n", err, deadline)
		os.Exit(1)
	})
}
