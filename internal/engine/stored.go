package engine

import (
	"context"
	"errors"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// StoredPlan is a plan that its caller stores outside Go, and describes anew in each call.
//
// Its methods keep the ranks in step. After any error this rank has taken the same
// rounds as the others and has no receive half pending, so the caller only has to
// report the error.
type StoredPlan struct {
	Shape plan.Shape
	// Size is what Count found. A plan with worst-case sizing does not need it.
	Size                 layout.Summary
	SendTable, RecvTable mem.Span
	// Addends is the least value that Combine.Addends may have with this plan.
	Addends int

	plan     Plan
	counting counting
}

// Measure sets Addends and the bytes of the send table. Under worst-case sizing it also sets
// Size and the bytes of the receive table. It is not collective, except that an unusable
// shape refuses the dispatch for which the plan was wanted.
func (s *StoredPlan) Measure(ctx context.Context, g *Group, q device.Queue) (err error) {
	if s.plan, err = g.NewPlan(s.Shape); err != nil {
		return g.Refuse(ctx, layout.KindDispatch, err, q)
	}
	s.describe(g)
	return nil
}

// StartCount is the first part of Group.Count, for a plan whose dispatch follows at once.
// FinishCount must come next, on any goroutine. The result says whether that may wait for other ranks.
func (s *StoredPlan) StartCount(ctx context.Context, g *Group, routing Routing, q device.Queue) (waits bool) {
	var err error
	if s.plan, err = g.NewPlan(s.Shape); err != nil {
		// The count finds the same fault, and tells the other ranks.
		s.plan = Plan{group: g, shape: s.Shape}
	}
	s.plan.SendTable = s.SendTable
	s.counting = g.startCount(ctx, &s.plan, routing, q)
	return s.counting.sent && !s.counting.arrived
}

// FinishCount sets Size and the bytes of both tables, and returns the rows of each local expert.
func (s *StoredPlan) FinishCount(ctx context.Context, g *Group, q device.Queue) ([]int32, error) {
	err := g.finishCount(ctx, &s.plan, s.counting)
	if err == nil {
		s.describe(g)
		return s.plan.ExpertCounts(), nil
	}
	if _, counted := s.plan.Size(); counted {
		// The error is an earlier call's, so the other ranks go on to the dispatch.
		_ = g.Refuse(ctx, layout.KindDispatch, errors.New("an earlier call had failed"), q)
	}
	return nil, err
}

func (s *StoredPlan) describe(g *Group) {
	signature := s.Shape.Signature(g.Size())
	s.Size, _ = s.plan.Size()
	s.SendTable.Bytes, s.RecvTable.Bytes = s.plan.SendTableBytes(), s.plan.RecvTableBytes()
	s.Addends = mostAddends(g, &signature)
}

// Dispatch is Group.Dispatch with this plan, and returns the call's serial.
func (s *StoredPlan) Dispatch(ctx context.Context, g *Group, d *Dispatch, q device.Queue) (uint64, error) {
	if err := s.restore(g); err != nil {
		return 0, g.Refuse(ctx, layout.KindDispatch, err, q)
	}
	sent, err := g.Dispatch(ctx, &s.plan, d, q)
	return sent.Serial, finishIfFailed(ctx, g, sent, q, err)
}

// Combine is Group.Combine with this plan, and returns the call's serial.
func (s *StoredPlan) Combine(ctx context.Context, g *Group, m *Combine, q device.Queue) (uint64, error) {
	if err := s.restore(g); err != nil {
		return 0, g.Refuse(ctx, layout.KindCombine, err, q)
	}
	sent, err := g.Combine(ctx, &s.plan, m, q)
	return sent.Serial, finishIfFailed(ctx, g, sent, q, err)
}

func (s *StoredPlan) restore(g *Group) (err error) {
	s.plan, err = g.RestorePlan(s.Shape, s.Size)
	s.plan.SendTable, s.plan.RecvTable = s.SendTable, s.RecvTable
	return err
}

// finishIfFailed starts the receive half of a call that has returned an error, because
// its caller is about to free the outputs. It returns that error.
func finishIfFailed(ctx context.Context, g *Group, sent Sent, q device.Queue, err error) error {
	if err != nil && sent.Serial != 0 {
		_ = g.Receive(ctx, sent.Serial, q.Stream)
	}
	return err
}
