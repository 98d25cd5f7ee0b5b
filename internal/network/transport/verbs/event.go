package verbs

import (
	"fmt"
	"unsafe"
)

func (p *port) readAsyncEvent() {
	var event ibvAsyncEvent
	if int32(call(p.lib.getAsyncEvent, p.context, uintptr(unsafe.Pointer(&event)))) != 0 {
		return
	}
	defer func() { call(p.lib.ackAsyncEvent, uintptr(unsafe.Pointer(&event))) }()
	cause := fmt.Errorf("%v reported: %s", p.info, text(call(p.lib.eventText, uintptr(event.kind))))
	switch event.kind {
	case eventPortActive:
		p.down = p.down && int(int32(event.element)) != p.info.Number
	case eventPortError:
		if int(int32(event.element)) == p.info.Number {
			p.goDown()
		}
	case eventDeviceFatal:
		// The descriptors of a device that was removed stay readable for ever.
		p.device.poller.Remove(int(p.table.asyncFD))
		p.device.poller.Remove(int(at[ibvCompChannel](p.channel).fd))
		p.fail(cause)
	case eventCQError:
		p.fail(cause)
	case eventQPFatal, eventQPRequest, eventQPAccess:
		for _, q := range p.pairs {
			if q.qp == event.element {
				q.rail.fail(cause)
			}
		}
	}
}

func (p *port) wentDown() error {
	return fmt.Errorf("%v went down; check its cable and switch port", p.info)
}

// goDown fails the port's rails that have a spare, since the NIC's retries would take half
// a minute to give up. A peer's last rail is left to those retries, so that it survives if
// the link comes back in time.
func (p *port) goDown() {
	p.down = true
	waiting := false
	for _, q := range p.pairs {
		if r := q.rail; r.hasSpare() {
			r.fail(p.wentDown())
		} else if r.link.Err == nil {
			waiting = true
		}
	}
	if job := p.device.layout.Job; waiting {
		job.Log.Warn("a port is down and no other rail can take its place, so the NIC retries until it is back", "rank", job.Rank, "port", p.info.String())
	}
}
