package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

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

// musterOf reads a letter for each rank: a has applied, n is a new process whose
// place's holder has ended, and the others are the standings unknown, silent,
// ended, running and resigned. A capital has been lost before.
func musterOf(text string, wish Wish, overdue bool) *muster {
	m := &muster{view: view{Doors: strings.Split(text, ""), Hosts: make(hostNames, len(text))}, chair: strings.IndexAny(text, "aArx")}
	for rank, letter := range strings.ToLower(text) {
		if text[rank] != byte(letter) {
			m.view.Lost = append(m.view.Lost, rank)
		}
		m.standings = append(m.standings, map[rune]standing{'s': silent, 'e': ended, 'n': ended, 'r': running, 'x': resigned}[letter])
		switch letter {
		case 'a':
			m.applications = append(m.applications, &application{Rank: rank, Door: m.view.Doors[rank], Wish: wish, overdue: overdue})
		case 'n':
			m.applications = append(m.applications, &application{Rank: rank})
		}
	}
	return m
}

func (r ruling) String() string {
	for _, err := range r.refused {
		for _, kind := range refusals {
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

func TestRulings(t *testing.T) {
	for _, c := range []struct {
		ranks   string
		wish    Wish
		overdue bool
		want    string
	}{
		{"aaaa", Wish{}, false, "without [], void []"},
		{"eaea", Wish{}, false, "without [0 2], void [0 2]"},
		{"aaau", Wish{}, true, "wait"},
		{"aaaU", Wish{}, false, "without [3], void []"},
		{"aass", Wish{}, false, "without [2 3], void []"},
		{"ssaa", Wish{}, false, ErrNoQuorum.Error()},
		{"aSSs", Wish{}, false, ErrNoQuorum.Error()},
		{"sann", Wish{}, false, ErrNoQuorum.Error()},
		{"aaan", Wish{}, false, "without [], void []"},
		{"aaar", Wish{}, false, "wait"},
		{"aaar", Wish{}, true, "without [3], void []"},
		{"aaar", Wish{Skip: []int{3}}, false, "without [3], void []"},
		{"aaaR", Wish{Readmit: true}, false, "wait"},
		{"arrr", Wish{}, true, "resign [1 2 3]"},
		{"axxx", Wish{}, true, "without [1 2 3], void []"},
		{"Arrr", Wish{}, false, ErrExcluded.Error()},
		{"Arrr", Wish{Readmit: true}, false, "wait"},
		{"ssau", Wish{Ranks: []int{2}}, false, "without [0 1 3], void [0 1 3]"},
		{"aaae", Wish{Ranks: []int{0, 1, 2, 3}}, false, "wait"},
		{"aaae", Wish{Ranks: []int{0, 1, 2, 3}}, true, "refused"},
	} {
		if got := musterOf(c.ranks, c.wish, c.overdue).rule().String(); got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

// regroup replaces the members of the given ranks, and returns their errors.
func regroup(ctx context.Context, members []*Member, wish Wish, ranks ...int) []error {
	return together(ranks, func(rank int) error {
		next, err := members[rank].Regroup(ctx, wish)
		if err == nil {
			members[rank] = next
		}
		return err
	})
}

func wantEpoch(t *testing.T, members []*Member, epoch uint64, ranks ...int) {
	t.Helper()
	must(t, together(ranks, func(rank int) error {
		m := members[rank]
		all, err := Gather(t.Context(), m, rank+1)
		for other, value := range all {
			if here := slices.Contains(ranks, other); here == m.Lost(other) || here != (value == other+1) || m.Epoch() != epoch {
				return fmt.Errorf("rank %d gathered %v without %v in epoch %d", rank, all, m.LostRanks(), m.Epoch())
			}
		}
		return err
	})...)
}

func TestEpochs(t *testing.T) {
	for _, kind := range []string{"local", "meshed"} {
		t.Run(kind, func(t *testing.T) {
			ctx, cfgs := t.Context(), configs(t, Config{Size: 7, RanksPerNode: 4})
			members := make([]*Member, len(cfgs))
			t.Cleanup(func() { must(t, together(members, (*Member).Close)...) })
			if kind == "local" {
				var err error
				members, err = Local(ctx, cfgs[0])
				must(t, err)
			} else {
				must(t, together(cfgs, func(cfg Config) (err error) { members[cfg.Rank], err = Join(ctx, cfg); return err })...)
			}
			must(t, members[0].Close(), members[3].Close())
			must(t, regroup(ctx, members, Wish{}, 1, 2, 4, 5, 6)...)
			wantEpoch(t, members, 1, 1, 2, 4, 5, 6)

			must(t, regroup(ctx, members, Wish{Ranks: []int{6, 5}}, 5, 6)...)
			wantEpoch(t, members, 2, 5, 6)
			if err := regroup(ctx, members, Wish{}, 1)[0]; !errors.Is(err, ErrExcluded) {
				t.Errorf("a rank that was left out got %v", err)
			}

			// One comes back, and one is replaced although it is running.
			replaced, joined := members[2], make(chan error)
			defer replaced.Close()
			cfgs[2].Invitation = members[5].Invitation()
			go func() {
				var err error
				members[2], err = Join(ctx, cfgs[2])
				joined <- err
			}()
			must(t, append(regroup(ctx, members, Wish{Ranks: []int{1, 2, 5, 6}}, 1, 5, 6), <-joined)...)
			wantEpoch(t, members, 3, 1, 2, 5, 6)
			_, err := replaced.Regroup(ctx, Wish{})
			wantError(t, err, "another process has taken the place of rank 2")
			if got := members[2].Nodes(); !slices.Equal(got, []int{0, 0, 0, 0, 1, 1, 1}) {
				t.Errorf("the new process has the nodes %v", got)
			}

			for _, err := range together([]int{5, 6}, func(rank int) error { return regroup(ctx, members, Wish{Ranks: []int{1, 5, 6}[rank-5:]}, rank)[0] }) {
				wantError(t, err, "name the same on all ranks")
			}
			brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
			defer cancel()
			if err := regroup(brief, members, Wish{}, 5)[0]; !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("a rank that gave up got %v", err)
			}
			must(t, regroup(ctx, members, Wish{}, 1, 2, 5, 6)...)
			wantEpoch(t, members, 4, 1, 2, 5, 6)
		})
	}
}

func TestBadInvitations(t *testing.T) {
	members, err := Local(t.Context(), Config{Size: 2})
	must(t, err)
	invitation := members[0].Invitation()
	must(t, together(members, (*Member).Close)...)
	for want, cfg := range map[string]Config{
		"not whole":                    {Size: 2, Invitation: invitation[:len(invitation)-9]},
		"of 2 ranks, not of 3":         {Size: 3, Invitation: invitation},
		"no rank of the group answers": {Size: 2, Invitation: invitation},
	} {
		_, err := Join(t.Context(), cfg)
		wantError(t, err, want)
	}
}
