package verbs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
)

// The id of a work request says in its high half what the request is for. Its low half
// is the index of the queue pair.
const (
	writeID = iota << 32
	// dataID is for a plain write, which completes only if it fails.
	dataID
	receiveID
	flushID

	pairMask = 1<<32 - 1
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
	r := &d.rails[l.Index]
	p := r.port
	if r.unfinished == linkDepth || p.unfinished == portDepth {
		return transport.ErrFull
	}
	q, first := r.choose(w.Bytes), &p.send
	p.send = ibvSendWR{
		id: writeID | q.index, opcode: opWriteWithImmediate, flags: sendSignaled,
		remoteAddr: r.remoteAddrs[w.Dst.Region], rkey: r.remoteKeys[w.Dst.Region],
	}
	binary.BigEndian.PutUint32(p.send.immediate[:], uint32(w.Tag))
	if w.Bytes > p.adaptiveAbove {
		// Switches do not route a write with an immediate adaptively. So the bytes go in a
		// plain write, and the immediate in an empty one, which the NIC completes after it.
		p.data = ibvSendWR{id: dataID | q.index, next: addressOf(&p.send), opcode: opWrite, remoteAddr: p.send.remoteAddr, rkey: p.send.rkey}
		first = &p.data
	}
	if w.Bytes > 0 {
		first.remoteAddr += uint64(w.Dst.Offset)
	}
	if err := p.post(q, first, w.Src, w.Bytes); err != nil {
		r.fail(fmt.Errorf("posting a write: %w", err))
		return nil
	}
	q.unfinished.Push(posted{w.Tag, w.Bytes})
	q.bytes += w.Bytes
	r.unfinished++
	p.unfinished++
	return nil
}

// post gives a work request of the port its local memory, and posts it with any that follow.
func (p *port) post(q *pair, request *ibvSendWR, local transport.Place, bytes int64) error {
	// Some NICs take a length of 0 to mean 2 GiB, so an empty write has no entry.
	if bytes > 0 {
		addr := p.device.layout.Regions[local.Region].Addr.Add(local.Offset)
		p.sge = ibvSGE{addr: uint64(addr), length: uint32(bytes), lkey: p.localKeys[local.Region]}
		request.sges, request.numSGEs = addressOf(&p.sge), 1
	}
	return status(p.call(p.table.postSend, q.qp, addressOf(request), addressOf(&p.out[0])))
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
	for i := range n {
		switch c := &p.completions[i]; c.id &^ pairMask {
		case receiveID:
			p.arrived(p.pairs[c.id&pairMask], c)
		case flushID:
			p.flushed(c)
		default:
			p.sent(p.pairs[c.id&pairMask], c)
		}
	}
	if p.flush.Due() {
		p.startFlush()
	}
	return n > 0
}

func (p *port) arrived(q *pair, c *ibvWC) {
	r, tag := q.rail, transport.Tag(binary.BigEndian.Uint32(c.immediate[:]))&transport.MaxTag
	switch {
	case c.status == statusFlushed:
		// The pair has failed. A write's completion or an event of the device says why.
		return
	case c.status != statusSuccess:
		r.fail(p.explain("receiving a write", c))
	case p.loopback != nil:
		p.flush.Hold(r.link, tag)
	default:
		p.device.layout.Arrived(r.link, tag)
	}
	if r.link.Err == nil {
		if err := q.postReceive(); err != nil {
			r.fail(err)
		}
	}
}

func (p *port) sent(q *pair, c *ibvWC) {
	r := q.rail
	if c.status != statusSuccess && r.link.Err == nil {
		r.fail(p.explain("a write", c))
	}
	if c.id&^pairMask == dataID {
		return // The write with the immediate completes too.
	}
	w := q.unfinished.Pop()
	q.bytes -= w.bytes
	r.unfinished--
	p.unfinished--
	p.device.layout.Sent(r.link, w.tag, w.bytes)
}

func (p *port) startFlush() {
	y := p.device.layout
	p.flush.Started()
	p.send = ibvSendWR{id: flushID, opcode: opRead, flags: sendSignaled, remoteAddr: uint64(y.Regions[p.gpu].Addr), rkey: p.own.Keys[p.gpu]}
	if err := p.post(p.loopback, &p.send, y.FlushTarget(), 1); err != nil {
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
	switch {
	case p.down:
		hint = "; " + p.wentDown().Error()
	case c.status == statusRetryExceeded:
		hint = "; the peer is gone or the path loses packets: check the peer, the cable and the switch"
	case c.status == statusRemoteAccess:
		hint = "; the peer no longer has that memory registered"
	}
	return fmt.Errorf("%s failed: %s (status %d, vendor code %#x)%s", what, text(call(p.lib.statusText, uintptr(c.status))), c.status, c.vendorError, hint)
}

// fail ends every link of the port.
func (p *port) fail(cause error) {
	for _, q := range p.pairs {
		q.rail.fail(cause)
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
