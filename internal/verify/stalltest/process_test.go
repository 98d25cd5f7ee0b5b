package stalltest

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	random "math/rand/v2"
	"net"
	"os"
	"os/exec"
	signals "os/signal"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// childVariable turns the test binary into a rank. It holds a childSpec.
const childVariable = "SHUNTER_STALL_RANK"

type childSpec struct {
	Spec         spec
	Rank         int
	Addr, Secret string
}

// A child prints an empty report after its first layer, and another as it ends.
type report struct {
	outcome
	At time.Time
	// Used is the processor time of a rest.
	Used  time.Duration
	Lost  []int
	Epoch uint64
}

// serve runs layers until one fails, and then exits as a crashing program would,
// without closing the group.
func serve(text string) error {
	var o childSpec
	if err := json.Unmarshal([]byte(text), &o); err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	if o.Spec.Device == device.CUDA {
		if err := gpu(); err != nil {
			return err
		}
	}
	ctx, out, settings := context.Background(), json.NewEncoder(os.Stdout), o.Spec.settings()
	settings.Rank, settings.Addr, settings.Secret = o.Rank, o.Addr, o.Secret
	settings.Log = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	g, err := engine.Join(ctx, settings)
	if err != nil {
		return err
	}
	r, err := newRank(g, o.Spec)
	if err != nil {
		return err
	}
	if err := r.layer(ctx); err != nil {
		return err
	}
	asked := make(chan os.Signal, 1)
	signals.Notify(asked, syscall.SIGUSR1)
	if err := out.Encode(report{}); err != nil {
		return err
	}
	if o.Spec.Shrink {
		return out.Encode(report{outcome: outcomeOf(r.shrinkForGood(ctx, out, o.Spec.Traces, func() bool { return len(asked) > 0 }))})
	}
	if o.Spec.Idle > 0 {
		before := processorTime()
		time.Sleep(o.Spec.Idle)
		return out.Encode(report{Used: processorTime() - before})
	}
	return out.Encode(report{outcome: outcomeOf(r.untilFailure(ctx)), At: time.Now()})
}

func processorTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

type child struct {
	*exec.Cmd
	reports *json.Decoder
}

func (c child) next() (r report) {
	if err := c.reports.Decode(&r); err != nil {
		r.Message = "the process has ended: " + err.Error()
	}
	return r
}

