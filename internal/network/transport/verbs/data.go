package verbs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"
	"unsafe"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
)

// The id of a write's work request is the index of its link. These are the others.
const (
	receiveID = 1<<32 + iota
	flushID
)

// Each port has these descriptors in the poller.
const (
	completionSource = iota
	asyncSource
	sources
)

// pollsPerCheck is how often a caller that never sleeps looks at the descriptors,
// which costs a system call.
const pollsPerCheck = 1024

func (d *device) Post(l *link.Link, w transport.Write) error {
	q := &d.pairs[l.Index]
	p := q.port
	if q.unfinished.Len() == linkDepth || p.unfinished == portDepth {
		return transport.ErrFull
	}
	p.send = ibvSendWR{
		id: uint64(l.Index), opcode: opWriteWithImmediate,
		remoteAddr: q.remoteAddrs[w.Dst.Region], rkey: q.remoteKeys[w.Dst.Region],
	}
	if w.Bytes > 0 {
		p.send.remoteAddr += uint64(w.Dst.Offset)
	}
	binary.BigEndian.PutUint32(p.send.immediate[:], uint32(w.Tag))
	if err := p.post(q, w.Src, w.Bytes); err != nil {
		q.fail(fmt.Errorf("posting a write: %w", err))
		return nil
	}
	q.unfinished.Push(posted{w.Tag, w.Bytes})
	p.unfinished++
	return nil
}

// post completes p.send with its local memory and posts it.
func (p *port) post(q *pair, local transport.Place, bytes int64) error {
	p.send.flags = sendSignaled
	// Some NICs take a length of 0 to mean 2 GiB, so an empty write has no entry.
	if bytes > 0 {
		addr := p.device.layout.Regions[local.Region].Addr.Add(local.Offset)
		p.sge = ibvSGE{addr: uint64(addr), length: uint32(bytes), lkey: p.localKeys[local.Region]}
		p.send.sges, p.send.numSGEs = addressOf(&p.sge), 1
	}
	return status(p.call(p.table.postSend, q.qp, addressOf(&p.send), addressOf(&p.out[0])))
}

func (d *device) Progress() {
	for _, p := range d.ports {
		p.poll()
	}
	if d.polls++; d.polls%pollsPerCheck == 0 {
		d.readDescriptors()
	}
}

// poll handles a batch of completions and reports whether there was any.
func (p *port) poll() bool {
	n := int32(p.call(p.table.pollCQ, p.cq, pollBatch, addressOf(&p.completions[0])))
	if n < 0 {
		p.fail(errors.New("the completion queue cannot be read"))
	}
	p.backlog = n == pollBatch
	received := 0
	for i := range n {
		switch c := &p.completions[i]; c.id {
		case receiveID:
			received++
			p.arrived(c)
		case flushID:
			p.flushed(c)
		default:
			p.sent(c)
		}
	}
	if received > 0 {
		if err := p.postReceives(received); err != nil {
			p.fail(err)
		}
	}
	if p.flush.Due() {
		p.startFlush()
	}
	return n > 0
}

func (p *port) arrived(c *ibvWC) {
	tag := transport.Tag(binary.BigEndian.Uint32(c.immediate[:])) & transport.MaxTag
	switch q := p.byNumber[c.qp]; {
	case q == nil:
	case c.status != statusSuccess:
		q.fail(p.explain("receiving a write", c))
	case p.loopback != nil:
		p.flush.Hold(q.link, tag)
	default:
		p.device.layout.Arrived(q.link, tag)
	}
}

func (p *port) sent(c *ibvWC) {
	q := &p.device.pairs[c.id]
	w := q.unfinished.Pop()
	p.unfinished--
	if c.status == statusSuccess {
		p.device.layout.Sent(q.link, w.tag, w.bytes)
	} else if q.link.Err == nil {
		q.fail(p.explain("a write", c))
	}
}

func (p *port) startFlush() {
	y := p.device.layout
	p.flush.Started()
	p.send = ibvSendWR{id: flushID, opcode: opRead, remoteAddr: uint64(y.Regions[p.gpu].Addr), rkey: p.own.Keys[p.gpu]}
	if err := p.post(p.loopback, y.FlushTarget(), 1); err != nil {
		p.fail(fmt.Errorf("posting the read that flushes GPU memory: %w", err))
	}
}

func (p *port) flushed(c *ibvWC) {
	if c.status == statusSuccess {
		p.flush.Finished(p.device.layout)
	} else {
		p.fail(p.explain("the read that flushes GPU memory", c))
	}
}

func (p *port) explain(what string, c *ibvWC) error {
	hint := ""
	switch c.status {
	case statusRetryExceeded:
		hint = "; the peer is gone or the path loses packets: check the peer, the cable and the switch"
	case statusRemoteAccess:
		hint = "; the peer no longer has that memory registered"
	}
	return fmt.Errorf("%s failed: %s (status %d, vendor code %#x)%s", what, text(call(p.lib.statusText, uintptr(c.status))), c.status, c.vendorError, hint)
}

// fail ends every link of the port.
func (p *port) fail(cause error) {
	for i := range p.device.pairs {
		if q := &p.device.pairs[i]; q.port == p {
			q.fail(cause)
		}
	}
}

func (d *device) Sleep(timeout time.Duration) {
	for _, p := range d.ports {
		if p.backlog {
			return
		}
		if p.armed {
			continue
		}
		if err := status(p.call(p.table.reqNotifyCQ, p.cq, 0, 0)); err != nil {
			p.fail(fmt.Errorf("arming the completion queue: %w", err))
		}
		// A completion that came before the arming raises no event.
		if p.armed = true; p.poll() || d.layout.Events.Len() > 0 {
			return
		}
	}
	d.poller.Sleep(timeout)
	d.readDescriptors()
}

func (d *device) readDescriptors() {
	for _, id := range d.poller.Poll() {
		p := d.ports[id/sources]
		if id%sources == asyncSource {
			p.readAsyncEvent()
		} else if int32(p.call(p.lib.getCQEvent, p.channel, addressOf(&p.out[0]), addressOf(&p.out[1]))) == 0 {
			p.call(p.lib.ackCQEvents, p.cq, 1, 0)
			p.armed = false
		}
	}
}

// readAsyncEvent fails links at once when their port goes down, since the NIC's
// own retries would take half a minute to give up.
func (p *port) readAsyncEvent() {
	var event ibvAsyncEvent
	if int32(call(p.lib.getAsyncEvent, p.context, uintptr(unsafe.Pointer(&event)))) != 0 {
		return
	}
	defer func() { call(p.lib.ackAsyncEvent, uintptr(unsafe.Pointer(&event))) }()
	cause := fmt.Errorf("%v reported: %s", p.info, text(call(p.lib.eventText, uintptr(event.kind))))
	switch event.kind {
	case eventPortError:
		if int(int32(event.element)) == p.info.Number {
			p.fail(fmt.Errorf("%v went down; check its cable and switch port", p.info))
		}
	case eventDeviceFatal:
		// The descriptors of a device that was removed stay readable for ever.
		p.device.poller.Remove(int(p.table.asyncFD))
		p.device.poller.Remove(int(at[ibvCompChannel](p.channel).fd))
		p.fail(cause)
	case eventCQError, eventSRQError:
		p.fail(cause)
	case eventQPFatal, eventQPRequest, eventQPAccess:
		if q := p.byNumber[at[ibvQP](event.element).number]; q != nil {
			q.fail(cause)
		}
	}
}
