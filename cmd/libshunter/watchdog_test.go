package main

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

const watchdogDeadline = 20 * time.Millisecond

// watchdogOf starts one. The channel gets what it finds, and is closed when it returns.
func watchdogOf(g *group) <-chan error {
	found := make(chan error, 1)
	go func() {
		defer close(found)
		g.watch(watchdogDeadline, func(err error) { found <- err })
	}()
	return found
}

// failUnnoticed fails a round as a graph's replay would, without a call to report it.
func failUnnoticed(t *testing.T, g *group) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_ = g.Refuse(ended, layout.KindDispatch, errors.New("a test"), g.Queue())
}

func wantNothingYet(t *testing.T, found <-chan error) {
	t.Helper()
	select {
	case err := <-found:
		t.Errorf("the watchdog would have ended the process for %v", err)
	case <-time.After(10 * watchdogDeadline):
	}
}

func TestTheWatchdogFindsWhatNobodyCollects(t *testing.T) {
	numbers := localGroups(t, 2)
	healthy := watchdogOf(findGroup(numbers[1]))
	failUnnoticed(t, findGroup(numbers[0]))
	if err := <-watchdogOf(findGroup(numbers[0])); !errors.Is(err, engine.ErrBroken) {
		t.Errorf("the watchdog found %v", err)
	}
	if err := errors.Join(closeGroup(numbers[1]), <-healthy); err != nil {
		t.Errorf("in a healthy rank it found %v", err)
	}
}

func TestTheWatchdogLeavesAFailureToTheCallThatIsAboutToReturnIt(t *testing.T) {
	g := enter(localGroups(t, 2)[0])
	found := watchdogOf(g)
	failUnnoticed(t, g)
	wantNothingYet(t, found)
	if err := takeFailure(g.leave(0, g.Check())); !errors.Is(err, engine.ErrBroken) {
		t.Errorf("the call gave %v", err)
	}
	wantNothingYet(t, found)
}

func TestTheWatchdogWaitsWhileTheCallerHandlesTheErrorOfAnotherGroup(t *testing.T) {
	first, second := localGroups(t, 2)[0], findGroup(localGroups(t, 2)[0])
	failUnnoticed(t, findGroup(first))
	failUnnoticed(t, second)
	if err := takeFailure(callDirectly(block(t, first, "CHECK", nil))); !errors.Is(err, engine.ErrBroken) {
		t.Fatalf("the check gave %v", err)
	}
	found := watchdogOf(second)
	wantNothingYet(t, found)
	if err := errors.Join(closeGroup(first), <-found); !errors.Is(err, engine.ErrBroken) {
		t.Errorf("once the caller had gone on, the watchdog found %v", err)
	}
}
