package stalltest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/network/transport/faulty"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// shrinkForGood runs layers, and reports each new mask or epoch once it has written a
// trace. A rank that finds itself alone cleans its mask. The others do when they have
// all seen SIGUSR1.
func (r *rank) shrinkForGood(ctx context.Context, out *json.Encoder, traces string, asked func() bool) error {
	for last := (report{}); ; time.Sleep(time.Millisecond) {
		if err := r.layer(ctx); err != nil {
			return err
		}
		now := report{Lost: r.Lost(), Epoch: r.Member().Epoch()}
		if now.Epoch != last.Epoch || !slices.Equal(now.Lost, last.Lost) {
			_, err := r.WriteTrace(traces)
			if last = now; errors.Join(err, out.Encode(now)) != nil {
				return errors.Join(err, errors.New("cannot report"))
			}
		}
		var unasked error
		if !asked() {
			unasked = errors.New("not yet")
		}
		if len(now.Lost) == r.Size()-1 || now.Lost != nil && now.Epoch > 0 && r.Member().Agree(ctx, unasked) == nil {
			if err := errors.Join(r.CleanMask(ctx, r.Queue().Stream), r.echo(ctx)); err != nil {
				return err
			}
		}
	}
}

// awaitMask reads on until the children have a mask in an epoch.
func awaitMask(t *testing.T, children []child, epoch uint64, lost ...int) {
	t.Helper()
	for _, c := range children {
		for r := c.next(); r.Epoch != epoch || !slices.Equal(r.Lost, lost); r = c.next() {
			if r.Message != "" || r.Epoch > epoch {
				t.Fatalf("wanted the mask %v in epoch %d, but got %+v", lost, epoch, r)
			}
		}
	}
}

func lossWarnings(log *sharedLog) []string {
	return slices.DeleteFunc(log.warnings(), func(line string) bool { return !strings.Contains(line, "lost a rank") })
}

func TestAFrozenRankIsMaskedAndComesBack(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	all := together{T: t}
	defer all.running.Wait()
	for victim, nodes := range [][]int{{2, 2}, {3}} {
		all.run(fmt.Sprint(nodes), func(t *testing.T) {
			var log sharedLog
			children := launch(t, spec{Device: device.CPU, Nodes: nodes, Timeout: 4 * time.Second, Shrink: true, Traces: t.TempDir()}, &log)
			others := without(children, victim)
			signal(t, children, syscall.SIGSTOP, victim)
			awaitMask(t, others, 1, victim)
			warnings := lossWarnings(&log)
			if wantOneWarning(t, warnings, victim); !strings.Contains(warnings[0], "frozen") {
				t.Errorf("the warning is %q", warnings[0])
			}
			signal(t, children, syscall.SIGCONT, victim)
			ranks := []int{0, 1, 2, 3}[:len(children)]
			awaitMask(t, children[victim:victim+1], 0, without(ranks, victim)...)
			signal(t, children, syscall.SIGUSR1, ranks...)
			awaitMask(t, children, 2)
		})
	}
}

func TestAReportAfterARecoveryNamesTheDeadRank(t *testing.T) {
	s := spec{Device: device.CPU, Nodes: []int{2, 2}, Timeout: time.Minute, Shrink: true, Traces: t.TempDir()}
	children := launch(t, s, new(sharedLog))
	signal(t, children, syscall.SIGKILL, 2)
	awaitMask(t, without(children, 2), 1, 2)
	if said := reportOn(t, s.Traces); !strings.HasPrefix(said, "Failure: Rank 2 ") || !strings.Contains(said, " died\n") {
		t.Errorf("the report says:\n%s", said)
	}
}

// shrunk returns a group that has evicted rank 4, and has yet to recover.
func shrunk(t *testing.T, timeout time.Duration) *localGroup {
	m := join(t, spec{Device: device.CPU, Nodes: []int{5}, Timeout: timeout, Shrink: true})
	must(t, m.ranks[4].Close())
	m.ranks = m.ranks[:4]
	must(t, each(m.ranks, func(r *rank) error { return r.layer(t.Context()) })...)
	m.log.forget()
	return m
}

func wantMask(t *testing.T, ranks []*rank, lost ...int) {
	t.Helper()
	must(t, each(ranks, func(r *rank) error { return r.layer(t.Context()) })...)
	for _, r := range ranks {
		if !slices.Equal(r.Lost(), lost) {
			t.Fatalf("rank %d has lost %v, not %v", r.Rank(), r.Lost(), lost)
		}
	}
}

