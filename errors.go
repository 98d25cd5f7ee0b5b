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
	// ErrBroken marks a call that did not complete: a rank died or was late, a link
	// lost data, or the context ended. Every later call fails too, until Recover.
	ErrBroken = engine.ErrBroken
	// ErrClosed is returned once the group has been closed.
	ErrClosed = engine.ErrClosed
)

// Cause says what the Ranks of an Error did. Later versions may add causes.
type Cause string

// The causes of a failure. docs/troubleshooting.md gives the cure for each.
const (
	// CauseRefused: it could not make the call.
	CauseRefused Cause = "refused"
	// CauseMismatch: it is in a different call.
	CauseMismatch Cause = "mismatch"
	// CauseAbsent: it is running, but did not make the call within the timeout.
	CauseAbsent Cause = "absent"
	// CauseFrozen: it missed the timeout, and its heartbeats have stopped.
	CauseFrozen Cause = "frozen"
	// CauseDead: its process ended without closing the group.
	CauseDead Cause = "dead"
	// CauseClosed: it closed the group without finishing the call.
	CauseClosed Cause = "closed"
	// CauseLink: what Ranks[0] sends does not reach Ranks[1].
	CauseLink Cause = "link"
	// CauseDevice: its GPU reported an error.
	CauseDevice Cause = "device"
	// CauseCancelled: its context ended during a wait. In that rank's own error,
	// Ranks are those that it was waiting for.
	CauseCancelled Cause = "cancelled"
	// CauseExcluded: it called Recover, but the others had gone on without it.
	CauseExcluded Cause = "excluded"
	// CausePartition: too few ranks called Recover to rule out a second group.
	CausePartition Cause = "partition"
)

// Error is the failure of a collective call. It wraps ErrRefused or ErrBroken. When
// a round stalls, the ranks pool what they know, and all get the same Error.
type Error struct {
	Cause Cause
	// Ranks are those at fault, and never those that only wait for them.
	Ranks []int
	// Round counts the group's exchanges from 0, and Step is "plan", "dispatch" or
	// "combine". They tell where the fault occurred, which may be before the call that
	// returns the error. Either is zero if it is not known.
	Round uint32
	Step  string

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
		return &Error{
			Cause: Cause(failure.Cause), Ranks: append([]int(nil), failure.Ranks...), Round: failure.Round, Step: failure.Step,
			message: err.Error(), causes: failure.Unwrap(),
		}
	}
	if strings.HasPrefix(err.Error(), "shunter: ") {
		return err
	}
	return fmt.Errorf("shunter: %w", err)
}
