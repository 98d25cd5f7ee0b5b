package simulation

import (
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/diagnosis"
	"github.com/shunter-ep/shunter/internal/transport"
)

// faults are what befalls a group: up to three that it must survive, and at most
// one that may break it. Each strikes after some number of the devices' steps.
type faults struct {
	steps   int
	strikes map[int][]func()

	// cause is the verdict that the fatal fault calls for, once it has struck.
	// culprits are the ranks that it has struck, or the ends of the link.
	cause    diagnosis.Cause
	culprits []int
	// losses is how many more pieces the link from the first culprit loses.
	losses int
	// bereaved says that a rank has died, and parted that the group has two sides.
	bereaved, parted bool
}

func (g *group) drawFaults(fatal bool) {
	g.strikes = map[int][]func(){}
	add := func(fault func()) {
		at := 1 + g.IntN(3*len(g.live)*len(g.script))
		g.strikes[at] = append(g.strikes[at], fault)
	}
	if g.oneIn(4) {
		add(g.pause)
	}
	if linked := g.linked(); len(linked) > 0 {
		// Half of the time, two rails of one link fail. One is always left.
		a, b := g.drawLink()
		for _, rail := range g.Perm(len(g.rails))[:g.IntN(len(g.rails))] {
			if g.oneIn(2) {
				a, b = g.drawLink()
			}
			from, to := a, b
			add(func() { g.breakRail(from, to, rail) })
		}
		if fatal {
			add(pick(g.world, g.kill, g.kill, g.freeze, g.stayAway, g.part, g.losePiece, g.loseLink))
		}
	} else if fatal && len(g.live) > 1 {
		add(pick(g.world, g.kill, g.freeze, g.stayAway))
	}
}

// stepped lets the faults of a step strike, unless a wait has failed. A failover
// could then bring the missing piece after all, and leave no trace of the cause.
func (g *group) stepped() {
	if g.inTrouble() {
		return
	}
	g.steps++
	for _, fault := range g.strikes[g.steps] {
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

// pause freezes a rank for less than the deadline.
func (g *group) pause() {
	r := pick(g.world, g.live...)
	r.thaw = g.now + g.upTo(3*time.Second)
	g.note(r.number, "is paused for %d ms", (r.thaw - g.now).Milliseconds())
	g.seen["pauses"]++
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
	g.cause = cause
	return victims
}

func (r *rank) stop() {
	r.halted, r.stopped = true, true
	r.end()
}

func (g *group) kill() {
	g.bereaved = true
	for _, victim := range g.victims(diagnosis.CauseDead) {
		victim.stop()
		for _, r := range g.live {
			// The last messages of a rank on another node get time to arrive.
			grace := 500 * time.Millisecond
			if g.Node[r.number] == g.Node[victim.number] {
				grace = 0
			}
			g.after(grace+g.upTo(time.Millisecond), func() {
				r.board.Gone.Add(victim.number)
				r.poke()
			})
			for rail := range r.ends[victim.number] {
				if victim.ends[r.number][rail].lag = pick(g.world, 0, never); g.buffered {
					r.failRail(victim.number, rail, transport.ErrPeerClosed)
				}
				r.ends[victim.number][rail].doomed = true
			}
		}
	}
}

func (g *group) freeze() {
	for _, r := range g.victims(diagnosis.CauseFrozen) {
		r.stop()
	}
}

// stayAway has ranks make no further call.
func (g *group) stayAway() {
	for _, r := range g.victims(diagnosis.CauseAbsent) {
		r.away = true
	}
}

// part cuts the network and the control plane in two, between nodes.
func (g *group) part() {
	a, b := g.drawLink()
	for node, ranks := range g.nodes {
		if node == g.Node[a.number] || node != g.Node[b.number] && g.oneIn(2) {
			for _, r := range ranks {
				r.side = 1
			}
		}
	}
	g.cause, g.parted = diagnosis.CauseFrozen, true
	g.note(a.number, "is parted from rank %d", int64(b.number))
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
	}
}
