package nettest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// survivorVariable makes the test binary a rank that recovers from every failure.
const survivorVariable = "SHUNTER_TEST_AS_SURVIVOR"

// An event is a line that such a rank prints: the first good layer of an epoch, a
// recovery that it was refused, or its end.
type event struct {
	Epoch      uint64
	Lost       []int
	Invitation string
	Refused    diagnosis.Cause
	End        string
	At         time.Time
}

const sharedBytes = 2 << 20

// survive runs layers for good. While ranks are lost, it asks for them all back once
// a file appears. So does a rank that is turned away.
func survive(ctx context.Context, wanted string, tell func(event)) error {
	g, err := engine.Join(ctx, engine.Settings{SetUpTimeout: time.Minute, Trace: config.Off})
	if err != nil {
		return err
	}
	shared, err := g.AllocShared(ctx, sharedBytes)
	if err != nil {
		return err
	}
	kept, pattern := mem.Slice[byte](shared.Span.Addr, sharedBytes), bytes.Repeat([]byte{byte(g.Rank() + 1)}, sharedBytes)
	copy(kept, pattern)
	var all cluster.RecoveryOptions
	for rank := range g.Size() {
		all.Ranks = append(all.Ranks, rank)
	}
	for {
		options := all
		if err := runEpoch(ctx, g, wanted, tell); errors.Is(err, engine.ErrBroken) {
			options = cluster.RecoveryOptions{}
		} else if err != nil {
			return err
		}
		if !bytes.Equal(kept, pattern) {
			return errors.New("its shared buffer has changed")
		}
		if failure, ok := errors.AsType[*engine.Error](g.Recover(ctx, options)); ok {
			if failure.Cause == "" {
				return failure
			}
			overwriteMappings(shared.Span.Addr)
			tell(event{Refused: failure.Cause})
			if err := g.Recover(ctx, all); err != nil {
				return err
			}
		}
	}
}

// runEpoch returns nil once all ranks have seen the file, with ranks lost.
func runEpoch(ctx context.Context, g *engine.Group, wanted string, tell func(event)) error {
	for seed := uint64(0); ; seed++ {
		if err := (layer{seed: seed, tokens: 24, hidden: 1024, decode: seed%2 == 1}).run(ctx, g); err != nil {
			return err
		}
		if seed == 0 {
			tell(event{Epoch: g.Member().Epoch(), Lost: g.Lost(), Invitation: g.Invitation()})
		}
		// If a rank has gone meanwhile, the next layer says so.
		if g.Lost() != nil && seed%8 == 7 {
			if _, err := os.Stat(wanted); g.Member().Agree(ctx, err) == nil {
				return nil
			}
		}
	}
}

// overwriteMappings does the worst that a rank can when it wakes after its exclusion. It
// overwrites all the slots and all the others' shared buffers that it has mapped.
func overwriteMappings(own mem.Addr) {
	maps, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		var from, to mem.Addr
		if _, err := fmt.Sscanf(line, "%x-%x rw-s", &from, &to); err == nil && strings.Contains(line, "memfd") && to-from >= 1<<20 && from != own {
			clear(mem.Slice[byte](from, int(to-from)))
		}
	}
}

func serveAsSurvivor(wanted string) {
	tell := func(e event) {
		e.At = time.Now()
		_ = json.NewEncoder(os.Stdout).Encode(e) // The test sees the line missing.
	}
	if os.Getenv(shrinkingVariable) == "" {
		tell(event{End: fmt.Sprint(survive(context.Background(), wanted, tell))})
	} else if err := runShrinking(context.Background(), tell); err != nil {
		tell(event{End: err.Error()})
	} else {
		// Its end would prove it dead.
		time.Sleep(time.Hour)
	}
}

// job is a group of such ranks, in the namespaces of the test.
type job struct {
	t      *testing.T
	hosts  []*testenv.Namespace
	env    string
	wanted string
	ranks  []survivor
}

type survivor struct {
	*exec.Cmd
	events *json.Decoder
}

// startJob returns ranks that are running layers, at a random point of one.
func startJob(t *testing.T, timeout time.Duration, hosts ...*testenv.Namespace) *job {
	j := &job{t: t, hosts: hosts, env: fmt.Sprint("SHUNTER_TIMEOUT=", timeout), wanted: t.TempDir() + "/wanted", ranks: make([]survivor, len(hosts))}
	for rank := range hosts {
		j.start(rank, "")
	}
	j.expect(nil)
	time.Sleep(rand.N(50 * time.Millisecond))
	return j
}