func cleanMasks(t *testing.T, ranks []*rank) {
	t.Helper()
	must(t, each(ranks, func(r *rank) error {
		return errors.Join(r.CleanMask(t.Context(), r.Queue().Stream), r.echo(t.Context()))
	})...)
}

func TestARecoveryThatStartsByItself(t *testing.T) {
	all := together{T: t}
	defer all.running.Wait()
	all.run("names a rank that has closed", func(t *testing.T) {
		m := shrunk(t, time.Minute)
		must(t, m.ranks[0].Close())
		wantMask(t, m.ranks[1:], 0, 4)
		wantOneWarning(t, m.log.warnings(), 0)
	})
	all.run("names a rank that stays away, which then goes on alone", func(t *testing.T) {
		testenv.From(t, testenv.Full)
		m := shrunk(t, 3*time.Second)
		wantMask(t, m.ranks[1:], 0, 4)
		warnings := m.log.warnings()
		if len(warnings) < 2 || !strings.Contains(warnings[0], "is late") || len(lossWarnings(&m.log)) != len(warnings)-1 {
			t.Errorf("the warnings are %q", warnings)
		}
		for _, warning := range warnings {
			wantNames(t, warning, 0)
		}
		wantMask(t, m.ranks[:1], 1, 2, 3, 4)
		cleanMasks(t, m.ranks)
		wantMask(t, m.ranks, 4)
	})
	all.run("can be cancelled", func(t *testing.T) {
		m := shrunk(t, time.Minute)
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		if err := m.ranks[1].dispatch(ctx); outcomeOf(err).Cause != diagnosis.CauseCancelled {
			t.Fatalf("got %v", err)
		}
		cleanMasks(t, m.ranks)
		wantMask(t, m.ranks, 4)
	})
}

// Rank 0 would win the tie with rank 1, if it still had a vote.
func TestARankThatWasLeftOutDoesNotOutvoteTheRest(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	all := together{T: t}
	defer all.running.Wait()
	for kind, meshed := range map[string]bool{"local": false, "meshed": true} {
		withoutRank0 := func(t *testing.T) []*rank {
			m := join(t, spec{Device: device.CPU, Nodes: []int{4}, Timeout: 3 * time.Second, Shrink: true, Meshed: meshed})
			wantMask(t, m.ranks[1:], 0)
			wantMask(t, m.ranks[1:], 0)
			if epoch := m.ranks[1].Member().Epoch(); epoch != 1 {
				t.Fatalf("the ranks are in epoch %d", epoch)
			}
			return m.ranks
		}
		all.run("in a call, "+kind, func(t *testing.T) { wantMask(t, withoutRank0(t)[1:2], 0, 2, 3) })
		all.run("once it has closed, "+kind, func(t *testing.T) {
			ranks := withoutRank0(t)
			must(t, ranks[0].Close())
			wantMask(t, ranks[1:2], 0, 2, 3)
		})
		all.run("before a recovery, "+kind, func(t *testing.T) {
			ranks := withoutRank0(t)
			must(t, ranks[3].Close())
			wantMask(t, ranks[1:3], 0, 3)
			wantMask(t, ranks[1:2], 0, 2, 3)
			// Only a rank that has been evicted goes on alone.
			wantMask(t, ranks[2:3], 0, 1, 3)
		})
	}
}

// Rank 2 waits for the culprit in the dispatch, and so keeps rank 0 waiting in the combine.
func TestARankThatWaitedForTheCulpritIsNotMaskedWithIt(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	m := join(t, spec{Device: device.CPU, Nodes: []int{1, 1, 1}, Timeout: 3 * time.Second, Shrink: true})
	m.links[1].Set(faulty.Faults{Cut: []faulty.Link{{Peer: 2, Rail: faulty.Any}}})
	must(t, each(m.ranks, func(r *rank) error {
		err := r.dispatch(t.Context())
		if r.Rank() == 2 {
			time.Sleep(400 * time.Millisecond)
		}
		return errors.Join(err, r.combine(t.Context()))
	})...)
	wantMask(t, without(m.ranks, 1), 1)
}

func TestRanksThatHaveAllGivenUpCleanTheirMasks(t *testing.T) {
	m := join(t, spec{Device: device.CPU, Nodes: []int{3}, Timeout: 20 * time.Second, Shrink: true})
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	for _, err := range each(m.ranks[:2], func(r *rank) error { return r.dispatch(ctx) }) {
		if !errors.Is(err, engine.ErrBroken) {
			t.Fatalf("got %v", err)
		}
	}
	must(t, m.ranks[2].Close())
	cleanMasks(t, m.ranks[:2])
	wantMask(t, m.ranks[:2], 2)
}
