package simulation

import (
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
)

// faults are what happens to a group: up to four that it must survive, and at most
// one that may break it. Each happens after some number of the devices' steps.
type faults struct {
	steps int
	due   map[int][]func()

	// cause is the diagnosis that the fatal fault calls for, once it has happened.
	// culprits are the ranks that it has hit, or the ends of the link.
	cause    diagnosis.Cause
	culprits []int
	// firstVictims counts those that it hit at once.
	firstVictims int
	// losses is how many more pieces the link from the first culprit loses.
	losses int
	// anyDied says that a rank has died, partitioned that the group has had two sides since
	// partitionedAt, and disconnected that the connections between those have broken.
	anyDied, partitioned, disconnected bool
	partitionedAt                      time.Duration
	// slowed is set once a fault that must be survived may have made some rank late.
	slowed bool
}

func (g *group) drawFaults(fatal bool) {
	g.due = map[int][]func(){}
	add := func(fault func()) {
		at := 1 + g.IntN(3*len(g.live)*len(g.script))
		g.due[at] = append(g.due[at], fault)
	}
	if g.Shrinks && len(g.live) > 1 && g.oneIn(3) {
		add(g.oversleep)
		return
	}
	if g.oneIn(4) {
		add(g.pause)
	}
	if g.oneIn(4) {
		// The later moments fall into a wait for the culprit of another fault.
		add(func() { g.after(pick(g.world, 0, g.upTo(timeout)), g.pauseJob) })
	}
	if linked := g.linked(); len(linked) > 0 {
		// Half of the time, two rails of one link fail. One is always left.
		a, b := g.drawLink()
		for _, rail := range g.Perm(len(g.rails))[:g.IntN(len(g.rails))] {
			if g.oneIn(2) {
				a, b = g.drawLink()
			}
			from, to := a, b
			add(func() {
				g.slowed = true
				g.breakRail(from, to, rail)
			})
		}
		if fatal {
			add(pick(g.world, g.kill, g.kill, g.freeze, g.beAbsent, g.cancel, g.partition, g.losePiece, g.loseLink))
		}
	} else if fatal && len(g.live) > 1 {
		add(pick(g.world, g.kill, g.freeze, g.beAbsent, g.cancel))
	}
}

// stepped injects the faults of a step, unless a wait has failed. A failover
// could then bring the missing piece after all, and leave no trace of the cause.
// Nor does it after a mask, when the ranks have less time to catch up than a fault may take.
func (g *group) stepped() {
	if g.shrunk {
		g.rouse()
	}
	if g.inTrouble() || g.shrunk {
		return
	}
	g.steps++
	for _, fault := range g.due[g.steps] {
		fault()
	}
}

func (g *group) linked() []*rank {
	return slices.DeleteFunc(slices.Clone(g.live), func(r *rank) bool { return len(r.links) == 0 })
}

func (g *group) drawLink() (from, to *rank) {
	from = pick(g.world, g.linked()...)
	return from, g.ranks[pick(g.world, from.links...).Rank]
}

// breakRail makes a rail slow or lose its writes, in one direction or both, with
// an error or without. A write may land long after its rail has failed.
func (g *group) breakRail(from, to *rank, rail int) {
	near, far := &from.ends[to.number][rail], &to.ends[from.number][rail]
	near.doomed, far.doomed = true, true
	near.lag = max(near.lag, pick(g.world, never, never, 5*time.Second, 5*time.Millisecond, 200*time.Millisecond))
	if g.oneIn(2) {
		far.lag = max(far.lag, near.lag)
	}
	g.note(from.number, "loses rail %d to rank %d, with a lag of %d ns", int64(rail), int64(to.number), int64(near.lag))
	if g.oneIn(2) {
		from.failRail(to.number, rail, errRail)
		if g.oneIn(2) {
			to.failRail(from.number, rail, pick(g.world, errRail, transport.ErrPeerClosed))
		}
	}
}

// victims returns one rank, or sometimes two or a whole node, but never all.
func (g *group) victims(cause diagnosis.Cause) []*rank {
	first := pick(g.world, g.live...)
	victims := pick(g.world, []*rank{first}, []*rank{first}, g.nodes[g.Node[first.number]], slices.Compact([]*rank{first, pick(g.world, g.live...)}))
	victims = victims[:min(len(victims), len(g.live)-1)]
	for _, r := range victims {
		g.culprits = append(g.culprits, r.number)
		g.note(r.number, "is "+string(cause))
	}
	g.cause, g.firstVictims = cause, len(victims)
	return victims
}

