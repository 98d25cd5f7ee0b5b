package bench

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/device/cpu/simd"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// copies is the number of times that a large copy is timed.
const copies = 5

// cpuCopyBytes is the size of a host's copy, which is far beyond its caches.
var cpuCopyBytes = min(max(int64(runtime.GOMAXPROCS(0))*32<<20, 256<<20), 2<<30)

// copyRate returns the bytes that all the group's hosts or GPUs together read and
// write per second in a large copy.
func (c *localRanks) copyRate(ctx context.Context) (float64, error) {
	c.progress.Begin("measuring the copy rate")
	if c.gpus == nil {
		return c.cpuCopyRate(ctx)
	}
	// Rank 0 stands for all, since ranks may share a GPU.
	var rate float64
	var err error
	if c.ranks[0].Rank() == 0 {
		rate, err = c.gpuCopyRate(ctx)
	}
	if err := c.agree(ctx, err); err != nil {
		return 0, err
	}
	uuids, err := gather(ctx, c, func(r *rank) string { return r.Device().Info().UUID })
	slices.Sort(uuids)
	return rate * float64(len(slices.Compact(uuids))), err
}

func (c *localRanks) gpuCopyRate(ctx context.Context) (rate float64, err error) {
	g, r := c.gpus, c.ranks[0]
	var free int64
	var buffer mem.Addr
	// Twenty times the L2 cache is 1 GB on an H100.
	bytes := 5 * r.gpu.flusher.Bytes
	err = inside(g.cuda,
		func() (err error) {
			free, _, err = g.cuda.MemGetInfo()
			bytes = mem.Align(min(bytes, free/4), 1<<20)
			return err
		},
		func() (err error) {
			buffer, err = g.cuda.MemAlloc(2 * bytes)
			return err
		})
	if err != nil {
		return 0, err
	}
	move := func() error { return g.cuda.MemcpyAsync(buffer.Add(bytes), buffer, bytes, g.stream) }
	// The driver may load a kernel for the first copy, which waits for the GPU.
	var times samples
	if err = inside(g.cuda, move, func() error { return g.cuda.Synchronize(ctx, g.stream) }); err == nil {
		times, err = c.repeat(ctx, nil, copies, func() (time.Duration, error) { return g.alone(ctx, move) })
	}
	if err = errors.Join(err, inside(g.cuda, func() error { return g.cuda.MemFree(buffer) })); err != nil {
		return 0, err
	}
	return 2 * float64(bytes) / times[0].Seconds(), nil
}

// copier has every rank copy at once on the CPU, on its share of the cores.
type copier struct {
	buffer []byte
	// bytes is what all ranks read and write in one copy.
	bytes int64
	// stream bypasses the cache, if that is the faster.
	stream bool
	work   func(context.Context, *rank) error
}

// timeCopies returns the times of that many copies.
func (c *localRanks) timeCopies(ctx context.Context, n int) (samples, error) {
	return c.onHostClock(ctx, n, unprepared, c.copier.work)
}

// besideCopies times a call on the CPU, with copies spread among its iterations,
// and returns the rate of the median copy. A host's memory bandwidth varies with
// whatever else runs there, so a rate from another moment says little.
func (c *localRanks) besideCopies(ctx context.Context, op *operation, iters int) (calls samples, rate float64, err error) {
	var copied samples
	for turn, turns := 0, min(iters, 3*copies); turn < turns; turn++ {
		copyTime, err := c.timeCopies(ctx, 1)
		if err != nil {
			return nil, 0, err
		}
		times, err := c.hostTimes(ctx, op, (iters+turn)/turns, turn == turns-1)
		if err != nil {
			return nil, 0, err
		}
		copied, calls = append(copied, copyTime...), append(calls, times...)
	}
	return sorted(calls), float64(c.copier.bytes) / sorted(copied).median().Seconds(), nil
}

// cpuCopyRate sets the copier up with the fastest routines, and returns its best rate.
func (c *localRanks) cpuCopyRate(ctx context.Context) (rate float64, err error) {
	set, err := simd.Select("")
	if err != nil {
		return 0, err
	}
	threads := (c.cores + len(c.ranks) - 1) / len(c.ranks)
	piece := mem.Align(cpuCopyBytes/int64(c.here*threads), 4096)
	each := 2 * piece * int64(threads)
	buffer, err := shm.Private(each * int64(len(c.ranks)))
	c.copier.buffer = buffer
	if err := c.agree(ctx, err); err != nil {
		return 0, err
	}
	onThreads := func(r *rank, f func(to, from mem.Addr)) error {
		return spawn.Each(threads, func(thread int) error {
			from := mem.Of(buffer).Add(int64(r.Rank()-c.ranks[0].Rank())*each + 2*piece*int64(thread))
			f(from.Add(piece), from)
			return nil
		})
	}
	// A page that was never written would be read from the one page of zeros.
	touch := func(_ context.Context, r *rank) error {
		return onThreads(r, func(_, from mem.Addr) {
			for page := range slices.Chunk(mem.Slice[byte](from, int(2*piece)), 4096) {
				page[0] = 1
			}
		})
	}
	if err := c.each(ctx, touch); err != nil {
		return 0, err
	}
	moved, err := gather(ctx, c, func(*rank) int64 { return each })
	if err != nil {
		return 0, err
	}
	c.copier.bytes = sum(moved)
	c.copier.work = func(_ context.Context, r *rank) error {
		return onThreads(r, func(to, from mem.Addr) {
			set.Copy([]mem.Addr{to}, from, piece, c.copier.stream)
			set.Fence()
		})
	}
	var faster bool
	for _, c.copier.stream = range []bool{true, false} {
		times, err := c.timeCopies(ctx, copies)
		if err != nil {
			return 0, err
		}
		if best := float64(c.copier.bytes) / times[0].Seconds(); best > rate {
			rate, faster = best, c.copier.stream
		}
	}
	c.copier.stream = faster
	return rate, nil
}

func sum(values []int64) (total int64) {
	for _, v := range values {
		total += v
	}
	return total
}
