package report

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
)

// cause is what a finding blames.
type cause string

const (
	failure   cause = "failure"
	slowRank  cause = "slow rank"
	slowLink  cause = "slow link"
	hotExpert cause = "hot expert"
	// movingDelay blames no rank.
	movingDelay cause = "moving delay"
)

// finding is one thing that held the group up.
type finding struct {
	Cause cause
	// Ranks are those at fault, or the ends of a link.
	Ranks []int
	// Rails are those of a slow link, and Experts the hot ones, hottest first.
	Rails, Experts          []int
	Title, Evidence, Advice string
	// costNs is about how much time it took from the recorded rounds.
	costNs int64
}

// analysis is all that the report concludes.
type analysis struct {
	// Findings has failures first, and then the costliest. Without any, Outcome
	// stands in their place.
	Findings []finding
	Outcome  outcome
	// Waits says what share of the time went to waiting, and for whom.
	Waits string
	Notes []string

	rails   []rail
	experts *experts
}

// outcome describes a run without a finding. Calm is set if the ranks have waited little.
type outcome struct {
	Title, Why string
	Calm       bool
}

// leastSamples is how often a thing must have been seen to be called persistent.
const leastSamples = 5

// tolerance is the difference between ranks or rails that is not worth a finding.
type tolerance struct {
	ns int64
	// share is of the usual time.
	share float64
}

func (t tolerance) exceeded(excessNs, usualNs int64) bool {
	return excessNs >= t.ns && float64(excessNs) >= t.share*float64(usualNs)
}

// timeSlice is about how long a scheduler lets a thread or a process wait its turn.
const timeSlice = int64(2 * time.Millisecond)

// dedicated reports whether every rank has a GPU to itself.
func (g *group) dedicated() bool { return g.Device == device.CUDA && g.Sharing <= 1 }

func (g *group) analyze() *analysis {
	v := &analysis{Notes: slices.Clone(g.notes), rails: g.rails(), experts: g.experts()}
	rounds, dispatches := g.delays(), g.dispatches()
	t := g.times(rounds)
	late := g.lateRanks(rounds, t)
	hot := g.hotExperts(v.experts, late)
	findings := slices.Concat(hot, g.hotLayers(dispatches, rounds, hot, t), g.slowRanks(late, v.experts, t), g.slowLinks(v.rails, late))
	longest := longest(rounds)
	if g.stalls(longest, t) && late[longest.rank] == nil {
		findings = append(findings, g.stall(longest))
	} else if longest.ns > 0 {
		v.Notes = append(v.Notes, fmt.Sprintf("The longest single delay was %s, in round %d.", duration(longest.ns), longest.Number))
	}
	findings = append(findings, g.movingDelays(rounds, findings, t)...)
	if ratio := median(each(dispatches, func(d dispatch) float64 { return d.imbalance })); ratio >= heavyShare {
		v.Notes = append(v.Notes, fmt.Sprintf("In the median dispatch, the busiest rank has %.2f times the mean rank's rows.", ratio))
	}
	if t.pausedNs > 0 {
		v.Notes = append(v.Notes, fmt.Sprintf("The shares of time leave out %s in which all ranks paused.", duration(t.pausedNs)))
	}
	slices.SortStableFunc(findings, func(a, b finding) int { return cmp.Compare(b.costNs, a.costNs) })
	v.Findings = slices.Concat(g.losses(g.deaths(g.failures())), g.deadRails(v.rails), findings)
	v.Outcome, v.Waits = g.outcome(rounds, t), g.describeWaits(t, len(findings) > 0)
	return v
}

