package cluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/control/frame"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

func TestAllGather(t *testing.T) {
	message := func(collective, rank int) []byte {
		return bytes.Repeat([]byte{byte(collective), byte(rank)}, []int{0, 1, 150_000}[(collective+rank)%3])
	}
	for _, size := range []int{1, 2, 7} {
		eachKind(t, Config{Size: size}, func(t *testing.T, group []*Member) {
			must(t, together(group, func(m *Member) error {
				for collective := range 4 {
					mine := message(collective, m.Rank())
					all, err := m.AllGather(t.Context(), mine)
					if err != nil {
						return err
					}
					clear(mine)
					for rank := range size {
						if !bytes.Equal(all[rank], message(collective, rank)) {
							return fmt.Errorf("collective %d: wrong message from rank %d", collective, rank)
						}
					}
				}
				// Closing at once must not fail the ranks that are still receiving.
				return m.Close()
			})...)
		})
	}
}

func TestAgreeNamesTheFirstFailure(t *testing.T) {
	eachKind(t, Config{Size: 4}, func(t *testing.T, group []*Member) {
		own := []error{nil, nil, errors.New("no NIC"), errors.New("no GPU")}
		errs := together(group, func(m *Member) error { return m.Agree(t.Context(), own[m.Rank()]) })
		for rank, err := range errs {
			wantError(t, err, "rank 2 on "+hostName()+": no NIC")
			if errors.Is(err, own[2]) != (rank == 2) {
				t.Errorf("rank %d: only the failing rank's error must wrap the original", rank)
			}
		}
		for _, err := range together(group, func(m *Member) error { return m.Agree(t.Context(), errors.New("")) })[1:] {
			wantError(t, err, "rank 0", "without a message")
		}
		must(t, together(group, barrier)...)
	})
}

func TestRefusedCollectivesFailEverywhereAndOnlyOnce(t *testing.T) {
	eachKind(t, Config{Size: 3}, func(t *testing.T, group []*Member) {
		for _, err := range together(group, func(m *Member) error {
			if m.Rank() == 1 {
				return m.Share(t.Context(), nil, nil)
			}
			return barrier(m)
		}) {
			wantError(t, err, "rank 0", "an agreement", "rank 1", "a sharing of memory")
		}
		for _, err := range together(group, func(m *Member) error {
			_, err := m.AllGather(t.Context(), make([]byte, m.Rank()/2*(frame.MaxMessageBytes+1)))
			return err
		}) {
			wantError(t, err, "rank 2", "16777217 bytes")
		}
		must(t, together(group, barrier)...)
	})
}

func TestLateRankIsNamedAndTheGroupGoesOn(t *testing.T) {
	eachKind(t, Config{Size: 7}, func(t *testing.T, group []*Member) {
		share := func(m *Member) error { return m.Share(t.Context(), nil, func(int, []*os.File) error { return nil }) }
		for _, collective := range []func(*Member) error{barrier, share} {
			for _, err := range together(slices.Delete(slices.Clone(group), 1, 2), func(m *Member) error {
				m.cfg.Timeout = 200 * time.Millisecond
				defer func() { m.cfg.Timeout = testTimeout }()
				return collective(m)
			}) {
				wantError(t, err, ": rank 1 on "+hostName()+" did not arrive within 200ms")
				if !errors.Is(err, context.DeadlineExceeded) {
					t.Errorf("%v is not a deadline error", err)
				}
			}
			_ = collective(group[1]) // It catches up, whatever it finds.
			must(t, together(group, barrier)...)
		}
	})
}

func TestCancelAndCloseEndACall(t *testing.T) {
	eachKind(t, Config{Size: 3}, func(t *testing.T, group []*Member) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(10*time.Millisecond, cancel)
		if err := group[0].Agree(ctx, nil); !errors.Is(err, context.Canceled) {
			t.Errorf("cancelled: %v", err)
		}
		time.AfterFunc(10*time.Millisecond, func() { group[1].Close() })
		for range 2 {
			if err := barrier(group[1]); !errors.Is(err, ErrClosed) {
				t.Errorf("closed: %v", err)
			}
		}
		wantError(t, barrier(group[0]), "rank 1", "closed the group")
	})
}

func TestNodeSettings(t *testing.T) {
	for _, c := range []struct {
		cfg  Config
		want []int
	}{
		{Config{Size: 3}, []int{0, 0, 0}},
		{Config{Size: 5, RanksPerNode: 2}, []int{0, 0, 1, 1, 2}},
		{Config{Size: 4, NodeSizes: []int{3, 1}}, []int{0, 0, 0, 1}},
	} {
		eachKind(t, c.cfg, func(t *testing.T, group []*Member) { wantNodes(t, group, c.want...) })
	}

	// Ranks that were dealt to two hosts in turn are split within each host.
	got := assignNodes(Config{RanksPerNode: 2}, []int{0, 1, 0, 1, 0, 1})
	if want := []int{0, 1, 0, 1, 2, 3}; !slices.Equal(got, want) {
		t.Errorf("got nodes %v, want %v", got, want)
	}
}

func wantNodes(t *testing.T, group []*Member, want ...int) {
	t.Helper()
	for _, m := range group {
		if got := m.Nodes(); !slices.Equal(got, want) {
			t.Errorf("rank %d has nodes %v, want %v", m.Rank(), got, want)
		}
	}
}

