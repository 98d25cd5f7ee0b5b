package main

import (
	"sync"
	"time"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// patience is how long the caller's signal handlers may be kept from running.
const patience = 50 * time.Millisecond

// An errand makes a call that may wait on a goroutine of its own, so that
// Python's main thread can return and run its signal handlers meanwhile. Only
// that thread uses it.
type errand struct {
	arguments arguments
	start     chan operation
	done      chan int64
	timer     *time.Timer
	busy      bool
}

var errands = sync.OnceValue(func() *errand {
	e := &errand{start: make(chan operation, 1), done: make(chan int64, 1), timer: time.NewTimer(patience)}
	go func() {
		for op := range e.start {
			e.done <- e.arguments.carryOut(op)
		}
	}()
	return e
})

func (e *errand) begin(block mem.Ptr[int64]) int64 {
	if e.busy {
		// A signal handler is making a call of its own.
		return callHere(block)
	}
	e.busy = true
	e.start <- e.arguments.read(block)
	return e.resume()
}

func (e *errand) resume() int64 {
	e.timer.Reset(patience)
	defer e.timer.Stop()
	select {
	case status := <-e.done:
		e.busy = false
		return status
	case <-e.timer.C:
		return statusPending
	}
}

// abandon ends the call in progress, if there is one. Once it returns, the host
// no longer touches that call's memory.
func (e *errand) abandon() {
	if !e.busy {
		return
	}
	// The call may be queued behind another thread's, or have yet to start.
	status := int64(statusPending)
	for status == statusPending {
		if g := findGroup(e.arguments.Group); g != nil {
			g.interrupt()
		}
		status = e.resume()
	}
	_ = takeFailure(status)
}
