package bench

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// open readies the ranks for timing.
func (c *localRanks) open(ctx context.Context) error {
	if c.info().Kind == device.CUDA {
		if err := c.agree(ctx, c.openGPUs()); err != nil {
			return err
		}
	}
	return c.everywhere(ctx, (*rank).prepareBarrier)
}

// prepare makes the plans and the rows.
func (c *localRanks) prepare(ctx context.Context) error {
	c.progress.Begin("planning")
	// The pool's rows are longer than the tokens, to hold their scales too.
	c.routing, c.rows = c.layer(), workload.NewRows(seed, c.Hidden+4)
	steps := []func(*rank, context.Context) error{(*rank).prepareTokens, (*rank).count, (*rank).prepareRows}
	if c.capped() {
		steps = slices.Delete(steps, 1, 2)
	}
	for _, step := range steps {
		if err := c.everywhere(ctx, step); err != nil {
			return err
		}
	}
	return c.agree(ctx, c.fill(ctx, (*rank).inputs))
}

// measureTimes takes only the times of the two calls, and checks what they wrote.
func (c *localRanks) measureTimes(ctx context.Context) (*report, error) {
	result := &report{Dispatch: &figures{}, Combine: &figures{}}
	if err := c.open(ctx); err != nil {
		return nil, err
	}
	if err := c.prepare(ctx); err != nil {
		return nil, err
	}
	for i, op := range []*operation{&dispatching, &combining} {
		if err := c.timeCall(ctx, op, []*figures{result.Dispatch, result.Combine}[i], 0, 0); err != nil {
			return nil, err
		}
	}
	return result, c.agreeOnWrong(ctx, result)
}

// measure takes all figures.
func (c *localRanks) measure(ctx context.Context) (*report, error) {
	if c.mirrored() {
		return c.measureLink(ctx)
	}
	if err := c.open(ctx); err != nil {
		return nil, err
	}
	// The copy on a GPU is over before the rows need its memory.
	rate, err := c.copyRate(ctx)
	if err == nil {
		err = c.prepare(ctx)
	}
	if err != nil {
		return nil, err
	}
	result, moved := c.newReport(rate), total(countRows(c.routing, c.ranks[0].Topology()))
	if result.Dispatch, err = c.allFigures(ctx, &dispatching, c.idealDispatch(moved), rate); err != nil {
		return nil, err
	}
	if err := c.readCounts(); err != nil {
		return nil, err
	}
	// A dispatch with a cap plans in every call.
	fresh := result.Dispatch.MedianUs
	if !c.capped() {
		c.progress.Begin("timing planning")
		times, err := c.hostTimes(ctx, &planning, result.Dispatch.Iters, true)
		if err != nil {
			return nil, err
		}
		if err := c.check(ctx, &planning); err != nil {
			return nil, err
		}
		fresh = micros(times.median())
	}
	result.Dispatch.FreshMedianUs = &fresh
	if result.Combine, err = c.allFigures(ctx, &combining, c.idealCombine(moved), rate); err != nil {
		return nil, err
	}
	if err := c.pcieFigures(ctx, result, moved); err != nil {
		return nil, err
	}
	if result.Dispatch.PerRankUs != nil && len(c.ranks) > 1 {
		c.progress.Begin("timing the release")
		times, err := c.releaseTimes(ctx, result.Dispatch.Iters)
		if err != nil {
			return nil, err
		}
		result.ReleaseUs = new(micros(times.median()))
	}
	return result, c.conclude(ctx, result)
}

// readCounts notes what each rank's latest dispatch has counted.
func (c *localRanks) readCounts() (err error) {
	for _, r := range c.ranks {
		r.counts = make([]int32, len(r.placement.Counts))
		err = cmp.Or(err, r.Read(mem.Bytes(r.counts), r.dispatch.Counts.Addr))
	}
	return err
}

// iterations returns how often to time a call that took so long.
func (c *localRanks) iterations(took time.Duration) int {
	budget, most := time.Second, 200
	if c.gpus != nil {
		// A GPU's times vary little.
		budget, most = 100*time.Millisecond, 50
	}
	return cmp.Or(c.Iters, min(max(int(budget/max(took, 1)), 5), most))
}

