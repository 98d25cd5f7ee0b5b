// Package verbs is the transport for InfiniBand and RoCE. Each rail is one or more
// reliable queue pairs, and each write ends with an immediate that holds its tag. The
// package loads libibverbs at run time, and needs neither cgo nor headers to build.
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

func (d *driver) newDomain(p nic.Port) domain {
	return domain{strictOrdering: d.settings.NoRelaxedOrdering, dataDirect: p.DataDirect}
}

func (d *driver) eachDomain(try func(*domain) error) error {
	for _, p := range d.ports {
		dom := d.newDomain(p)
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
		ports[i] = link.Port{Name: p.String(), Speed: p.Gbps, Paths: d.settings.QueuePairs(p), Position: p.Position}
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
	dev := &device{layout: y, poller: waiter, rails: make([]rail, len(y.Links))}
	for i, info := range d.ports {
		p := &port{domain: d.newDomain(info), device: dev, index: i, info: info, settings: d.settings, adaptiveAbove: d.settings.AdaptiveAbove(info)}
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
	rails  []rail // Indexed like layout.Links.
	polls  uint
}

// peerInfo holds what peers need to reach a rank.
type peerInfo struct {
	Ports       []portInfo
	RegionAddrs []uint64
	// Pairs holds the queue pairs' identities by peer, then by rail, and then by path.
	Pairs [][][]pairInfo
}

type portInfo struct {
	GID  [16]byte
	LID  uint16
	MTU  uint32
	Keys []uint32 // By region.
}

type pairInfo struct {
	Number, PSN uint32
	ECE         *ece `json:",omitempty"`
}

func (d *device) PeerInfo() ([]byte, error) {
	var c peerInfo
	for _, r := range d.layout.Regions {
		c.RegionAddrs = append(c.RegionAddrs, uint64(r.Addr))
	}
	for _, p := range d.ports {
		c.Ports = append(c.Ports, p.own)
	}
	c.Pairs = make([][][]pairInfo, len(d.layout.Peers))
	for i, l := range d.layout.Links {
		var paths []pairInfo
		for _, q := range d.rails[i].pairs {
			paths = append(paths, q.own)
		}
		c.Pairs[l.Peer.Index] = append(c.Pairs[l.Peer.Index], paths)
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
		if len(c.Pairs[p.RemoteIndex][l.Rail]) != l.Paths {
			return c, fmt.Errorf("rail %d does not have %d queue pairs", l.Rail, l.Paths)
		}
		if l.RemotePort >= len(c.Ports) {
			return c, fmt.Errorf("it lacks port %d", l.RemotePort)
		}
		if port := c.Ports[l.RemotePort]; len(port.Keys) != regions || port.MTU < mtu256 || port.MTU > mtu4096 {
			return c, fmt.Errorf("port %d lacks a key or a valid MTU", l.RemotePort)
		}
	}
	return c, nil
}

// The two ends of a queue pair connect in turn, so that they can negotiate ECE. The higher
// rank connects in Join, with the options that the lower one has offered. Its reply has
// the options that its NIC has accepted, and the lower rank connects with those in Start.

func (d *device) Join(_ context.Context, infos [][]byte) ([]byte, error) {
	if err := d.connect(infos, func(peer int) bool { return peer < d.layout.Job.Rank }); err != nil {
		return nil, err
	}
	return d.PeerInfo()
}

func (d *device) Start(replies [][]byte) error {
	return d.connect(replies, func(peer int) bool { return peer > d.layout.Job.Rank })
}

func (d *device) connect(infos [][]byte, due func(peer int) bool) error {
	for _, p := range d.layout.Peers {
		if !due(p.Rank) {
			continue
		}
		c, err := parsePeerInfo(infos[p.Index], p, len(d.layout.Regions))
		if err != nil {
			return fmt.Errorf("rank %d described its queue pairs wrongly: %w", p.Rank, err)
		}
		for _, l := range p.Links {
			r := &d.rails[l.Index]
			r.remoteAddrs, r.remoteKeys = c.RegionAddrs, c.Ports[l.RemotePort].Keys
			for path := 0; path < l.Paths && l.Err == nil; path++ {
				if err := r.pairs[path].connect(c.Ports[l.RemotePort], c.Pairs[p.RemoteIndex][l.Rail][path]); err != nil {
					r.fail(err)
				}
			}
		}
	}
	return nil
}

func (d *device) Wake() { d.poller.Wake() }

func (d *device) Shut(l *link.Link) error { return d.rails[l.Index].shut() }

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
