package engine

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// The kinds of failure, for errors.Is.
var (
	// ErrRefused marks a call that some rank could not make, or that the ranks
	// disagree on. The group stays usable.
	ErrRefused = errors.New("the call was refused")
	// ErrBroken marks a round that did not complete. Every later call fails too, until Recover.
	ErrBroken = errors.New("the group is broken")
	// ErrMixedRouting comes with ErrRefused, on all ranks alike, if some count a
	// plan from ids and others from a mask, or if a mask leads where its ids do not.
	ErrMixedRouting = errors.New("the ranks mix ids and masks")
	// ErrClosed is returned by a call on a group that has been closed.
	ErrClosed = errors.New("shunter: the group is closed")
)

// The causes that no stalled round has. Package diagnosis has the others.
const (
	// CauseRefused: the ranks could not make the call.
	CauseRefused diagnosis.Cause = "refused"
	// CauseExcluded: the group has recovered without this rank.
	CauseExcluded diagnosis.Cause = "excluded"
	// CausePartition: too few ranks came to a recovery to rule out a second group.
	CausePartition diagnosis.Cause = "partition"
)

// Error is the failure of a round.
type Error struct {
	Cause diagnosis.Cause
	// Ranks are those at fault. For a link they are its sender and its receiver,
	// and on a rank whose own caller gave up they are those that held it up.
	Ranks []int
	// Step is the kind of call, and Round its round. Step is empty if no call was
	// waiting, and Round is 0 if it is not known.
	Round uint32
	Step  string

	message string
	causes  []error
	// serial is that of a call which the device has refused.
	serial uint64
}

// Error returns the message.
func (e *Error) Error() string { return "shunter: " + e.message }

// Unwrap returns ErrRefused or ErrBroken, and what caused the failure.
func (e *Error) Unwrap() []error { return e.causes }

// check is checkCall for the latest call, apart from an error that was returned before.
func (g *Group) check(ctx context.Context) error { return g.collect(ctx, g.serial) }

// checkCall returns the failure of a call, or else one that a GPU has reported for another.
func (g *Group) checkCall(ctx context.Context, serial uint64) error {
	// A call that is known to have failed leaves the report of another to a later check.
	if err := g.outcomes.of(serial); err != nil {
		return err
	}
	return g.collect(ctx, serial)
}

// collect returns what the device has reported, to the caller of the call with that serial.
func (g *Group) collect(ctx context.Context, serial uint64) error {
	controlBlock := g.controlBlock.Load()
	if g.failure == nil && atomic.LoadUint32(&controlBlock.Failed)|atomic.LoadUint32(&controlBlock.Abort) != 0 {
		if atomic.LoadUint32(&controlBlock.Failed) != 0 {
			g.failure = g.recordFailure(g.stalled(ctx))
		} else if verdict := g.monitor.verdict.Load(); verdict != nil && !g.calls[0].pending && !g.calls[1].pending {
			// A rank that comes after the verdict may find all its mailbox. A split call
			// fails in its receive half, which is what poisons the outputs.
			g.failure = g.recordFailure(verdict)
		}
	}
	if g.failure != nil {
		return g.failure
	}
	refusal := g.collectRefusal()
	if refusal == nil {
		return nil
	}
	return refusal.seenFrom(serial)
}

// collectRefusal moves a refusal from the control block to the outcomes, and returns it.
func (g *Group) collectRefusal() *Error {
	controlBlock := g.controlBlock.Load()
	reported := atomic.LoadUint32(&controlBlock.Refusals)
	if reported == atomic.LoadUint32(&controlBlock.Collected) {
		return nil
	}
	err := g.refused(&controlBlock.Refusal)
	err.serial = controlBlock.Refusal.Serial
	atomic.StoreUint32(&controlBlock.Collected, reported)
	g.outcomes.keep(err.serial, err.serial, err)
	return err
}

