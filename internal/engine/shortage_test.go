package engine

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

const (
	shortageVariable = "SHUNTER_TEST_SHORTAGE"
	shortageRanks    = 4
	descriptorLimit  = 200
	// ampleDescriptors are enough for the set-up of any rank.
	ampleDescriptors = 48
)

// A shortage gives one rank, which has a process of its own, only a few more descriptors.
type shortage struct {
	Rank, Spare int
	Addr        string
	// Late puts that off until the group recovers.
	Late bool
}

// An outcome is what set-up, and then a recovery, gave a rank.
type outcome struct {
	Error string
	Lost  []int
}

// runRank joins two nodes over TCP. It calls starve when the shortage is to begin, and
// report when the rank has its outcome.
func (s shortage) runRank(ctx context.Context, rank int, starve func(), report func(outcome)) {
	if !s.Late {
		starve()
	}
	g, err := Join(ctx, Settings{
		Rank: rank, Size: shortageRanks, Addr: s.Addr, RanksPerNode: 2, Transport: "tcp", Timeout: time.Minute,
		Device: device.CPU, Heap: 1, RaiseHeap: true, Trace: config.Off, Log: slog.New(slog.DiscardHandler), Getenv: variables(""),
	})
	var o outcome
	if err == nil {
		defer g.Close()
		if s.Late {
			starve()
			err = errors.Join(g.Member().Agree(ctx, nil), g.Recover(ctx, cluster.RecoveryOptions{}))
		}
		o.Lost = g.Lost()
	}
	if err != nil {
		o.Error = err.Error()
	}
	report(o)
}

// starvedRank is the whole of the child process.
func (s shortage) starvedRank(t *testing.T) {
	starve := func() {
		if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: descriptorLimit, Max: descriptorLimit}); err != nil {
			t.Fatal(err)
		}
		var taken []int
		for fd, err := syscall.Dup(0); err == nil; fd, err = syscall.Dup(0) {
			taken = append(taken, fd)
		}
		for _, fd := range taken[len(taken)-s.Spare:] {
			_ = syscall.Close(fd)
		}
	}
	s.runRank(t.Context(), s.Rank, starve, func(o outcome) {
		_ = json.NewEncoder(os.Stdout).Encode(o)
		_, _ = os.Stdin.Read(make([]byte, 1))
	})
}

// run returns every rank's outcome. If the starved rank has failed, the others are given a
// while longer and then cancelled, since they may be waiting for it to try again.
func (s shortage) run(t *testing.T) []outcome {
	// With an address of its own, the port cannot pass to another listener meanwhile.
	l, err := net.Listen("tcp", fmt.Sprintf("127.%d.%d.2:0", 1+rand.N(250), rand.N(250)))
	if err != nil {
		t.Error(err)
		return nil
	}
	s.Addr = l.Addr().String()
	l.Close()
	encoded, _ := json.Marshal(s)
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestRunningOutOfDescriptorsIsNamed$")
	child.Env, child.Stderr = append(os.Environ(), shortageVariable+"="+string(encoded)), os.Stderr
	in, inErr := child.StdinPipe()
	out, outErr := child.StdoutPipe()
	if err := errors.Join(inErr, outErr, child.Start()); err != nil {
		t.Error(err)
		return nil
	}
	defer func() { _, _ = in.Close(), child.Wait() }()

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	outcomes := make([]outcome, shortageRanks)
	var playing, reporting sync.WaitGroup
	defer playing.Wait()
	reporting.Add(shortageRanks)
	for rank := range outcomes {
		if rank != s.Rank {
			playing.Go(func() {
				s.runRank(ctx, rank, func() {}, func(o outcome) {
					outcomes[rank] = o
					reporting.Done()
					reporting.Wait()
				})
			})
		}
	}
	if line, _ := bufio.NewReader(out).ReadBytes('\n'); json.Unmarshal(line, &outcomes[s.Rank]) != nil {
		outcomes[s.Rank].Error = "the process printed " + string(line)
	}
	if outcomes[s.Rank].Error != "" {
		defer time.AfterFunc(time.Second, cancel).Stop()
	}
	reporting.Done()
	reporting.Wait()
	return outcomes
}

func (s shortage) check(t *testing.T) {
	named := fmt.Sprintf("of which it may have %d; raise the limit with `ulimit -n`", descriptorLimit)
	outcomes := s.run(t)
	if outcomes == nil {
		return
	}
	failed := outcomes[s.Rank].Error != ""
	for rank, o := range outcomes {
		waited := failed && rank != s.Rank && strings.Contains(o.Error, context.Canceled.Error())
		if o.Error != "" && (s.Spare == ampleDescriptors || !waited && !strings.Contains(o.Error, named)) ||
			strings.Contains(o.Error, "firewall") || strings.Contains(o.Error, "died") {
			t.Errorf("%+v: rank %d: %s", s, rank, o.Error)
		}
		if o.Error == "" && len(o.Lost) > 0 && (!failed || !slices.Equal(o.Lost, []int{s.Rank})) {
			t.Errorf("%+v: rank %d goes on without %v", s, rank, o.Lost)
		}
	}
	if s.Spare == 0 && !s.Late && !failed {
		t.Errorf("%+v: the rank joined without any descriptor", s)
	}
}

// Each number of spare descriptors makes another stage of set-up or recovery the first to fail.
func TestRunningOutOfDescriptorsIsNamed(t *testing.T) {
	if encoded := os.Getenv(shortageVariable); encoded != "" {
		var s shortage
		if err := json.Unmarshal([]byte(encoded), &s); err != nil {
			t.Fatal(err)
		}
		s.starvedRank(t)
		return
	}
	testenv.Need(t, runtime.GOOS == "linux", "only Linux has all of 127.0.0.0/8 on loopback")
	every := []int{ampleDescriptors}
	for spare := range 32 {
		every = append(every, spare)
	}
	spares := testenv.ByTier(t, []int{5, ampleDescriptors}, []int{0, 5, 11, 17, ampleDescriptors}, every)
	// The cases mostly sleep, so more run at once than there are cores.
	var running sync.WaitGroup
	permits := make(chan struct{}, 10)
	for _, spare := range spares {
		for _, s := range []shortage{{Rank: 0}, {Rank: 2}, {Rank: 0, Late: true}, {Rank: 2, Late: true}} {
			s.Spare = spare
			permits <- struct{}{}
			running.Go(func() {
				defer func() { <-permits }()
				s.check(t)
			})
		}
	}
	running.Wait()
}
