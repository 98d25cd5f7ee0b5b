package diagnosis

import (
	"math"
	"reflect"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// The cases stall in round r, after which rounds wrap. Ranks 0 and 1 are one node
// and ranks 2 and 3 another, so the links join 0 with 2 and 1 with 3.
const r, next layout.Round = math.MaxUint32, 0

const node, all, settled = layout.ScopeNode, layout.ScopeAll, layout.ScopeSettled

// running is a rank that has sent the rounds before unsent, and is in no wait.
func running(unsent layout.Round) StatusReport {
	return StatusReport{RankStatus: RankStatus{Timeout: time.Minute, Unsent: unsent}}
}

// waiting is a rank in a wait, which has sent all that comes before that.
func waiting(n layout.Round, scope layout.Scope, missing ...int) StatusReport {
	w := running(n + 1)
	if scope == node {
		w.Unsent, w.Held = n, SetOf(missing...)
	}
	w.Wait = &Wait{Position: Position{n, layout.KindCombine, scope}, Missing: SetOf(missing...)}
	return w
}

func (w StatusReport) ended(s State) StatusReport {
	if w.Wait.State = s; s == Passed {
		w.Wait.Missing, w.Held, w.Unsent = nil, nil, w.Wait.Round+1
	}
	return w
}

func (w StatusReport) is(p Presence) StatusReport { w.Presence = p; return w }

func (w StatusReport) holding(ranks ...int) StatusReport { w.Held = SetOf(ranks...); return w }

func (w StatusReport) opened() StatusReport { w.Opened = true; return w }

func (w StatusReport) missing(rank int) StatusReport {
	w.Undelivered = []MissingMessage{{Rank: rank, Round: r}}
	return w
}

func (w StatusReport) in(call string) StatusReport { w.Call = call; return w }

func TestDiagnose(t *testing.T) {
	silent, dead, left := StatusReport{Presence: Silent}, StatusReport{Presence: Dead}, StatusReport{Presence: Closed}
	faulty := running(r)
	faulty.Device = "an illegal address"
	// behind has rank 3 hold up its node, whose relays hold up the other.
	behind := func(third StatusReport) []StatusReport {
		return []StatusReport{waiting(r, all, 2, 3).missing(2), waiting(r, all, 2, 3).missing(3).ended(Expired), waiting(r, node, 3), third}
	}
	for name, c := range map[string]struct {
		reports []StatusReport
		cause   Cause
		ranks   []int
	}{
		"nothing":                    {[]StatusReport{running(r), running(next).holding(0), silent, left}, "", nil},
		"absent behind a relay":      {behind(running(r)), CauseAbsent, []int{3}},
		"frozen behind a relay":      {behind(silent), CauseFrozen, []int{3}},
		"frozen after an old report": {behind(running(next).is(Silent)), CauseFrozen, []int{3}},
		"dead behind a relay":        {behind(dead), CauseDead, []int{3}},
		"dead while it waited":       {behind(waiting(r-1, all, 0).is(Dead)), CauseDead, []int{3}},
		"closed behind a relay":      {behind(left), CauseClosed, []int{3}},
		"in another call":            {behind(running(r).in("an allocation")), CauseMismatch, []int{3}},
		"without a device":           {behind(faulty), CauseDevice, []int{3}},
		"behind a relay that is in no wait": {
			[]StatusReport{waiting(r, all, 2, 3).missing(2), running(next), running(r).holding(3), running(r)}, CauseAbsent, []int{3},
		},
		"stuck between its headers and its rows": {
			[]StatusReport{
				waiting(r, all, 2, 3).ended(Expired), waiting(r, all, 2, 3), running(r).opened().holding(2), waiting(r, node, 2).opened(),
			}, CauseAbsent, []int{2},
		},
		"two absent": {
			[]StatusReport{running(r), waiting(r, node, 0), waiting(r, node, 3), running(r)}, CauseAbsent, []int{0, 3},
		},
		"an absent relay takes no message in": {
			[]StatusReport{waiting(r, all, 3), waiting(r, all, 3).missing(3), waiting(r, all, 1, 3), running(r)}, CauseAbsent, []int{3},
		},
		"a relay that froze after its send": {
			[]StatusReport{waiting(next, all, 2, 3), waiting(next, all, 2, 3), waiting(r, all, 1), silent}, CauseFrozen, []int{3},
		},
		"a cut link, with ranks a round later": {
			[]StatusReport{waiting(next, all, 2, 3), waiting(next, all, 2, 3), waiting(r, all, 1), waiting(r, all, 1).missing(1)}, CauseLink, []int{1, 3},
		},
		"a cut link, with a rank that is not yet due": {
			[]StatusReport{waiting(next, all, 1, 2, 3), running(next), waiting(r, all, 1), running(next).missing(1)}, CauseLink, []int{1, 3},
		},
		"a cut link whose sender has finished and closed": {
			[]StatusReport{running(next).is(Closed), running(next).is(Closed), waiting(r, all, 1), waiting(r, all, 1).missing(1)}, CauseLink, []int{1, 3},
		},
		"a cut link, and a frozen rank that nobody needs": {
			[]StatusReport{silent, running(next), waiting(r, all, 1), waiting(r, all, 1).missing(1)}, CauseLink, []int{1, 3},
		},
		"a victim that has exited": {
			[]StatusReport{waiting(r, all, 2, 3), waiting(r, all, 2, 3), waiting(r, node, 3).ended(Expired).is(Dead), running(r)}, CauseAbsent, []int{3},
		},
		"one that gave up and exited": {
			[]StatusReport{waiting(r, all, 2, 3), waiting(r, all, 2, 3), waiting(r, node, 3).ended(Cancelled).is(Dead), running(r)}, CauseCancelled, []int{2},
		},
		"one that came just after the deadline": {
			[]StatusReport{waiting(r, all, 2, 3).ended(Expired), running(next), waiting(r, node, 3).ended(Passed), running(next)}, CauseAbsent, []int{3},
		},
		"one that came before the report": {
			[]StatusReport{waiting(r, all).ended(Expired), running(next), running(next), running(next)}, CauseAbsent, nil,
		},
		"a shared buffer whose user waits for a link": {
			[]StatusReport{running(next), running(next), waiting(r, settled, 3), waiting(r, all, 1).missing(1)}, CauseLink, []int{1, 3},
		},
	} {
		d := Diagnose(Evidence{round.NewTopology([]int{0, 0, 1, 1}), c.reports})
		if d.Cause != c.cause || !slices.Equal(d.Ranks, c.ranks) || d.Timeout != time.Minute {
			t.Errorf("%s: got %+v, want %q of the ranks %v", name, d, c.cause, c.ranks)
		}
		if c.cause != "" && c.cause != CauseDead && d.Round != r {
			t.Errorf("%s: got round %d, want %d", name, d.Round, r)
		}
	}
}

// RankStatus comes from other processes, and is taken at different moments.
func TestAnyEvidenceHasOneDiagnosis(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		nodes := rapid.SampledFrom([][]int{{0}, {0, 0, 0}, {0, 1, 0, 1}, {0, 0, 0, 1, 2}}).Draw(t, "nodes")
		upTo := func(n int) int { return rapid.IntRange(0, n).Draw(t, "") }
		e := Evidence{Topology: round.NewTopology(nodes)}
		for range nodes {
			w := running(r + layout.Round(upTo(2))).is(Presence(upTo(8) % 5 % 4)).missing(upTo(6))
			if upTo(2) > 0 {
				w.Wait = &Wait{Position{r + layout.Round(upTo(2)), layout.Kind(upTo(4)), layout.Scope(upTo(3))}, State(upTo(4)), Set{uint32(upTo(255))}, false}
			}
			e.Reports = append(e.Reports, w)
		}
		before, d := slices.Clone(e.Reports), Diagnose(e)
		if again := Diagnose(e); !reflect.DeepEqual(d, again) || !reflect.DeepEqual(before, e.Reports) {
			t.Fatalf("got %+v and then %+v, or the evidence changed", d, again)
		}
		needed := slices.ContainsFunc(e.Reports, func(w StatusReport) bool { return w.Presence == Answered && w.stopped() })
		if needed && d.Cause == "" || len(d.Ranks) > 0 && slices.Max(d.Ranks) >= len(nodes) {
			t.Fatalf("got %+v", d)
		}
	})
}
