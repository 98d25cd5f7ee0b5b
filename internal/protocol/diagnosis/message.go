package diagnosis

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// Hosts returns the name of a rank's host.
type Hosts func(rank int) string

// Name returns a rank with its host.
func (h Hosts) Name(rank int) string { return fmt.Sprintf("rank %d (%s)", rank, h(rank)) }

// Names lists ranks, as many of them as a reader can take in.
func (h Hosts) Names(ranks []int) string {
	return cmp.Or(list(ranks, 8, ", ", h.Name), "a rank that came at the last moment")
}

func list[T any](items []T, most int, separator string, name func(T) string) string {
	var names []string
	for _, item := range items[:min(len(items), most)] {
		names = append(names, name(item))
	}
	if len(items) > most {
		names = append(names, fmt.Sprintf("and %d more", len(items)-most))
	}
	return strings.Join(names, separator)
}

// KindName returns what callers call a kind of round.
func KindName(kind layout.Kind) string {
	switch kind {
	case layout.KindCount:
		return "plan"
	case layout.KindDispatch:
		return "dispatch"
	case layout.KindCombine:
		return "combine"
	}
	return "call"
}

// Say returns the start of a message about the wait, around a verb such as "failed".
func (s Position) Say(verb string) string {
	if s.Kind == 0 {
		return "the group " + verb
	}
	wait := [...]string{"the ranks of a node", "all ranks", "all ranks", "the users of the shared buffer"}[stage(s.Scope)]
	if s.Scope == layout.ScopeRelay {
		wait = "the rows and weights of a relay"
	}
	return fmt.Sprintf("round %d (%s) %s in the wait for %s", s.Round, KindName(s.Kind), verb, wait)
}

// Failure returns the message of the error that the diagnosis gives every rank.
func (d *Diagnosis) Failure(hosts Hosts) string { return d.Say("failed") + ": " + d.finding(hosts) }

// Loss returns the message on a round that goes on without the culprits.
func (d *Diagnosis) Loss(hosts Hosts) string { return d.Say("lost a rank") + ": " + d.finding(hosts) }

func (d *Diagnosis) finding(hosts Hosts) string {
	who, is, its, it := hosts.Names(d.Ranks), "is", "its", "it"
	if len(d.Ranks) > 1 {
		is, its, it = "are", "their", "them"
	}
	var finding string
	switch d.Cause {
	case CauseDead:
		finding = fmt.Sprintf("%s died or lost %s connection; see %[2]s log, and whether the host ran out of memory", who, its)
	case CauseDevice:
		finding = fmt.Sprintf("the device of %s failed: %s; see the driver's log on that host", who, d.Detail)
	case CauseCancelled:
		if len(d.Awaited) > 0 {
			finding = " on " + hosts.Names(d.Awaited)
		}
		finding = fmt.Sprintf("%s gave up%s; see what ended %s context or interrupted %s", who, finding, its, it)
	case CauseClosed:
		finding = fmt.Sprintf("%s closed the group, or began a recovery, without finishing the call; see %s log for an earlier error", who, its)
	case CauseFrozen:
		finding = fmt.Sprintf("%s %s frozen or cut off, with no heartbeat, and did not arrive within %v; "+
			"look for a stopped process, or a host that swaps or is down", who, is, d.Timeout)
	case CauseMismatch:
		finding = fmt.Sprintf("%s %s in a different call, %s; make the same calls in the same order on all ranks", who, is, d.Detail)
	case CauseMasked:
		finding = fmt.Sprintf("%s %s masked by a caller", who, is)
	case CauseLink:
		finding = d.links(hosts) + "; check the NICs, cables and switches on that path"
	default:
		advice := "see what keeps " + it + " from making the call"
		if d.Unready != "" {
			advice = d.Unready + "; see what keeps the matrix product from raising it"
		}
		finding = fmt.Sprintf("%s %s alive, but did not arrive within %v; %s, or raise SHUNTER_TIMEOUT", who, is, d.Timeout, advice)
	}
	if d.Unshut {
		finding += "; a mask cannot save the call, since libfabric cannot shut out one rank that may still be running"
	}
	return finding
}

// Warning returns the message on a round that is still being waited for.
func (d *Diagnosis) Warning(hosts Hosts) string {
	finding := hosts.Names(d.Ranks) + " is late"
	if len(d.Ranks) > 1 {
		finding = hosts.Names(d.Ranks) + " are late"
	}
	switch d.Cause {
	case CauseAbsent:
		if d.Unready != "" {
			finding += "; " + d.Unready
		}
	case CauseFrozen:
		finding += ", with no heartbeat"
	case CauseMismatch:
		finding += ", and still in " + d.Detail
	case CauseLink:
		finding = d.links(hosts)
	}
	return fmt.Sprintf("%s: %s; the round fails if it has to wait for %v", d.Say("is held up"), finding, d.Timeout)
}

func (d *Diagnosis) links(hosts Hosts) string {
	return list(d.Links, 3, "; ", func(l Link) string {
		text := fmt.Sprintf("the link from %s to %s loses data", hosts.Name(l.From), hosts.Name(l.To))
		if l.Report != "" {
			text += " (" + l.Report + ")"
		}
		return text
	})
}
