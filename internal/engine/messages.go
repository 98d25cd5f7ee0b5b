package engine

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// thenRecover ends the message of every failure that breaks the group.
const thenRecover = "; then recover the group"

func broken(cause diagnosis.Cause, ranks []int, step diagnosis.Position, message string, causes ...error) *Error {
	err := &Error{Cause: cause, Ranks: ranks, message: message, causes: append([]error{ErrBroken}, causes...)}
	if step.Kind != 0 {
		err.Round, err.Step = uint32(step.Round), diagnosis.KindName(step.Kind)
	}
	return err
}

// brokenBy returns the error that a diagnosis gives.
func (r *rankInfo) brokenBy(v *diagnosis.Diagnosis) *Error {
	return broken(v.Cause, v.Ranks, v.Position, v.Failure(r.member.Host)+thenRecover)
}

// warning returns what is logged of a diagnosis that breaks nothing.
func (r *rankInfo) warning(v *diagnosis.Diagnosis) string {
	return "shunter: " + v.Warning(r.member.Host)
}

// lossWarning returns what is logged of a diagnosis that masks ranks.
func (r *rankInfo) lossWarning(v *diagnosis.Diagnosis) string {
	return "shunter: " + v.Loss(r.member.Host) + "; the others go on, and the mask says so"
}

func (r *rankInfo) refusedBy(rank int, kind layout.Kind, reason string) *Error {
	return &Error{
		Cause: CauseRefused, Ranks: []int{rank}, Step: diagnosis.KindName(kind), causes: []error{ErrRefused},
		message: fmt.Sprintf("%s refused the %s: %s", r.name(rank), diagnosis.KindName(kind), reason),
	}
}

func (r *rankInfo) refused(report *layout.Report) *Error {
	rank, fixed := int(report.Rank), &report.Header.Fixed
	if report.Result == layout.WaitRefused {
		err := r.refusedBy(rank, fixed.Signature.Kind, reason(&report.Header))
		err.Round = uint32(report.Round)
		err.message += fmt.Sprintf(" (round %d)", report.Round)
		if fixed.Fault.Code == layout.FaultStray && fixed.Signature.Kind == layout.KindCount {
			err.causes = append(err.causes, ErrMixedRouting)
		}
		return err
	}
	causes, first, other := []error{ErrRefused}, &report.First.Signature, &fixed.Signature
	if first.Kind == layout.KindCount && other.Kind == layout.KindCount && first.Has(layout.ByRoutingMap) != other.Has(layout.ByRoutingMap) {
		causes = append(causes, ErrMixedRouting)
	}
	return &Error{
		Cause: diagnosis.CauseMismatch, Ranks: []int{rank}, Round: uint32(report.Round), Step: diagnosis.KindName(first.Kind), causes: causes,
		message: fmt.Sprintf("the ranks disagree in round %d: %s is in %s, but %s is in %s; make the same calls in the same order on all ranks",
			report.Round, r.name(int(report.Lowest)), describe(&report.First, fixed), r.name(rank), describe(fixed, &report.First)),
	}
}

// wideToken reports whether a fault is about a token of a routing map that has too many experts.
func wideToken(fault layout.Fault) bool {
	return fault.Code == layout.FaultBadID && fault.Value > layout.WideID && fault.Value <= layout.WideID+layout.MaxExperts
}

func reason(header *layout.Header) string {
	fault, signature := header.Fixed.Fault, &header.Fixed.Signature
	switch fault.Code {
	case layout.FaultBadID:
		topK := max(signature.TopK, 1)
		if wideToken(fault) {
			return fmt.Sprintf("its routing map sends token %d to %d experts, but top-k is %d; raise top-k on all ranks", fault.Where/topK, fault.Value-layout.WideID, topK)
		}
		return fmt.Sprintf("token %d, choice %d has the id %d, but ids must be from 0 to %d, or -1 for none",
			fault.Where/topK, fault.Where%topK, fault.Value, signature.Experts-1)
	case layout.FaultChangedID:
		return fmt.Sprintf("token %d, choice %d has the id %d, which is not the one that it was dispatched with; after the dispatch, an id may only change to -1",
			fault.Where/signature.TopK, fault.Where%signature.TopK, fault.Value)
	case layout.FaultStray:
		return fmt.Sprintf("its routing map sends token %d to a rank that has none of the token's experts; correct the map, or dispatch without a bound on rows", fault.Where)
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

// describe names a call by the properties in which it differs from another.
func describe(fixed, other *layout.FixedHeader) string {
	ours, theirs := properties(fixed), properties(other)
	var apart []string
	for i := range ours {
		if ours[i] != theirs[i] {
			apart = append(apart, ours[i])
		}
	}
	if fixed.Plan != 0 && other.Plan != 0 && fixed.Plan>>32 != other.Plan>>32 {
		apart = append(apart, fmt.Sprintf("a plan or handle that group %08x has made", fixed.Plan>>33))
	}
	// The size of a wave follows from the other properties, so it is only named if nothing
	// else differs.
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

func castName(c layout.Cast) string {
	if c == layout.CastNone || int(c) >= len(layout.Formats) {
		return "no cast"
	}
	return "a cast to " + layout.Formats[c].Name
}

func properties(h *layout.FixedHeader) []string {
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
		castName(t.Cast),
		either(layout.ByExpert, "rows by expert", "rows by rank"),
		either(layout.ByRoutingMap, "a routing map", "ids"),
		either(layout.SumRanks, "sums per rank", "a returned row per choice"),
		either(layout.SumNodes, "sums per node", "no sums per node"),
		either(layout.ByLastChoice, "sums in the order of choices", "sums in the order of ranks"),
		either(layout.Weighted, "weights", "no weights"),
		either(layout.Direct, fmt.Sprintf("shared buffer %d", t.Shared), "ordinary memory"),
		either(layout.Forward, "separate halves", "no separate halves"),
		either(layout.SumsWeights, "values to sum beside the rows", "no values beside the rows"),
	}
}
