//go:build linux

package verbs

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"testing"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/network/transport/nic/nictest"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// fakeNICs plays libibverbs for the devices nic0 and nic1. Like some real NICs they have
// no shared receive queue. They carry out a write as it is posted.
type fakeNICs struct {
	lib library
	// mu is held in every call of the library.
	mu    sync.Mutex
	arena mem.Arena
	// cqs has the completions that are yet to be polled, and pairs is in the order of making.
	cqs   map[uintptr][]ibvWC
	pairs []*fakePair
	// events has each context's asynchronous event.
	events map[uintptr]ibvAsyncEvent
	// unroutable is the index of a GID from which no pair can be connected, or -1.
	unroutable int
}

type fakePair struct {
	qp, cq      uintptr
	state, peer uint32
	receives    []uint64
	// offered are the ECE options that the NIC supports, requested those that were set,
	// and inUse those with which the pair has connected.
	offered, requested, inUse uint32
	// requests lists the work requests, as "opcode/bytes/flags". While the pair is held,
	// they never complete, and while it is refusing, they fail.
	requests       []string
	held, refusing bool
}

func newFakeNICs(t *testing.T) *fakeNICs {
	memory, _ := transporttest.Region(t, 1<<20)
	f := &fakeNICs{arena: mem.Arena{Base: memory.Addr}, cqs: map[uintptr][]ibvWC{}, events: map[uintptr]ibvAsyncEvent{}, unroutable: -1}
	function := func(body func(a, b, c uintptr) uintptr) uintptr {
		return purego.NewCallback(func(a, b, c uintptr) uintptr {
			f.mu.Lock()
			defer f.mu.Unlock()
			return body(a, b, c)
		})
	}
	constant := func(result uintptr) uintptr { return function(func(_, _, _ uintptr) uintptr { return result }) }
	descriptor := func() int32 {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		if err != nil {
			t.Error(err)
		}
		t.Cleanup(func() { unix.Close(fd) })
		return int32(fd)
	}
	zero, object := constant(0), function(func(_, _, _ uintptr) uintptr { return f.alloc() })
	table := ibvContext{pollCQ: function(f.poll), reqNotifyCQ: zero, postSend: function(f.send), commandFD: -1}
	table.postRecv = function(func(qp, request, _ uintptr) uintptr {
		q := f.pair(qp)
		q.receives = append(q.receives, at[ibvRecvWR](request).id)
		return 0
	})
	// A device is its own name.
	devices := f.alloc()
	*at[[2]uintptr](devices) = [2]uintptr{f.text("nic0"), f.text("nic1")}
	f.lib = library{
		getDeviceList: constant(devices), getDeviceName: function(func(device, _, _ uintptr) uintptr { return device }),
		freeDeviceList: zero, closeDevice: zero, deallocPD: zero, deregMR: zero, destroyChannel: zero, destroyCQ: zero, destroyQP: zero,
		ackAsyncEvent: zero, allocPD: object, regMR: object, createCQ: object, errnoLocation: constant(f.alloc()),
		statusText: constant(f.text("refused")), eventText: constant(f.text("an event")), modifyQP: function(f.modify),
		openDevice: function(func(_, _, _ uintptr) uintptr {
			opened := f.alloc()
			table.asyncFD = descriptor()
			*at[ibvContext](opened) = table
			return opened
		}),
		createChannel: function(func(_, _, _ uintptr) uintptr {
			channel := f.alloc()
			at[ibvCompChannel](channel).fd = descriptor()
			return channel
		}),
		queryPort: function(func(_, _, attr uintptr) uintptr {
			*at[ibvPortAttr](attr) = ibvPortAttr{state: portActive, activeMTU: mtu4096, maxMessage: 1 << 30}
			return 0
		}),
		createQP: function(func(_, attr, _ uintptr) uintptr {
			q := &fakePair{qp: f.alloc(), cq: at[ibvQPInitAttr](attr).recvCQ}
			// Any two pairs support one option in common, and others that differ.
			at[ibvQP](q.qp).number, q.offered = uint32(len(f.pairs)), 1|2<<(len(f.pairs)%31)
			f.pairs = append(f.pairs, q)
			return q.qp
		}),
		queryECE: function(func(qp, out, _ uintptr) uintptr {
			q := f.pair(qp)
			if at[ibvECE](out).options = q.offered; q.state != qpStateInit {
				at[ibvECE](out).options = q.inUse
			}
			return 0
		}),
		setECE: function(func(qp, in, _ uintptr) uintptr {
			f.pair(qp).requested = at[ibvECE](in).options
			return 0
		}),
		getAsyncEvent: function(func(opened, out, _ uintptr) uintptr {
			*at[ibvAsyncEvent](out) = f.events[opened]
			return 0
		}),
		regDataDirectMR: zero,
		dataDirectPath: function(func(_, buffer, bytes uintptr) uintptr {
			copy(mem.Slice[byte](mem.Addr(buffer), int(bytes)), "/devices/direct\x00")
			return 0
		}),
	}
	return f
}