// allFigures takes all the figures of one call.
func (c *localRanks) allFigures(ctx context.Context, op *operation, least ideal, rate float64) (*figures, error) {
	f := &figures{IdealPeerBytes: least.peer, IdealNetworkBytes: least.network, perExpertBytes: least.perExpert}
	if err := c.timeCall(ctx, op, f, least.memory, rate); err != nil {
		return nil, err
	}
	if c.Decode {
		return f, c.decodeFigures(ctx, op, f)
	}
	return f, c.bareFigures(ctx, f)
}

// timeCall times a call whose floor is to move that many bytes, and checks what it wrote.
func (c *localRanks) timeCall(ctx context.Context, op *operation, f *figures, bytes int64, rate float64) error {
	c.progress.Begin("warming up " + op.name)
	// The first call touches the pages and gives the bytes; the second gives the pace.
	if err := c.traffic(ctx, op, f); err != nil {
		return err
	}
	times, err := c.hostTimes(ctx, op, 1, false)
	if err != nil {
		return err
	}
	f.Waves, f.Iters, f.Clock = c.ranks[0].sent.Waves, c.iterations(times[0]), "host"
	c.progress.Begin("timing " + op.name)
	if err = errGate; c.gpus != nil && c.whole() && c.gpus.count == 1 && f.Waves <= gatedWaves {
		f.Clock = "gpu"
		times, err = c.gatedTimes(ctx, op, f.Iters)
	}
	if c.copier.work != nil {
		times, rate, err = c.besideCopies(ctx, op, f.Iters)
	} else if errors.Is(err, errGate) {
		f.Clock = "host"
		times, err = c.hostTimes(ctx, op, f.Iters, true)
	}
	if err != nil {
		return err
	}
	f.setTimes(times, bytes, rate)
	return c.check(ctx, op)
}

// traffic makes one call, and notes the bytes that the devices and the proxies
// counted meanwhile.
func (c *localRanks) traffic(ctx context.Context, op *operation, f *figures) error {
	type counters struct{ Peer, Network int64 }
	moved := make(map[*rank]counters)
	// A proxy may still be sending when its own rank's call ends, but not once
	// all calls have.
	add := func(sign int64) (err error) {
		for _, r := range c.ranks {
			peer, failed := r.Device().PeerBytes()
			moved[r], err = counters{moved[r].Peer + sign*peer, moved[r].Network + sign*r.NetworkBytes()}, cmp.Or(err, failed)
		}
		return c.agree(ctx, err)
	}
	if err := add(-1); err != nil {
		return err
	}
	if err := c.everywhere(ctx, func(r *rank, ctx context.Context) error { return r.call(ctx, op) }); err != nil {
		return err
	}
	if err := add(1); err != nil {
		return err
	}
	all, err := gather(ctx, c, func(r *rank) counters { return moved[r] })
	for _, counted := range all {
		f.PeerBytes, f.NetworkBytes = f.PeerBytes+counted.Peer, f.NetworkBytes+counted.Network
	}
	return err
}

// conclude adds what the ranks have counted and found.
func (c *localRanks) conclude(ctx context.Context, result *report) error {
	type findings struct {
		Counts []int32
		Heap   int64
	}
	all, err := gather(ctx, c, func(r *rank) findings { return findings{r.counts, r.HeapBytes()} })
	if err != nil {
		return err
	}
	// The ranks that a timed one stands for have counted the same.
	all = slices.Repeat(all, len(c.Nodes)/len(all))
	counts, pairs := make([][]int32, len(all)), make([]int64, len(all))
	for rank, found := range all {
		counts[rank], result.HeapBytes = found.Counts, max(result.HeapBytes, found.Heap)
		for _, count := range found.Counts {
			pairs[rank] += int64(count)
		}
	}
	if result.ExpertCounts, result.RankImbalance = c.expertCounts(counts), 1; sum(pairs) > 0 {
		result.RankImbalance = float64(slices.Max(pairs)) * float64(len(pairs)) / float64(sum(pairs))
	}
	return c.agreeOnWrong(ctx, result)
}

// agreeOnWrong gives every process the first mistake that any rank has found.
func (c *localRanks) agreeOnWrong(ctx context.Context, result *report) error {
	all, err := gather(ctx, c, func(r *rank) string { return r.wrong })
	result.Wrong = cmp.Or(all...)
	return err
}
