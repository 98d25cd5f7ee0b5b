package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/observe/trace"
)

// A rail is slow if its writes take long to finish. On TCP a small write is done
// once the socket has it, so a link is also slow if its round trips take long.

// rail is one direction of one rail.
type rail struct {
	trace.Rail
	sender int
	// recentBytes and recentNs are sums over the rounds that tell of it.
	recentBytes, recentNs int64
	sample
}

// sample describes the times of a rail or a link.
type sample struct {
	rounds int
	// ns is a time that it seldom beats for that many bytes.
	ns, bytes int64
	// usualNs is what the others would take, and slow is set if ns is far more.
	usualNs int64
	slow    bool
}

// rate returns bytes per second while the rail was busy, or 0 if that is not known.
func (r *rail) rate() float64 {
	if r.recentNs <= 0 {
		return 0
	}
	return float64(r.recentBytes) / float64(r.recentNs) * 1e9
}

func (g *group) rails() (rails []rail) {
	for _, r := range g.traced() {
		sent := map[[2]int][]trace.Sent{}
		for _, round := range r.Rounds {
			for _, s := range round.Sent {
				sent[[2]int{s.Peer, s.Rail}] = append(sent[[2]int{s.Peer, s.Rail}], s)
			}
		}
		for _, known := range r.Rails {
			it, all := rail{Rail: known, sender: r.Rank}, sent[[2]int{known.Peer, known.Rail}]
			for _, s := range all {
				it.recentBytes, it.recentNs = it.recentBytes+s.Bytes, it.recentNs+s.Ns
			}
			// A rail that lacks bandwidth is not slow in its small rounds.
			rounds, least := len(all), medianBytes(all)
			it.sample = sampleOf(rounds, slices.DeleteFunc(all, func(s trace.Sent) bool { return s.Bytes < least }), 0.25)
			rails = append(rails, it)
		}
	}
	return rails
}

// sampleOf describes that many rounds by some of their messages, with a quantile of their times.
func sampleOf(rounds int, some []trace.Sent, share float64) sample {
	return sample{rounds: rounds, bytes: medianBytes(some), ns: quantile(each(some, func(s trace.Sent) int64 { return s.Ns }), share)}
}

func medianBytes(all []trace.Sent) int64 {
	return median(each(all, func(s trace.Sent) int64 { return s.Bytes }))
}

// bulkBytes is the size from which a message's time goes by its bytes.
const bulkBytes = 256 << 10

func (g *group) railTolerance() tolerance {
	if g.dedicated() && g.Transport != "tcp" {
		return tolerance{int64(50 * time.Microsecond), 0.75}
	}
	return tolerance{timeSlice, 3}
}

func (g *group) tripTolerance() tolerance {
	allowed := g.railTolerance()
	if !g.dedicated() {
		// A round trip also holds the turns for which either end has waited for a core.
		allowed.ns = 8 * timeSlice
	}
	return allowed
}

// compare marks the samples that are slow beside the median one.
func compare(samples []*sample, allowed tolerance) {
	samples = slices.DeleteFunc(samples, func(s *sample) bool { return s.rounds < leastSamples })
	ns, bytes := median(each(samples, func(s *sample) int64 { return s.ns })), median(each(samples, func(s *sample) int64 { return s.bytes }))
	for _, s := range samples {
		scale := float64(max(s.bytes, min(bytes, bulkBytes))) / float64(max(bytes, 1))
		s.usualNs = int64(float64(max(ns, 0)) * scale)
		s.slow = allowed.exceeded(s.ns-s.usualNs, s.usualNs)
	}
}

// slowLinks marks the slow rails, and returns the findings.
func (g *group) slowLinks(rails []rail, late []*lateness) (findings []finding) {
	// On the CPU or over TCP, a late rank may also be late to take its messages.
	excused := func(rank int) bool { return late[rank] != nil && (!g.dedicated() || g.Transport == "tcp") }
	var samples []*sample
	for i := range rails {
		if r := &rails[i]; !r.Failed && !excused(r.Peer) {
			samples = append(samples, &r.sample)
		}
	}
	compare(samples, g.railTolerance())
	slow := slices.DeleteFunc(slices.Clone(rails), func(r rail) bool { return !r.slow })
	blamed := map[[2]int]bool{}
	for _, r := range slow {
		blamed[pair(r.sender, r.Peer)] = true
	}
	for _, bundle := range bundles(slow, func(r rail) [2]int { return [2]int{r.sender, r.Peer} }) {
		findings = append(findings, g.slowRails(bundle))
	}

	links := slices.DeleteFunc(g.links(), func(l link) bool { return excused(l.ends[0]) || excused(l.ends[1]) })
	compare(each(links, func(l link) *sample { return l.sample }), g.tripTolerance())
	links = slices.DeleteFunc(links, func(l link) bool { return !l.slow || blamed[l.ends] })
	for _, bundle := range bundles(links, func(l link) [2]int { return l.ends }) {
		findings = append(findings, g.slowTrips(bundle))
	}
	return findings
}

func pair(a, b int) [2]int { return [2]int{min(a, b), max(a, b)} }

// link is both directions between two ranks. Its sample is of round trips.
type link struct {
	ends [2]int
	*sample
}

