package conformance

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cpu"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// The device of a waiter is rank 0 of four, and the test plays the others. The last
// is on another node, and its headers come through rank 1.
const (
	waitRanks = 4
	waitRound = layout.Round(1<<31 + 2)
	waitPlan  = layout.Named | 7
)

// waitMemory is all that one wait touches.
type waitMemory struct {
	control layout.ControlBlock
	head    layout.Head
	mailbox [waitRanks][layout.Slots]layout.Mailbox
	posted  [waitRanks][layout.Slots]layout.Mailbox
	peers   [waitRanks]layout.Peer
	members [waitRanks - 1]int32
	routes  [waitRanks + 2]layout.Route
	out     [8]uint16
}

// waiter makes a combine without rows, which is only a header and a wait.
type waiter struct {
	*waitMemory
	t      *testing.T
	device device.Device
	gated  int32
	call   layout.Call
	ended  chan error
}

// waitOutcome is how a wait has ended. Rank is the one that a result blames.
type waitOutcome struct {
	Failure, Refusal layout.WaitResult
	Rank             int32
	Missing          []int
	Poisoned         bool
	// Revoked has the ranks that were told of their mask. Cut is set if the other node's rows are given up.
	Revoked []int
	Cut     bool
}

func failed(result layout.WaitResult, rank int32, missing ...int) waitOutcome {
	return waitOutcome{Failure: result, Rank: rank, Missing: missing, Poisoned: true}
}

func refused(result layout.WaitResult, rank int32) waitOutcome {
	return waitOutcome{Refusal: result, Rank: rank, Poisoned: true}
}

func (o waitOutcome) revoking(ranks ...int) waitOutcome {
	o.Revoked = ranks
	return o
}

type waitCase struct {
	name string
	// before runs ahead of the wait, when all headers have arrived and agree. during runs beside it.
	before, during func(*waiter)
	shrinks        bool
	// sumsRanks makes a call that cannot do without a rank.
	sumsRanks bool
	timeout   time.Duration
	want      waitOutcome
}

func (w *waiter) mailboxOf(rank int) *layout.Mailbox  { return &w.mailbox[rank][waitRound.Slot()] }
func (w *waiter) header(rank int) *layout.FixedHeader { return &w.mailboxOf(rank).Header.Fixed }
func (w *waiter) tag(rank int, tag uint32)            { atomic.StoreUint32(&w.mailboxOf(rank).Tag, tag) }
func (w *waiter) arrive(rank int)                     { w.tag(rank, waitRound.Tag()) }

func (w *waiter) evict(ranks ...int) {
	var evicted layout.ActiveMask
	for _, rank := range ranks {
		evicted.Excluded.Add(rank)
		evicted.Unroutable.Add(rank)
	}
	w.control.ActiveMask.Merge(&evicted)
}

// stalledOn returns once the control block shows that the wait lacks a rank.
func (w *waiter) stalledOn(rank int) {
	for stall := &w.control.Stall; atomic.LoadUint32(&stall.Waiting) == 0 || !stall.Missing.Has(rank); time.Sleep(time.Millisecond) {
		if len(w.ended) > 0 {
			w.t.Errorf("the wait has ended without showing that it lacks rank %d", rank)
			return
		}
	}
}

func withheld(ranks ...int) func(*waiter) {
	return func(w *waiter) {
		for _, rank := range ranks {
			w.tag(rank, 0)
		}
	}
}

// overwriting has rank 1's header change after it was seen, just before that of rank 2 comes.
func overwriting(tag uint32, kind layout.Kind, then func(*waiter)) func(*waiter) {
	return func(w *waiter) {
		w.stalledOn(2)
		w.tag(1, tag)
		w.header(1).Signature.Kind = kind
		if w.arrive(2); then != nil {
			w.stalledOn(1)
			then(w)
		}
	}
}

