package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/control/frame"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// An operation is the first byte of a rank's part in a collective. Ranks compare it to
// find out whether they are all in the same call.
type operation byte

const (
	opAllGather operation = iota
	opAgree
	opSplit
	opShare
	opShareEnd
	// opRefused replaces any operation that its rank could not carry out. The rest of the part
	// says why.
	opRefused
)

func (op operation) String() string {
	names := [...]string{"an all-gather", "an agreement", "a split of nodes", "a sharing of memory", "the end of a sharing of memory"}
	if int(op) < len(names) {
		return names[op]
	}
	return "an unknown call"
}

// AllGather is collective, and returns every rank's message in rank order, and nil
// for a lost rank. A message has at most 16 MiB. The caller may reuse mine at once, but must not
// write to the messages that it gets: ranks of one process may share them.
func (m *Member) AllGather(ctx context.Context, mine []byte) ([][]byte, error) {
	return m.gather(ctx, opAllGather, mine)
}

// Agree is collective, and returns nil if every rank passed nil. Otherwise every
// rank gets an error with the lowest failing rank, its host and its message. On
// that rank it wraps err.
func (m *Member) Agree(ctx context.Context, err error) error {
	return m.agree(ctx, opAgree, err)
}

func (m *Member) agree(ctx context.Context, op operation, own error) error {
	texts, err := m.gather(ctx, op, []byte(errorText(own)))
	if err != nil {
		return errors.Join(own, err)
	}
	return firstFailure(m.hosts, texts, m.rank, own)
}

func (m *Member) gather(ctx context.Context, op operation, mine []byte) ([][]byte, error) {
	parts, err := m.exchange(ctx, op, mine)
	if err != nil {
		return nil, err
	}
	return m.unwrap(parts)
}

// unwrap checks that all parts belong to the same operation, and strips that byte. Every
// rank gets the same result.
func (m *Member) unwrap(parts [][]byte) ([][]byte, error) {
	messages := make([][]byte, len(parts))
	lowest := slices.IndexFunc(parts, func(part []byte) bool { return part != nil })
	for rank, part := range parts {
		if part == nil {
			continue
		}
		switch op, first := operation(part[0]), operation(parts[lowest][0]); {
		case op == opRefused:
			return nil, fmt.Errorf("%s: %s", m.hosts.one(rank), part[1:])
		case op != first:
			return nil, fmt.Errorf("%s is in %v while %s is in %v: every rank must make the same calls in the same order",
				m.hosts.one(lowest), first, m.hosts.one(rank), op)
		}
		messages[rank] = slices.Clip(part[1:])
	}
	return messages, nil
}

// exchange runs one collective. It posts this rank's part even if ctx has ended, so that
// all ranks go on numbering their collectives alike.
func (m *Member) exchange(ctx context.Context, op operation, mine []byte) ([][]byte, error) {
	if m.life.Err() != nil {
		return nil, ErrClosed
	}
	var part []byte
	if len(mine) <= frame.MaxMessageBytes {
		part = append([]byte{byte(op)}, mine...)
	} else {
		part = fmt.Appendf([]byte{byte(opRefused)}, "its message of %d bytes is over the limit of %d", len(mine), frame.MaxMessageBytes)
	}
	number := m.entered
	m.entered++
	r := m.gossip.post(number, m.rank, part)
	defer m.gossip.leave(number, r)
	if m.mesh != nil {
		m.mesh.relay(frame.Frame{Kind: frame.Part, Rank: m.rank, Number: number, Body: part}, nil)
	}
	if err := m.await(ctx, number, r); err != nil {
		select {
		case <-r.complete:
		default:
			return nil, fmt.Errorf("in %v: %w", op, err)
		}
	}
	m.completed.Store(number + 1)
	return r.parts, nil
}

// await waits until the collective is complete or cannot complete.
func (m *Member) await(ctx context.Context, number uint64, r *collective) error {
	deadline := clock.NewTimer(m.cfg.Timeout)
	defer deadline.Stop()
	late := clock.NewTimer(min(m.cfg.Timeout/4, time.Second))
	defer late.Stop()
	for {
		gone, more := m.gossip.gone()
		if m.life.Err() != nil {
			return ErrClosed
		}
		if err := m.departureError(gone, number, r); err != nil {
			return err
		}
		select {
		case <-r.complete:
			return nil
		case <-more:
		case <-m.life.Done():
		case <-late.C:
			if m.mesh != nil {
				m.mesh.spread(nil, status{m.rank, present, number + 1})
			}
		case <-ctx.Done():
			return fmt.Errorf("still waiting for %s: %w", m.hosts.many(m.gossip.missing(number, r)), context.Cause(ctx))
		case <-deadline.C:
			missing := m.gossip.missing(number, r)
			return &CallError{missing, fmt.Errorf("%s did not arrive within %v; look at the output there, or raise SHUNTER_TIMEOUT: %w",
				m.hosts.many(missing), m.cfg.Timeout, context.DeadlineExceeded)}
		}
	}
}

// ErrGone is wrapped by the error of a collective call that a rank's death or
// departure has ended.
var ErrGone = errors.New("a rank has gone")

// A CallError is the error of a collective call that names the ranks at fault. They have
// gone if it wraps ErrGone, and are late if it wraps context.DeadlineExceeded. Otherwise
// they have passed an error, of which all ranks have learned.
type CallError struct {
	Ranks []int
	err   error
}

// Error returns the message.
func (e *CallError) Error() string { return e.err.Error() }

// Unwrap returns the cause.
func (e *CallError) Unwrap() error { return e.err }

type goneError struct{ error }

func (goneError) Is(target error) bool { return target == ErrGone }

// Gather is AllGather for values that go as JSON. A lost rank's is the zero value.
func Gather[T any](ctx context.Context, m *Member, mine T) ([]T, error) {
	return gatherJSON(mine, func(message []byte) ([][]byte, error) { return m.AllGather(ctx, message) })
}

func gatherJSON[T any](mine T, gather func([]byte) ([][]byte, error)) ([]T, error) {
	encoded, err := json.Marshal(mine)
	if err != nil {
		return nil, err
	}
	messages, err := gather(encoded)
	if err != nil {
		return nil, err
	}
	all := make([]T, len(messages))
	for rank, message := range messages {
		if message == nil {
			continue
		}
		if err := json.Unmarshal(message, &all[rank]); err != nil {
			return nil, fmt.Errorf("rank %d sent a malformed message; check that all ranks run the same version and make the same calls: %w", rank, err)
		}
	}
	return all, nil
}

// departureError returns an error if a rank that has gone keeps the collective from
// completing. A rank that saw it complete before closing is not at fault, because it has
// forwarded all the parts that it had to.
func (m *Member) departureError(gone []status, number uint64, r *collective) error {
	var died, left []int
	for _, s := range gone {
		if s.state == dead {
			died = append(died, s.rank)
		} else if s.collectives <= number {
			left = append(left, s.rank)
		}
	}
	if len(died) > 0 {
		return &CallError{died, goneError{fmt.Errorf("%s died or lost its connection; look at the output there", m.hosts.many(died))}}
	}
	if len(left) == 0 {
		return nil
	}
	// The ranks that left may only have given up on a missing one.
	if missing := m.gossip.missing(number, r); len(missing) > 0 {
		return &CallError{left, goneError{fmt.Errorf("%s closed the group, and %s had not yet arrived", m.hosts.many(left), m.hosts.many(missing))}}
	}
	return &CallError{left, goneError{fmt.Errorf("%s closed the group", m.hosts.many(left))}}
}
