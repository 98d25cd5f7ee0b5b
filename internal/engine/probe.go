package engine

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// A driver may report a path on which writes then vanish, as behind an IOMMU or a PCIe switch
// with ACS. Set-up therefore trusts a path only once a pattern has crossed it.

const (
	// patternBytes is the size of a pattern, and of each cell of a probe's memory.
	patternBytes = cuda.ProbeBytes
	// probeTime bounds the wait for a probe's kernels, which take microseconds on a GPU that
	// runs nothing else.
	probeTime = time.Minute
)

// pattern returns bytes that are the same on all ranks for equal arguments, and that no
// earlier use of any memory has left there.
func (r *rankInfo) pattern(name ...any) []byte {
	data := make([]byte, patternBytes)
	_, _ = rand.NewChaCha8(sha256.Sum256(fmt.Appendln(nil, r.params.Nonce, r.member.Epoch(), name))).Read(data)
	return data
}

func cell(base mem.Addr, index int) mem.Addr { return base.Add(int64(index) * patternBytes) }

func (r *rankInfo) writeCell(to mem.Addr, data []byte) error {
	return mem.Pinned(data, func(host mem.Addr) error { return r.device.Copy(to, host, patternBytes) })
}

// copyCells has a kernel make the transfers.
func (r *rankInfo) copyCells(ctx context.Context, transfers []cuda.Transfer) error {
	ctx, cancel := clock.WithTimeout(ctx, probeTime)
	defer cancel()
	return r.device.(*cuda.Device).Probe(ctx, transfers)
}

// readCells returns what a kernel finds in the cells at those addresses.
func (r *rankInfo) readCells(ctx context.Context, cells []mem.Addr) ([][]byte, error) {
	if len(cells) == 0 {
		return nil, nil
	}
	data := make([]byte, len(cells)*patternBytes)
	copies, err := r.device.Alloc(int64(len(data)))
	if err != nil {
		return nil, err
	}
	transfers := make([]cuda.Transfer, len(cells))
	for i, from := range cells {
		transfers[i] = cuda.Transfer{To: cell(copies.Addr, i), From: from}
	}
	if err = r.copyCells(ctx, transfers); err == nil {
		err = mem.Pinned(data, func(host mem.Addr) error { return r.device.Copy(host, copies.Addr, copies.Bytes) })
	}
	return slices.Collect(slices.Chunk(data, patternBytes)), errors.Join(err, r.device.Free(copies))
}

// probeResult is what a probe between the ranks of each node has found.
type probeResult struct {
	// byPeer has, by rank, this rank's obstacle with each of its node.
	byPeer []obstacle
	// first is the obstacle that all ranks report.
	first obstacle
}

// between names the two ranks in an obstacle, if there is one.
func (p *pathChooser) between(rank int, o obstacle) obstacle {
	if o.Reason != "" {
		o.Reason = fmt.Sprintf("between %s and %s, %s", p.name(p.rank), p.name(rank), o.Reason)
	}
	return o
}

// probe has each rank write to and read from a segment of every other rank of its node. The
// first cell of a segment has its owner's pattern, and the next has one cell for each rank.
// All mappings stay open until the end, since a GPU without NVSwitch can map only eight peers.
func (p *pathChooser) probe(ctx context.Context, path PeerPath, host bool, nodes []int) (result probeResult, err error) {
	peers, segments := p.nodePeers(nodes), make(mapping, p.size)
	defer func() { err = errors.Join(err, segments.close()) }()
	if result.byPeer = make([]obstacle, p.size); path == PathPeer {
		result.byPeer = p.forbidden(peers)
	}
	spec := segmentSpec{what: "GPU memory", bytes: each(mem.Align(int64(1+p.size)*patternBytes, p.params.Granule)), host: host}
	if host {
		spec.what = "host memory"
	}
	key := func(rank int) string {
		return fmt.Sprintln(p.params.Nonce, "probe", p.member.Epoch(), path, host, rank)
	}

	var unmade obstacle
	own, err := p.createSegment(path, key(p.rank), spec)
	if err == nil {
		segments[p.rank], err = own, p.writeCell(own.Addr(), p.pattern(key(p.rank)))
	}
	if err != nil {
		unmade.Reason = fmt.Sprintf("%s %v", p.name(p.rank), err)
	}
	if result.first, err = p.firstObstacle(ctx, unmade); err != nil || result.first.Reason != "" {
		result.byPeer = slices.Repeat([]obstacle{result.first}, p.size)
		return result, err
	}

	var reached []int
	var writes []cuda.Transfer
	err = p.exchangeSegments(ctx, path, nodes, own, func(rank int, from segmentHandle) error {
		if result.byPeer[rank].Reason != "" {
			return nil
		}
		theirs, err := p.openSegment(key(rank), spec, rank, from)
		if err != nil {
			result.byPeer[rank].Reason = fmt.Sprintf("%s %v", p.name(p.rank), err)
			return nil
		}
		segments[rank], reached = theirs, append(reached, rank)
		writes = append(writes, cuda.Transfer{To: cell(theirs.Addr(), 1+p.rank), From: own.Addr()})
		return nil
	})
	if err == nil {
		err = p.member.Agree(ctx, p.copyCells(ctx, writes))
	}
	if err == nil {
		// A rank that could not map a segment has not written to it, so its reason comes first.
		result.first, err = p.firstObstacle(ctx, cmp.Or(result.byPeer...))
	}
	if err == nil {
		err = p.member.Agree(ctx, p.compare(ctx, segments, reached, key, result.byPeer))
	}
	if err == nil && result.first.Reason == "" {
		result.first, err = p.firstObstacle(ctx, cmp.Or(result.byPeer...))
	}
	return result, err
}

// compare reads the pattern of each of those ranks from its segment, and from the cell that it
// has written in this rank's. It notes an obstacle where either is wrong.
func (p *pathChooser) compare(ctx context.Context, segments mapping, ranks []int, key func(int) string, byPeer []obstacle) error {
	const cure = ", although the driver maps the memory; an IOMMU or ACS does that, so see docs/troubleshooting.md"
	var cells []mem.Addr
	for _, rank := range ranks {
		cells = append(cells, segments[rank].Addr(), cell(segments[p.rank].Addr(), 1+rank))
	}
	found, err := p.readCells(ctx, cells)
	for i := 0; i < len(ranks) && err == nil; i++ {
		switch rank, want := ranks[i], p.pattern(key(ranks[i])); {
		case !bytes.Equal(found[2*i], want):
			byPeer[rank] = p.between(rank, obstacle{Reason: "reads give wrong bytes" + cure})
		case !bytes.Equal(found[2*i+1], want):
			byPeer[rank] = p.between(rank, obstacle{Reason: "writes do not arrive" + cure})
		}
	}
	return err
}