func (f *fakeNICs) alloc() uintptr { return uintptr(mem.Take[byte](&f.arena, 512)) }

func (f *fakeNICs) text(s string) uintptr {
	address := f.alloc()
	copy(mem.Slice[byte](mem.Addr(address), len(s)), s)
	return address
}

func (f *fakeNICs) pair(qp uintptr) *fakePair { return f.pairs[at[ibvQP](qp).number] }

func (f *fakeNICs) modify(qp, attributes, _ uintptr) uintptr {
	q, attr := f.pair(qp), at[ibvQPAttr](attributes)
	switch q.state = attr.state; attr.state {
	case qpStateReadyToReceive:
		if int(attr.address.sgidIndex) == f.unroutable {
			return uintptr(unix.ETIMEDOUT)
		}
		q.peer, q.inUse = attr.destQP, q.offered&q.requested
	case qpStateError:
		for _, id := range q.receives {
			f.cqs[q.cq] = append(f.cqs[q.cq], ibvWC{id: id, status: statusFlushed})
		}
		q.receives = nil
	}
	return 0
}

func (f *fakeNICs) send(qp, first, _ uintptr) uintptr {
	q := f.pair(qp)
	for next := first; next != 0; next = at[ibvSendWR](next).next {
		request, peer := at[ibvSendWR](next), f.pairs[q.peer]
		var source []byte
		if request.numSGEs > 0 {
			sge := at[ibvSGE](request.sges)
			source = mem.Slice[byte](mem.Addr(sge.addr), int(sge.length))
		}
		q.requests = append(q.requests, fmt.Sprint(request.opcode, "/", len(source), "/", request.flags))
		if q.refusing || len(peer.receives) == 0 {
			f.cqs[q.cq] = append(f.cqs[q.cq], ibvWC{id: request.id, status: statusRetryExceeded})
			continue
		} else if q.held {
			continue
		}
		copy(mem.Slice[byte](mem.Addr(request.remoteAddr), len(source)), source)
		if request.opcode == opWriteWithImmediate {
			f.cqs[peer.cq] = append(f.cqs[peer.cq], ibvWC{id: peer.receives[0], immediate: request.immediate})
			peer.receives = peer.receives[1:]
		}
		if request.flags&sendSignaled != 0 {
			f.cqs[q.cq] = append(f.cqs[q.cq], ibvWC{id: request.id})
		}
	}
	return 0
}

func (f *fakeNICs) poll(cq, most, out uintptr) uintptr {
	n := copy(mem.Slice[ibvWC](mem.Addr(out), int(most)), f.cqs[cq])
	f.cqs[cq] = f.cqs[cq][n:]
	return uintptr(n)
}

// raise has a port read an event about itself.
func (f *fakeNICs) raise(p *port, kind uint32) {
	f.events[p.context] = ibvAsyncEvent{element: uintptr(p.info.Number), kind: kind}
	p.readAsyncEvent()
}

// open connects a rank over that many ports of a kind. Port i sends from GID i.
func (f *fakeNICs) open(kind nic.Kind, ports int, env string, devices []*device) transporttest.Opener {
	return func(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error) {
		settings, err := nic.ReadSettings(nictest.Env(env))
		if err != nil {
			return nil, err
		}
		d := &driver{lib: &f.lib, settings: settings}
		for i := range ports {
			gid := nic.GID{Index: i, Addr: netip.IPv6Loopback()}
			d.ports = append(d.ports, nic.Port{Device: fmt.Sprint("nic", i), Number: 1, Kind: kind, Gbps: 400, GID: gid})
		}
		return link.Connect(ctx, job, spy{d, &devices[job.Rank]}, peers, regions)
	}
}

// connect links two ranks, and returns their devices too.
func (f *fakeNICs) connect(t *testing.T, kind nic.Kind, ports int, env string) ([]*transporttest.Rank, []*device) {
	devices := make([]*device, 2)
	return transporttest.Connect(t, f.open(kind, ports, env, devices), transporttest.Jobs(2), 1<<20), devices
}

// railPairs returns the pairs of a device's first rail.
func (f *fakeNICs) railPairs(d *device) (pairs []*fakePair) {
	for _, q := range d.rails[0].pairs {
		pairs = append(pairs, f.pair(q.qp))
	}
	return pairs
}
