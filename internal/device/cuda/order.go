package cuda

import (
	"errors"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// order makes a rank's steps run in the order of the host's calls, whatever
// their streams. A graph cannot wait for work outside it, nor such work for a
// graph, so each capture has a chain of its own and the caller orders the two.
type order struct {
	eager, captured chain
	// pace marks earlier points of a long call.
	pace [2]driver.Event
}

// chain remembers where the latest steps were queued.
type chain struct {
	event  driver.Event
	stream driver.Stream
	used   bool
	// unmarked is set if the event has not been moved behind those steps. That is
	// put off until the chain has changed its stream once, which sets wanders.
	unmarked, wanders bool
	capture           uint64
	// callStates counts the calls that began on the chain.
	callStates int32
}

func (o *order) events() []*driver.Event {
	return []*driver.Event{&o.eager.event, &o.captured.event, &o.pace[0], &o.pace[1]}
}

func (o *order) open(c *driver.Context) (err error) {
	for _, event := range o.events() {
		if *event, err = c.NewEvent(); err != nil {
			return err
		}
	}
	return nil
}

func (o *order) close(c *driver.Context) (err error) {
	for _, event := range o.events() {
		if *event != 0 {
			err = errors.Join(err, c.DestroyEvent(*event))
		}
	}
	return err
}

// join makes a stream wait for the latest steps, and returns their chain.
func (o *order) join(c *driver.Context, s driver.Stream) (*chain, error) {
	capturing, capture, err := c.CaptureInfo(s)
	if err != nil {
		return nil, err
	}
	chain := &o.eager
	if capturing {
		chain = &o.captured
		chain.used, chain.capture = chain.used && chain.capture == capture, capture
	}
	if chain.used && chain.stream != s {
		chain.wanders = true
		if err = chain.mark(c); err == nil {
			err = c.StreamWaitEvent(s, chain.event)
		}
	}
	return chain, err
}

// mark moves the event behind the latest steps, if it is not there yet.
func (ch *chain) mark(c *driver.Context) error {
	if !ch.unmarked {
		return nil
	}
	ch.unmarked = false
	// A stream that records a graph cannot be marked, and its caller has waited for it.
	if capturing, _, err := c.CaptureInfo(ch.stream); capturing || err != nil {
		return err
	}
	return c.EventRecord(ch.event, ch.stream)
}

// extend notes the end of the steps that have been queued on a stream.
func (o *order) extend(c *driver.Context, ch *chain, s driver.Stream, lasting bool) error {
	ch.used, ch.stream = true, s
	if ch.unmarked = lasting && !ch.wanders && ch == &o.eager; ch.unmarked {
		return nil
	}
	return c.EventRecord(ch.event, s)
}

// callState returns the index of the state for a new call. A graph's calls keep theirs at every
// replay, so they get other states than the calls that may come in between.
func (o *order) callState(ch *chain) int32 {
	const half = layout.CallStates / 2
	ch.callStates = (ch.callStates + 1) % half
	if ch == &o.captured {
		return half + ch.callStates
	}
	return ch.callStates
}

// Follow makes the device's own stream wait for the steps that have been queued on
// streams that are not Lasting. Any goroutine may call it.
func (d *Device) Follow() error {
	return d.withMemory(func(c *driver.Context) error { return c.StreamWaitEvent(d.stream, d.order.eager.event) })
}
