package membership

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestTwoSidesNeverBothHaveAQuorum(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		// A rank is on one of the two sides, on neither, or dead, which each side may know.
		var first, second []Vote
		for _, fate := range rapid.SliceOfN(rapid.SampledFrom([][2]Vote{
			{For, Against}, {Against, For}, {Against, Against}, {Void, Void}, {Void, Against}, {Against, Void},
		}), 1, 8).Draw(t, "fates") {
			first, second = append(first, fate[0]), append(second, fate[1])
		}
		if Quorum(first) && Quorum(second) {
			t.Fatalf("both %v and %v go on", first, second)
		}
	})
	for want, sides := range map[bool][][]Vote{
		true:  {{For}, {For, Against}, {Void, For, Against}, {Against, For, For}, {Void, Void, For}},
		false: {{Void}, {Against, For}, {For, Against, Against}, {Void, Against, For}},
	} {
		for _, votes := range sides {
			if Quorum(votes) != want {
				t.Errorf("%v should give %t", votes, want)
			}
		}
	}
}

// knowledgeOf reads a letter for each rank. An a has sent a request, and an n is a new
// process whose predecessor has ended. The letters u, s, e, r and x are the states
// unknown, silent, ended, running and resigned. A capital marks a rank that is already
// lost.
func knowledgeOf(text string, options Options, overdue bool) *knowledge {
	m := &knowledge{view: View{Addresses: strings.Split(text, ""), Hosts: make(Hosts, len(text))}, coordinator: strings.IndexAny(text, "aArx")}
	for rank, letter := range strings.ToLower(text) {
		if text[rank] != byte(letter) {
			m.view.Lost = append(m.view.Lost, rank)
		}
		m.states = append(m.states, map[rune]peerState{'s': silent, 'e': ended, 'n': ended, 'r': running, 'x': resigned}[letter])
		switch letter {
		case 'a':
			m.requests = append(m.requests, &Request{Rank: rank, Address: m.view.Addresses[rank], Options: options, overdue: overdue})
		case 'n':
			m.requests = append(m.requests, &Request{Rank: rank})
		}
	}
	return m
}

func (r decision) String() string {
	for _, err := range r.refused {
		for _, kind := range []error{ErrExcluded, ErrNoQuorum} {
			if errors.Is(err, kind) && r.admitted == nil {
				return kind.Error()
			}
		}
	}
	switch {
	case r.admitted != nil:
		return fmt.Sprint("without ", r.next.Lost, ", void ", r.next.Void)
	case len(r.refused) > 0:
		return "refused"
	case r.resign != nil:
		return fmt.Sprint("resign ", r.resign)
	}
	return "wait"
}

func TestDecisions(t *testing.T) {
	for _, c := range []struct {
		ranks   string
		options Options
		overdue bool
		want    string
	}{
		{"aaaa", Options{}, false, "without [], void []"},
		{"eaea", Options{}, false, "without [0 2], void [0 2]"},
		{"aaau", Options{}, true, "wait"},
		{"aaaU", Options{}, false, "without [3], void []"},
		{"aass", Options{}, false, "without [2 3], void []"},
		{"ssaa", Options{}, false, ErrNoQuorum.Error()},
		{"aSSs", Options{}, false, ErrNoQuorum.Error()},
		{"sann", Options{}, false, ErrNoQuorum.Error()},
		{"aaan", Options{}, false, "without [], void []"},
		{"aaar", Options{}, false, "wait"},
		{"aaar", Options{}, true, "without [3], void []"},
		{"aaar", Options{Skip: []int{3}}, false, "without [3], void []"},
		{"aaaR", Options{Readmit: true}, false, "wait"},
		{"arrr", Options{}, true, "resign [1 2 3]"},
		{"axxx", Options{}, true, "without [1 2 3], void []"},
		{"Arrr", Options{}, false, ErrExcluded.Error()},
		{"Arrr", Options{Readmit: true}, false, "wait"},
		{"ssau", Options{Ranks: []int{2}}, false, "without [0 1 3], void [0 1 3]"},
		{"aaae", Options{Ranks: []int{0, 1, 2, 3}}, false, "wait"},
		{"aaae", Options{Ranks: []int{0, 1, 2, 3}}, true, "refused"},
	} {
		if got := knowledgeOf(c.ranks, c.options, c.overdue).decide().String(); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}
