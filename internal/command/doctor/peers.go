package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// peerKind is the kind of a link between two GPUs of a node.
const peerKind = "peer"

func (e *checker) judgePaths(paths engine.Paths) {
	for _, reason := range paths.Reasons {
		e.warn("peers", reason, "See the warnings about GPUs in docs/troubleshooting.md.")
	}
	if paths.Checked {
		e.note("peers", fmt.Sprintf("a pattern has crossed the %s path between the ranks of each node", paths.Peer))
	}
}

// checkLocalPaths is for a run without a launcher. It sets up a rank on each of the host's GPUs,
// since the driver's report of peer access proves nothing.
func (e *checker) checkLocalPaths(ctx context.Context) {
	settings := e.settings
	settings.Size, settings.Heap, settings.RaiseHeap = len(e.gpus), 1, true
	groups, err := engine.JoinLocal(ctx, settings)
	if err != nil {
		e.warn("peers", "a job on all GPUs of this host would not start: "+err.Error(), "Fix what this names; see docs/gpus.md.")
		return
	}
	e.judgePaths(groups[0].Paths())
	var closing sync.WaitGroup
	for _, g := range groups {
		closing.Go(func() { _ = g.Close() })
	}
	closing.Wait()
}

// checkPeers is collective, and times a copy between each two GPUs of a node.
func (e *checker) checkPeers(ctx context.Context, g *engine.Group) error {
	gpu, self, topology := g.Device(), g.Rank(), g.Topology()
	infos, err := cluster.Gather(ctx, e.member, gpu.Info())
	if err != nil {
		return err
	}
	node := topology.Members[topology.Node[self]]
	sharers := 0
	for _, info := range infos {
		if info.UUID == infos[self].UUID {
			sharers++
		}
	}
	if sharers > 1 {
		e.warn("gpu", fmt.Sprintf("%d ranks share a GPU, and so take turns on it", sharers), "Start one rank for each GPU, and check CUDA_VISIBLE_DEVICES.")
	}
	paths := g.Paths()
	e.judgePaths(paths)
	if paths.Peer == engine.PathHost || !slices.ContainsFunc(topology.Members, func(ranks []int) bool {
		return slices.ContainsFunc(ranks, func(rank int) bool { return infos[rank].UUID != infos[ranks[0]].UUID })
	}) {
		return nil
	}

	e.progress("timing copies between GPUs")
	// The others read the first half of a rank's buffer, and it writes the second.
	buffer, err := g.AllocShared(ctx, 2*e.peerBytes)
	if err != nil {
		e.warn("peers", "copies between GPUs were not timed: "+err.Error(), "Free the GPUs' memory, and run this again.")
		return nil
	}
	defer func() { _ = g.FreeShared(ctx, buffer) }()
	var links []link
	for step := 1; step < topology.MostMembers; step++ {
		// In each step, a GPU reads from one and is read by one.
		if err := e.barrier(ctx); err != nil {
			return err
		}
		if from := node[(topology.Local[self]+step)%len(node)]; step < len(node) && infos[from].UUID != infos[self].UUID {
			l := link{Kind: peerKind, From: from, To: self, FromPort: "GPU " + infos[from].BusID, ToPort: "GPU " + infos[self].BusID}
			limited, cancel := clock.WithTimeout(ctx, e.timeout())
			rate, err := copyRate(limited, gpu, buffer.Span.Addr.Add(e.peerBytes), buffer.Peer(topology.Local[from]), e.peerBytes)
			cancel()
			l.GBps, l.Error = rate, e.describe(err)
			links = append(links, l)
		}
	}
	all, err := cluster.Gather(ctx, e.member, links)
	links = slices.Concat(all...)
	markSlow(links, e.hosts())
	e.judgeLinks(links)
	return err
}

// copyRate returns the rate of a batch of copies in GB/s, by the GPU's own clock.
func copyRate(ctx context.Context, gpu device.Device, dst, src mem.Addr, bytes int64) (float64, error) {
	const copies = 8
	d, err := driver.GetDevice(gpu.Info().Ordinal)
	if err != nil {
		return 0, err
	}
	c, err := driver.Open(d)
	if err != nil {
		return 0, err
	}
	defer c.Close()
	if err := c.Enter(); err != nil {
		return 0, err
	}
	defer c.Leave()
	stream := driver.Stream(gpu.Stream())
	var marks [2]driver.Event
	for i := range marks {
		if marks[i], err = c.NewTimingEvent(); err != nil {
			return 0, err
		}
		defer func() { _ = c.DestroyEvent(marks[i]) }()
	}
	// The first batch warms up the link, and keeps the GPU busy while the second is queued.
	for _, mark := range marks {
		for range copies {
			err = cmp.Or(err, c.MemcpyAsync(dst, src, bytes, stream))
		}
		err = cmp.Or(err, c.EventRecord(mark, stream))
	}
	if err := cmp.Or(err, c.Synchronize(ctx, stream)); err != nil {
		return 0, err
	}
	elapsed, err := c.Elapsed(marks[0], marks[1])
	if err != nil {
		return 0, err
	}
	return gbps(copies*bytes, elapsed), nil
}

func gbps(bytes int64, elapsed time.Duration) float64 {
	return float64(bytes) / float64(max(elapsed, time.Nanosecond))
}
