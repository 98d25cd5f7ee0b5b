package shunter

import (
	"errors"
	"fmt"
	"strings"

	"github.com/shunter-ep/shunter/internal/engine"
)

// The kinds of failure, for errors.Is.
var (
	// ErrRefused marks a call that some rank could not make, or that the ranks
	// disagree on. Every rank gets the reason, and the group stays usable.
	ErrRefused = engine.ErrRefused
	// ErrBroken marks a call that did not complete: a rank died or was late, or
	// the context ended. Every later call fails too.
	ErrBroken = engine.ErrBroken
	// ErrClosed is returned once the group has been closed.
	ErrClosed = engine.ErrClosed
)

// Error is the failure of a collective call. It wraps ErrRefused or ErrBroken.
type Error struct {
	// Ranks are those at fault: the one that refused the call or differs from
	// rank 0, or those that did not arrive.
	Ranks []int

	message string
	causes  []error
}

// Error says which ranks failed, in which step, and what to do.
func (e *Error) Error() string { return e.message }

// Unwrap returns ErrRefused or ErrBroken, and the cause if there is one.
func (e *Error) Unwrap() []error { return e.causes }

// public returns an error of the engine as callers see it.
func public(err error) error {
	if err == nil {
		return nil
	}
	if failure, ok := errors.AsType[*engine.Error](err); ok {
		return &Error{Ranks: append([]int(nil), failure.Ranks...), message: err.Error(), causes: failure.Unwrap()}
	}
	if strings.HasPrefix(err.Error(), "shunter: ") {
		return err
	}
	return fmt.Errorf("shunter: %w", err)
}
