package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/monitor"
)

// health knows whether the group is broken and which calls have failed. It turns what the
// device and the monitor report into errors. The group's lock guards it.
type health struct {
	*rankInfo
	control  *control
	heap     *heap
	recorder *recorder
	// monitor is replaced in each epoch, under epochMu.
	monitor *monitorDriver

	// failure is the error that has broken the group, until a recovery.
	failure  error
	outcomes outcomes
}

// stalled explains a wait that ended without all of its headers. It waits for the group's
// diagnosis, unless this rank's caller has given up.
func (h *health) stalled(ctx context.Context) error {
	m := h.monitor
	wait, _ := monitor.LatestWait(&h.heap.tables)
	diagnosed := m.diagnosed.Load()
	if diagnosed == nil && wait.State == diagnosis.Cancelled {
		return h.gaveUp(ctx, wait)
	}
	if diagnosed = m.await(ctx); diagnosed == nil {
		diagnosed = h.unexplained(wait)
	}
	if ctx.Err() == nil {
		return diagnosed
	}
	ended := *diagnosed
	ended.causes = append(slices.Clip(ended.causes), context.Cause(ctx), ctx.Err())
	return &ended
}

// unexplained describes a failed wait from this rank's own view, when no diagnosis has come.
func (h *health) unexplained(wait diagnosis.Wait) *Error {
	ranks := h.missed(wait)
	return broken(diagnosis.CauseAbsent, ranks, wait.Position, fmt.Sprintf(
		"%s: %s did not arrive at %s, which could not learn the reason from the other ranks; see their logs%s",
		wait.Say("failed"), h.names(ranks), h.name(h.Rank()), thenRecover))
}

// gaveUp explains a wait that this rank's own caller has ended.
func (h *health) gaveUp(ctx context.Context, wait diagnosis.Wait) error {
	v, _ := h.monitor.diagnose("")
	ranks := v.Ranks
	if v.Cause == diagnosis.CauseCancelled {
		ranks = v.Awaited
	} else if diagnosed := h.monitor.diagnosed.Load(); diagnosed != nil && diagnosed.Cause != diagnosis.CauseCancelled {
		ranks = diagnosed.Ranks
	}
	if len(ranks) == 0 {
		ranks = h.missed(wait)
	}
	cause := cmp.Or(context.Cause(ctx), errors.New("its context ended or the group was closed"))
	return broken(diagnosis.CauseCancelled, ranks, wait.Position,
		fmt.Sprintf("%s: %s gave up on %s: %v; recover the group to go on", wait.Say("failed"), h.name(h.Rank()), h.names(ranks), cause),
		cause, cmp.Or(ctx.Err(), cause))
}