func TestSplit(t *testing.T) {
	eachKind(t, Config{Size: 6, NodeSizes: []int{4, 2}}, func(t *testing.T, group []*Member) {
		must(t, together(group, func(m *Member) error {
			// Ranks 1 and 3 refuse rank 0, which refuses nobody.
			return m.Split(t.Context(), func(rank int) bool { return m.Rank()%2 == 0 || rank != 0 })
		})...)
		wantNodes(t, group, 0, 1, 0, 1, 2, 2)
	})
}

func TestRefineJoinsOnlyCompatibleRanks(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.IntRange(1, 20).Draw(t, "size")
		answers := make([][]byte, size)
		for rank := range answers {
			answers[rank] = newRankSet(size)
			refused := rapid.SliceOfN(rapid.IntRange(0, size-1), 0, 3).Draw(t, "refused")
			for other := range size {
				if other == rank || !slices.Contains(refused, other) {
					rankSet(answers[rank]).add(other)
				}
			}
		}
		nodes, err := refine(answers)
		if err != nil {
			t.Fatal(err)
		}
		for a, node := range nodes {
			if a > 0 && node > slices.Max(nodes[:a])+1 {
				t.Fatalf("nodes %v are not numbered by their lowest ranks", nodes)
			}
			for b := range size {
				if nodes[b] == node && !rankSet(answers[a]).has(b) {
					t.Fatalf("rank %d refused rank %d, but the nodes are %v", a, b, nodes)
				}
			}
		}
	})
}

// shareSegments gives the node 1 + rank%2 segments that hold this rank's number,
// checks those of the others, and returns the ranks that it heard from.
func shareSegments(ctx context.Context, m *Member) (ranks []int, err error) {
	var mine []*os.File
	for i := range 1 + m.Rank()%2 {
		s, err := shm.Create(4096)
		if err != nil {
			return nil, err
		}
		defer s.Close()
		s.Bytes()[0], s.Bytes()[1] = byte(m.Rank()), byte(i)
		mine = append(mine, s.File())
	}
	err = m.Share(ctx, mine, func(rank int, files []*os.File) error {
		ranks = append(ranks, rank)
		if len(files) != 1+rank%2 {
			return fmt.Errorf("%d files from rank %d", len(files), rank)
		}
		for i, f := range files {
			s, err := shm.Open(f, 4096)
			if err != nil {
				return err
			}
			defer s.Close()
			if got := s.Bytes()[:2]; got[0] != byte(rank) || got[1] != byte(i) {
				return fmt.Errorf("segment %d of rank %d holds %v", i, rank, got)
			}
		}
		return nil
	})
	return ranks, err
}

func TestShare(t *testing.T) {
	eachKind(t, Config{Size: 5, NodeSizes: []int{4, 1}}, func(t *testing.T, group []*Member) {
		works := func(m *Member) error {
			ranks, err := shareSegments(t.Context(), m)
			if want := [][]int{{0, 1, 2, 3}, {4}}[m.Rank()/4]; err == nil && !slices.Equal(ranks, want) {
				return fmt.Errorf("heard from ranks %v, want %v", ranks, want)
			}
			return err
		}
		must(t, together(group, works)...)
		for _, err := range together(group, func(m *Member) error {
			return m.Share(t.Context(), nil, func(rank int, _ []*os.File) error {
				if m.Rank() == 2 && rank == 1 {
					return errors.New("cannot map")
				}
				return nil
			})
		}) {
			wantError(t, err, "rank 2", "cannot map")
		}
		for _, err := range together(group, func(m *Member) error {
			return m.Share(t.Context(), make([]*os.File, m.Rank()/4), nil)
		}) {
			wantError(t, err, "rank 4", "is nil")
		}
		must(t, together(group, works)...)
	})
}

func TestLocalAtFullScaleOpensNothing(t *testing.T) {
	before := openDescriptors(t)
	group := localGroup(t, Config{Size: 1024, RanksPerNode: 8})
	if after := openDescriptors(t); after != before {
		t.Errorf("descriptors went from %d to %d", before, after)
	}
	must(t, together(group, func(m *Member) error {
		ranks, err := shareSegments(t.Context(), m)
		if err == nil && (len(ranks) != 8 || ranks[0] != m.Rank()/8*8) {
			return fmt.Errorf("heard from ranks %v", ranks)
		}
		return err
	})...)
}

func BenchmarkLocal1024(b *testing.B) {
	for b.Loop() {
		group, err := Local(b.Context(), Config{Size: 1024})
		must(b, err)
		must(b, together(group, func(m *Member) error {
			m.OnGone(func(int, bool) {})
			err := m.Split(b.Context(), func(int) bool { return true })
			if err == nil {
				_, err = shareSegments(b.Context(), m)
			}
			return errors.Join(err, m.Close())
		})...)
	}
}

func BenchmarkJoin160(b *testing.B) {
	for b.Loop() {
		group := mustJoin(b, configs(b, Config{Size: 160, RanksPerNode: 8}))
		must(b, together(group, barrier)...)
		must(b, together(group, (*Member).Close)...)
	}
}
