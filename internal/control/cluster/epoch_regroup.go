package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/membership"
)

// A RecoveryOptions says whom a rank wants in the next epoch.
type RecoveryOptions = membership.Options

// Regroup leaves the member's epoch, and returns the rank's member in the next. It
// is collective among the ranks that go on, whichever those turn out to be: see
// package membership. The caller closes only the latest member that it has got.
// After an error that is still m, which may try again.
func (m *Member) Regroup(ctx context.Context, options RecoveryOptions) (*Member, error) {
	if err := options.Check(m.rank, m.Size()); err != nil {
		return nil, err
	}
	m.Leave()
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	c := &viewChange{cfg: m.cfg, listener: m.listener, past: m}
	c.listener.use(func(now time.Duration) { c.Candidate = c.listener.node.Recover(now, m.cfg.Timeout, options, m.Nodes()) })
	return c.run(ctx)
}

// SetUp calls f, which makes the collective calls that set up an epoch after the first.
// If a rank freezes meanwhile, this one leaves the epoch, the context of f ends, and the
// error wraps ErrGone. If ctx ends, this rank leaves first, so that the others start over
// and do not share its error.
func (m *Member) SetUp(ctx context.Context, f func(context.Context) error) error {
	c := m.viewChange
	defer c.close()
	watched, stop := c.watch(ctx)
	defer stop()
	inner, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	disarm := context.AfterFunc(watched, func() {
		m.Leave()
		cancel()
	})
	if err := f(inner); disarm() {
		return err
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return fmt.Errorf("%w: %w", ErrGone, context.Cause(watched))
}

// A viewChange drives one rank's membership.Candidate. Once the rank is admitted, it also
// serves as the rendezvous of the next epoch.
type viewChange struct {
	// The listener's mu guards the Candidate and its Attempt.
	*membership.Candidate
	cfg      Config
	listener *listener
	// past is nil in a new process.
	past *Member
	// coordinator is the host of the rank that has admitted this one, unless the group is from Local.
	coordinator netip.Addr
}

func (c *viewChange) run(caller context.Context) (*Member, error) {
	// A dialer would meet a deadline before the context does, and blame the network.
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(caller))
	defer cancel(nil)
	defer context.AfterFunc(caller, func() { cancel(context.Cause(caller)) })()
	for {
		m, err := c.attempt(ctx)
		if err == nil {
			m.viewChange, c.past = c, nil
			c.listener.use(func(time.Duration) { c.Connected() })
			return m, nil
		}
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		again := false
		c.listener.use(func(now time.Duration) {
			if again = c.Err == nil && ctx.Err() == nil && errors.Is(err, membership.ErrUnfinished); again {
				c.Retry(now)
			}
		})
		if !again {
			c.close()
			return nil, err
		}
	}
}

// attempt waits to be admitted, and then connects to the other ranks.
func (c *viewChange) attempt(ctx context.Context) (*Member, error) {
	var admitted *membership.Attempt
	var refusal error
	err := c.listener.await(ctx, func() bool {
		admitted, refusal = c.Attempt, c.Err
		return admitted != nil || refusal != nil
	})
	if err != nil || refusal != nil {
		return nil, errors.Join(err, refusal)
	}
	address := admitted.Coordinator.Address
	if at, err := netip.ParseAddrPort(address); err == nil {
		c.coordinator = at.Addr().Unmap()
	}
	ctx, stop := c.watch(ctx)
	defer stop()
	return (&joining{
		cfg: c.cfg, rendezvous: c, view: admitted.View, key: c.listener.key, nodes: admitted.Nodes,
		past: c.past, listener: c.listener, local: strings.HasPrefix(address, localPrefix),
	}).run(ctx)
}

// watch returns a context that also ends when the attempt is aborted or the listener
// closes.
func (c *viewChange) watch(ctx context.Context) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	attempt := c.Attempt // Only this goroutine has it replaced.
	go func() {
		if err := c.listener.await(ctx, func() bool { return attempt.Aborted }); err != nil {
			cancel(err)
		}
		cancel(membership.ErrUnfinished)
	}()
	return ctx, func() { cancel(nil) }
}

func (c *viewChange) gather(ctx context.Context, mine []byte) (all [][]byte, err error) {
	// A rank that has given up sends nothing, so that the others start over and do not share
	// its error.
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	c.listener.use(func(time.Duration) { c.SendPart(mine) })
	err = c.listener.await(ctx, func() bool {
		all = c.Attempt.Parts
		return all != nil
	})
	return all, err
}

func (c *viewChange) contact() netip.Addr { return c.coordinator }

func (c *viewChange) close() { c.listener.use(func(time.Duration) { c.Close() }) }
