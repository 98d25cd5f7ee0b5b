package stalltest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	reports "github.com/shunter-ep/shunter/internal/command/report"
	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/network/transport/faulty"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// echo runs a layer in which a rank's token goes to the next rank that is not lost,
// and checks that it comes back.
func (r *rank) echo(ctx context.Context) error {
	next := (r.Rank() + 1) % r.Size()
	for slices.Contains(r.Lost(), next) {
		next = (next + 1) % r.Size()
	}
	sent, back := slices.Repeat([]uint16{0x3f80 + uint16(r.Rank())}, hidden), make([]uint16, hidden)
	err := errors.Join(r.Write(r.ids.Addr, mem.Bytes([]int64{int64(next)})), r.Write(r.tokens.Addr, mem.Bytes(sent)))
	if err == nil {
		err = r.dispatch(ctx)
	}
	if err == nil {
		err = errors.Join(r.Write(r.tokens.Addr, mem.Bytes(back)), r.combine(ctx), r.Read(mem.Bytes(back), r.tokens.Addr))
	}
	if err == nil && !slices.Equal(sent, back) {
		err = fmt.Errorf("rank %d sent %v, and got %v back", r.Rank(), sent, back)
	}
	return err
}

// mustRecover has the ranks recover, and checks that they work without the lost ones.
func mustRecover(t *testing.T, ranks []*rank, options cluster.RecoveryOptions, lost ...int) {
	t.Helper()
	must(t, each(ranks, func(r *rank) error {
		if err := r.Recover(t.Context(), options); err != nil {
			return err
		}
		if !slices.Equal(r.Lost(), lost) {
			return fmt.Errorf("rank %d has lost the ranks %v, not %v", r.Rank(), r.Lost(), lost)
		}
		return r.echo(t.Context())
	})...)
}

func recoverFromACutLink(t *testing.T, s spec) {
	s.Timeout = 3 * time.Second
	m := join(t, s)
	m.links[0].Set(faulty.Faults{Cut: []faulty.Link{{Peer: 2, Rail: faulty.Any}}})
	wantSame(t, stall(t, s, m.ranks, (*rank).untilFailure), diagnosis.CauseLink, 0, 2)
	mustRecover(t, m.ranks, cluster.RecoveryOptions{})
}

func recoverFromACancelledCall(t *testing.T, s spec) {
	m := join(t, s)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := m.ranks[1].dispatch(ctx); outcomeOf(err).Cause != diagnosis.CauseCancelled {
		t.Fatalf("got %v", err)
	}
	mustRecover(t, m.ranks, cluster.RecoveryOptions{})
}

// cancelRecoveries ends one rank's recovery at later and later points, while the
// others are in theirs.
func cancelRecoveries(t *testing.T, s spec) {
	testenv.From(t, testenv.Full)
	m := join(t, s)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	err := m.ranks[0].Recover(ended, cluster.RecoveryOptions{})
	if !errors.Is(err, context.Canceled) || !errors.Is(m.ranks[0].dispatch(t.Context()), engine.ErrBroken) {
		t.Fatalf("a cancelled recovery gave %v, or left the group unbroken", err)
	}
	for turn := range 12 {
		must(t, each(m.ranks, func(r *rank) error {
			if r.Rank() == turn%r.Size() {
				ctx, cancel := context.WithTimeout(t.Context(), time.Duration(turn*turn)*200*time.Microsecond)
				defer cancel()
				if err := r.Recover(ctx, cluster.RecoveryOptions{}); err != nil && !errors.Is(err, context.DeadlineExceeded) {
					return err
				}
			} else if err := r.Recover(t.Context(), cluster.RecoveryOptions{}); err != nil {
				return err
			}
			// The others may have finished without noticing, and then do in their next round.
			err := r.echo(t.Context())
			if errors.Is(err, engine.ErrBroken) {
				err = errors.Join(r.Recover(t.Context(), cluster.RecoveryOptions{}), r.echo(t.Context()))
			}
			if err == nil && r.Lost() != nil {
				err = fmt.Errorf("rank %d has lost %v", r.Rank(), r.Lost())
			}
			return err
		})...)
	}
}

