package link

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// peerInfo is what a rank tells the others once its device is open.
type peerInfo struct {
	// FirstLinks holds, for each peer, the index of the first link to it.
	FirstLinks []int
	Device     []byte
}

// Connect links this rank to its peers and sends a verified write each way over
// every link. All ranks of the job call it, even those without peers, and either
// all succeed or all return an error.
//
// If some links fail but each pair of peers has another that works, all ranks connect
// again without those links, and log a warning.
func Connect(ctx context.Context, job transport.Job, driver Driver, peers []int, regions []transport.Region) (transport.Endpoint, error) {
	for leftOut := map[railID]bool{}; ; {
		e, again := &endpoint{leftOut: leftOut}, false
		err := e.connect(ctx, job, driver, peers, regions)
		if err == nil {
			again, err = e.probe(ctx)
		}
		if err == nil && !again {
			return e, nil
		}
		if _ = e.Close(); err != nil { // The first error is the one that explains.
			return nil, err
		}
	}
}

func (e *endpoint) connect(ctx context.Context, job transport.Job, driver Driver, peers []int, regions []transport.Region) error {
	own := linkRequest{Peers: slices.Sorted(slices.Values(peers)), Ports: driver.Ports()}
	for _, r := range regions {
		own.RegionBytes = append(own.RegionBytes, r.Bytes)
	}
	requests, err := Exchange(ctx, job, own, own.check())
	if err != nil {
		return err
	}
	ownInfo, err := e.open(job, driver, own, requests, regions)
	infos, err := Exchange(ctx, job, ownInfo, err)
	if err != nil {
		return err
	}
	reply, err := e.join(ctx, infos)
	replies, err := Exchange(ctx, job, reply, cmp.Or(err, e.unreachable()))
	if err != nil {
		return err
	}
	return Agree(ctx, job, cmp.Or(e.start(replies), e.unreachable()))
}

func (e *endpoint) start(all [][]byte) error {
	replies := make([][]byte, len(e.layout.Peers))
	for i, p := range e.layout.Peers {
		if err := json.Unmarshal(all[p.Rank], &replies[i]); err != nil {
			return fmt.Errorf("rank %d sent a malformed reply: %w", p.Rank, err)
		}
	}
	return e.device.Start(replies)
}

// unreachable returns an error if every link to some peer has failed.
func (e *endpoint) unreachable() error {
	for _, p := range e.layout.Peers {
		if !slices.ContainsFunc(p.Links, func(l *Link) bool { return l.Err == nil }) {
			return fmt.Errorf("%w%s", p.Links[0].Err, railOnlyHint(p.Links))
		}
	}
	return nil
}

func (e *endpoint) open(job transport.Job, driver Driver, own linkRequest, requests [][]byte, regions []transport.Region) (c peerInfo, err error) {
	if e.layout, err = newLayout(job, own, requests, e.leftOut); err != nil {
		return c, err
	}
	e.byRank = make([]*Peer, len(requests))
	for _, p := range e.layout.Peers {
		e.byRank[p.Rank] = p
		c.FirstLinks = append(c.FirstLinks, p.Links[0].Index)
	}
	size := len(e.layout.Links)*probeStride + probeBytes // The end is for flushes.
	if e.probeMemory, err = unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON); err != nil {
		return c, fmt.Errorf("mapping %d bytes to test the links: %w", size, limits.Explain(err))
	}
	e.regions = slices.Clone(regions)
	e.layout.Regions = append(slices.Clone(regions), transport.Region{Addr: mem.Of(e.probeMemory), Bytes: int64(size)})
	device, err := driver.Open(e.layout)
	if err != nil {
		return c, err
	}
	e.device = device
	c.Device, err = device.PeerInfo()
	return c, err
}

func (e *endpoint) join(ctx context.Context, infos [][]byte) (reply []byte, _ error) {
	var details [][]byte
	for _, p := range e.layout.Peers {
		c, err := parsePeerInfo(infos[p.Rank], p.RemoteIndex)
		if err != nil {
			return nil, fmt.Errorf("rank %d described its device wrongly: %w", p.Rank, err)
		}
		p.probeOffset = int64(c.FirstLinks[p.RemoteIndex]) * probeStride
		details = append(details, c.Device)
	}
	ctx, cancel := clock.WithTimeout(ctx, ConnectTimeout(e.layout.Job))
	defer cancel()
	return e.device.Join(ctx, details)
}

// parsePeerInfo reads the peer info of a rank that has this rank at the given index among
// its peers.
func parsePeerInfo(data []byte, index int) (peerInfo, error) {
	var c peerInfo
	if err := json.Unmarshal(data, &c); err != nil {
		return c, err
	}
	if index >= len(c.FirstLinks) || c.FirstLinks[index] < 0 || c.FirstLinks[index] >= transport.MaxPeers*transport.MaxRails {
		return c, fmt.Errorf("it has no link for its peer number %d", index)
	}
	return c, nil
}

// ConnectTimeout is how long set-up waits for a link. It is less than the job's
// timeout, so that the other ranks are still listening when the cause is known.
func ConnectTimeout(job transport.Job) time.Duration {
	return min(job.Timeout/2, time.Minute)
}

// Agree returns an error on every rank if any rank passes one.
func Agree(ctx context.Context, job transport.Job, local error) error {
	ctx, cancel := clock.WithTimeout(ctx, job.Timeout)
	defer cancel()
	return job.Group.Agree(ctx, local)
}

// Exchange returns every rank's value as JSON, unless any rank passes an error.
func Exchange(ctx context.Context, job transport.Job, value any, local error) ([][]byte, error) {
	var data []byte
	if local == nil {
		data, local = json.Marshal(value)
	}
	if err := Agree(ctx, job, local); err != nil {
		return nil, err
	}
	ctx, cancel := clock.WithTimeout(ctx, job.Timeout)
	defer cancel()
	return job.Group.AllGather(ctx, data)
}
