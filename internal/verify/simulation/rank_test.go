package simulation

import (
	"context"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cpu"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// rank gives its device one step at a time, when the scheduler lets it. A wait is
// given only once it will end at once, so that the real clock plays no part.
type rank struct {
	g      *group
	number int
	device *cpu.Device
	tempo  time.Duration

	regions      [2]mem.Addr
	slots        mem.Addr
	mailbox      mem.Ptr[layout.Mailbox]
	control      round.Control
	controlBlock *layout.ControlBlock
	// tables points into the three slices.
	tables  layout.Group
	peers   []layout.Peer
	members []int32
	links   []layout.Link

	caller
	port
	process
	watch
	masking
	sleeper
	// next is the round of the next send.
	next layout.Round
	// wait is the one that the rank is in, since the running time waitStart. blocked
	// says that nothing is scheduled to end it but its deadline.
	wait      *round.Wait
	waitStart time.Duration
	blocked   bool

	// stopped is set once its process has died or frozen for good, at the time stoppedAt.
	// ended is set once the rank makes no more steps.
	stopped, ended bool
	stoppedAt      time.Duration
	// cancelled is set once its caller has given up.
	cancelled bool
	side      int
}

// task is a step of a call.
type task struct {
	*call
	layout.Step
	// last marks the call's very last step.
	last bool
}

func (r *rank) failed() bool { return r.controlBlock.Failed != 0 }

func (r *rank) resume() { r.g.after(r.g.delay(r.tempo), r.advance) }

func (r *rank) end() {
	if !r.ended {
		r.ended = true
		r.g.running--
	}
}

// advance does the rank's next step, unless that is a wait which goes on.
func (r *rank) advance() {
	g := r.g
	switch {
	case r.stopped:
		return
	case r.asleep:
		r.dozed = true
		return
	case r.paused():
		g.after(r.thaw-g.now, r.advance)
		return
	case len(r.tasks) == 0 && !r.plan():
		if g.Shrinks && !r.absent {
			r.reachSafePoint()
		} else {
			r.end()
		}
		return
	}
	t := r.tasks[0]
	if t.Op == layout.OpWait && !r.failed() && !t.refused && t.Runs(t.waves) && !r.await(t) {
		return
	}
	r.tasks = r.tasks[1:]
	r.run(t)
	r.claimed = t.Op == layout.OpClaim || r.claimed && g.shrunk
	if t.last {
		r.finished(t.call)
	}
	if t.Signals&(layout.SignalNode|layout.SignalRelayed) != 0 {
		g.stir(r)
	}
	g.stepped()
	r.resume()
}

func (r *rank) run(t task) {
	sound, n := !r.failed() && !t.refused && t.Runs(t.waves), &t.rounds[t.Wave&1]
	if sound && t.Signals&layout.SignalNode != 0 {
		*n = r.next
		if r.next++; r.next == 0 || r.next == 1<<31 {
			r.g.seen[map[layout.Round]string{0: "round 2^32", 1 << 31: "round 2^31"}[r.next]]++
		}
	}
	if sound && t.Signals&layout.SignalLinks != 0 {
		r.doorbells[n.Slot()] = *n
	}
	r.g.note(r.number, "does op %d in round %d, for wave %d", int64(t.Op), int64(*n), int64(t.Wave))
	if sound {
		r.checkReads(t)
	}
	must(r.device.Run(context.Background(), &t.Call, []layout.Step{t.Step}, device.Queue{}))
	switch {
	case sound && r.failed():
		r.waitFailed()
	case sound && t.Scope == layout.ScopeHeaders:
		if t.waves = 1; t.refuser < 0 {
			most := slices.MaxFunc(t.ids, func(a, b []int64) int { return len(a) - len(b) })
			t.waves = max(int32(len(most)/t.shape.TopK+int(t.Signature().WaveTokens)-1)/t.Signature().WaveTokens, 1)
		}
		if t.waves < t.Waves {
			r.g.seen["calls that need fewer waves"]++
		}
	case sound && t.Op == layout.OpWait:
		if t.Wave == 0 && t.Scope == layout.ScopeAll {
			r.collectRefusal(t.call)
		}
		if !t.refused {
			r.beginReads(t)
		}
	}
}

// await reports whether a wait is over, in whatever way.
func (r *rank) await(t task) bool {
	if r.wait == nil {
		r.wait, r.waitStart = &round.Wait{Group: &r.tables, Kind: t.kind, Scope: t.Scope, Round: t.rounds[t.Wave&1]}, r.runningTime()
	}
	if r.blocked = !r.waitIsOver(); r.blocked {
		return false
	}
	if mailbox, _ := r.wait.Pending(); mailbox == nil {
		r.wait.Hide()
	}
	r.wait = nil
	return true
}

func (r *rank) waitIsOver() bool {
	if mailbox, _ := r.wait.Pending(); mailbox == nil {
		return true
	}
	waited := r.runningTime() - r.waitStart
	r.wait.Show(int64(waited))
	if waited >= r.g.waitTime() || r.controlBlock.Abort != 0 {
		return true
	}
	if !r.g.anyDied && !r.g.disconnected {
		return false
	}
	result, _ := r.wait.Hopeless()
	return result != layout.WaitNone
}

// poke has a blocked rank look at its mailboxes.
func (r *rank) poke() {
	if r.blocked && !r.stopped && !r.paused() && r.waitIsOver() {
		r.blocked = false
		r.resume()
	}
}

// stir tells a rank's node that a header has arrived.
func (g *group) stir(by *rank) {
	for _, r := range g.nodes[g.Node[by.number]] {
		if r.poke(); r.machine.Rung() || slices.Contains(r.controlBlock.Holds[:], layout.HoldDeferred) {
			r.wakeProxy()
		}
	}
}
