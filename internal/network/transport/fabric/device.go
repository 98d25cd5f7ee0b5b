//go:build fabric && cgo && linux

package fabric

// #include "shim.h"
import "C"

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/poller"
)

const (
	// linkDepth bounds a link's unfinished writes, so that a dead peer cannot take
	// all of a port's contexts.
	linkDepth = 64
	// unwatchedSleep is the longest Sleep when no descriptor would end it.
	unwatchedSleep = 200 * time.Microsecond
	// A port is taken to be drained after quietPolls empty polls. Closing gives up
	// on peers that keep writing after drainLimit.
	quietPolls = 16
	drainLimit = time.Second
)

// device is an open transport.
type device struct {
	layout *link.Layout
	poller *poller.Poller
	ports  []*port
	// open has the ports that have not been shut.
	open   []*port
	routes []route // Indexed like layout.Links.
	gpu    int     // The index of a region on the GPU, or -1.
	// refused says that the provider has turned an operation down since the last
	// Sleep. It may be connecting, and need not signal when it is done.
	refused bool
}

// route is the far end of a link.
type route struct {
	address    C.fi_addr_t
	remote     portInfo
	unfinished int
	// sender is the number by which the peer's port knows the link. It is this rank's index
	// among the peer's peers, plus the count of those peers for each earlier link to the same
	// port.
	sender int
}

func (d *driver) Open(y *link.Layout) (link.Device, error) {
	waiter, err := poller.New()
	if err != nil {
		return nil, err
	}
	dev := &device{layout: y, poller: waiter, routes: make([]route, len(y.Links)), gpu: y.GPURegion()}
	for i := range d.ports {
		if err := dev.addPort(d, i); err != nil {
			return nil, errors.Join(err, dev.Close())
		}
	}
	return dev, nil
}

func (d *device) addPort(from *driver, index int) error {
	p, err := from.openPort(index, d.layout.Regions)
	if err != nil {
		return err
	}
	d.ports, d.open = append(d.ports, p), append(d.open, p)
	p.own.Peers = len(d.layout.Peers)
	if d.gpu >= 0 {
		p.self, err = p.insert(p.own.Name)
	}
	if err == nil && p.c.wait_fd >= 0 {
		err = d.poller.Add(int(p.c.wait_fd), index)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", p.name, err)
	}
	return nil
}

func (d *device) PeerInfo() ([]byte, error) {
	var infos []portInfo
	for _, p := range d.ports {
		infos = append(infos, p.own)
	}
	return json.Marshal(infos)
}

// parsePeerInfo returns one port of a peer's info.
func parsePeerInfo(data []byte, port, regions int) (portInfo, error) {
	var infos []portInfo
	if err := json.Unmarshal(data, &infos); err != nil {
		return portInfo{}, err
	}
	if port >= len(infos) || len(infos[port].Bases) != regions || len(infos[port].Keys) != regions {
		return portInfo{}, fmt.Errorf("port %d is missing or lacks a region", port)
	}
	return infos[port], nil
}

func (d *device) Join(_ context.Context, infos [][]byte) (_ []byte, err error) {
	for i, l := range d.layout.Links {
		p, r := d.ports[l.Port], &d.routes[i]
		if r.remote, err = parsePeerInfo(infos[l.Peer.Index], l.RemotePort, len(d.layout.Regions)); err != nil {
			return nil, fmt.Errorf("rank %d described its endpoints wrongly: %w", l.Peer.Rank, err)
		}
		if r.remote.Provider != p.own.Provider {
			return nil, fmt.Errorf("%v: this end uses the provider %s and that one %s; give all ranks the same FI_PROVIDER and libfabric", l, p.own.Provider, r.remote.Provider)
		}
		r.sender = l.Peer.RemoteIndex
		for _, earlier := range l.Peer.Links[:l.Rail] {
			if earlier.RemotePort == l.RemotePort {
				r.sender += r.remote.Peers
			}
		}
		if r.sender < 0 || r.sender >= transport.MaxPeers {
			return nil, fmt.Errorf("%v: more than %d links end at that port; give all ranks the same number of rails", l, transport.MaxPeers)
		}
		if r.address, err = p.insert(r.remote.Name); err != nil {
			return nil, fmt.Errorf("%v: %w", l, err)
		}
	}
	return nil, nil
}

func (d *device) Start([][]byte) error { return nil }

func (d *device) Post(l *link.Link, w transport.Write) error {
	p, r := d.ports[l.Port], &d.routes[l.Index]
	if r.unfinished == linkDepth || len(p.free) == 0 {
		return transport.ErrFull
	}
	record := posted{l, w.Tag, w.Bytes}
	// Providers differ on whether an empty write raises a completion at its target.
	if w.Bytes == 0 {
		w = d.layout.TestWrite(l)
		w.Bytes = 1
	}
	index := p.free[len(p.free)-1]
	result := C.shim_write(p.c, index, C.int(w.Src.Region), d.local(w.Src), C.size_t(w.Bytes),
		r.address, C.uint64_t(r.remote.Bases[w.Dst.Region]+uint64(w.Dst.Offset)), C.uint64_t(r.remote.Keys[w.Dst.Region]),
		C.uint32_t(r.sender)<<transport.TagBits|C.uint32_t(record.tag))
	switch {
	case result == -C.FI_EAGAIN:
		d.refused = true
		return transport.ErrFull
	case result < 0:
		d.layout.Fail(l, fmt.Errorf("posting a write: %w", check(result)))
	default:
		p.writes[index], p.free = record, p.free[:len(p.free)-1]
		r.unfinished++
	}
	return nil
}

