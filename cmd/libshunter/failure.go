package main

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/engine"
)

// statusPending is the status of a call that has not ended. A lower status names
// a failure, and any other is the call's result.
const statusPending = -1

var (
	failures     sync.Map // of error, by status
	failureCount atomic.Int64
)

// keepFailure returns the status under which the caller can take err.
func keepFailure(err error) int64 {
	status := statusPending - failureCount.Add(1)
	failures.Store(status, err)
	return status
}

func takeFailure(status int64) error {
	kept, _ := failures.LoadAndDelete(status)
	err, _ := kept.(error)
	return err
}

// failure is an error as the caller sees it.
type failure struct {
	Message, Kind string
	Cause, Step   string `json:",omitempty"`
	Ranks         []int  `json:",omitempty"`
	Round         uint32 `json:",omitempty"`
}

func describe(err error) *failure {
	f := &failure{Message: err.Error()}
	switch {
	case errors.Is(err, engine.ErrMixedRouting):
		f.Kind = "mixed"
	case errors.Is(err, engine.ErrRefused):
		f.Kind = "refused"
	case errors.Is(err, engine.ErrBroken):
		f.Kind = "broken"
	}
	if round, ok := errors.AsType[*engine.Error](err); ok {
		f.Cause, f.Ranks, f.Round, f.Step = string(round.Cause), round.Ranks, round.Round, round.Step
	}
	return f
}
