package cpu

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/mem"
	"github.com/shunter-ep/shunter/internal/plan"
	"github.com/shunter-ep/shunter/internal/round"
)

// wait waits for a step's mail. In a call's first wave it also judges the
// letters and reads the counts.
func (d *Device) wait(ctx context.Context, c *layout.Call, step layout.Step, ticket *layout.Ticket) {
	g := d.group
	w := round.Wait{Group: g, Kind: c.Terms().Kind, Scope: step.Scope, Round: ticket.Rounds[step.Wave&1], Serial: c.Serial, Waited: c.Waited}
	verdict, rank := device.Await(ctx, &w, time.Duration(g.TimeoutNs), d.courier)
	if d.recorder.awaited = w.Awaited(); verdict != layout.VerdictNone {
		d.state.Broken = 1
		w.Fail(verdict, rank)
		return
	}
	roster := &d.state.Roster
	if told := &g.Board.At(0).Roster; g.Shrinks != 0 && atomic.LoadUint32(&told.Struck) != 0 {
		// A rank's part cannot be taken out of a sum that another has made.
		if c.Terms().Has(layout.SumRanks) {
			d.state.Broken = 1
			w.Fail(layout.VerdictGone, 0)
			return
		}
		roster.Amend(told)
	}
	w.Unheard = &roster.Unheard
	if step.Wave > 0 || step.Scope != layout.ScopeAll {
		return
	}
	if verdict, rank := w.Judge(); verdict != layout.VerdictNone {
		if w.Overwritten() {
			// Those letters prove nothing, so this rank lacks them as if it had come late.
			d.wait(ctx, c, step, ticket)
			return
		}
		ticket.Stopped = 1
		w.Refuse(c, verdict, rank, w.Letter(rank))
		return
	}
	if c.Terms().Has(layout.Direct) {
		for local, member := range g.Members.Slice(int(g.NodeSize)) {
			base, header := *c.SharedBases.At(local), &w.Letter(int(member)).Header
			d.windows[local] = layout.Window{Rows: base.Add(header.RowsAt), Scales: base.Add(header.ScalesAt)}
		}
	}
	if c.Terms().Kind != layout.KindCombine {
		d.tally(c, &w)
	}
}

func (d *Device) tally(c *layout.Call, w *round.Wait) {
	g, p := d.group, &c.Plan
	summary, head := plan.Tally(g, c, w.Round, &d.state.Roster), p.Head.At(0)
	if c.Terms().Kind == layout.KindDispatch {
		d.recorder.load(g, c, w.Round)
	}
	if head.Name == 0 {
		head.Name = layout.Named | g.PlanPrefix | uint64(w.Round)
	}
	switch {
	case head.Fault.Code != layout.FaultNone:
		w.Refuse(c, layout.VerdictRefused, int(g.Rank), &layout.Letter{Header: layout.Header{Terms: *c.Terms(), Fault: head.Fault}})
	case c.Terms().Kind == layout.KindDispatch:
		head.Dispatched = 1
		plan.Publish(g, c)
	default:
		for rank := range int(g.Ranks) {
			if w.Heard(rank) {
				summary.MostTokens = max(summary.MostTokens, w.Letter(rank).Header.Tokens)
			}
		}
		g.Board.At(0).Summary = summary
		local := int(p.LocalExperts)
		copy(g.Counts.Slice(local), p.Totals.Add(int(p.FirstExpert)).Slice(local))
		g.Board.At(0).Counted = 1
	}
}

// spoil makes sure that nobody takes a failed call's outputs for results.
func (d *Device) spoil(c *layout.Call) {
	switch terms := c.Terms(); terms.Kind {
	case layout.KindDispatch:
		plan.Retract(d.group, c)
		blankIDs(c, 0)
	case layout.KindCombine:
		fillNaN(c, 0, int(c.Plan.Tokens))
		if c.OutSide != 0 {
			fill(mem.Ptr[uint32](c.OutSide).Slice(int(c.Plan.Tokens)*int(terms.TopK)), layout.NaN32)
		}
	}
}

// blankIDs sets the ids of the output's rows from first on to -1.
func blankIDs(c *layout.Call, first int) {
	if topK := int(c.Terms().TopK); c.OutIDs != 0 {
		fill(c.OutIDs.Slice(int(c.Plan.MaxRows) * topK)[first*topK:], -1)
	}
}

func fill[T any](s []T, value T) {
	for i := range s {
		s[i] = value
	}
}
