// Package verbs is the transport for InfiniBand and RoCE. Each link is a reliable
// queue pair, and each write is an RDMA write with an immediate. It loads
// libibverbs at run time, and needs neither cgo nor headers to build.
package verbs

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/network/transport/poller"
)

type driver struct {
	lib      *library
	ports    []nic.Port
	settings nic.Settings
}

// New returns the driver for a rank's ports, having checked that each opens.
func New(ports []nic.Port, settings nic.Settings) (link.Driver, error) {
	lib, err := load()
	if err != nil {
		return nil, fmt.Errorf("%s needs libibverbs: %w", nic.Names(ports), err)
	}
	d := &driver{lib, ports, settings}
	if err := d.eachDomain(func(*domain) error { return nil }); err != nil {
		return nil, err
	}
	return d, nil
}

func (d *driver) eachDomain(try func(*domain) error) error {
	for _, p := range d.ports {
		var dom domain
		err := dom.open(d.lib, p.Device)
		if err == nil {
			err = try(&dom)
		}
		if err = errors.Join(err, dom.close()); err != nil {
			return fmt.Errorf("%v: %w", p, err)
		}
	}
	return nil
}

func (d *driver) Ports() []link.Port {
	ports := make([]link.Port, len(d.ports))
	for i, p := range d.ports {
		ports[i] = link.Port{Name: p.String(), Speed: p.Gbps}
	}
	return ports
}

func (d *driver) TryGPU(trial transport.Region) error {
	return d.eachDomain(func(dom *domain) error {
		_, err := dom.register(trial)
		return err
	})
}

func (d *driver) Open(y *link.Layout) (link.Device, error) {
	waiter, err := poller.New()
	if err != nil {
		return nil, err
	}
	dev := &device{layout: y, poller: waiter, pairs: make([]pair, len(y.Links))}
	for i, info := range d.ports {
		p := &port{device: dev, index: i, info: info, settings: d.settings, byNumber: map[uint32]*pair{}}
		dev.ports = append(dev.ports, p)
		if err := p.open(d.lib); err != nil {
			return nil, errors.Join(fmt.Errorf("%v: %w", info, err), dev.Close())
		}
	}
	return dev, nil
}

// device is an open transport.
type device struct {
	layout *link.Layout
	poller *poller.Poller
	ports  []*port
	pairs  []pair // Indexed like layout.Links.
	polls  uint
}

// peerInfo holds what peers need to reach a rank.
type peerInfo struct {
	Ports       []portInfo
	RegionAddrs []uint64
	// Pairs holds the queue pairs' identities, by peer and then by rail.
	Pairs [][]pairInfo
}

type portInfo struct {
	GID  [16]byte
	LID  uint16
	MTU  uint32
	Keys []uint32 // By region.
}

type pairInfo struct{ Number, PSN uint32 }

func (d *device) PeerInfo() ([]byte, error) {
	c := peerInfo{Pairs: make([][]pairInfo, len(d.layout.Peers))}
	for _, r := range d.layout.Regions {
		c.RegionAddrs = append(c.RegionAddrs, uint64(r.Addr))
	}
	for _, p := range d.ports {
		c.Ports = append(c.Ports, p.own)
	}
	for i, l := range d.layout.Links {
		c.Pairs[l.Peer.Index] = append(c.Pairs[l.Peer.Index], d.pairs[i].own)
	}
	return json.Marshal(c)
}

// parsePeerInfo reads p's info, and checks that it covers all links to p.
func parsePeerInfo(data []byte, p *link.Peer, regions int) (peerInfo, error) {
	var c peerInfo
	if err := json.Unmarshal(data, &c); err != nil {
		return c, err
	}
	if len(c.RegionAddrs) != regions || p.RemoteIndex >= len(c.Pairs) || len(c.Pairs[p.RemoteIndex]) != len(p.Links) {
		return c, errors.New("it lacks a region or a queue pair")
	}
	for _, l := range p.Links {
		if l.RemotePort >= len(c.Ports) {
			return c, fmt.Errorf("it lacks port %d", l.RemotePort)
		}
		if port := c.Ports[l.RemotePort]; len(port.Keys) != regions || port.MTU < mtu256 || port.MTU > mtu4096 {
			return c, fmt.Errorf("port %d lacks a key or a valid MTU", l.RemotePort)
		}
	}
	return c, nil
}

func (d *device) Join(_ context.Context, infos [][]byte) error {
	for _, p := range d.layout.Peers {
		c, err := parsePeerInfo(infos[p.Index], p, len(d.layout.Regions))
		if err != nil {
			return fmt.Errorf("rank %d described its queue pairs wrongly: %w", p.Rank, err)
		}
		for _, l := range p.Links {
			q := &d.pairs[l.Index]
			q.remoteAddrs, q.remoteKeys = c.RegionAddrs, c.Ports[l.RemotePort].Keys
			if err := q.connect(c.Ports[l.RemotePort], c.Pairs[p.RemoteIndex][l.Rail]); err != nil {
				return fmt.Errorf("%v: %w", l, err)
			}
		}
	}
	return nil
}

func (d *device) Start() error { return nil }

func (d *device) Wake() { d.poller.Wake() }

func (d *device) Shut(l *link.Link) error {
	return d.pairs[l.Index].modify(0, ibvQPAttr{state: qpStateError})
}

// Close needs no wait, since a write is Sent only when the peer's NIC has it.
func (d *device) Close() error {
	err := d.poller.Close()
	for _, p := range d.ports {
		if closeErr := p.close(); closeErr != nil {
			err = errors.Join(err, fmt.Errorf("closing %v: %w", p.info, closeErr))
		}
	}
	return err
}