// seenFrom returns a refusal as the call with that serial reports it.
func (e *Error) seenFrom(serial uint64) *Error {
	if serial == e.serial {
		return e
	}
	distance, side := serial-e.serial, "before"
	if serial < e.serial {
		distance, side = e.serial-serial, "after"
	}
	calls := fmt.Sprint(distance, " calls")
	if distance == 1 {
		calls = "1 call"
	}
	other := *e
	other.message += fmt.Sprintf("; what failed is not this call, but the one made %s %s it, or a graph's replay of that one", calls, side)
	return &other
}

// Troubled reports whether a round has failed for good, or was refused and has
// yet to be collected. It neither collects nor waits for a call in progress.
func (g *Group) Troubled() (troubled bool) {
	g.onControlBlock(func(b *layout.ControlBlock) {
		troubled = atomic.LoadUint32(&b.Failed) != 0 || atomic.LoadUint32(&b.Refusals) != atomic.LoadUint32(&b.Collected)
	})
	return troubled
}

func (g *Group) refusedBy(rank int, kind layout.Kind, reason string) *Error {
	return &Error{
		Cause: CauseRefused, Ranks: []int{rank}, Step: diagnosis.KindName(kind), causes: []error{ErrRefused},
		message: fmt.Sprintf("%s refused the %s: %s", g.name(rank), diagnosis.KindName(kind), reason),
	}
}

func (g *Group) refused(r *layout.Report) *Error {
	rank, fixed := int(r.Rank), &r.Header.Fixed
	if r.Result == layout.WaitRefused {
		err := g.refusedBy(rank, fixed.Signature.Kind, reason(&r.Header))
		err.Round = uint32(r.Round)
		err.message += fmt.Sprintf(" (round %d)", r.Round)
		if fixed.Fault.Code == layout.FaultStray && fixed.Signature.Kind == layout.KindCount {
			err.causes = append(err.causes, ErrMixedRouting)
		}
		return err
	}
	causes, first, other := []error{ErrRefused}, &r.First.Signature, &fixed.Signature
	if first.Kind == layout.KindCount && other.Kind == layout.KindCount && first.Has(layout.Masked) != other.Has(layout.Masked) {
		causes = append(causes, ErrMixedRouting)
	}
	return &Error{
		Cause: diagnosis.CauseMismatch, Ranks: []int{rank}, Round: uint32(r.Round), Step: diagnosis.KindName(first.Kind), causes: causes,
		message: fmt.Sprintf("the ranks disagree in round %d: %s is in %s, but %s is in %s; make the same calls in the same order on all ranks",
			r.Round, g.name(int(r.Lowest)), describe(&r.First, fixed), g.name(rank), describe(fixed, &r.First)),
	}
}

func reason(header *layout.Header) string {
	fault, signature := header.Fixed.Fault, &header.Fixed.Signature
	switch fault.Code {
	case layout.FaultBadID:
		topK := max(signature.TopK, 1)
		return fmt.Sprintf("token %d, slot %d has the id %d, but ids must be from 0 to %d, or -1 for none",
			fault.Where/topK, fault.Where%topK, fault.Value, signature.Experts-1)
	case layout.FaultChangedID:
		return fmt.Sprintf("token %d, slot %d has the id %d, which is not the one that it was dispatched with; after the dispatch, an id may only change to -1",
			fault.Where/signature.TopK, fault.Where%signature.TopK, fault.Value)
	case layout.FaultStray:
		return fmt.Sprintf("its mask sends token %d to a rank that has none of the token's experts; correct the mask, or dispatch without a bound on rows", fault.Where)
	case layout.FaultCrowded:
		return fmt.Sprintf("it chose expert %d %d times, but a fixed stride has room for only the cap of %d from one rank; drop repeated ids or raise the cap",
			fault.Where, fault.Value, signature.Cap)
	case layout.FaultOverflow:
		return fmt.Sprintf("%d rows were sent to it, but its output has room for %d", fault.Value, fault.Where)
	case layout.FaultUndispatched:
		return "its plan has not been dispatched, or that dispatch failed"
	case layout.FaultStale:
		return "its plan or handle dates from before the group recovered; route the tokens anew"
	case layout.FaultCramped:
		return "its graph has no room for the relays that took over from lost ranks; capture the graphs anew, with a larger SHUNTER_HEAP if they are to outlast another loss"
	}
	text, _, _ := bytes.Cut(header.Reason[:], []byte{0})
	return strings.ToValidUTF8(string(text), "?")
}