// missed returns the ranks whose headers a wait has not got, as far as this rank alone can
// tell.
func (h *health) missed(wait diagnosis.Wait) (ranks []int) {
	for rank := range wait.Missing.Below(h.Size()) {
		// A header from another node cannot arrive while its relay is missing too.
		if peer := &h.heap.peers[rank]; peer.Channel < 0 || !wait.Missing.Has(int(peer.Via)) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// deviceFailure explains an error of this rank's device, and tells the others.
func (h *health) deviceFailure(cause error) error {
	if diagnosed := h.monitor.diagnosed.Load(); diagnosed != nil {
		return diagnosed
	}
	v := diagnosis.Diagnosis{Cause: diagnosis.CauseDevice, Ranks: []int{h.Rank()}, Detail: cause.Error()}
	h.monitor.deviceError.Store(&v.Detail)
	h.monitor.wake()
	err := h.brokenBy(&v)
	err.causes = append(err.causes, cause)
	return h.recorder.recordFailure(err)
}

// collect returns what the device has reported, to the caller of the call with that serial.
// pending says whether any call has yet to start its receive half.
func (h *health) collect(ctx context.Context, serial uint64, pending bool) error {
	block := h.control.block.Load()
	if h.failure == nil && block.Broken() {
		if atomic.LoadUint32(&block.Failed) != 0 {
			h.failure = h.recorder.recordFailure(h.stalled(ctx))
		} else if diagnosed := h.monitor.diagnosed.Load(); diagnosed != nil && !pending {
			// A rank that makes its call after the diagnosis may find all headers there, so
			// that no wait fails. A split call is left to fail in its receive half, which
			// poisons the outputs.
			h.failure = h.recorder.recordFailure(diagnosed)
		}
	}
	if h.failure != nil {
		return h.failure
	}
	refusal := h.collectRefusal()
	if refusal == nil {
		return nil
	}
	return refusal.seenFrom(serial)
}

// collectRefusal moves a refusal from the control block to the outcomes, and returns it.
func (h *health) collectRefusal() *Error {
	block := h.control.block.Load()
	reported := atomic.LoadUint32(&block.Refusals)
	if reported == atomic.LoadUint32(&block.Collected) {
		return nil
	}
	err := h.refused(&block.Refusal)
	err.serial = block.Refusal.Serial
	atomic.StoreUint32(&block.Collected, reported)
	h.outcomes.keep(err.serial, err.serial, err)
	return err
}

// unusable returns why the group can make no collective call, if it cannot.
func (h *health) unusable() error {
	if h.closed {
		return ErrClosed
	}
	if h.failure == nil {
		if diagnosed := h.monitor.diagnosed.Load(); diagnosed != nil {
			return diagnosed
		}
	}
	return h.failure
}

// blame fails the group for ranks that have gone or are late, unless it has failed already.
func (h *health) blame(culprits []int) {
	v := diagnosis.Diagnosis{Cause: diagnosis.CauseAbsent, Ranks: culprits, Timeout: h.settings.CollectiveTimeout()}
	for _, graver := range []struct {
		presence cluster.Presence
		cause    diagnosis.Cause
	}{{cluster.Silent, diagnosis.CauseFrozen}, {cluster.Closed, diagnosis.CauseClosed}, {cluster.Dead, diagnosis.CauseDead}} {
		if ranks := slices.DeleteFunc(slices.Clone(culprits), func(rank int) bool {
			return h.member.Peer(rank).Presence != graver.presence
		}); len(ranks) > 0 {
			v.Cause, v.Ranks = graver.cause, ranks
		}
	}
	if v.Cause == diagnosis.CauseAbsent {
		// The late ranks may be in a round, and waiting for this one.
		h.monitor.diagnose(diagnosis.CauseMismatch)
	}
	h.monitor.publish(&v)
}

// fail breaks the group for a collective call that has ended without the awaited ranks, and
// returns the error.
func (h *health) fail(ctx context.Context, awaited []int) error {
	wait := diagnosis.Wait{Missing: diagnosis.SetOf(awaited...)}
	switch m := h.monitor; {
	case h.lifetime.Err() != nil:
		h.failure = ErrClosed
		return h.failure
	case ctx.Err() != nil && m.diagnosed.Load() == nil:
		m.publish(&diagnosis.Diagnosis{Cause: diagnosis.CauseCancelled, Ranks: []int{h.rank}, Awaited: awaited})
		h.failure = h.gaveUp(ctx, wait)
	default:
		h.failure = cmp.Or(m.await(ctx), h.unexplained(wait))
	}
	return h.recorder.recordFailure(h.failure)
}

// keepFailure records the group's failure as the outcome of the calls from first to last, so
// that it outlasts a recovery. If the wait of an earlier call has failed, the range starts
// there.
func (h *health) keepFailure(first, last uint64) {
	if block := h.control.block.Load(); atomic.LoadUint32(&block.Failed) != 0 {
		first = min(first, block.Failure.Serial)
	}
	if first <= last {
		h.outcomes.keep(first, last, h.failure)
	}
}

// afterDevice follows each use of the device with a context. The device aborts its waits when
// the context ends. If no wait has failed for that, the abort is withdrawn, since it would
// otherwise break the group in a later call.
func (h *health) afterDevice(ctx context.Context) {
	if ctx.Err() != nil && h.failure == nil {
		h.control.withdrawAbort()
	}
}