// closeDuringRecoveries closes a rank at later and later points of a recovery.
func closeDuringRecoveries(t *testing.T, s spec) {
	testenv.From(t, testenv.Full)
	for turn := range 8 {
		m, victim := join(t, s), turn%4
		closed := make(chan error)
		time.AfterFunc(time.Duration(turn*turn)*400*time.Microsecond, func() { closed <- m.ranks[victim].Close() })
		for rank, err := range each(m.ranks, func(r *rank) error { return r.Recover(t.Context(), cluster.RecoveryOptions{}) }) {
			if err != nil && (rank != victim || !errors.Is(err, engine.ErrClosed)) {
				t.Errorf("rank %d closed, and rank %d got %v", victim, rank, err)
			}
		}
		must(t, <-closed)
		mustRecover(t, without(m.ranks, victim), cluster.RecoveryOptions{}, victim)
	}
}

func loseARankThatHangsInTheRecovery(t *testing.T, s spec) {
	testenv.From(t, testenv.Full)
	s.Timeout = 3 * time.Second
	m, woken, ended := join(t, s), make(chan struct{}), make(chan error, 1)
	m.linking = func(rank int) {
		if rank == 3 {
			<-woken
		}
	}
	go func() { ended <- m.ranks[3].Recover(t.Context(), cluster.RecoveryOptions{}) }()
	defer func() {
		if close(woken); outcomeOf(<-ended).Cause != engine.CauseExcluded {
			t.Error("rank 3 was not told that it is excluded")
		}
	}()
	mustRecover(t, m.ranks[:3], cluster.RecoveryOptions{}, 3)
}

func timeTheTransportWithoutRank0(t *testing.T, s spec) {
	rest := join(t, s).ranks[1:]
	mustRecover(t, rest, cluster.RecoveryOptions{Ranks: []int{1, 2, 3}}, 0)
	must(t, each(rest, func(r *rank) error {
		_, err := r.BareTime(t.Context(), 4096)
		return errors.Join(err, r.echo(t.Context()))
	})...)
}

func TestRecoveries(t *testing.T) {
	t.Parallel()
	all := together{T: t}
	defer all.running.Wait()
	for name, play := range map[string]func(*testing.T, spec){
		"from a cut link": recoverFromACutLink, "from a cancelled call": recoverFromACancelledCall,
		"cancelled": cancelRecoveries, "closed": closeDuringRecoveries, "and a timed transport": timeTheTransportWithoutRank0,
		"in which a rank hangs": loseARankThatHangsInTheRecovery,
	} {
		for kind, meshed := range map[string]bool{"local": false, "meshed": true} {
			all.run(name+", "+kind, func(t *testing.T) {
				play(t, spec{Device: device.CPU, Nodes: []int{2, 2}, Timeout: 30 * time.Second, Meshed: meshed})
			})
		}
	}
}

// holdings are what a process could leak.
type holdings struct{ descriptors, goroutines, mappings int }

func hold(t *testing.T) holdings {
	descriptors, err := os.ReadDir("/dev/fd")
	must(t, err)
	maps, _ := os.ReadFile("/proc/self/maps") // Only Linux has it.
	return holdings{len(descriptors), runtime.NumGoroutine(), bytes.Count(maps, []byte("memfd:"))}
}

