package clock

import (
	"bufio"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

func TestOnlyPausesAreLeftOut(t *testing.T) {
	var real time.Duration
	random, c := rand.New(rand.NewPCG(1, 0)), New(func() time.Duration { return real })
	for range 10_000 {
		before, resumed, gap := c.Now(), c.Resumed(), time.Duration(random.Int64N(int64(MaxStep)))
		if random.IntN(4) == 0 {
			gap += time.Duration(random.Int64N(int64(time.Hour)))
		}
		real += gap
		want := before.Add(min(gap, MaxStep))
		if gap > MaxStep {
			resumed = want
		}
		// After a pause, a reader may run before the check does.
		for range 2 {
			if got, at := c.Now(), c.Resumed(); got != want || at != resumed {
				t.Fatalf("%v after %d the clock reads %d, resumed at %d; want %d and %d", gap, before, got, at, want, resumed)
			}
			c.Check()
		}
	}
}

func TestTimer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, timer := time.Now(), NewTimer(time.Second)
		if <-timer.C; time.Since(start) < time.Second || timer.Stop() {
			t.Errorf("it fired after %v, or had yet to fire", time.Since(start))
		}
		timer.Reset(0)
		synctest.Wait()
		if !timer.Reset(1<<63-1) || len(timer.C) != 0 {
			t.Error("Reset left a stale value")
		}
		if time.Sleep(time.Hour); len(timer.C) != 0 || !timer.Stop() {
			t.Error("the longest timer has fired")
		}
	})
}

func TestContextsEndAsThoseOfTheStandardLibrary(t *testing.T) {
	expiring, cancel := WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	derived, cancel := context.WithCancel(expiring)
	defer cancel()
	cancelled, cancel := WithTimeout(t.Context(), time.Hour)
	cancel()
	reason := errors.New("reason")
	parent, end := context.WithCancelCause(t.Context())
	child, cancel := WithDeadline(parent, Now().Add(time.Hour))
	defer cancel()
	end(reason)
	for i, c := range []struct {
		ctx        context.Context
		err, cause error
	}{
		{expiring, context.DeadlineExceeded, context.DeadlineExceeded},
		{derived, context.DeadlineExceeded, context.DeadlineExceeded},
		{cancelled, context.Canceled, context.Canceled},
		{child, context.Canceled, reason},
	} {
		if <-c.ctx.Done(); !errors.Is(c.ctx.Err(), c.err) || !errors.Is(context.Cause(c.ctx), c.cause) {
			t.Errorf("context %d ended with %v, caused by %v", i, c.ctx.Err(), context.Cause(c.ctx))
		}
	}
}

func TestADeadlineEndsAReadUntilItIsLifted(t *testing.T) {
	near, far := net.Pipe()
	defer near.Close()
	lift := SetDeadline(near.SetReadDeadline, time.Millisecond)
	if _, err := near.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the read ended with %v", err)
	}
	lift()
	go func() { _, _ = far.Write([]byte{1}) }()
	if _, err := near.Read(make([]byte, 1)); err != nil {
		t.Error(err)
	}
}

// The child has a timeout that passes in real time while it is stopped.
func TestAStoppedProcessKeepsItsTime(t *testing.T) {
	testenv.From(t, testenv.Full)
	const timeout, pause = 1500 * time.Millisecond, 2 * time.Second
	if os.Getenv("CLOCK_TEST_CHILD") != "" {
		start := time.Now()
		ctx, cancel := WithTimeout(t.Context(), timeout)
		defer cancel()
		if err := syscall.Kill(os.Getpid(), syscall.SIGSTOP); err != nil {
			t.Fatal(err)
		}
		// However late the parent sees the stop, the pause is no shorter than it sleeps.
		if <-ctx.Done(); time.Since(start) < pause+timeout-MaxStep || Resumed() == 0 {
			t.Errorf("the context ended after %v, and the clock resumed at %d", time.Since(start), Resumed())
		}
		return
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), "CLOCK_TEST_CHILD=1")
	output, err := child.StdoutPipe()
	if err = errors.Join(err, child.Start()); err != nil {
		t.Fatal(err)
	}
	var status syscall.WaitStatus
	if _, err := syscall.Wait4(child.Process.Pid, &status, syscall.WUNTRACED, nil); err != nil {
		t.Fatal(err)
	}
	time.Sleep(pause)
	if err := child.Process.Signal(syscall.SIGCONT); err != nil {
		t.Fatal(err)
	}
	for lines := bufio.NewScanner(output); lines.Scan(); {
		t.Log(lines.Text())
	}
	if err := child.Wait(); err != nil {
		t.Error(err)
	}
}

func TestReadingAndResettingAllocateNothing(t *testing.T) {
	timer := NewTimer(time.Hour)
	defer timer.Stop()
	if n := testing.AllocsPerRun(100, func() { timer.Reset(time.Hour + Since(Now())) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
