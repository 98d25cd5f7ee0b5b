package clock

import (
	"context"
	"errors"
	"sync"
	"time"
)

// Timer is a time.Timer on this clock. As there, C holds no stale value after Stop
// or Reset, and Reset allocates nothing.
type Timer struct {
	// C gets a value when a timer from NewTimer fires.
	C <-chan struct{}

	fired chan struct{}
	f     func()

	mu    sync.Mutex
	real  *time.Timer
	due   Time
	armed bool
}

// NewTimer returns a timer that fires after d of running time.
func NewTimer(d time.Duration) *Timer {
	fired := make(chan struct{}, 1)
	return start(&Timer{C: fired, fired: fired}, d)
}

// AfterFunc calls f on a goroutine of its own after d of running time.
func AfterFunc(d time.Duration, f func()) *Timer { return start(&Timer{f: f}, d) }

// After is NewTimer(d).C. The timer is kept until it fires, so prefer one that is
// stopped if d is long.
func After(d time.Duration) <-chan struct{} { return NewTimer(d).C }

func start(t *Timer, d time.Duration) *Timer {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.due, t.armed = deadline(d), true
	t.real = time.AfterFunc(d, t.wake)
	return t
}

// deadline returns the time d from now, or the end of time.
func deadline(d time.Duration) Time { return Now().Add(min(d, 1<<62)) }

// wake fires the timer, unless a pause has left it time to wait.
func (t *Timer) wake() {
	t.mu.Lock()
	left := Until(t.due)
	fire := t.armed && left <= 0
	if fire {
		if t.armed = false; t.fired != nil {
			t.fired <- struct{}{}
		}
	} else if t.armed {
		t.real.Reset(left)
	}
	t.mu.Unlock()
	if fire && t.f != nil {
		t.f()
	}
}

// Stop keeps the timer from firing, and reports whether it had yet to.
func (t *Timer) Stop() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.real.Stop()
	return t.disarm()
}

// Reset has the timer fire after d from now, and reports whether it had yet to fire.
func (t *Timer) Reset(d time.Duration) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	pending := t.disarm()
	t.due, t.armed = deadline(d), true
	t.real.Reset(d)
	return pending
}

func (t *Timer) disarm() (pending bool) {
	pending, t.armed = t.armed, false
	select {
	case <-t.fired:
		return true
	default:
		return pending
	}
}

// WithTimeout is context.WithTimeout on this clock. The context ends with
// context.DeadlineExceeded, but its Deadline is only the parent's, since nobody
// knows at what real time it will end.
func WithTimeout(parent context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	if d <= 0 {
		return context.WithTimeout(parent, d)
	}
	ctx, cancel := context.WithCancelCause(parent)
	timer := AfterFunc(d, func() { cancel(errExpired) })
	return timeoutContext{ctx, parent}, func() {
		timer.Stop()
		cancel(nil)
	}
}

// WithDeadline is WithTimeout until a reading of the clock.
func WithDeadline(parent context.Context, t Time) (context.Context, context.CancelFunc) {
	return WithTimeout(parent, Until(t))
}

var errExpired = errors.New("expired")

type timeoutContext struct {
	context.Context
	parent context.Context
}

func (c timeoutContext) Err() error {
	err := c.Context.Err()
	if err != nil && errors.Is(context.Cause(c.Context), errExpired) {
		return context.DeadlineExceeded
	}
	return err
}

// Value skips the inner context. Contexts derived from this one would otherwise
// attach themselves to that, and end as cancelled.
func (c timeoutContext) Value(key any) any { return c.parent.Value(key) }

// SetDeadline has a connection's reads or writes time out after d of running time.
// set is one of its methods SetDeadline, SetReadDeadline and SetWriteDeadline. The
// function that is returned takes the deadline away, even if it has passed.
func SetDeadline(set func(time.Time) error, d time.Duration) (lift func()) {
	var mu sync.Mutex
	lifted := false
	// Only a closed connection refuses a deadline, and its reads and writes say so.
	timer := AfterFunc(d, func() {
		mu.Lock()
		defer mu.Unlock()
		if !lifted {
			_ = set(time.Unix(1, 0))
		}
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		if !lifted && !timer.Stop() {
			_ = set(time.Time{})
		}
		lifted = true
	}
}
