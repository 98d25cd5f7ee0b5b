package engine

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/choose"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// arrivalTime is how long a probe waits for the writes of a peer that is known to be sending.
const arrivalTime = 10 * time.Second

// probePeers returns the few ranks with which a rank probes the network: its relay on the next
// node that has one, and the ranks for which it is that relay. Each rank thus sends and receives.
func probePeers(t *round.Topology, self int) (peers []int) {
	for rank, node := range t.Node {
		for ahead := 1; ahead < t.Nodes() && !t.Lost(rank); ahead++ {
			relay := t.Via(rank, (node+ahead)%t.Nodes())
			if t.Lost(relay) {
				continue
			}
			if rank == self {
				peers = append(peers, relay)
			} else if relay == self {
				peers = append(peers, rank)
			}
			break
		}
	}
	slices.Sort(peers)
	return slices.Compact(peers)
}

// probeRegionBytes returns the size of a probe's memory. Its first cell has the rank's pattern.
// Each peer then has a cell for every rail.
func (n *network) probeRegionBytes() int64 {
	cells := 1 + len(probePeers(n.scheduler.Topology, n.rank))*transport.MaxRails
	return mem.Align(int64(cells)*patternBytes, n.device.Info().Granule)
}

func inboxCell(peers []int, sender, rail int) int {
	return 1 + slices.Index(peers, sender)*transport.MaxRails + rail
}

// confirmGPUDirect is collective, and sends a pattern from GPU to GPU over every rail. A NIC
// can register memory that it then cannot reach. In that case it clears choice.DirectGPU.
func (n *network) confirmGPUDirect(ctx context.Context, choice *choose.Choice, region transport.Region) error {
	if err := n.member.Agree(ctx, n.writeCell(region.Addr, n.pattern("network", n.rank))); err != nil {
		return err
	}
	peers := probePeers(n.scheduler.Topology, n.rank)
	// Connect fails on all ranks or on none.
	endpoint, failure := choice.Connect(ctx, peers, []transport.Region{region})
	if failure == nil {
		if wrap := n.settings.WrapEndpoint; wrap != nil {
			endpoint = wrap(n.rank, endpoint)
		}
		defer endpoint.Close()
		failure = n.exchangePatterns(ctx, endpoint, peers)
		if err := pollDuring(endpoint, func() error { return n.member.Agree(ctx, nil) }); err != nil {
			return err
		}
		if failure == nil {
			failure = n.comparePatterns(ctx, endpoint, peers, region.Addr)
		}
	}
	var mine obstacle
	if failure != nil {
		mine.Reason = fmt.Sprintf("%s: %v", n.name(n.rank), failure)
	}
	o, err := n.firstObstacle(ctx, mine)
	if choice.DirectGPU = err == nil && o.Reason == ""; err == nil && !choice.DirectGPU && n.member.Epoch() == 0 {
		n.fallBack("the NICs do not reach GPU memory, so rows are staged in host memory", o)
	}
	return err
}

// exchangePatterns returns once this rank's writes have gone and those of its peers have come.
func (n *network) exchangePatterns(ctx context.Context, endpoint transport.Endpoint, peers []int) error {
	var writes []transport.Write
	for _, peer := range peers {
		theirs := probePeers(n.scheduler.Topology, peer)
		for rail := range endpoint.Rails(peer) {
			to := transport.Place{Offset: int64(inboxCell(theirs, n.rank, rail)) * patternBytes}
			writes = append(writes, transport.Write{Peer: peer, Rail: rail, Dst: to, Bytes: patternBytes})
		}
	}
	ctx, cancel := clock.WithTimeout(ctx, arrivalTime)
	defer cancel()
	var events [16]transport.Event
	for due := 2 * len(writes); due > 0; endpoint.Sleep(time.Millisecond) {
		if ctx.Err() != nil {
			return fmt.Errorf("writes between GPUs did not complete within %v", arrivalTime)
		}
		for ; len(writes) > 0; writes = writes[1:] {
			if err := endpoint.Write(writes[0]); errors.Is(err, transport.ErrFull) {
				break
			} else if err != nil {
				return err
			}
		}
		for _, event := range events[:endpoint.Poll(events[:])] {
			if due--; event.Kind == transport.Failed {
				return event.Err
			}
		}
	}
	return nil
}

func (n *network) comparePatterns(ctx context.Context, endpoint transport.Endpoint, peers []int, base mem.Addr) error {
	var cells []mem.Addr
	for _, peer := range peers {
		for rail := range endpoint.Rails(peer) {
			cells = append(cells, cell(base, inboxCell(peers, peer, rail)))
		}
	}
	found, err := n.readCells(ctx, cells)
	if err != nil {
		return err
	}
	for _, peer := range peers {
		for _, rail := range endpoint.Rails(peer) {
			if !bytes.Equal(found[0], n.pattern("network", peer)) {
				return fmt.Errorf("the bytes from %s (%s) were reported as arrived, but are not in GPU memory; an IOMMU or ACS does that, so see docs/troubleshooting.md",
					n.name(peer), rail.Name)
			}
			found = found[1:]
		}
	}
	return nil
}

// pollDuring polls an endpoint until a collective call has ended, and discards its events. A
// peer's last write may complete only if this rank polls.
func pollDuring(endpoint transport.Endpoint, collective func() error) error {
	ended := make(chan error, 1)
	go func() {
		ended <- collective()
		endpoint.Wake()
	}()
	var events [16]transport.Event
	for len(ended) == 0 {
		endpoint.Poll(events[:])
		endpoint.Sleep(10 * time.Millisecond)
	}
	return <-ended
}