func waitCases() []waitCase {
	const short = 300 * time.Millisecond
	leave := func(w *waiter) { w.control.Gone.Add(1) }
	fault := func(code layout.FaultCode, rank int) func(*waiter) {
		return func(w *waiter) { w.header(rank).Fault.Code = code }
	}
	otherKind := func(w *waiter) { w.header(2).Signature.Kind = layout.KindDispatch }
	mask := func(rank int) func(*waiter) { return func(w *waiter) { w.evict(rank) } }
	// writing has rank 2 masked in the middle of its rows for a round.
	writing := func(r layout.Round) func(*waiter) {
		return func(w *waiter) {
			w.mailbox[2][r.Slot()] = layout.Mailbox{Tag: (r - layout.Slots).Tag(), Intent: r.Tag()}
			w.evict(2)
		}
	}
	absence := func(w *waiter) { w.header(3).Absence = 1 }
	alone := func(w *waiter) { w.control.ActiveMask.Alone = 1; w.evict(1, 2, 3) }
	var passed waitOutcome
	both := func(a, b func(*waiter)) func(*waiter) { return func(w *waiter) { a(w); b(w) } }
	return []waitCase{
		{name: "all agree"},
		{name: "tokens may differ", before: func(w *waiter) { w.header(1).Tokens = 9 }},
		{name: "a late header", before: withheld(3), during: func(w *waiter) { w.stalledOn(3); w.arrive(3) }},
		{name: "a rank has gone after its header", before: leave},

		{name: "another kind", before: otherKind, want: refused(layout.WaitMismatch, 2)},
		{name: "another last field", before: func(w *waiter) { w.header(3).Signature.WaveTokens++ }, want: refused(layout.WaitMismatch, 3)},
		{name: "another plan", before: func(w *waiter) { w.header(1).Plan++ }, want: refused(layout.WaitMismatch, 1)},
		{name: "another group's plan", before: func(w *waiter) { w.header(1).Plan += 1 << 60 }, want: refused(layout.WaitMismatch, 1)},
		{name: "the lowest refusal", before: both(fault(layout.FaultBadID, 3), fault(layout.FaultReason, 2)), want: refused(layout.WaitRefused, 2)},
		{name: "a refusal outweighs a mismatch", before: both(otherKind, fault(layout.FaultStale, 3)), want: refused(layout.WaitRefused, 3)},
		{name: "a plan is not ready", before: fault(layout.FaultUndispatched, 1), want: refused(layout.WaitRefused, 1)},
		{name: "a mismatch outweighs that", before: both(otherKind, fault(layout.FaultUndispatched, 1)), want: refused(layout.WaitMismatch, 2)},

		{name: "the deadline", before: withheld(1, 2), timeout: short, want: failed(layout.WaitTimeout, 0, 1, 2)},
		{name: "an earlier round's tag", before: func(w *waiter) { w.tag(2, (waitRound - layout.Slots).Tag()) }, timeout: short, want: failed(layout.WaitTimeout, 0, 2)},
		{name: "an abort", before: withheld(2), during: func(w *waiter) { w.stalledOn(2); atomic.StoreUint32(&w.control.Abort, 1) }, want: failed(layout.WaitAborted, 0, 2)},
		{name: "a rank has gone", before: both(withheld(1), leave), want: failed(layout.WaitGone, 1, 1)},
		{name: "a relay has gone", before: both(withheld(3), leave), want: failed(layout.WaitGone, 1, 3)},

		{name: "a rank is masked", shrinks: true, before: withheld(2), during: func(w *waiter) { w.stalledOn(2); w.evict(2) }, want: passed.revoking(2)},
		{name: "a masked rank's header is not read", shrinks: true, before: both(otherKind, mask(2)), want: passed.revoking(2)},
		{name: "a mask excuses no other", shrinks: true, before: both(withheld(1, 2), mask(2)), timeout: short, want: failed(layout.WaitTimeout, 0, 1)},
		{name: "a sum by rank needs all", shrinks: true, sumsRanks: true, before: both(withheld(2), mask(2)), want: failed(layout.WaitGone, 0).revoking(2)},
		{name: "a masked rank is writing this round", shrinks: true, before: writing(waitRound), want: passed.revoking(2)},
		{name: "it is writing a later round", shrinks: true, before: writing(waitRound + 2), want: passed.revoking(2)},
		{name: "its slot is due for reuse", shrinks: true, before: writing(waitRound - 2), want: failed(layout.WaitGone, 2).revoking(2)},
		{name: "it has died meanwhile", shrinks: true, before: both(writing(waitRound-2), func(w *waiter) { w.control.Dead.Add(2) }), want: passed.revoking(2)},
		{name: "it has ended its rows", shrinks: true, want: passed.revoking(2), before: both(writing(waitRound-2), func(w *waiter) {
			w.mailbox[2][(waitRound - 2).Slot()].Tag = (waitRound - 2).Tag()
		})},
		{name: "a masked rank waits until its node knows", shrinks: true, before: both(withheld(1, 2), alone), want: waitOutcome{Cut: true}, during: func(w *waiter) {
			w.stalledOn(1)
			w.control.Out.Add(1)
			w.stalledOn(2)
			atomic.StoreUint32(&w.mailbox[2][0].Intent, layout.Revoked)
		}},
		{name: "and until its writes have ended", shrinks: true, before: both(withheld(3), alone), want: waitOutcome{Cut: true}, during: func(w *waiter) {
			w.stalledOn(3)
			w.control.Out.Add(3)
		}},
		{name: "this rank's relay is masked", shrinks: true, before: mask(3), want: waitOutcome{Cut: true}},
		{name: "it has masked a rank that this one has not", shrinks: true, before: absence, want: waitOutcome{Cut: true}},
		{name: "and sums by rank", shrinks: true, sumsRanks: true, before: absence, want: waitOutcome{Failure: layout.WaitGone, Poisoned: true, Cut: true}},

		{name: "a wiped header", before: withheld(2), during: overwriting(0, 0, leave), want: failed(layout.WaitGone, 1, 1)},
		{name: "a later round's header", before: withheld(2), during: overwriting((waitRound + layout.Slots).Tag(), layout.KindDispatch, leave), want: failed(layout.WaitGone, 1, 1)},
		{name: "a wiped header of a masked rank", shrinks: true, before: withheld(2), during: overwriting(0, 0, mask(1)), want: passed.revoking(1)},
		{name: "a change within the round", before: withheld(2), during: overwriting(waitRound.Tag(), layout.KindDispatch, nil), want: refused(layout.WaitMismatch, 1)},
	}
}

