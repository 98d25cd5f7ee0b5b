package doctor

import (
	"fmt"
	"math/rand/v2"
	"testing"
)

// judge reports on hosts of one rank and two ports, all linked. Their rates vary
// by a third, and plant then changes some.
func judge(t *testing.T, hosts int, seed uint64, plant func(*link)) *report {
	e, random := onHost(t, ""), rand.New(rand.NewPCG(seed, 0))
	e.launcher.Size, e.own.Host = hosts, "h0"
	var links []link
	for from := range hosts {
		e.infos = append(e.infos, rankInfo{Host: fmt.Sprint("h", from)})
		for to := range hosts {
			for rail := 0; rail < 2 && from != to; rail++ {
				port := fmt.Sprint("p", rail)
				l := link{Kind: "verbs", From: from, To: to, Rail: rail, FromPort: port, ToPort: port, GBps: 32 + 16*random.Float64()}
				plant(&l)
				links = append(links, l)
			}
		}
	}
	markSlow(links, e.hosts())
	e.judgeLinks(links)
	return e.report()
}

func TestTheCulpritIsNamedOnce(t *testing.T) {
	for seed := range uint64(20) {
		hosts := 3 + int(seed)
		a, b := int(seed)%3, hosts-1-int(seed)%2
		touches := func(l *link) bool { return l.From == a || l.To == a }
		joins := func(l *link) bool { return pairOf(l.From, l.To) == pairOf(a, b) }
		if a == b {
			b--
		}
		expect(t, judge(t, hosts, seed, func(*link) {}), true, "0 warnings")
		expect(t, judge(t, hosts, seed, func(l *link) {
			if touches(l) && l.Rail == 1 {
				l.GBps /= 4
			}
		}), true, ": 1 warning.", fmt.Sprintf("[rank %d on h%[1]d] p1 on h%[1]d, whatever the peer, is slow", a))
		expect(t, judge(t, hosts, seed, func(l *link) {
			if touches(l) {
				l.GBps /= 4
			}
		}), true, ": 2 warnings.", fmt.Sprintf("p0 on h%d, whatever", a), fmt.Sprintf("p1 on h%d, whatever", a))
		expect(t, judge(t, hosts, seed, func(l *link) {
			if l.From == a && l.To == b && l.Rail == 0 {
				l.GBps = 5
			}
		}), true, ": 1 warning.", "the link between", fmt.Sprintf("5 GB/s from rank %d to rank %d on rail 0", a, b))
		expect(t, judge(t, hosts, seed, func(l *link) {
			if joins(l) {
				l.GBps, l.Error = 0, "no answer"
			}
		}), false, "2 failures and 0 warnings", "!whatever")
		expect(t, judge(t, hosts, seed, func(l *link) {
			if touches(l) {
				*l = link{Kind: l.Kind, From: l.From, To: l.To, Rail: unknownRail, Error: "refused"}
			}
		}), false, "1 failure and 0 warnings", fmt.Sprintf("rank %d on h%[1]d, whatever the peer, is dead", a))
	}
}

func TestLinksWithinAHostSetNoStandard(t *testing.T) {
	links := []link{{From: 0, To: 1, GBps: 9}, {From: 1, To: 0, GBps: 9}, {From: 0, To: 2, GBps: 1}, {From: 2, To: 0, GBps: 0.4}}
	markSlow(links, []string{"a", "a", "b"})
	for i, l := range links {
		if l.Slow != (i == 3) {
			t.Errorf("%+v", l)
		}
	}
}

func TestPairsThatShareAHostTakeTurns(t *testing.T) {
	hosts := []string{"a", "a", "b", "b", "c", "d"}
	turns := schedule([]pair{{0, 2}, {1, 3}, {4, 5}}, func(rank int) string { return hosts[rank] })
	if got := fmt.Sprint(turns); got != "[[[0 2] [4 5]] [[1 3]]]" {
		t.Error(got)
	}
}

func TestEveryPairGetsOneTurn(t *testing.T) {
	var pairs []pair
	for a := range 20 {
		for b := range a {
			pairs = append(pairs, pairOf(a, b))
		}
	}
	turns, seen := schedule(pairs, func(rank int) int { return rank }), map[pair]bool{}
	for _, turn := range turns {
		busy := map[int]bool{}
		for _, p := range turn {
			if seen[p] || busy[p[0]] || busy[p[1]] {
				t.Fatalf("%v comes twice, or shares a rank in %v", p, turn)
			}
			seen[p], busy[p[0]], busy[p[1]] = true, true, true
		}
	}
	if len(seen) != len(pairs) || len(turns) >= 2*19 {
		t.Errorf("%d of %d pairs took %d turns", len(seen), len(pairs), len(turns))
	}
}