func (j *job) start(rank int, env string) {
	binary, err := os.Executable()
	if err != nil {
		j.t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	cmd := j.hosts[rank].Command(ctx, binary)
	cmd.Env = strings.Fields(fmt.Sprintln(survivorVariable+"="+j.wanted, "SHUNTER_DEVICE=cpu SHUNTER_HEAP=16MiB SHUNTER_TRANSPORT=tcp",
		secret, torchrun(rank, len(j.hosts), j.hosts[0]), j.env, env))
	var log bytes.Buffer
	cmd.Stderr = &log
	out, err := cmd.StdoutPipe()
	if err = errors.Join(err, cmd.Start()); err != nil {
		j.t.Fatal(err)
	}
	j.t.Cleanup(func() {
		cancel()
		if _ = cmd.Wait(); j.t.Failed() || strings.Contains(log.String(), "DATA RACE") {
			j.t.Errorf("rank %d logged:\n%s", rank, &log)
		}
	})
	j.ranks[rank] = survivor{cmd, json.NewDecoder(out)}
}

func (j *job) next(rank int) (e event) {
	j.t.Helper()
	if err := j.ranks[rank].events.Decode(&e); err != nil || e.End != "" {
		j.t.Fatalf("rank %d has ended: %s %v", rank, e.End, err)
	}
	return e
}

// expect reads on until the other ranks have had a good layer without just those.
func (j *job) expect(lost []int) (last event) {
	j.t.Helper()
	for rank := range j.ranks {
		for !slices.Contains(lost, rank) {
			e := j.next(rank)
			if e.Refused != "" || slices.ContainsFunc(e.Lost, func(rank int) bool { return !slices.Contains(lost, rank) }) {
				j.t.Fatalf("wanted the ranks %v lost, but rank %d reports %+v", lost, rank, e)
			}
			if e.At.After(last.At) {
				last = e
			}
			if slices.Equal(e.Lost, lost) {
				break
			}
		}
	}
	return last
}

func (j *job) expectRefusal(cause diagnosis.Cause, ranks ...int) {
	j.t.Helper()
	for _, rank := range ranks {
		if e := j.next(rank); e.Refused != cause {
			j.t.Fatalf("wanted rank %d turned away as %s, but it reports %+v", rank, cause, e)
		}
	}
}

func (j *job) signal(s syscall.Signal, rank int) {
	if err := j.ranks[rank].Process.Signal(s); err != nil {
		j.t.Fatal(err)
	}
}

// readmit has the group ask for its lost ranks back.
func (j *job) readmit() {
	j.t.Helper()
	if err := os.WriteFile(j.wanted, nil, 0o600); err != nil {
		j.t.Fatal(err)
	}
	j.expect(nil)
}

func twoNodes(t *testing.T, ranksPerNode int) []*testenv.Namespace {
	hosts := testenv.Network(t, 2)
	return slices.Concat(slices.Repeat(hosts[:1], ranksPerNode), slices.Repeat(hosts[1:], ranksPerNode))
}

// repeatedly runs a test once in each tier from the given one, and ten times in the long
// tier.
func repeatedly(t *testing.T, tier testenv.Tier, test func(t *testing.T, turn int)) {
	testenv.From(t, tier)
	t.Parallel()
	for turn := range testenv.ByTier(t, 1, 1, 10) {
		t.Run(fmt.Sprint(turn), func(t *testing.T) { test(t, turn) })
	}
}

func TestANewProcessTakesAKilledRanksPlace(t *testing.T) {
	repeatedly(t, testenv.Quick, func(t *testing.T, turn int) {
		j, victim := startJob(t, time.Minute, twoNodes(t, 4)...), turn*rand.N(8)%8
		killed := time.Now()
		j.signal(syscall.SIGKILL, victim)
		last := j.expect([]int{victim})
		t.Logf("from the kill of rank %d to the next good layer: %v", victim, last.At.Sub(killed))
		j.start(victim, "SHUNTER_INVITATION="+last.Invitation)
		j.readmit()
	})
}

func TestASecondKillDuringTheRecovery(t *testing.T) {
	repeatedly(t, testenv.Full, func(t *testing.T, _ int) {
		j := startJob(t, time.Minute, twoNodes(t, 3)...)
		j.signal(syscall.SIGKILL, 4)
		// Rank 0 is the coordinator of the status poll and of the view change.
		time.Sleep(rand.N(300 * time.Millisecond))
		j.signal(syscall.SIGKILL, 0)
		j.expect([]int{0, 4})
	})
}

func TestAFrozenRankCorruptsNothingWhenItWakes(t *testing.T) {
	repeatedly(t, testenv.Full, func(t *testing.T, turn int) {
		j, victim := startJob(t, 4*time.Second, twoNodes(t, 2)...), turn%4
		j.signal(syscall.SIGSTOP, victim)
		j.expect([]int{victim})
		j.signal(syscall.SIGCONT, victim)
		j.expectRefusal(engine.CauseExcluded, victim)
		j.readmit()
	})
}

func TestOneSideOfAPartitionGoesOn(t *testing.T) {
	repeatedly(t, testenv.Full, func(t *testing.T, turn int) {
		hosts := twoNodes(t, 2)
		minority := []int{2, 3}
		if turn%2 == 1 {
			// A majority does without the lowest rank.
			hosts, minority = hosts[1:], []int{0}
		}
		j := startJob(t, 4*time.Second, hosts...)
		hosts[2].IP(t, "link", "set", testenv.Interface, "down")
		j.expect(minority)
		j.expectRefusal(engine.CausePartition, minority...)
		hosts[2].IP(t, "link", "set", testenv.Interface, "up")
		j.readmit()
	})
}
