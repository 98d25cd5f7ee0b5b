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
	// The queue pairs of a port share portReceives empty receives, within these bounds for
	// each. A write with an immediate consumes one. If a pair has none left, the sender's NIC
	// waits and tries again.
	portReceives                 = 16384
	fewestReceives, mostReceives = 8, 128
	// pollBatch is the most completions that one call takes.
	pollBatch = 64
)

// port is one open port. Its queue pairs share a completion queue. Each has its own
// receive queue, since some NICs offer no shared one.
type port struct {
	domain
	caller
	device   *device
	index    int
	info     nic.Port
	settings nic.Settings
	own      portInfo

	table        *ibvContext
	channel, cq  uintptr
	localKeys    []uint32 // By region.
	pairs        []*pair
	alwaysGlobal bool
	unfinished   int
	// adaptiveAbove is as nic.Settings.AdaptiveAbove returns it.
	adaptiveAbove int64
	// down is set from when the port loses its link until it is active again.
	down bool
	// armed says that the next completion makes the channel readable. Those that
	// are in the queue already do not, and backlog says that there may be some.
	armed, backlog bool

	// These are used if a region is on the GPU.
	loopback *pair
	flush    link.Flush
	gpu      int // The index of such a region.

	// The library reads and writes these during calls of the data path.
	send, data  ibvSendWR
	sge         ibvSGE
	receive     ibvRecvWR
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
	// The queue has room for every receive, the flush, and both work requests of every
	// write. One that is not signalled still completes if it fails.
	pairs, each := p.countReceives()
	if p.cq, err = p.make("making a completion queue", lib.createCQ, lib.destroyCQ, p.context, uintptr(2*portDepth+pairs*each+1), 0, p.channel, 0); err != nil {
		return err
	}
	for source, fd := range [...]int32{completionSource: at[ibvCompChannel](p.channel).fd, asyncSource: p.table.asyncFD} {
		if err := errors.Join(unix.SetNonblock(int(fd), true), p.device.poller.Add(int(fd), sources*p.index+source)); err != nil {
			return fmt.Errorf("watching the device's events: %w", err)
		}
	}
	return nil
}

// countReceives returns how many queue pairs the port's links have, and how many receives
// each of those gets.
func (p *port) countReceives() (pairs, each int) {
	for _, l := range p.device.layout.Links {
		if l.Port == p.index {
			pairs += l.Paths
		}
	}
	return pairs, min(max(portReceives/max(pairs, 1), fewestReceives), mostReceives)
}

func (p *port) makePairs() error {
	y := p.device.layout
	_, receives := p.countReceives()
	for _, l := range y.Links {
		if l.Port != p.index {
			continue
		}
		r := &p.device.rails[l.Index]
		r.port, r.link = p, l
		// A bond gives new pairs to its ports in turn, so a rail's are made one after another.
		for range l.Paths {
			q := &pair{port: p, rail: r, index: uint64(len(p.pairs))}
			if err := q.open(receives); err != nil {
				return err
			}
			p.pairs, r.pairs = append(p.pairs, q), append(r.pairs, q)
		}
	}
	if p.gpu = y.GPURegion(); p.gpu < 0 {
		return nil
	}
	p.loopback = &pair{port: p}
	if err := p.loopback.open(0); err != nil {
		return err
	}
	return p.loopback.connect(p.own, p.loopback.own)
}
