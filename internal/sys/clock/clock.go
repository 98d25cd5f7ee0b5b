// Package clock measures the time during which this process has been running.
//
// Schedulers, checkpointers and debuggers stop whole jobs. Time that a process did
// not see must not count against its peers, which were most likely stopped too. So
// every deadline on another rank is set on this clock, which a pause of any length
// advances by MaxStep at most. Measurements of speed use package time.
//
// A timer checks the clock a few times a second, and the clock never runs more than
// MaxStep past its last check. A process that gets no CPU for that long counts as paused
// too.
package clock

import (
	"sync/atomic"
	"time"
)

const (
	// MaxStep is the most that one pause adds to the clock.
	MaxStep = 300 * time.Millisecond
	// Period is the time between checks. It divides a second, so that timers which
	// use UntilTick share their wake-ups with the clock's.
	Period = 200 * time.Millisecond
)

// Time is a reading of the clock. It means nothing in another process.
type Time time.Duration

// Add returns the time d after t.
func (t Time) Add(d time.Duration) Time { return t + Time(d) }

// Sub returns the time from u to t.
func (t Time) Sub(u Time) time.Duration { return time.Duration(t - u) }

// Now reads the clock, which never goes back. It takes no lock and allocates nothing.
func Now() Time { return process.Now() }

// Since returns the running time that has passed since t.
func Since(t Time) time.Duration { return Now().Sub(t) }

// Until returns the running time that is left before t.
func Until(t Time) time.Duration { return t.Sub(Now()) }

// Resumed returns when the latest pause ended, or 0 if there has been none. Just
// after a pause, news from other ranks may still be waiting to be read.
func Resumed() Time { return process.Resumed() }

// UntilTick returns the time to the next multiple of a period on the host's clock.
// Waking costs an idle process more than all that it then does, so timers that
// keep to these moments share that cost.
func UntilTick(period time.Duration) time.Duration {
	return period - time.Duration(time.Now().UnixNano())%period
}

var (
	origin  = time.Now()
	process = New(func() time.Duration { return time.Since(origin) })
)

// The checks reuse one timer, so they allocate nothing and leave no goroutine behind.
func init() {
	var timer *time.Timer
	timer = time.AfterFunc(time.Hour, func() {
		process.Check()
		timer.Reset(UntilTick(Period))
	})
	timer.Reset(0)
}

// Clock turns real time into running time. The functions of this package use one for
// the process, and a simulation gives each of its ranks another.
type Clock struct {
	real func() time.Duration
	// paused is the real time that has been left out, and limit is the highest reading
	// before the next check.
	paused, limit, resumed atomic.Int64
}

// New returns a clock on a source of real time that starts near zero.
func New(real func() time.Duration) *Clock {
	c := &Clock{real: real}
	c.limit.Store(int64(MaxStep))
	return c
}

// Check notes that the process is running. One goroutine must call it every Period.
func (c *Clock) Check() {
	now, limit := c.load()
	if now > limit {
		c.resumed.Store(int64(limit))
		c.paused.Add(int64(now - limit))
		now = limit
	}
	c.limit.Store(int64(now.Add(MaxStep)))
}

// load reads in the opposite order to Check's writes, so that a raised limit never
// meets a pause that has not been subtracted.
func (c *Clock) load() (now, limit Time) {
	limit = Time(c.limit.Load())
	paused := Time(c.paused.Load())
	return Time(c.real()) - paused, limit
}

// Now is as the function of that name.
func (c *Clock) Now() Time {
	now, limit := c.load()
	return min(now, limit)
}

// Resumed is as the function of that name.
func (c *Clock) Resumed() Time {
	if now, limit := c.load(); now > limit {
		return limit
	}
	return Time(c.resumed.Load())
}