// describe names a call by what sets it apart from another.
func describe(fixed, other *layout.FixedHeader) string {
	ours, theirs := facts(fixed), facts(other)
	var apart []string
	for i := range ours {
		if ours[i] != theirs[i] {
			apart = append(apart, ours[i])
		}
	}
	if fixed.Plan != 0 && other.Plan != 0 && fixed.Plan>>32 != other.Plan>>32 {
		apart = append(apart, fmt.Sprintf("a plan or handle that group %08x has made", fixed.Plan>>33))
	}
	// The size of a wave follows from the other facts, so it is news only alone.
	if len(apart) == 0 {
		apart = append(apart, fmt.Sprintf("waves of %d tokens", fixed.Signature.WaveTokens))
	}
	if fixed.Signature.Kind != other.Signature.Kind {
		apart = []string{ours[0], ours[1]}
	}
	return fmt.Sprintf("a %s with %s", diagnosis.KindName(fixed.Signature.Kind), strings.Join(apart, ", "))
}

func elementName(e layout.Element) string {
	if names := [...]string{"BF16", "FP16", "FP32", "FP8", "int32", "uint8"}; int(e) < len(names) {
		return names[e]
	}
	return fmt.Sprint("the type numbered ", e)
}

func facts(h *layout.FixedHeader) []string {
	t := &h.Signature
	either := func(flag layout.Flags, on, off string) string {
		if t.Has(flag) {
			return on
		}
		return off
	}
	plan := "a new plan"
	if h.Plan != 0 {
		plan = fmt.Sprintf("the plan of round %d", uint32(h.Plan))
	}
	table := "no placement table"
	if t.Placer != 0 {
		table = fmt.Sprintf("the group's placement table number %d", t.Placer)
	}
	return []string{
		fmt.Sprintf("rows of %d bytes", t.RowBytes),
		plan,
		table,
		"rows of " + elementName(t.Element),
		fmt.Sprintf("%d scales per row", t.ScaleWords),
		"scales of " + elementName(t.ScaleElement),
		fmt.Sprintf("%d ids or weights per token that travel apart%s", t.Extras&^layout.ExtrasWeighted,
			map[bool]string{true: " with a weight each"}[t.Extras&layout.ExtrasWeighted != 0]),
		fmt.Sprintf("top-k %d", t.TopK),
		fmt.Sprintf("%d experts", t.Experts),
		fmt.Sprintf("a cap of %d tokens", t.Cap),
		fmt.Sprintf("experts aligned to %d rows", t.Align),
		fmt.Sprintf("a stride of %d rows between experts", t.ExpertStride),
		[]string{"no cast", "a cast with plain scales", "a cast with power-of-two scales", "a cast with UE8M0 scales"}[t.Cast&3],
		either(layout.ByExpert, "rows by expert", "rows by rank"),
		either(layout.Masked, "a mask", "ids"),
		either(layout.SumRanks, "sums per rank", "a returned row per choice"),
		either(layout.SumNodes, "sums per node", "no sums per node"),
		either(layout.ByLastChoice, "sums in the order of choices", "sums in the order of ranks"),
		either(layout.Weighted, "weights", "no weights"),
		either(layout.Direct, fmt.Sprintf("shared buffer %d", t.Shared), "ordinary memory"),
		either(layout.Forward, "separate halves", "no separate halves"),
		either(layout.SumsWeights, "values to sum beside the rows", "no values beside the rows"),
	}
}