func (g *group) outcome(rounds [][]delay, t *times) outcome {
	const tooFew = "The ranks' traces have too few rounds in common to compare their times."
	switch enough := enoughRounds(rounds); {
	case len(g.ranks) == 1:
		return outcome{"Nothing to blame", "A group of one rank waits for nobody.", true}
	case !enough:
		return outcome{Title: "Too little to judge", Why: tooFew}
	case t.share(t.waitNs) < muchShare:
		return outcome{"Nothing to blame", "No rank, link or expert held the group up in the recorded rounds.", true}
	}
	o := outcome{Title: fmt.Sprintf("Waits take %s of the time, but no rank, link or expert stands out", t.percent(t.waitNs))}
	switch {
	case 2*t.transitNs >= t.waitNs && slices.Max(g.Nodes) > slices.Min(g.Nodes):
		o.Why = fmt.Sprintf("Even the last rank to arrive waits for %s of the time, so that goes to the network as a whole. shunter doctor measures it.", t.percent(t.transitNs))
	case g.Sharing > 1:
		o.Why = fmt.Sprintf("%.3g ranks share each core or GPU, so they wait for each other's turns.", g.Sharing)
	case 2*t.transitNs >= t.waitNs:
		o.Why = fmt.Sprintf("Even the last rank to arrive waits for %s of the time, so that goes to signalling, or to other work on the device.", t.percent(t.transitNs))
	default:
		o.Why = "The ranks arrive at different times, and none is late beyond chance. Look for uneven batches, and for other work on their hosts."
	}
	return o
}

// failures has a finding for each cause that the ranks give, the commonest first.
func (g *group) failures() (findings []finding) {
	reporters, at := [][]int{}, map[string]int{}
	for _, r := range g.traced() {
		f := r.Failure
		if f == nil {
			continue
		}
		key := fmt.Sprint(f.Cause, f.Ranks)
		if _, ok := at[key]; !ok {
			at[key], reporters = len(findings), append(reporters, nil)
			findings = append(findings, finding{Cause: failure, Ranks: f.Ranks, Title: g.failureTitle(f.Cause, f.Ranks), Evidence: f.Message})
		}
		reporters[at[key]] = append(reporters[at[key]], r.Rank)
	}
	for i := range findings {
		findings[i].Advice = "Reported by " + g.names(reporters[i]...) + "."
		findings[i].costNs = int64(len(reporters[i]))
	}
	slices.SortStableFunc(findings, func(a, b finding) int { return cmp.Compare(b.costNs, a.costNs) })
	return findings
}

// deaths adds to the failures the ranks that have died without a trace, if none names them.
func (g *group) deaths(failures []finding) []finding {
	var dead []int
	for _, r := range g.traced() {
		dead = append(dead, r.Dead...)
	}
	dead = slices.DeleteFunc(unnamed(dead, failures), func(rank int) bool { return g.ranks[rank] != nil })
	if len(dead) == 0 {
		return failures
	}
	return append(failures, finding{
		Cause: failure, Ranks: dead, Title: capital(g.names(dead...)) + " died",
		Evidence: "The others lost their connection, though the group had not been closed there.",
		Advice:   "See the log there, and the system's for a lack of memory.",
	})
}

// losses adds to the failures the ranks that the group has recovered without, if none names them.
func (g *group) losses(failures []finding) []finding {
	var lost []int
	for _, r := range g.traced() {
		lost = append(lost, r.Lost...)
	}
	if lost = unnamed(lost, failures); len(lost) == 0 {
		return failures
	}
	return append(failures, finding{
		Cause: failure, Ranks: lost, Title: "The group went on without " + g.names(lost...),
		Evidence: "A recovery leaves out the ranks that are frozen, late, cut off or closed.",
		Advice:   "The others' logs have the error that came before it.",
	})
}

// unnamed returns those of the ranks that no finding names, in ascending order and once each.
func unnamed(ranks []int, findings []finding) []int {
	return slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(ranks))), func(rank int) bool {
		return slices.ContainsFunc(findings, func(f finding) bool { return slices.Contains(f.Ranks, rank) })
	})
}

func (g *group) failureTitle(cause string, ranks []int) string {
	title := "The group broke"
	if len(ranks) > 0 {
		title += " over " + g.names(ranks...)
	}
	if cause != "" {
		title += ": " + cause
	}
	return title
}