// launch returns processes that are running layers, at a random point of one.
func launch(t testing.TB, s spec, log *sharedLog) (children []child) {
	self, err := os.Executable()
	must(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	o := childSpec{Spec: s, Addr: listener.Addr().String(), Secret: rand.Text()}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	must(t, listener.Close())
	for o.Rank = 0; o.Rank < s.settings().Size; o.Rank++ {
		text, err := json.Marshal(o)
		must(t, err)
		cmd := exec.CommandContext(ctx, self)
		// Otherwise the race detector sleeps for a second at every exit.
		cmd.Env, cmd.Stderr = append(os.Environ(), childVariable+"="+string(text), "GORACE=atexit_sleep_ms=0"), log
		_, inErr := cmd.StdinPipe()
		out, err := cmd.StdoutPipe()
		must(t, inErr, err, cmd.Start())
		t.Cleanup(func() { _ = cmd.Wait() })
		children = append(children, child{cmd, json.NewDecoder(out)})
	}
	for rank, r := range each(children, child.next) {
		if r.Message != "" {
			t.Fatalf("rank %d: %s\n%q", rank, r.Message, log.warnings())
		}
	}
	time.Sleep(random.N(30 * time.Millisecond))
	return children
}

func signal(t *testing.T, children []child, s syscall.Signal, ranks ...int) {
	for _, rank := range ranks {
		must(t, children[rank].Process.Signal(s))
	}
}

// ends returns the last reports of children, and how long after start the latest was made.
func ends(children []child, start time.Time) (outcomes []outcome, took time.Duration) {
	for _, r := range each(children, child.next) {
		outcomes, took = append(outcomes, r.outcome), max(took, r.At.Sub(start))
	}
	return outcomes, took
}

func TestAKilledRankIsNamedBeforeTheDeadline(t *testing.T) {
	for i := range testenv.ByTier(t, 1, 3, 30) {
		s := spec{Device: device.CPU, Nodes: [][]int{{2, 2}, {3, 2, 1}, {3}}[i%3], Split: random.N(2) == 0, Timeout: time.Minute}
		victim := min(i, 1) * random.N(s.settings().Size)
		t.Run(fmt.Sprint(s.Nodes), func(t *testing.T) {
			children := launch(t, s, new(sharedLog))
			start := time.Now()
			signal(t, children, syscall.SIGKILL, victim)
			outcomes, took := ends(without(children, victim), start)
			wantSame(t, outcomes, diagnosis.CauseDead, victim)
			if t.Logf("all knew of rank %d after %v", victim, took); took >= s.Timeout {
				t.Error("they waited for the deadline")
			}
		})
	}
}

func TestAFrozenRankIsNamed(t *testing.T) {
	testenv.From(t, testenv.Full)
	for range testenv.ByTier(t, 1, 1, 10) {
		all := together{T: t}
		// In the tree, ranks 1 to 4 hang from rank 0, and 5 and 6 from rank 1.
		for name, victims := range map[string][]int{"rank 0": {0}, "in the tree's middle": {1}, "enough to cut tree and ring": {0, 1, 4}} {
			all.run(name, func(t *testing.T) {
				var log sharedLog
				s := spec{Device: device.CPU, Nodes: []int{4, 3}, Split: random.N(2) == 0, Timeout: 4 * time.Second}
				children := launch(t, s, &log)
				start := time.Now()
				signal(t, children, syscall.SIGSTOP, victims...)
				outcomes, took := ends(without(children, victims...), start)
				t.Logf("all knew after %v", took)
				// Of several, one that froze after its send holds up no round yet.
				named := outcomes[0].Ranks
				if len(named) == 0 || slices.ContainsFunc(named, func(rank int) bool { return !slices.Contains(victims, rank) }) {
					t.Fatalf("the ranks %v froze, but the first other got %+v", victims, outcomes[0])
				}
				// They wake to find the others gone, and must still give the same reason.
				signal(t, children, syscall.SIGCONT, victims...)
				for _, victim := range victims {
					outcomes = append(outcomes, children[victim].next().outcome)
				}
				wantSame(t, outcomes, diagnosis.CauseFrozen, named...)
				if len(victims) == 1 {
					wantOneWarning(t, log.warnings(), victims...)
				}
			})
		}
		all.running.Wait()
	}
}

// Processes that share a GPU use the host-assisted wait.
func TestFaultsOfProcessesOnOneGPU(t *testing.T) {
	testenv.From(t, testenv.Long)
	needGPU(t)
	t.Run("a pause of the whole job", func(t *testing.T) {
		s := spec{Device: device.CUDA, Nodes: []int{2, 1}, Timeout: 6 * time.Second}
		children := launch(t, s, new(sharedLog))
		for _, sent := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGCONT} {
			for rank := range children {
				signal(t, children, sent, rank)
				time.Sleep(50 * time.Millisecond)
			}
			if time.Sleep(time.Second); sent == syscall.SIGSTOP {
				time.Sleep(s.Timeout)
			}
		}
		signal(t, children, syscall.SIGKILL, 1)
		outcomes, _ := ends(without(children, 1), time.Now())
		wantSame(t, outcomes, diagnosis.CauseDead, 1)
	})
	for s, cause := range map[syscall.Signal]diagnosis.Cause{syscall.SIGSTOP: diagnosis.CauseFrozen, syscall.SIGKILL: diagnosis.CauseDead} {
		t.Run(string(cause), func(t *testing.T) {
			var log sharedLog
			children := launch(t, spec{Device: device.CUDA, Nodes: []int{2, 1}, Timeout: 12 * time.Second}, &log)
			start := time.Now()
			signal(t, children, s, 0)
			outcomes, took := ends(children[1:], start)
			t.Logf("all knew after %v", took)
			if wantSame(t, outcomes, cause, 0); s == syscall.SIGSTOP {
				wantOneWarning(t, log.warnings(), 0)
			}
		})
	}
}

