package engine

import (
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
)

// The kinds of failure, for errors.Is.
var (
	// ErrRefused marks a call that some rank could not make, or that the ranks
	// disagree on. The group stays usable.
	ErrRefused = errors.New("the call was refused")
	// ErrBroken marks a round that did not complete. Every later call fails too, until Recover.
	ErrBroken = errors.New("the group is broken")
	// ErrMixedRouting comes with ErrRefused, on all ranks alike, if some count a
	// plan from ids and others from a mask, or if a mask leads where its ids do not.
	ErrMixedRouting = errors.New("the ranks mix ids and masks")
	// ErrClosed is returned by a call on a group that has been closed.
	ErrClosed = errors.New("shunter: the group is closed")
)

// These causes do not come from a stalled round. Package diagnosis has those that do.
const (
	// CauseRefused: the ranks could not make the call.
	CauseRefused diagnosis.Cause = "refused"
	// CauseExcluded: the group has recovered without this rank.
	CauseExcluded diagnosis.Cause = "excluded"
	// CausePartition: too few ranks came to a recovery to rule out a second group.
	CausePartition diagnosis.Cause = "partition"
)

// Error is the failure of a round.
type Error struct {
	Cause diagnosis.Cause
	// Ranks are those at fault. For a link they are its sender and its receiver,
	// and on a rank whose own caller gave up they are those that held it up.
	Ranks []int
	// Step is the kind of call, under the public API's name for it, and Round is its round.
	// Step is empty if no call was waiting, and Round is 0 if it is not known.
	Round uint32
	Step  string

	message string
	causes  []error
	// serial is that of a call which the device has refused.
	serial uint64
}

// Error returns the message.
func (e *Error) Error() string { return "shunter: " + e.message }

// Unwrap returns ErrRefused or ErrBroken, and what caused the failure.
func (e *Error) Unwrap() []error { return e.causes }

// seenFrom returns a refusal as the call with that serial reports it.
func (e *Error) seenFrom(serial uint64) *Error {
	if serial == e.serial {
		return e
	}
	distance, side := serial-e.serial, "before"
	if serial < e.serial {
		distance, side = e.serial-serial, "after"
	}
	calls := fmt.Sprint(distance, " calls")
	if distance == 1 {
		calls = "1 call"
	}
	other := *e
	other.message += fmt.Sprintf("; what failed is not this call, but the one made %s %s it, or a graph's replay of that one", calls, side)
	return &other
}
