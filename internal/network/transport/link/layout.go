package link

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/network/transport"
)

// linkRequest is what a rank tells the others before any link exists.
type linkRequest struct {
	Peers       []int
	RegionBytes []int64
	Ports       []Port
}

func parseLinkRequest(data []byte) (linkRequest, error) {
	var o linkRequest
	if err := json.Unmarshal(data, &o); err != nil {
		return o, err
	}
	return o, o.check()
}

func (o linkRequest) check() error {
	switch {
	case len(o.Peers) > transport.MaxPeers:
		return fmt.Errorf("%d peers are more than the limit of %d", len(o.Peers), transport.MaxPeers)
	case len(o.RegionBytes) > transport.MaxRegions:
		return fmt.Errorf("%d regions are more than the limit of %d", len(o.RegionBytes), transport.MaxRegions)
	case len(o.Ports) < 1 || len(o.Ports) > transport.MaxRails:
		return fmt.Errorf("%d rails are outside the range 1 to %d", len(o.Ports), transport.MaxRails)
	}
	for i, rank := range o.Peers {
		if rank < 0 || i > 0 && rank <= o.Peers[i-1] {
			return fmt.Errorf("the peer %d is negative or repeated", rank)
		}
	}
	for i, bytes := range o.RegionBytes {
		if bytes <= 0 {
			return fmt.Errorf("region %d has %d bytes", i, bytes)
		}
	}
	for _, p := range o.Ports {
		if p.Speed <= 0 {
			return fmt.Errorf("port %q has the speed %g", p.Name, p.Speed)
		}
	}
	return nil
}

// newLayout pairs this rank with its peers, given every rank's linkRequest.
func newLayout(job transport.Job, own linkRequest, all [][]byte, leftOut map[railID]bool) (*Layout, error) {
	y := &Layout{Job: job}
	for i, rank := range own.Peers {
		if rank == job.Rank || rank >= len(all) {
			return nil, fmt.Errorf("rank %d cannot be a peer of rank %d in a job of %d ranks", rank, job.Rank, len(all))
		}
		other, err := parseLinkRequest(all[rank])
		if err != nil {
			return nil, fmt.Errorf("rank %d described its links wrongly: %w", rank, err)
		}
		remoteIndex, mutual := slices.BinarySearch(other.Peers, job.Rank)
		if !mutual {
			return nil, fmt.Errorf("rank %d lists rank %d as a peer, but not the other way round", job.Rank, rank)
		}
		if len(other.RegionBytes) != len(own.RegionBytes) {
			return nil, fmt.Errorf("rank %d has %d regions, but rank %d has %d", job.Rank, len(own.RegionBytes), rank, len(other.RegionBytes))
		}
		p := &Peer{Rank: rank, Index: i, RemoteIndex: remoteIndex, regionBytes: other.RegionBytes}
		y.addLinks(p, own.Ports, other.Ports, leftOut)
		y.Peers = append(y.Peers, p)
	}
	return y, nil
}

// addLinks makes a link for each port of the side that has more, so that every
// port is used. The other side's ports are taken in turn, and a port that serves
// several links shares its speed among them.
func (y *Layout) addLinks(p *Peer, local, remote []Port, leftOut map[railID]bool) {
	n := max(len(local), len(remote))
	share := func(ports []Port, i int) float64 {
		return ports[i].Speed / float64((n-i+len(ports)-1)/len(ports))
	}
	for pairing := range n {
		if leftOut[railID{p.Rank, pairing}] {
			continue
		}
		l := &Link{Peer: p, Index: len(y.Links), Rail: len(p.Links), Port: pairing % len(local), RemotePort: pairing % len(remote), pairing: pairing}
		here, there := local[l.Port], remote[l.RemotePort]
		l.Paths, l.crosses = max(1, min(here.Paths, there.Paths)), here.Position != there.Position
		y.Links = append(y.Links, l)
		p.Links = append(p.Links, l)
		p.rails = append(p.rails, transport.Rail{
			Name: here.Name + " to " + there.Name, Speed: min(share(local, l.Port), share(remote, l.RemotePort)), Paths: l.Paths,
		})
	}
}

// railID names a link to a peer by its pairing, which both ends number alike.
type railID struct{ Peer, Pairing int }
