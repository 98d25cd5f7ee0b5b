package report

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/observe/trace"
)

func summary(v *analysis) string {
	return strings.Join(each(v.Findings, func(f finding) string { return fmt.Sprint(f.Cause, ": ", f.Title) }), "; ")
}

func TestCausesAreToldApart(t *testing.T) {
	slow := func(ranks ...int) func(int, int) int64 {
		return func(rank, _ int) int64 { return only(slices.Contains(ranks, rank), 900*us) }
	}
	hot := func(expert int) int32 { return modelRows + int32(only(expert == 22, 6*modelRows)) }
	slowRail := func(sender, peer, rail int) int64 { return only(sender == 1 && peer == 9 && rail == 1, 300*us) }
	for _, c := range []struct {
		want string
		model
	}{
		{"", model{}},
		{"slow rank: Rank 5 (node1) is slow", model{rankNs: slow(5)}},
		{"slow rank: Ranks 4, 5, 6 and 7 (node1) are slow", model{rankNs: slow(4, 5, 6, 7)}},
		{"slow rank: Rank 2 (node0) stalled the group for 3.2 s", model{rankNs: func(rank, layer int) int64 { return only(rank == 2 && layer == 7, 3e9) }}},
		{"moving delay: Lateness moves between the ranks", model{rankNs: func(rank, layer int) int64 { return only(rank == layer%12, 900*us) }}},
		{"hot expert: Expert 22 on rank 5 (node1) is hot", model{rows: hot}},
		{"hot expert: The experts of rank 5 (node1) have too many rows", model{rows: func(expert int) int32 { return modelRows + int32(only(expert/4 == 5, 70)) }}},
		{"slow rank: Rank 5 (node1) is slow; hot expert: Expert 22 on rank 5 (node1) is hot", model{rows: hot, rankNs: func(rank, _ int) int64 { return only(rank == 5, 5000*us) }}},
		{"slow link: Rail 1 between rank 1 (node0) and rank 9 (node2) is slow", model{railNs: slowRail}},
		{"slow link: Rail 0 between rank 6 (node1) and ranks 2 and 10 is slow", model{railNs: func(sender, peer, rail int) int64 { return only((sender == 6 || peer == 6) && rail == 0, 300*us) }}},
		{"slow link: The link between rank 3 (node0) and rank 7 (node1) is slow", model{linkNs: func(sender, peer int) int64 { return only(sender == 7 && peer == 3, 500*us) }}},
		{"", model{linkNs: func(_, _ int) int64 { return 5000 * us }}},
		{"slow rank: Rank 5 (node1) is slow; slow link: Rail 1 between rank 1 (node0) and rank 9 (node2) is slow", model{rankNs: slow(5), railNs: slowRail}},
	} {
		c.nodes, c.nodeSize, c.layers = 3, 4, 24
		if got := summary(groupOf(c.traces()).analyze()); got != c.want {
			t.Errorf("wanted %q, got %q", c.want, got)
		}
	}
}

func TestRanksThatARecoveryLeftOutAreNamed(t *testing.T) {
	traces := model{nodes: 2, nodeSize: 2, layers: 12}.traces()[:2]
	for _, tr := range traces {
		tr.Dead, tr.Lost = []int{3}, []int{2, 3}
	}
	want := "failure: Rank 3 (node1) died; failure: The group went on without rank 2 (node1)"
	if got := summary(groupOf(traces).analyze()); got != want {
		t.Errorf("wanted %q, got %q", want, got)
	}
}

func TestFailuresComeFirst(t *testing.T) {
	traces := model{nodes: 2, nodeSize: 2, layers: 12, rankNs: func(rank, _ int) int64 { return only(rank == 0, 900*us) }}.traces()
	for _, tr := range traces {
		tr.Failure = &trace.Failure{Cause: "dead", Ranks: []int{3}, Message: "rank 3 has died"}
	}
	traces[0].Rails[1].Failed = true
	// Every rail to a rank that has died is down, which is no news.
	traces[1].Rails[0].Failed, traces[1].Rails[1].Failed = true, true
	v := groupOf(traces[:3]).analyze()
	want := "failure: The group broke over rank 3 (node1): dead; failure: Rail 1 between rank 0 (node0) and rank 2 (node1) is down; slow rank: Rank 0 (node0) is slow"
	if got := summary(v); got != want || !strings.Contains(v.text(), "Reported by ranks 0, 1 and 2.") || !strings.Contains(v.text(), "no trace of rank 3 (node1)") {
		t.Errorf("wanted %q, got:\n%s", want, v.text())
	}
}

func TestTooFewRoundsAreNotCalledHealthy(t *testing.T) {
	v := groupOf(model{nodes: 1, nodeSize: 4, layers: 3, rankNs: func(rank, _ int) int64 { return only(rank == 0, 900*us) }}.traces()).analyze()
	if len(v.Findings) > 0 || !strings.Contains(v.Outcome.Why, "too few rounds") {
		t.Errorf("got:\n%s", v.text())
	}
}

// On the timeline no wait may end before the header that ended it was sent.
func TestClocksAreLinedUp(t *testing.T) {
	g := groupOf(model{nodes: 3, nodeSize: 2, layers: 100, rankNs: func(rank, _ int) int64 { return only(rank == 4, 5000*us) }}.traces())
	g.alignClocks()
	for _, r := range g.ranks {
		for number, ours := range r.byNumber {
			last := ours.Steps[1].Last
			if last == nil {
				continue
			}
			other := g.ranks[*last]
			if ns := ours.receivedNs + r.offsetNs - other.byNumber[number].sentNs - other.offsetNs; ns < -150*us || ns > 200*us {
				t.Fatalf("in round %d, rank %d heard of rank %d after %d ns", number, r.Rank, other.Rank, ns)
			}
		}
	}
}

func TestAWaitForARelayCountsAgainstTheRankThatHeldItUp(t *testing.T) {
	traces := model{nodes: 2, nodeSize: 2, layers: 1}.traces()
	round := &traces[2].Rounds[1]
	round.Steps = append(round.Steps, trace.Step{Name: trace.WaitNode, Ns: 80, Last: new(3)})
	for ns, want := range map[int64]int{100: 3, 1000: 2} {
		if got := groupOf(traces).behind(0, round.Number, trace.Step{Name: trace.Wait, Ns: ns, Last: new(2)}); got != want {
			t.Errorf("a wait of %d ns counts against rank %d", ns, got)
		}
	}
}