func (g *group) links() (links []link) {
	type key struct {
		ends  [2]int
		round uint32
	}
	halves, trips := map[key]trace.Sent{}, map[[2]int][]trace.Sent{}
	for _, r := range g.traced() {
		for _, round := range r.Rounds {
			bytes := map[int]int64{}
			for _, s := range round.Sent {
				bytes[s.Peer] += s.Bytes
			}
			for _, lag := range round.Lags {
				k, half := key{pair(r.Rank, lag.Peer), round.Number}, trace.Sent{Bytes: bytes[lag.Peer], Ns: lag.Ns}
				if other, ok := halves[k]; ok {
					trips[k.ends] = append(trips[k.ends], trace.Sent{Bytes: half.Bytes + other.Bytes, Ns: half.Ns + other.Ns - g.unattendedNs(k.ends, k.round)})
				}
				halves[k] = half
			}
		}
	}
	for _, ends := range slices.SortedFunc(maps.Keys(trips), func(a, b [2]int) int { return slices.Compare(a[:], b[:]) }) {
		// A busy rank notices an arrival late, which only the fastest trips are free of.
		links = append(links, link{ends, new(sampleOf(len(trips[ends]), trips[ends], 0.1))})
	}
	return links
}

// unattendedNs is how long a message may have lain unnoticed because one end had more
// to do than the other. A rank on the CPU may move its messages only within its calls.
func (g *group) unattendedNs(ends [2]int, round uint32) int64 {
	if g.Device != device.CPU || g.ranks[ends[0]] == nil || g.ranks[ends[1]] == nil {
		return 0
	}
	a, b := g.ranks[ends[0]].byNumber[round].ownNs, g.ranks[ends[1]].byNumber[round].ownNs
	return max(a, b) - min(a, b)
}

// bundle is some rails or links that have a rank in common, as those of one port do.
type bundle[T any] struct {
	items []T
	// ranks has the common one first.
	ranks []int
}

func bundles[T any](items []T, ends func(T) [2]int) (all []bundle[T]) {
	for len(items) > 0 {
		count, hub := map[int]int{}, ends(items[0])[0]
		for _, item := range items {
			for _, end := range ends(item) {
				if count[end]++; count[end] > count[hub] {
					hub = end
				}
			}
		}
		b, rest := bundle[T]{ranks: []int{hub}}, []T(nil)
		for _, item := range items {
			if e := ends(item); e[0] != hub && e[1] != hub {
				rest = append(rest, item)
			} else if b.items = append(b.items, item); !slices.Contains(b.ranks, e[0]+e[1]-hub) {
				b.ranks = append(b.ranks, e[0]+e[1]-hub)
			}
		}
		all, items = append(all, b), rest
	}
	return all
}

const linkAdvice = "Check the ports, the cable and the switch on that way; shunter doctor measures every link."

// between names a bundle's ends.
func (g *group) between(ranks []int) string {
	if len(ranks) == 1 {
		return "of " + g.names(ranks[0])
	}
	return "between " + g.names(ranks[0]) + " and " + g.names(ranks[1:]...)
}

func railsOf(b bundle[rail]) (numbers []int, subject, verb string) {
	numbers = slices.Compact(slices.Sorted(slices.Values(each(b.items, func(r rail) int { return r.Rail.Rail }))))
	if len(numbers) > 1 {
		return numbers, "Rails " + few(numbers), "are"
	}
	return numbers, "Rail " + few(numbers), "is"
}

func (g *group) slowRails(b bundle[rail]) finding {
	worst := slices.MaxFunc(b.items, func(a, b rail) int { return cmp.Compare(a.ns, b.ns) })
	numbers, subject, verb := railsOf(b)
	return finding{
		Cause: slowLink, Ranks: b.ranks, Rails: numbers, Advice: linkAdvice, costNs: (worst.ns - worst.usualNs) * int64(worst.rounds),
		Title: fmt.Sprintf("%s %s %s slow", subject, g.between(b.ranks), verb),
		Evidence: fmt.Sprintf("From rank %d to rank %d, rail %d (%s) takes %s for %s, where the usual rail takes %s.",
			worst.sender, worst.Peer, worst.Rail.Rail, worst.Name, duration(worst.ns), size(worst.bytes), duration(worst.usualNs)),
	}
}

func (g *group) slowTrips(b bundle[link]) finding {
	worst := slices.MaxFunc(b.items, func(a, b link) int { return cmp.Compare(a.ns, b.ns) })
	return finding{
		Cause: slowLink, Ranks: b.ranks, Advice: linkAdvice, costNs: (worst.ns - worst.usualNs) * int64(worst.rounds) / 2,
		Title: "The link " + g.between(b.ranks) + " is slow",
		Evidence: fmt.Sprintf("Between ranks %d and %d, a message each way takes %s in all for %s, where the usual link takes %s.",
			worst.ends[0], worst.ends[1], duration(worst.ns), size(worst.bytes), duration(worst.usualNs)),
	}
}

// deadRails blames the rails that a link has gone on without. If it has none left
// or the peer has died, the group's failure tells of it.
func (g *group) deadRails(rails []rail) (findings []finding) {
	alive := map[[2]int]bool{}
	for _, r := range rails {
		alive[[2]int{r.sender, r.Peer}] = alive[[2]int{r.sender, r.Peer}] || !r.Failed
	}
	dead := slices.DeleteFunc(slices.Clone(rails), func(r rail) bool { return !r.Failed || !alive[[2]int{r.sender, r.Peer}] || g.ranks[r.Peer] == nil })
	for _, b := range bundles(dead, func(r rail) [2]int { return [2]int{r.sender, r.Peer} }) {
		numbers, subject, verb := railsOf(b)
		findings = append(findings, finding{
			Cause: failure, Ranks: b.ranks, Rails: numbers, Advice: linkAdvice,
			Title:    fmt.Sprintf("%s %s %s down", subject, g.between(b.ranks), verb),
			Evidence: fmt.Sprintf("On rank %d that is %s. The other rails carry its share.", b.items[0].sender, b.items[0].Name),
		})
	}
	return findings
}
