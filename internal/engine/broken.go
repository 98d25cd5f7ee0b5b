package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
)

// thenRecover ends the message of every failure that breaks the group.
const thenRecover = "; then recover the group"

// brokenBy returns the error that a verdict gives.
func (g *Group) brokenBy(v *diagnosis.Diagnosis) *Error {
	return broken(v.Cause, v.Ranks, v.Step, v.Failure(g.member.Host)+thenRecover)
}

// warning returns what is logged of a verdict that breaks nothing.
func (g *Group) warning(v *diagnosis.Diagnosis) string { return "shunter: " + v.Warning(g.member.Host) }

func broken(cause diagnosis.Cause, ranks []int, step diagnosis.Step, message string, causes ...error) *Error {
	err := &Error{Cause: cause, Ranks: ranks, message: message, causes: append([]error{ErrBroken}, causes...)}
	if step.Kind != 0 {
		err.Round, err.Step = uint32(step.Round), diagnosis.KindName(step.Kind)
	}
	return err
}

// stalled explains a wait that ended without its mailbox. It waits for the group's
// verdict, unless this rank's caller has given up.
func (g *Group) stalled(ctx context.Context) error {
	m := g.monitor
	wait, _ := g.latestWait()
	verdict := m.verdict.Load()
	if verdict == nil && wait.State == diagnosis.Cancelled {
		return g.gaveUp(ctx, wait)
	}
	if verdict = m.await(ctx); verdict == nil {
		verdict = g.unexplained(wait)
	}
	if ctx.Err() == nil {
		return verdict
	}
	ended := *verdict
	ended.causes = append(slices.Clip(ended.causes), context.Cause(ctx), ctx.Err())
	return &ended
}

// unexplained gives this rank's own view of a wait, for want of a verdict.
func (g *Group) unexplained(wait diagnosis.Wait) *Error {
	ranks := g.missed(wait)
	return broken(diagnosis.CauseAbsent, ranks, wait.Step, fmt.Sprintf(
		"%s: %s did not arrive at %s, which could not learn the reason from the other ranks; see their logs%s",
		wait.Say("failed"), g.names(ranks), g.name(g.Rank()), thenRecover))
}

// gaveUp explains a wait that this rank's own caller has ended.
func (g *Group) gaveUp(ctx context.Context, wait diagnosis.Wait) error {
	v, _ := g.monitor.hear("")
	ranks := v.Ranks
	if v.Cause == diagnosis.CauseCancelled {
		ranks = v.Awaited
	} else if verdict := g.monitor.verdict.Load(); verdict != nil && verdict.Cause != diagnosis.CauseCancelled {
		ranks = verdict.Ranks
	}
	if len(ranks) == 0 {
		ranks = g.missed(wait)
	}
	cause := cmp.Or(context.Cause(ctx), errors.New("its context ended or the group was closed"))
	return broken(diagnosis.CauseCancelled, ranks, wait.Step,
		fmt.Sprintf("%s: %s gave up on %s: %v; recover the group to go on", wait.Say("failed"), g.name(g.Rank()), g.names(ranks), cause),
		cause, cmp.Or(ctx.Err(), cause))
}

// missed returns the ranks that a wait lacks, as far as this rank alone can tell.
func (g *Group) missed(wait diagnosis.Wait) (ranks []int) {
	for rank := range wait.Missing.Below(g.Size()) {
		// A header from another node is not to be expected while its relay is away.
		if peer := &g.peers[rank]; peer.Channel < 0 || !wait.Missing.Has(int(peer.Via)) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (g *Group) names(ranks []int) string { return diagnosis.Hosts(g.member.Host).Names(ranks) }

// deviceFailure explains an error of this rank's device, and tells the others.
func (g *Group) deviceFailure(cause error) error {
	if verdict := g.monitor.verdict.Load(); verdict != nil {
		return verdict
	}
	v := diagnosis.Diagnosis{Cause: diagnosis.CauseDevice, Ranks: []int{g.Rank()}, Detail: cause.Error()}
	g.monitor.device.Store(&v.Detail)
	g.monitor.poke()
	err := g.brokenBy(&v)
	err.causes = append(err.causes, cause)
	return g.recordFailure(err)
}