// After each pause the ranks must go on, which the final kill shows.
func TestAPauseWithinTheDeadlineFailsNothing(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	all := together{T: t}
	defer all.running.Wait()
	for name, paused := range map[string][]int{"of rank 0": {0}, "of the whole host": {0, 1, 2, 3}} {
		all.run(name, func(t *testing.T) {
			var log sharedLog
			children := launch(t, spec{Device: device.CPU, Nodes: []int{2, 2}, Timeout: 8 * time.Second}, &log)
			signal(t, children, syscall.SIGSTOP, paused...)
			time.Sleep(5 * time.Second)
			signal(t, children, syscall.SIGCONT, paused...)
			time.Sleep(700 * time.Millisecond)
			signal(t, children, syscall.SIGKILL, 3)
			outcomes, _ := ends(children[:3], time.Now())
			wantSame(t, outcomes, diagnosis.CauseDead, 3)
			if len(paused) == 1 {
				wantOneWarning(t, log.warnings(), 0)
			} else if warnings := log.warnings(); len(warnings) > 0 {
				t.Errorf("no rank was late, but the log has %q", warnings)
			}
		})
	}
}

// The ranks resume at different moments. They must then go on, which the final kill shows.
func TestAPauseOfTheWholeJobPastTheDeadlineFailsNothing(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	all := together{T: t}
	defer all.running.Wait()
	for name, s := range map[string]spec{
		"on one node":   {Nodes: []int{3}},
		"across nodes":  {Nodes: []int{2, 1}, Split: true},
		"and shrinking": {Nodes: []int{2, 1}, Shrink: true, Traces: t.TempDir()},
	} {
		all.run(name, func(t *testing.T) {
			var log sharedLog
			s.Device, s.Timeout = device.CPU, 6*time.Second
			children := launch(t, s, &log)
			// The others are in a wait when they are stopped.
			for _, rank := range random.Perm(3) {
				signal(t, children, syscall.SIGSTOP, rank)
				time.Sleep(50 * time.Millisecond)
			}
			// A wait in a group that shrinks has time for the diagnosis on top of the timeout.
			if time.Sleep(s.Timeout + time.Second); s.Shrink && testenv.ByTier(t, false, false, true) {
				time.Sleep(8 * time.Second)
			}
			for _, rank := range random.Perm(3) {
				signal(t, children, syscall.SIGCONT, rank)
				time.Sleep(100 * time.Millisecond)
			}
			time.Sleep(time.Second)
			// On a loaded machine a rank may really be late, but none is lost.
			if warnings := lossWarnings(&log); len(warnings) > 0 {
				t.Errorf("the log has %q", warnings)
			}
			if signal(t, children, syscall.SIGKILL, 1); s.Shrink {
				awaitMask(t, without(children, 1), 1, 1)
			} else {
				outcomes, _ := ends(without(children, 1), time.Now())
				wantSame(t, outcomes, diagnosis.CauseDead, 1)
			}
		})
	}
}

func TestARankWithAGPUAndOneCoreIsWarned(t *testing.T) {
	testenv.From(t, testenv.Full)
	needGPU(t)
	for cores, want := range map[string]int{"1": 2, "2": 0} {
		t.Setenv("GOMAXPROCS", cores)
		var log sharedLog
		// Waiting for the processes also waits for the end of their logs.
		for _, c := range launch(t, spec{Device: device.CUDA, Nodes: []int{1, 1}, Idle: time.Millisecond}, &log) {
			_ = c.Wait()
		}
		if text := strings.Join(log.warnings(), ""); strings.Count(text, "--cpus-per-task") != want {
			t.Errorf("with %s cores, the two nodes logged %q", cores, text)
		}
	}
}