func newWaiter(t *testing.T, p path) *waiter {
	w := &waiter{t: t}
	var err error
	if p.GPU {
		w.device, err = cuda.Open(cuda.Options{Kernels: p.Kernels, Ordinal: new(0), Crowded: true})
	} else {
		w.device, err = cpu.Open(p.Kernels)
	}
	check(t, err)
	t.Cleanup(func() { check(t, w.device.Close()) })
	bytes := mem.Align(mem.SizeOf[waitMemory](), 16<<10)
	segment, err := device.HostSegment(shm.Create(bytes))
	check(t, err)
	segment, err = w.device.Pin(segment, bytes)
	check(t, err)
	t.Cleanup(func() { check(t, segment.Close()) })
	w.waitMemory = mem.At[waitMemory](segment.Addr())
	return w
}

// prepare starts the device, with the headers of the other ranks in place.
func (w *waiter) prepare(c waitCase) {
	*w.waitMemory = waitMemory{head: layout.Head{Name: waitPlan, Dispatched: 1}, members: [...]int32{0, 1, 2}}
	w.call = layout.Call{Waves: 1, Hidden: int32(len(w.out)), Out: mem.Of(w.out[:]), Plan: layout.Plan{Tokens: 1, Head: mem.Ptr[layout.Head](mem.AddrOf(&w.head))}}
	*w.call.Signature() = layout.Signature{Kind: layout.KindCombine, Flags: layout.SumRanks.If(c.sumsRanks), TopK: 1, RowBytes: 2 * w.call.Hidden, WaveTokens: 1}
	for rank := range waitRanks {
		w.peers[rank] = layout.Peer{Local: int32(rank), Via: int32(rank), Channel: -1, Mailbox: mem.PtrTo(w.mailbox[rank][:]), Post: mem.PtrTo(w.posted[rank][:])}
		*w.mailboxOf(rank) = layout.Mailbox{Tag: waitRound.Tag(), Header: layout.Header{Fixed: layout.FixedHeader{Signature: *w.call.Signature(), Plan: waitPlan}}}
	}
	w.peers[0].Post, *w.mailboxOf(0) = w.peers[0].Mailbox, layout.Mailbox{}
	w.peers[3] = layout.Peer{Node: 1, Via: 1, Mailbox: w.peers[3].Mailbox}
	g := &layout.Group{
		Ranks: waitRanks, Nodes: 2, NodeSize: waitRanks - 1, Gated: w.gated, TimeoutNs: int64(time.Minute),
		Peers: mem.PtrTo(w.peers[:]), Members: mem.PtrTo(w.members[:]), ControlBlock: mem.Ptr[layout.ControlBlock](mem.AddrOf(&w.control)),
	}
	if c.shrinks {
		g.Shrinks, w.call.Geometry.Channels, w.call.Plan.Routes = 1, 1, mem.PtrTo(w.routes[:])
		*g.OwnRoute(&w.call, 1) = layout.NewRoute(3, 0)
	}
	if c.timeout != 0 {
		g.TimeoutNs = int64(c.timeout)
	}
	check(w.t, w.device.Start(g, waitRound, func() {}))
	if c.before != nil {
		c.before(w)
	}
}