func (r *rank) stop() {
	r.stopped, r.stoppedAt = true, r.g.now
	r.end()
}

func (g *group) kill() {
	g.anyDied = true
	for _, victim := range g.victims(diagnosis.CauseDead) {
		victim.die()
	}
}

func (r *rank) die() {
	g := r.g
	r.stop()
	r.spread(func(other *rank) { other.disconnect(r) })
	for _, other := range g.live {
		for rail := range other.ends[r.number] {
			if r.ends[other.number][rail].lag = pick(g.world, 0, never); g.buffered {
				other.failRail(r.number, rail, transport.ErrPeerClosed)
			}
			other.ends[r.number][rail].doomed = true
		}
	}
}

// disconnect tells a rank that its control connection to another has broken.
func (r *rank) disconnect(from *rank) {
	r.monitor.PeerGone(from.number, false)
	r.wakeMonitor()
}

// disturbDiagnosis follows the first failure of a wait. The job may be paused during the
// poll, or its coordinator may go the way of the culprits.
func (g *group) disturbDiagnosis() {
	soon := g.upTo(pick(g.world, 10*time.Millisecond, time.Second))
	switch running := slices.DeleteFunc(slices.Clone(g.live), func(r *rank) bool { return r.stopped }); {
	case !g.oneIn(3):
	case g.oneIn(2):
		g.after(soon, g.pauseJob)
	case len(running) > 1 && len(running) < len(g.live):
		g.after(soon, func() {
			r := running[0]
			g.culprits = append(g.culprits, r.number)
			g.note(r.number, "is "+string(g.cause)+" too")
			g.seen["lost coordinators"]++
			if g.anyDied {
				r.die()
			} else {
				r.stop()
			}
		})
	}
}

func (g *group) freeze() {
	for _, r := range g.victims(diagnosis.CauseFrozen) {
		r.stop()
	}
}

// beAbsent has ranks make no further call.
func (g *group) beAbsent() {
	for _, r := range g.victims(diagnosis.CauseAbsent) {
		r.absent = true
	}
}

// cancel has the callers of ranks give up, in the first wait that lacks a header.
func (g *group) cancel() {
	for _, r := range g.victims(diagnosis.CauseCancelled) {
		r.cancelled, r.controlBlock.Abort = true, 1
		r.poke()
	}
}

// partition cuts the network and the control plane in two, between nodes.
func (g *group) partition() {
	a, b := g.drawLink()
	for node, ranks := range g.nodes {
		if node == g.Node[a.number] || node != g.Node[b.number] && g.oneIn(2) {
			for _, r := range ranks {
				r.side = 1
			}
		}
	}
	g.cause, g.partitioned, g.partitionedAt = diagnosis.CauseFrozen, true, g.now
	g.note(a.number, "is cut off from rank %d", int64(b.number))
	if g.oneIn(2) {
		g.after(g.upTo(timeout), g.sever)
	}
}

// sever has TCP give up on a partition, so that each side takes the other for dead.
func (g *group) sever() {
	g.disconnected = true
	for _, r := range g.live {
		g.note(r.number, "loses its connections to the other side")
		for _, other := range g.live {
			if other.side != r.side {
				r.disconnect(other)
			}
		}
	}
}

// losePiece drops one piece without a trace, which no transport should.
func (g *group) losePiece() {
	from, to := g.drawLink()
	g.cause, g.culprits, g.losses = diagnosis.CauseLink, []int{from.number, to.number}, 1
}

func (g *group) swallows(f *flight) bool {
	if g.losses == 0 || f.Bytes == 0 || f.from.number != g.culprits[0] || f.Peer != g.culprits[1] {
		return false
	}
	g.losses--
	return true
}

// loseLink breaks every rail in one direction.
func (g *group) loseLink() {
	from, to := g.drawLink()
	g.cause, g.culprits = diagnosis.CauseLink, []int{from.number, to.number}
	for rail := range g.rails {
		g.breakRail(from, to, rail)
		from.ends[to.number][rail].lag = never
		// A way back that is only slow makes ranks late that are not the link's ends.
		back := to.ends[from.number][rail].lag
		g.slowed = g.slowed || back > 0 && back != never
	}
}
