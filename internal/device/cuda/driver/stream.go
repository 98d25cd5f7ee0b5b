package driver

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// A Stream is a CUstream, which is also a cudaStream_t. Zero is the GPU's
// legacy default stream.
type Stream uintptr

// An Event marks a point in a stream.
type Event uintptr

// A Comparison says which values end a StreamWaitValue32. WaitAtLeast compares
// by signed difference, so it is correct on wrap.
type Comparison uint32

// NewStream makes a stream that does not synchronize with the default stream.
// The priority is clamped to the GPU's range.
func (c *Context) NewStream(priority int) (Stream, error) {
	err := c.call(cuStreamCreateWithPriority, c.result(0), streamNonBlocking, uintptr(priority))
	return Stream(c.out[0]), err
}

// DestroyStream returns at once. Work that is queued still runs.
func (c *Context) DestroyStream(s Stream) error { return c.call(cuStreamDestroy, uintptr(s)) }

// StreamQuery reports whether all of the stream's work has ended. Asking a
// stream that is capturing is an error, and spoils the capture.
func (c *Context) StreamQuery(s Stream) (done bool, err error) {
	return c.query(cuStreamQuery, uintptr(s))
}

// Synchronize waits until the stream's work has ended or ctx is done. It polls,
// because the driver's own wait has no deadline.
func (c *Context) Synchronize(ctx context.Context, s Stream) error {
	const spin, longestNap = 200 * time.Microsecond, time.Millisecond
	for start := time.Now(); ; {
		if done, err := c.StreamQuery(s); done || err != nil {
			return err
		}
		waited := time.Since(start)
		if ctx.Err() != nil {
			return fmt.Errorf("a stream of GPU %d is still busy after %v: %w", c.device, waited.Round(time.Millisecond), context.Cause(ctx))
		}
		if waited > spin {
			time.Sleep(min(waited/8, longestNap))
		}
	}
}

// StreamWaitEvent holds the stream's later work until the event's latest record is reached.
func (c *Context) StreamWaitEvent(s Stream, e Event) error {
	return c.call(cuStreamWaitEvent, uintptr(s), uintptr(e), 0)
}

// StreamWaitValue32 holds the stream's later work, without using an SM, until
// the word at a device address compares with value. It has no deadline, so the
// caller must see to it that something writes the word.
func (c *Context) StreamWaitValue32(s Stream, word mem.Addr, value uint32, how Comparison) error {
	return c.call(cuStreamWaitValue32, uintptr(s), uintptr(word), uintptr(value), uintptr(how))
}

// NewEvent makes an event that orders work and keeps no time.
func (c *Context) NewEvent() (Event, error) { return c.newEvent(eventDisableTiming) }

// NewTimingEvent makes an event for Elapsed. It costs more to record.
func (c *Context) NewTimingEvent() (Event, error) { return c.newEvent(0) }

func (c *Context) newEvent(flags uintptr) (Event, error) {
	err := c.call(cuEventCreate, c.result(0), flags)
	return Event(c.out[0]), err
}

// DestroyEvent returns at once. Waits that are queued still hold.
func (c *Context) DestroyEvent(e Event) error { return c.call(cuEventDestroy, uintptr(e)) }

// EventRecord moves the event to the present end of the stream.
func (c *Context) EventRecord(e Event, s Stream) error {
	return c.call(cuEventRecord, uintptr(e), uintptr(s))
}

// EventQuery reports whether the event's latest record, if any, has been reached.
func (c *Context) EventQuery(e Event) (done bool, err error) {
	return c.query(cuEventQuery, uintptr(e))
}

// Elapsed returns the time between two timing events that have been reached.
func (c *Context) Elapsed(start, end Event) (time.Duration, error) {
	err := c.call(cuEventElapsedTime, c.result(0), uintptr(start), uintptr(end))
	milliseconds := float64(math.Float32frombits(uint32(c.out[0])))
	return time.Duration(milliseconds * float64(time.Millisecond)), err
}

func (c *Context) query(s *symbol, handle uintptr) (bool, error) {
	code := c.invoke(s, handle)
	if code == codeNotReady {
		return false, nil
	}
	return code == 0, s.check(code)
}