func (d *device) local(at transport.Place) C.uintptr_t {
	return C.uintptr_t(d.layout.Regions[at.Region].Addr.Add(at.Offset))
}

func (d *device) Progress() {
	for _, p := range d.open {
		n := C.shim_poll(p.c)
		if n < 0 {
			d.fail(p, fmt.Errorf("reading the completion queue: %w", check(n)))
		}
		for i := range n {
			d.handle(p, &p.c.events[i])
		}
		if p.flush.Due() {
			d.startFlush(p)
		}
	}
}

func (d *device) handle(p *port, e *C.shim_event) {
	var err error
	if e.error != 0 {
		err = fmt.Errorf("%w (%s)", check(-e.error), C.GoString(&p.c.detail[0]))
	}
	switch y := d.layout; {
	case e.index < 0 && err != nil:
		// The error names no sender, whose own write fails too.
		y.Job.Log.Debug("an incoming write failed", "port", p.name, "error", err)
	case e.index < 0:
		d.arrived(p, int(e.data>>transport.TagBits), transport.Tag(e.data)&transport.MaxTag)
	case e.index == flushContext && err != nil:
		d.fail(p, fmt.Errorf("the read that flushes GPU memory failed: %w", err))
	case e.index == flushContext:
		p.flush.Finished(y)
	default:
		w := p.writes[e.index]
		p.free = append(p.free, e.index)
		d.routes[w.link.Index].unfinished--
		if err != nil {
			y.Fail(w.link, fmt.Errorf("a write failed: %w", err))
		} else {
			y.Sent(w.link, w.tag, w.bytes)
		}
	}
}

func (d *device) arrived(p *port, sender int, tag transport.Tag) {
	y := d.layout
	if len(y.Peers) == 0 {
		return
	}
	earlier := sender / len(y.Peers)
	for _, l := range y.Peers[sender%len(y.Peers)].Links {
		switch {
		case l.Port != p.index:
			continue
		case earlier > 0:
			earlier--
			continue
		case d.gpu >= 0:
			p.flush.Hold(l, tag)
		default:
			y.Arrived(l, tag)
		}
		return
	}
}

func (d *device) startFlush(p *port) {
	target := d.layout.FlushTarget()
	switch result := C.shim_read_byte(p.c, flushContext, C.int(target.Region), d.local(target), p.self, C.uint64_t(p.own.Bases[d.gpu]), C.uint64_t(p.own.Keys[d.gpu])); {
	case result == -C.FI_EAGAIN:
		d.refused = true
	case result < 0:
		p.flush.Started() // It never finishes, so it is not tried again.
		d.fail(p, fmt.Errorf("posting the read that flushes GPU memory: %w", check(result)))
	default:
		p.flush.Started()
	}
}

// fail ends every link of a port.
func (d *device) fail(p *port, cause error) {
	for _, l := range d.layout.Links {
		if d.ports[l.Port] == p {
			d.layout.Fail(l, cause)
		}
	}
}

func (d *device) Sleep(timeout time.Duration) {
	unwatched := d.refused
	d.refused = false
	for _, p := range d.open {
		if p.c.wait_fd < 0 {
			unwatched = true
		} else if result := C.shim_trywait(p.c); result == -C.FI_EAGAIN {
			return
		} else if result < 0 {
			unwatched = true
		}
	}
	if unwatched {
		timeout = min(timeout, unwatchedSleep)
	}
	d.poller.Sleep(timeout)
}

func (d *device) Wake() { d.poller.Wake() }

// Shut closes the link's port, since an endpoint without connections cannot turn
// one sender away.
func (d *device) Shut(l *link.Link) error {
	p := d.ports[l.Port]
	if p.c == nil {
		return p.closeErr
	}
	if p.c.wait_fd >= 0 {
		d.poller.Remove(int(p.c.wait_fd))
	}
	d.open = slices.DeleteFunc(d.open, func(other *port) bool { return other == p })
	p.closeErr = d.closePort(p, time.Now().Add(drainLimit))
	d.fail(p, fmt.Errorf("its port was closed to shut %v", l))
	return p.closeErr
}

func (d *device) Close() error {
	err := d.poller.Close()
	deadline := time.Now().Add(drainLimit)
	for _, p := range d.open {
		err = errors.Join(err, d.closePort(p, deadline))
	}
	return err
}

// closePort first empties the completion queue, because libfabric 1.17's verbs
// provider crashes if it is closed with an arrival unread.
func (d *device) closePort(p *port, deadline time.Time) error {
	for quiet := 0; quiet < quietPolls && time.Now().Before(deadline); quiet++ {
		for i := range C.shim_poll(p.c) {
			d.handle(p, &p.c.events[i])
			quiet = 0
		}
	}
	return p.close()
}
