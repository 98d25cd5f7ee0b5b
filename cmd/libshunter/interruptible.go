package main

import (
	"sync"
	"time"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// signalInterval is the longest time for which a call keeps Python's signal handlers from running.
const signalInterval = max(50*time.Millisecond, engine.CountSpin)

// An interruptibleCall runs on a goroutine of its own. While it waits for other ranks,
// Python's main thread can return and run its signal handlers. Only that thread uses it.
type interruptibleCall struct {
	arguments arguments
	// group is nil unless a call is in progress.
	group *group
	// rest is what the goroutine is to do.
	rest  operation
	start chan struct{}
	done  chan int64
	timer *time.Timer
}

var mainThreadCall = sync.OnceValue(func() *interruptibleCall {
	c := &interruptibleCall{start: make(chan struct{}, 1), done: make(chan int64, 1), timer: time.NewTimer(signalInterval)}
	go func() {
		for range c.start {
			c.done <- c.group.leave(c.rest(c.group.context(), c.group, &c.arguments))
		}
	}()
	return c
})

// begin starts the call that a block describes, and then waits as resume does.
func (c *interruptibleCall) begin(block mem.Ptr[int64]) int64 {
	if c.group != nil {
		// A signal handler is making a call of its own.
		return callDirectly(block)
	}
	a := &c.arguments
	a.read(block)
	g := enter(a.Group)
	if g == nil {
		return keepFailure(engine.ErrClosed)
	}
	if op := operations[a.Operation]; op.name != "COUNT" || !g.QueuesCounts() {
		c.handOver(g, op.run)
		return c.resume()
	}
	// The GPU stands idle until the caller has the counts, so it should not have to be woken for them.
	if waits := a.StartCount(g.context(), g.Group, a.Routing, a.Queue); !waits {
		return g.leave(finishCount(g.context(), g, a))
	}
	c.handOver(g, finishCount)
	return statusPending
}

func (c *interruptibleCall) handOver(g *group, rest operation) {
	c.group, c.rest = g, rest
	c.start <- struct{}{}
}

// resume returns the status of the call, or statusPending after signalInterval.
func (c *interruptibleCall) resume() int64 {
	c.timer.Reset(signalInterval)
	defer c.timer.Stop()
	select {
	case status := <-c.done:
		c.group = nil
		return status
	case <-c.timer.C:
		return statusPending
	}
}

// abandon ends the call in progress, if there is one. Once it returns, the host
// no longer touches that call's memory.
func (c *interruptibleCall) abandon() {
	if c.group == nil {
		return
	}
	// One interrupt may not be enough, because the call may be queued behind another
	// thread's, or may not have started.
	status := int64(statusPending)
	for status == statusPending {
		c.group.interrupt()
		status = c.resume()
	}
	_ = takeFailure(status)
}
