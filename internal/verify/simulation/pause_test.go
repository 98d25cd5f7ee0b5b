package simulation

import (
	"time"

	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// process is a rank's running time, on the product's own clock.
type process struct {
	clock *clock.Clock
	// real is the clock's source, and checkAt the time of its next check.
	real, checkAt time.Duration
	// The latest pause lasts from pausedAt to thaw. The rank has read what the others
	// told it meanwhile only at the time caughtUp.
	pausedAt, thaw, caughtUp time.Duration
}

func (r *rank) startClock() {
	start := r.g.now - 1
	r.checkAt = r.g.now + r.g.upTo(clock.Period)
	r.clock = clock.New(func() time.Duration { return r.real - start })
}

// runningTime makes the checks that have fallen due, and reads the clock.
func (r *rank) runningTime() time.Duration {
	for ; r.checkAt <= r.g.now; r.checkAt += clock.Period {
		r.real = r.checkAt
		r.clock.Check()
	}
	r.real = r.g.now
	return time.Duration(r.clock.Now())
}

func (r *rank) paused() bool { return r.g.now < r.thaw }

// newsTime returns the time up to which the rank has read the gossip.
func (r *rank) newsTime() time.Duration {
	if r.g.now < r.caughtUp {
		return r.pausedAt
	}
	return r.g.now
}

// pauseFor stops the rank's process. Its threads then resume in any order.
func (r *rank) pauseFor(d time.Duration) {
	g := r.g
	r.runningTime()
	r.pausedAt, r.thaw = r.newsTime(), max(r.thaw, g.now+d)
	r.checkAt, r.caughtUp = r.thaw+g.upTo(time.Millisecond), r.thaw+g.upTo(100*time.Millisecond)
	g.note(r.number, "is paused for %d ms", (r.thaw - g.now).Milliseconds())
	g.after(r.thaw-g.now, r.wakeMonitor)
	g.after(r.caughtUp-g.now, r.wakeMonitor)
}

// pause stops one rank for less than the deadline.
func (g *group) pause() {
	pick(g.world, g.live...).pauseFor(g.upTo(3 * time.Second))
	g.slowed = true
	g.seen["pauses"]++
}

// pauseJob stops all ranks, mostly for far longer than the deadline. They neither stop
// nor resume at quite the same moment.
func (g *group) pauseJob() {
	length := g.upTo(5 * timeout)
	for _, r := range g.live {
		g.after(g.delay(r.tempo), func() { r.pauseFor(length + g.upTo(800*time.Millisecond)) })
	}
	switch {
	case length < 2*timeout:
	case g.inTrouble():
		g.seen["pauses of the job in a diagnosis"]++
	default:
		g.seen["pauses of the job past the deadline"]++
	}
}
