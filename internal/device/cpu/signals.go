package cpu

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// Nothing wakes a rank when an input signal is raised. So it spins for signalSpin, and then looks once in a signalNap.
const (
	signalSpin = 100 * time.Microsecond
	signalNap  = time.Millisecond
)

// awaitInput waits until all rows of a combine's input are finished. If it gives up, it breaks the group and returns false.
func (d *Device) awaitInput(ctx context.Context, c *layout.Call) bool {
	s, start := &c.InputSignals, clock.Now()
	for expert, rows := range c.Plan.Totals.Add(int(c.Plan.FirstExpert)).Slice(int(c.Plan.LocalExperts)) {
		for block := range (rows + s.BlockRows - 1) / s.BlockRows {
			if result := d.awaitSignal(ctx, s, expert*int(s.ExpertWords)+int(block), start); result != layout.WaitNone {
				d.fail(&round.Wait{Group: d.group, Kind: layout.KindCombine, Round: d.state.Next, Serial: c.Serial}, result, 0)
				return false
			}
		}
	}
	atomic.StoreUint32(&d.group.ControlBlock.At(0).Unready.Number, 0)
	return true
}

func (d *Device) awaitSignal(ctx context.Context, s *layout.InputSignals, index int, start clock.Time) layout.WaitResult {
	control := d.group.ControlBlock.At(0)
	for {
		seen := atomic.LoadUint32(s.Words.At(index))
		if seen == s.Value {
			return layout.WaitNone
		}
		waited := int64(clock.Since(start))
		if waited >= min(layout.StallNs, d.group.TimeoutNs) {
			atomic.StoreUint32(&control.Unready.Seen, seen)
			atomic.StoreUint32(&control.Unready.Wanted, s.Value)
			atomic.StoreUint32(&control.Unready.Number, uint32(index)+1)
		}
		switch {
		case ctx.Err() != nil || atomic.LoadUint32(&control.Abort) != 0:
			return layout.WaitAborted
		case waited >= d.group.TimeoutNs:
			return layout.WaitTimeout
		case waited < int64(signalSpin):
			runtime.Gosched()
		default:
			time.Sleep(signalNap)
		}
	}
}