// run makes the call, and returns how its wait has ended.
func (w *waiter) run(during func(*waiter)) (got waitOutcome) {
	ctx, q := context.Background(), device.Queue{Stream: w.device.Stream()}
	w.ended = make(chan error, 1)
	go func() {
		err := w.device.Run(ctx, &w.call, []layout.Step{{Signals: layout.SignalNode}, {Op: layout.OpWait, Last: 1}}, q)
		if err == nil {
			err = w.device.Sync(ctx, q.Stream)
		}
		w.ended <- err
	}()
	if during != nil {
		during(w)
	}
	err := <-w.ended
	w.device.Stop(ctx)
	check(w.t, err)
	_, err = w.device.Detach()
	check(w.t, err)
	if report := &w.control.Failure; w.control.Failed != 0 {
		got.Failure, got.Rank, got.Missing = report.Result, report.Rank, slices.Collect(diagnosis.Set(report.Missing[:]).Below(waitRanks))
	}
	if report := &w.control.Refusal; w.control.Refusals != 0 {
		got.Refusal, got.Rank = report.Result, report.Rank
	}
	for rank := range waitRanks {
		// A rank that has timed out reads no slot again, so it need tell nobody.
		if w.posted[rank][0].Intent == layout.Revoked && got.Failure != layout.WaitTimeout {
			got.Revoked = append(got.Revoked, rank)
		}
	}
	got.Cut = w.call.Plan.Routes != 0 && w.routes[waitRanks+1] == 0
	if w.control.Stall.Waiting != 0 {
		w.t.Error("the control block still shows the wait")
	}
	got.Poisoned = !slices.ContainsFunc(w.out[:], func(v uint16) bool { return v != layout.NaN })
	return got
}

// TestWaits runs one table through the CPU's wait, the kernel, and the kernel behind a gate.
func TestWaits(t *testing.T) {
	onPaths(t, func(p path) bool { return p.leads() || p.realGPU() }, func(t *testing.T, p path) {
		w := newWaiter(t, p)
		for w.gated = 0; w.gated <= by[int32](p, 0, 1, 1); w.gated++ {
			for _, c := range waitCases() {
				t.Run(fmt.Sprint(c.name, []string{"", ", gated"}[w.gated]), func(t *testing.T) {
					w.t = t
					w.prepare(c)
					start := time.Now()
					if got := w.run(c.during); !reflect.DeepEqual(got, c.want) || time.Since(start) < c.timeout {
						t.Errorf("wanted %+v, got %+v after %v", c.want, got, time.Since(start))
					}
				})
			}
		}
		if p.GPU {
			w.gated = 0
			t.Run("the host stands still", func(t *testing.T) { w.t = t; w.outlastsAPause() })
		}
	})
}

// outlastsAPause has a kernel spin past its deadline while its host's clock stands still.
func (w *waiter) outlastsAPause() {
	const timeout = 200 * time.Millisecond
	w.prepare(waitCase{before: withheld(2), timeout: timeout})
	// A device that has stopped still runs what it is given, but no longer shows the time.
	w.device.Stop(context.Background())
	w.control.Abort = 0
	got := w.run(func(w *waiter) {
		w.stalledOn(2)
		if time.Sleep(3 * timeout); atomic.LoadUint32(&w.control.Failed) != 0 {
			w.t.Error("the wait has expired during the pause")
		}
		for ; len(w.ended) == 0; time.Sleep(time.Millisecond) {
			atomic.AddUint32(&w.control.ClockMs, 10)
		}
	})
	if want := failed(layout.WaitTimeout, 0, 2); !reflect.DeepEqual(got, want) {
		w.t.Errorf("wanted %+v, got %+v", want, got)
	}
}