func TestRecoveriesLeakNothing(t *testing.T) {
	// A finalizer would close what was forgotten.
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	for _, s := range []spec{{Device: device.CPU, Meshed: true}, {Device: device.CPU}, {Device: device.CUDA}} {
		t.Run(fmt.Sprint(s.Device, " meshed ", s.Meshed), func(t *testing.T) {
			turns := testenv.ByTier(t, 1, 8, 80)
			if s.Nodes, s.Timeout = []int{2, 1}, time.Minute; s.Device == device.CUDA {
				testenv.From(t, testenv.Full)
				needGPU(t)
				turns = testenv.ByTier(t, 2, 2, 20)
			}
			m := join(t, s)
			must(t, each(m.ranks, func(r *rank) error { _, err := r.AllocShared(t.Context(), 4096); return err })...)
			loseAndRegain := func(out int) {
				all := []int{0, 1, 2}
				mustRecover(t, without(m.ranks, out), cluster.RecoveryOptions{Ranks: without(all, out)}, out)
				if o := outcomeOf(m.ranks[out].Recover(t.Context(), cluster.RecoveryOptions{})); o.Cause != engine.CauseExcluded {
					t.Fatalf("rank %d was left out, and got %+v", out, o)
				}
				mustRecover(t, m.ranks, cluster.RecoveryOptions{Ranks: all})
			}
			loseAndRegain(0)
			// The connections of the epoch before end in the background.
			time.Sleep(200 * time.Millisecond)
			before := hold(t)
			for turn := range turns {
				loseAndRegain(turn % 3)
			}
			for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
				after := hold(t)
				if after.descriptors <= before.descriptors && after.goroutines <= before.goroutines && after.mappings <= before.mappings {
					t.Logf("%+v before and %+v after %d recoveries", before, after, 2*turns)
					return
				}
				if time.Since(start) > time.Minute {
					t.Fatalf("%d recoveries have made %+v of %+v", 2*turns, after, before)
				}
			}
		})
	}
}

// metric returns the value of one of a rank's series that has no other labels.
func (r *rank) metric(t *testing.T, name string) string {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + r.MetricsAddress() + "/metrics")
	must(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	must(t, err)
	for line := range strings.Lines(string(text)) {
		if _, value, ok := strings.Cut(line, fmt.Sprintf(`rank="%d"} `, r.Rank())); ok && strings.HasPrefix(line, "shunter_"+name+"{") {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

func TestTheRecorderCountsOnAcrossRecoveries(t *testing.T) {
	for _, kind := range []string{device.CPU, device.CUDA} {
		t.Run(kind, func(t *testing.T) {
			if kind == device.CUDA {
				testenv.From(t, testenv.Full)
				needGPU(t)
			}
			m := join(t, spec{Device: kind, Nodes: []int{2, 1}, Timeout: time.Minute, First: 1<<32 - 3, Metrics: "0"})
			expect := func(r *rank, broken string, rounds ...uint32) {
				t.Helper()
				recorded, err := r.Trace()
				must(t, err)
				var numbers []uint32
				for _, round := range recorded.Rounds {
					numbers = append(numbers, round.Number-(1<<32-3))
				}
				if !slices.Equal(numbers, rounds) || (recorded.Failure != nil) != (broken == "1") {
					t.Errorf("rank %d has recorded the rounds %v and the failure %+v, wanted %v", r.Rank(), numbers, recorded.Failure, rounds)
				}
				if got := r.metric(t, "rounds_total") + " " + r.metric(t, "broken"); got != fmt.Sprint(len(rounds), " ", broken) {
					t.Errorf("rank %d serves %q as its rounds and whether it is broken, wanted %d and %s", r.Rank(), got, len(rounds), broken)
				}
			}
			mustRecover(t, m.ranks[1:], cluster.RecoveryOptions{Ranks: []int{1, 2}}, 0)
			expect(m.ranks[1], "0", 0, 1, 2, 3)
			if err := m.ranks[0].Recover(t.Context(), cluster.RecoveryOptions{}); err == nil {
				t.Fatal("rank 0 has recovered by itself")
			}
			expect(m.ranks[0], "1", 0, 1)
			mustRecover(t, m.ranks, cluster.RecoveryOptions{Ranks: []int{0, 1, 2}})
			expect(m.ranks[0], "0", 0, 1, 4, 5)
			expect(m.ranks[2], "0", 0, 1, 2, 3, 4, 5)

			dir := t.TempDir()
			for _, r := range m.ranks {
				_, err := r.WriteTrace(dir)
				must(t, err)
			}
			if said := reportOn(t, dir); strings.Contains(said, "broke") || strings.Contains(said, "trace of") {
				t.Errorf("the group is whole again, but the report says:\n%s", said)
			}
		})
	}
}

// reportOn returns what shunter report prints for a directory.
func reportOn(t *testing.T, dir string) string {
	var said strings.Builder
	cmd := reports.Command()
	cmd.SetArgs([]string{dir, "-o", filepath.Join(dir, "report.html"), "--perfetto", filepath.Join(dir, "rounds.json")})
	cmd.SetOut(&said)
	must(t, cmd.Execute())
	return said.String()
}
