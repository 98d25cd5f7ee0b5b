package bench

import (
	"errors"
	"runtime"
	"time"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// inside makes driver calls in a context, and stops at the first that fails.
func inside(cuda *driver.Context, calls ...func() error) error {
	if err := cuda.Enter(); err != nil {
		return err
	}
	defer cuda.Leave()
	for _, call := range calls {
		if err := call(); err != nil {
			return err
		}
	}
	return nil
}

// gpuRank is a rank's own way to the driver.
type gpuRank struct {
	cuda   *driver.Context
	stream driver.Stream
	// mark is a timing event.
	mark driver.Event
	// flusher is several times the L2 cache. Only the first rank on each GPU has it.
	flusher mem.Span
}

// poll waits for the rank's stream without sleeping, for at most that long.
func (g *gpuRank) poll(limit time.Duration) (done bool, err error) {
	for start := time.Now(); time.Since(start) < limit; runtime.Gosched() {
		if err = g.cuda.Enter(); err == nil {
			done, err = g.cuda.StreamQuery(g.stream)
			g.cuda.Leave()
		}
		if done || err != nil {
			break
		}
	}
	return done, err
}

func (g *gpuRank) fill(s mem.Span, value byte) error {
	if s.Bytes == 0 {
		return nil
	}
	return inside(g.cuda, func() error { return g.cuda.MemsetD8Async(s.Addr, value, s.Bytes, g.stream) })
}

// flush queues a write that drives everything else out of the L2 cache.
func (g *gpuRank) flush() error { return g.fill(g.flusher, 0) }

func (g *gpuRank) record() error {
	return inside(g.cuda, func() error { return g.cuda.EventRecord(g.mark, g.stream) })
}

func (g *gpuRank) await(e driver.Event) error {
	return inside(g.cuda, func() error { return g.cuda.StreamWaitEvent(g.stream, e) })
}

// gpus is what the ranks of this process share: a stream on the first one's GPU,
// from which they are started and timed, and pinned memory.
type gpus struct {
	cuda       *driver.Context
	stream     driver.Stream
	start, end driver.Event
	// count is the number of GPUs that the ranks of this process use.
	count int
	// pinned has a chunk for each worker, and then the gate.
	pinned []byte
	gate   mem.Addr
	opened uint32
	// undo holds what close must release, in the order of acquisition.
	undo []func() error
}

// open returns a hold on a GPU's context, which lasts until close.
func (g *gpus) open(ordinal int) (*driver.Context, error) {
	gpu, err := driver.GetDevice(ordinal)
	if err != nil {
		return nil, err
	}
	cuda, err := driver.Open(gpu)
	if err == nil {
		g.undo = append(g.undo, cuda.Close)
	}
	return cuda, err
}

// keep has close call release in a context, unless err says that there is nothing
// to release. It returns err.
func (g *gpus) keep(err error, cuda *driver.Context, release func() error) error {
	if err == nil {
		g.undo = append(g.undo, func() error { return inside(cuda, release) })
	}
	return err
}

func (g *gpus) newEvent(cuda *driver.Context, e *driver.Event) func() error {
	return func() (err error) {
		*e, err = cuda.NewTimingEvent()
		return g.keep(err, cuda, func() error { return cuda.DestroyEvent(*e) })
	}
}

func (c *localRanks) openGPUs() (err error) {
	g := &gpus{}
	c.gpus = g
	seen := map[int]bool{}
	for _, r := range c.ranks {
		ordinal := r.Device().Info().Ordinal
		r.gpu = &gpuRank{stream: driver.Stream(r.Queue().Stream)}
		if r.gpu.cuda, err = g.open(ordinal); err != nil {
			return err
		}
		properties, err := r.gpu.cuda.Device().Properties()
		if err == nil && !seen[ordinal] {
			seen[ordinal] = true
			r.gpu.flusher = r.alloc(min(4*properties.L2Bytes, flushBytes))
		}
		if err = errors.Join(err, r.err, inside(r.gpu.cuda, g.newEvent(r.gpu.cuda, &r.gpu.mark))); err != nil {
			return err
		}
	}
	g.count = len(seen)
	if g.cuda, err = g.open(c.info().Ordinal); err != nil {
		return err
	}
	const gatePage = 64 << 10
	if g.pinned, err = g.pin(int64(c.cores)*chunkBytes + gatePage); err != nil {
		return err
	}
	g.gate = mem.Of(g.pinned[c.cores*chunkBytes:])
	return inside(g.cuda, g.newEvent(g.cuda, &g.start), g.newEvent(g.cuda, &g.end), func() error {
		stream, err := g.cuda.NewStream(0)
		g.stream = stream
		return g.keep(err, g.cuda, func() error { return g.cuda.DestroyStream(stream) })
	})
}

// pin returns host memory that the GPU can use until close.
func (g *gpus) pin(bytes int64) ([]byte, error) {
	host, err := shm.Private(bytes)
	if err != nil {
		return nil, err
	}
	g.undo = append(g.undo, func() error { return shm.Free(host) })
	return host, inside(g.cuda, func() error {
		err := g.cuda.HostRegister(mem.Of(host), int64(len(host)))
		return g.keep(err, g.cuda, func() error { return g.cuda.HostUnregister(mem.Of(host)) })
	})
}

// close may wait for the whole GPU, so no rank may be waiting there.
func (g *gpus) close() (err error) {
	for g != nil && len(g.undo) > 0 {
		last := len(g.undo) - 1
		err, g.undo = errors.Join(err, g.undo[last]()), g.undo[:last]
	}
	return err
}

func (g *gpus) staging(worker int) []byte {
	if g == nil {
		return nil
	}
	return g.pinned[worker*chunkBytes:][:chunkBytes]
}
