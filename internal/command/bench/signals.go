package bench

import (
	"context"
	"errors"
	"time"

	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// signalTimes compare a combine's send half that follows a matrix product with one that runs beside it.
// The timer's own cost is taken off.
type signalTimes struct {
	// SendUs is a send half without signals, which has the whole GPU. The product is made to take as long.
	SendUs    float64 `json:"send_us"`
	ProductUs float64 `json:"product_us"`
	// BothUs is the product with a send half beside it. Hidden is the share of SendUs that this saves.
	BothUs float64 `json:"both_us"`
	Hidden float64 `json:"hidden"`
}

// signalTimes times the send half of a combine with input signals, given what the timer takes for nothing.
func (m *mirror) signalTimes(ctx context.Context, iters int, timer time.Duration) (_ *signalTimes, err error) {
	g, r := m.gpus, m.timed
	var product *cuda.Product
	var beside driver.Stream
	if err := inside(g.cuda, func() (err error) {
		product, err = r.cuda().NewProduct(g.cuda, m.SignalSMs)
		return g.keep(err, g.cuda, product.Close)
	}, func() (err error) {
		beside, err = g.cuda.NewStream(0)
		return g.keep(err, g.cuda, func() error { return g.cuda.DestroyStream(beside) })
	}); err != nil {
		return nil, err
	}
	words := r.alloc(4 * len(r.placement.Counts))
	work := &layout.Product{Signals: mem.Ptr[uint32](words.Addr), Experts: words.Bytes / 4}
	send := func() error { return r.startCombine(ctx, r.queue(), true) }
	median := func(op *operation, queue func() error) float64 {
		var times samples
		if err = errors.Join(err, r.err); err == nil {
			times, err = m.samplesOf(ctx, op, iters, func() (time.Duration, error) {
				if err := r.gpu.fill(words, 0); err != nil {
					return 0, err
				}
				took, err := g.alone(ctx, queue)
				return took, errors.Join(err, r.receive(ctx, r.Queue().Stream), r.wait(ctx))
			})
		}
		if err != nil {
			return 0
		}
		return micros(max(times.median()-timer, 0))
	}

	t := &signalTimes{SendUs: median(&combining, send)}
	alone := func() error { return product.Launch(work, g.stream) }
	work.Ns = int64(1e3 * max(t.SendUs-median(nil, alone), 0))
	t.ProductUs = median(nil, alone)
	r.combine.Signals = engine.InputSignals{Words: words, Value: uint32(product.Blocks), SMs: m.SignalSMs}
	t.BothUs = median(&combining, func() error {
		return errors.Join(g.cuda.StreamWaitEvent(beside, g.start), product.Launch(work, beside), g.cuda.EventRecord(r.gpu.mark, beside),
			send(), g.cuda.StreamWaitEvent(g.stream, r.gpu.mark))
	})
	if r.combine.Signals = (engine.InputSignals{}); err != nil {
		return nil, err
	}
	t.Hidden = ratio(t.SendUs+t.ProductUs-t.BothUs, t.SendUs)
	return t, m.verify(ctx, &combining)
}
