package conformance

import (
	"cmp"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

const raised = 0x07070707

// signalOf returns the index of the signal of a row of a combine's input.
func (c *call) signalOf(row int) int {
	block := cmp.Or(c.p.BlockRows, c.ExpertStride)
	return row/c.ExpertStride*((c.ExpertStride+block-1)/block) + row%c.ExpertStride/block
}

// addSignals gives a combine signals, of which those of blocks that have rows are raised.
func (c *call) addSignals() {
	c.signals = c.buffer("the signals", c.signalOf(len(c.place.Counts)*c.ExpertStride), 1, 4)
	for _, row := range c.place.Rows {
		view[uint32](c.signals)[c.signalOf(row.At)] = raised
	}
	c.combine.Signals = engine.InputSignals{Words: c.signals.span(), BlockRows: c.p.BlockRows, Value: raised, SMs: c.p.SMs}
	c.early = append(c.early, c.signals)
}

// unfinished flushes a combine whose signals are not raised, and whose rows are NaN. It returns what
// copies the rows of a signal from elsewhere in the device's memory, and then raises it.
func (c *call) unfinished() (finish func(signal int)) {
	r, in, size := c.r, c.early[0], int64(c.p.sumBytes())
	if in == nil {
		r.flush()
		return nil
	}
	rows, words := c.buffer("the finished rows", len(in.want), 1, 1), c.buffer("the raised signals", len(c.signals.want), 1, 1)
	copy(rows.want, in.want)
	copy(words.want, c.signals.want)
	r.flush()
	r.must(r.Write(in.Addr, slices.Repeat([]byte{0xFF}, len(in.want))))
	r.must(r.Write(c.signals.Addr, make([]byte, len(c.signals.want))))
	in.loose, c.signals.loose = true, true
	return func(signal int) {
		for _, row := range c.place.Rows {
			if at := int64(row.At) * size; c.signalOf(row.At) == signal {
				r.copyBeside(in.Addr.Add(at), rows.Addr.Add(at), size)
			}
		}
		r.copyBeside(c.signals.Addr.Add(4*int64(signal)), words.Addr.Add(4*int64(signal)), 4)
	}
}

// copyBeside copies while a call waits on the rank's own stream.
func (r *rank) copyBeside(to, from mem.Addr, bytes int64) {
	switch {
	case r.spec.Path.GPU:
		r.onGPU(func(gpu *driver.Context) error { return gpu.MemcpyAsync(to, from, bytes, r.second) })
	case bytes == 4 && to%4 == 0 && from%4 == 0:
		atomic.StoreUint32(mem.At[uint32](to), *mem.At[uint32](from))
	default:
		copy(mem.Slice[byte](to, int(bytes)), mem.Slice[byte](from, int(bytes)))
	}
}

// neededSignals returns those of the blocks that have rows.
func (c *call) neededSignals() (signals []int) {
	for _, row := range c.place.Rows {
		signals = append(signals, c.signalOf(row.At))
	}
	slices.Sort(signals)
	return slices.Compact(signals)
}

// lateRows finishes a combine's rows in a random order, once the call has started.
var lateRows = script("late rows", func(r *rank, j job) {
	p := r.readyPlan(j.Plans[0])
	r.queue(&exchange{SecondStream: true})
	r.must(r.newDispatch(p, true).run())
	for _, split := range []bool{false, true} {
		c := r.newCombine(p)
		c.combine.Split = split
		finish, signals := c.unfinished(), c.neededSignals()
		c.random.Shuffle(len(signals), func(i, k int) { signals[i], signals[k] = signals[k], signals[i] })
		r.barrier()
		started := make(chan error)
		go func() { started <- cmp.Or(c.start(), c.receive()) }()
		time.Sleep(5 * time.Millisecond)
		for _, signal := range signals {
			finish(signal)
		}
		r.must(cmp.Or(<-started, r.Sync(r.ctx, p.queue.Stream)))
		r.verify(c)
	}
})

// missingSignal has the culprit's last signal stay at 0. All ranks must name it, and be able to go on.
var missingSignal = script("missing signal", func(r *rank, j job) {
	p := r.readyPlan(j.Plans[0])
	r.must(r.newDispatch(p, true).run())
	c := r.newCombine(p)
	if signals := c.neededSignals(); j.blames(r.Rank()) {
		view[uint32](c.signals)[signals[len(signals)-1]] = 0
	}
	r.flush()
	r.barrier()
	r.expect(c.run(), engine.ErrBroken, j.Culprits, "(combine)", "waits for signal", "shows 0 and not 117901063")
	r.verifyPoisoned(c)
	r.must(r.Recover(r.ctx, cluster.RecoveryOptions{}))
	r.roundTrip(r.readyPlan(j.Plans[0]))
})

func signalled(x exchange) exchange {
	x.ByRoutingMap, x.ByExpert, x.Capacity, x.Strided, x.Tree = false, true, true, true, plan.Tree{Nodes: x.Tree.Nodes}
	x.SumsWeights, x.SharedIn, x.Signalled = false, false, true
	return x
}

func testSignals(t *testing.T, m *team, cases int) {
	m.property(t, cases, func(t *rapid.T) job {
		x := signalled(drawExchange(t, m.spec))
		// Ranks that share a GPU must all find room beside the others, which wait meanwhile.
		x.SMs = min(max(x.SMs, 1), 3)
		return job{Script: lateRows, Plans: []exchange{x.fitted(m.spec)}}
	})
}
