package verbs

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
)

const (
	// linkDepth and portDepth bound the unfinished writes of a link and of a port.
	linkDepth = 128
	portDepth = 4096
	// receiveDepth is how many writes can arrive on a port between two polls.
	// Beyond that the senders' NICs wait and try again.
	receiveDepth = 2048
	// pollBatch is the most completions that one call takes.
	pollBatch = 64
)

// port is one open port. Its links share a completion queue, and a queue of the
// empty receives that writes with an immediate consume.
type port struct {
	domain
	caller
	device   *device
	index    int
	info     nic.Port
	settings nic.Settings
	own      portInfo

	table            *ibvContext
	channel, cq, srq uintptr
	localKeys        []uint32 // By region.
	byNumber         map[uint32]*pair
	alwaysGlobal     bool
	unfinished       int
	// armed says that the next completion makes the channel readable. Those that
	// are in the queue already do not, and backlog says that there may be some.
	armed, backlog bool

	// These are used if a region is on the GPU.
	loopback *pair
	flush    link.Flush
	gpu      int // The index of such a region.

	// The library reads and writes these during calls of the data path.
	send        ibvSendWR
	sge         ibvSGE
	receives    [pollBatch]ibvRecvWR
	completions [pollBatch]ibvWC
	out         [2]uintptr
}

func (p *port) open(lib *library) error {
	if err := p.domain.open(lib, p.info.Device); err != nil {
		return err
	}
	p.table = at[ibvContext](p.context)
	for _, prepare := range []func() error{p.query, p.registerRegions, p.makeQueues, p.makePairs} {
		if err := prepare(); err != nil {
			return err
		}
	}
	return nil
}

func (p *port) query() error {
	var attr ibvPortAttr
	if err := status(call(p.lib.queryPort, p.context, uintptr(p.info.Number), uintptr(unsafe.Pointer(&attr)))); err != nil {
		return fmt.Errorf("querying the port: %w", err)
	}
	if attr.state != portActive {
		return errors.New("the port is no longer active")
	}
	if attr.maxMessage < transport.MaxWriteBytes {
		return fmt.Errorf("the port's largest message has %d bytes, and %d are needed", attr.maxMessage, transport.MaxWriteBytes)
	}
	p.own = portInfo{GID: p.info.GID.Addr.As16(), LID: attr.lid, MTU: attr.activeMTU}
	p.alwaysGlobal = p.info.Kind == nic.RoCE || attr.flags&portGRHRequired != 0
	return nil
}

func (p *port) registerRegions() error {
	for _, r := range p.device.layout.Regions {
		mr, err := p.register(r)
		if err != nil {
			return err
		}
		p.localKeys, p.own.Keys = append(p.localKeys, mr.lkey), append(p.own.Keys, mr.rkey)
	}
	return nil
}

func (p *port) makeQueues() (err error) {
	lib := p.lib
	if p.channel, err = p.make("making a completion channel", lib.createChannel, lib.destroyChannel, p.context); err != nil {
		return err
	}
	// The queue has room for every write, every receive and the flush.
	if p.cq, err = p.make("making a completion queue", lib.createCQ, lib.destroyCQ, p.context, portDepth+receiveDepth+1, 0, p.channel, 0); err != nil {
		return err
	}
	attr := ibvSRQInitAttr{maxWR: receiveDepth, maxSGE: 1}
	if p.srq, err = p.make("making a shared receive queue", lib.createSRQ, lib.destroySRQ, p.pd, uintptr(unsafe.Pointer(&attr))); err != nil {
		return err
	}
	for i := range p.receives {
		p.receives[i].id = receiveID
		if i > 0 {
			p.receives[i].next = addressOf(&p.receives[i-1])
		}
	}
	for range receiveDepth / pollBatch {
		if err := p.postReceives(pollBatch); err != nil {
			return err
		}
	}
	for source, fd := range [...]int32{completionSource: at[ibvCompChannel](p.channel).fd, asyncSource: p.table.asyncFD} {
		if err := errors.Join(unix.SetNonblock(int(fd), true), p.device.poller.Add(int(fd), sources*p.index+source)); err != nil {
			return fmt.Errorf("watching the device's events: %w", err)
		}
	}
	return nil
}

// postReceives posts n receives, from 1 to pollBatch. Each in the array links to
// the one before it.
func (p *port) postReceives(n int) error {
	if err := status(p.call(p.table.postSRQRecv, p.srq, addressOf(&p.receives[n-1]), addressOf(&p.out[0]))); err != nil {
		return fmt.Errorf("posting receives: %w", err)
	}
	return nil
}

func (p *port) makePairs() error {
	y := p.device.layout
	for _, l := range y.Links {
		if l.Port == p.index {
			q := &p.device.pairs[l.Index]
			if err := q.open(p, l); err != nil {
				return err
			}
			p.byNumber[q.own.Number] = q
		}
	}
	if p.gpu = y.GPURegion(); p.gpu < 0 {
		return nil
	}
	p.loopback = new(pair)
	if err := p.loopback.open(p, nil); err != nil {
		return err
	}
	return p.loopback.connect(p.own, p.loopback.own)
}
