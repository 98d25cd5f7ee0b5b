package cpu

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// wait waits for a step's headers. In a call's first wave it also judges the
// headers and reads the counts.
func (d *Device) wait(ctx context.Context, c *layout.Call, step layout.Step, callState *layout.CallState) {
	g := d.group
	w := round.Wait{Group: g, Kind: c.Signature().Kind, Scope: step.Scope, Round: callState.Rounds[step.Wave&1], Serial: c.Serial, Waited: c.Waited}
	result, rank := device.Await(ctx, &w, time.Duration(g.TimeoutNs), d.progressor)
	if d.recorder.awaited = w.Awaited(); result != layout.WaitNone {
		d.fail(&w, result, rank)
		return
	}
	w.Excluded = &d.state.ActiveMask.Excluded
	if step.Scope == layout.ScopeHeaders {
		callState.Waves = w.Waves(c)
	}
	if g.Shrinks != 0 && !d.followMask(c, &w) || step.Scope != layout.ScopeAll {
		return
	}
	if step.Wave == 0 {
		if result, rank := w.Judge(); result != layout.WaitNone {
			if w.Overwritten() {
				// Those headers prove nothing, so this rank lacks them as if it had come late.
				d.wait(ctx, c, step, callState)
				return
			}
			callState.Stopped = 1
			w.Refuse(c, result, rank, w.Header(rank))
			return
		}
		d.readHeaders(c, &w)
	}
	if c.Plan.Routes != 0 && w.Kind == layout.KindCombine && !w.CheckReturns(c, &d.state.ActiveMask) && c.Signature().Has(layout.NeedsAll) {
		d.fail(&w, layout.WaitGone, 0)
	}
}

func (d *Device) fail(w *round.Wait, result layout.WaitResult, rank int) {
	d.state.Broken = 1
	w.Fail(result, rank)
}

// followMask takes masked ranks out of the later steps, and reports whether the call can go on.
func (d *Device) followMask(c *layout.Call, w *round.Wait) bool {
	g := d.group
	// A combine reads only this rank's own slots, which others stop writing to once they mask it.
	if w.Kind != layout.KindCombine {
		round.CheckRevoked(g, &d.state)
	}
	if atomic.LoadUint32(&g.ControlBlock.At(0).ActiveMask.Evicted) == 0 {
		return true
	}
	round.ApplyEvictions(g, &d.state)
	if rank, exposed := round.Exposed(&d.state, w.Round); exposed {
		d.fail(w, layout.WaitGone, rank)
	} else if c.Signature().Has(layout.NeedsAll) {
		d.fail(w, layout.WaitGone, 0)
	}
	return d.state.Broken == 0
}

// readHeaders takes in the headers of a call's first wave, once they are known to agree.
func (d *Device) readHeaders(c *layout.Call, w *round.Wait) {
	g := d.group
	if c.Signature().Has(layout.Direct) {
		for local, member := range g.Members.Slice(int(g.NodeSize)) {
			base, header := *c.SharedBases.At(local), &w.Header(int(member)).Fixed
			d.windows[local] = layout.Window{Rows: base.Add(header.RowsAt), Scales: base.Add(header.ScalesAt)}
		}
	}
	if w.Kind == layout.KindCombine {
		return
	}
	if c.Plan.Routes != 0 {
		w.NoteRoutes(c)
	}
	d.readCounts(c, w)
}

func (d *Device) readCounts(c *layout.Call, w *round.Wait) {
	g, p := d.group, &c.Plan
	summary, head := plan.ComputeOffsets(g, c, w.Round, &d.state.ActiveMask), p.Head.At(0)
	if c.Signature().Kind == layout.KindDispatch {
		d.recorder.load(g, c, w.Round)
	}
	if head.Name == 0 {
		head.Name = layout.Named | g.PlanPrefix | uint64(w.Round)
	}
	switch {
	case head.Fault.Code != layout.FaultNone:
		w.Refuse(c, layout.WaitRefused, int(g.Rank), &layout.Header{Fixed: layout.FixedHeader{Signature: *c.Signature(), Fault: head.Fault}})
	case c.Signature().Kind == layout.KindDispatch:
		plan.Publish(g, c, summary)
	default:
		for rank := range int(g.Ranks) {
			if w.Included(rank) {
				summary.MostTokens = max(summary.MostTokens, w.Header(rank).Fixed.Tokens)
			}
		}
		g.ControlBlock.At(0).Summary = summary
		local := int(p.LocalExperts)
		copy(g.Counts.Slice(local), p.Totals.Add(int(p.FirstExpert)).Slice(local))
		g.ControlBlock.At(0).Counted = 1
	}
}

// poison makes sure that nobody takes a failed call's outputs for results.
func (d *Device) poison(c *layout.Call) {
	switch signature := c.Signature(); signature.Kind {
	case layout.KindDispatch:
		plan.Retract(d.group, c)
		blankIDs(c, 0)
	case layout.KindCombine:
		fillNaN(c, 0, int(c.Plan.Tokens))
		if c.WeightsOut != 0 {
			fill(mem.Ptr[uint32](c.WeightsOut).Slice(int(c.Plan.Tokens)*int(signature.TopK)), layout.NaN32)
		}
	}
}

// blankIDs sets the ids of the output's rows from first on to -1.
func blankIDs(c *layout.Call, first int) {
	if topK := int(c.Signature().TopK); c.OutIDs != 0 {
		fill(c.OutIDs.Slice(int(c.Plan.MaxRows) * topK)[first*topK:], -1)
	}
}

func fill[T any](s []T, value T) {
	for i := range s {
		s[i] = value
	}
}
