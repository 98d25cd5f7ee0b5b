package engine

import (
	"fmt"
	"slices"
)

// mostOutcomes bounds the failures that a group remembers.
const mostOutcomes = 256

// outcomes remembers which calls have failed, so that waiting for a call gives its own
// error, however late and however often that happens.
type outcomes struct {
	failed []failedCalls
	// forgotten is the highest serial whose failure has been dropped for want of room.
	forgotten uint64
}

// failedCalls are the calls with the serials from first to last.
type failedCalls struct {
	first, last uint64
	err         error
}

// keep notes that those calls have failed.
func (o *outcomes) keep(first, last uint64, err error) {
	// The replays of a graph all fail under the serial of the call that was captured.
	o.failed = slices.DeleteFunc(o.failed, func(f failedCalls) bool { return f.first == first && f.last == last })
	if len(o.failed) == mostOutcomes {
		o.forgotten = max(o.forgotten, o.failed[0].last)
		o.failed = slices.Delete(o.failed, 0, 1)
	}
	o.failed = append(o.failed, failedCalls{first, last, err})
}

// of returns a call's failure, or nil if it has had none so far.
func (o *outcomes) of(serial uint64) error {
	for _, f := range o.failed {
		if f.first <= serial && serial <= f.last {
			return f.err
		}
	}
	if serial <= o.forgotten {
		return fmt.Errorf("shunter: the outcome of this call is no longer known, since %d others have failed before it was waited for; make it again", mostOutcomes)
	}
	return nil
}
