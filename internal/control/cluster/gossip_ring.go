package cluster

import (
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/sys/clock"
)

const (
	// ringWait is how long the ring waits for a rank before it also tries the next.
	ringWait = 200 * time.Millisecond
	// shortestRingWait is the least to which that wait is halved when several ranks in a row
	// do not answer, as when a whole host is frozen.
	shortestRingWait = 10 * time.Millisecond
	// maxExtraLinks bounds the links and dials that a rank has past its successor.
	maxExtraLinks = 16
	// dropDelay is how long a rank must respond before the links past it are dropped.
	dropDelay = time.Second
)

// after returns the rank that lies steps further round the ring.
func (m *mesh) after(steps int) int { return m.order[(m.position+steps)%len(m.order)] }

// A ring is the state of keepRing, whose goroutine alone uses it.
type ring struct {
	mesh *mesh
	// watched has the ranks that follow this one and have not gone, up to one that responds.
	// The first is the successor, whose link is never dropped.
	watched  []*watch
	rejected map[int]bool  // These ranks no longer listen.
	wait     time.Duration // How long the last of watched has to answer a dial.
	dialled  clock.Time    // When the latest attempt began.
	wake     chan struct{}
}

// A watch is a rank whose silence this one reports.
type watch struct {
	peer, steps int
	attempt     *attempt // It is nil while other ranks have all the extra links.
	dialled     clock.Time

	// poll is the status poll that the rank was last expected to answer, from the time asked
	// on. Its link had then carried that many heartbeats.
	poll       uint64
	asked      clock.Time
	heartbeats uint64

	// running says that the rank is linked and not silent. responds says that it is not late
	// for a status poll either, which has held from the time since on.
	running, responds bool
	since             clock.Time

	// wakings counts the times that the rank has taken back its silence. Until awakeUntil, the
	// latest of them shows that it is slow and not frozen.
	wakings    uint64
	awakeUntil clock.Time
}

// keepRing keeps a link to the next rank that is still running. So those ranks stay
// connected, and each is watched by another, whichever have gone or frozen. It drops the
// links past a rank that responds again. first is the link to the next rank.
func (m *mesh) keepRing(first *link) {
	successor := &attempt{cancel: func(error) {}}
	successor.link.Store(first)
	r := &ring{mesh: m, rejected: map[int]bool{}, wait: ringWait, wake: make(chan struct{}, 1)}
	r.watched = []*watch{{peer: first.peer, steps: 1, attempt: successor}}
	timer := clock.NewTimer(ringWait)
	defer timer.Stop()
	for m.life.Err() == nil {
		poll, changed := m.gossip.latestPoll()
		if pause, idle := r.update(poll, clock.Now()); idle {
			timer.Stop()
		} else {
			timer.Reset(pause)
		}
		select {
		case <-changed:
		case <-r.wake:
		case <-timer.C:
		case <-m.life.Done():
		}
	}
}

// update makes and drops links. It returns the time until it must be called again, unless
// it is idle until there is news.
func (r *ring) update(poll uint64, now clock.Time) (pause time.Duration, idle bool) {
	r.removeGone()
	pause, idle = ringWait, true
	for _, w := range r.watched {
		if left, owes := w.check(r.mesh, poll, now); owes {
			if idle = false; left > 0 {
				pause = min(pause, left)
			}
		}
	}
	if i := slices.IndexFunc(r.watched, func(w *watch) bool { return w.responds && now.Sub(w.since) >= dropDelay }); i >= 0 {
		for _, w := range r.watched[i+1:] {
			r.mesh.forgetHeartbeats(w.peer)
			w.drop()
		}
		r.watched = r.watched[:i+1]
	}

	if i := slices.IndexFunc(r.watched, func(w *watch) bool { return w.responds }); i >= 0 {
		r.redial(r.watched[:i], now)
		return pause, idle && len(r.watched) == 1
	}
	// More dials would only add to the load that makes a rank slow.
	slow := slices.ContainsFunc(r.watched, func(w *watch) bool {
		return now < w.awakeUntil && r.mesh.gossip.peer(w.peer).Poll >= poll
	})
	if steps := r.nextSteps(); steps < len(r.mesh.order) && !slow {
		r.redial(r.watched[:min(1, len(r.watched))], now)
		return min(pause, r.extend(steps, now)), false
	}
	r.redial(r.watched, now)
	return pause, len(r.watched) == 0
}

func (r *ring) isGone(peer int) bool { return r.rejected[peer] || !r.mesh.gossip.isPresent(peer) }

// removeGone stops watching the ranks that have gone. Their links end by themselves.
func (r *ring) removeGone() {
	r.watched = slices.DeleteFunc(r.watched, func(w *watch) bool {
		if w.attempt != nil && w.attempt.rejected.Load() {
			r.rejected[w.peer] = true
		}
		gone := r.isGone(w.peer)
		if gone && w.attempt != nil {
			w.attempt.cancel(nil)
		}
		return gone
	})
}

// nextSteps returns how far round the ring the next rank to watch lies.
func (r *ring) nextSteps() int {
	steps := 1
	if n := len(r.watched); n > 0 {
		steps = r.watched[n-1].steps + 1
	}
	for steps < len(r.mesh.order) && r.isGone(r.mesh.after(steps)) {
		steps++
	}
	return steps
}

// extend watches one more rank, once the last has had its time. It returns how long to wait.
func (r *ring) extend(steps int, now clock.Time) time.Duration {
	wait := ringWait
	if n := len(r.watched); n > 0 {
		last := r.watched[n-1]
		if left := r.wait - now.Sub(last.dialled); left > 0 && last.steps > 1 {
			return left
		}
		if last.link() == nil {
			wait = max(r.wait/2, shortestRingWait)
		}
	}
	if r.isFull() && !r.dropOldest() {
		return ringWait
	}
	peer := r.mesh.after(steps)
	w := &watch{peer: peer, steps: steps, wakings: r.mesh.wakings(peer)}
	r.watched, r.wait = append(r.watched, w), wait
	r.mesh.expectHeartbeat(w.peer)
	r.dial(w, now)
	return wait
}

// redial dials those of the ranks that have no attempt. If the extra links are too few for
// all, the ranks take turns, so that one which wakes or dies is still found.
func (r *ring) redial(ranks []*watch, now clock.Time) {
	for {
		w := r.nextInTurn(ranks)
		if w == nil || w != r.watched[0] && r.isFull() && (now.Sub(r.dialled) < ringWait || !r.dropOldest()) {
			return
		}
		if r.mesh.gossip.peer(w.peer).Presence == Present && r.mesh.missesHeartbeats(w.peer) {
			r.mesh.expectHeartbeat(w.peer) // It has run again, so another silence must be reported.
		}
		r.dial(w, now)
	}
}

// nextInTurn picks a rank without an attempt: the successor, or else the one that has waited
// longest. Silent ranks come last.
func (r *ring) nextInTurn(ranks []*watch) (next *watch) {
	nextSilent := false
	for i, w := range ranks {
		if w.attempt != nil {
			continue
		}
		if i == 0 {
			return w
		}
		silent := r.mesh.gossip.peer(w.peer).Presence == Silent
		if next == nil || nextSilent && !silent || nextSilent == silent && w.dialled < next.dialled {
			next, nextSilent = w, silent
		}
	}
	return next
}

func (r *ring) dial(w *watch, now clock.Time) {
	role := extraLink
	if w == r.watched[0] {
		role = ringLink
	}
	w.attempt = r.mesh.startAttempt(w.peer, role, r.wake)
	w.dialled, r.dialled = now, now
}

func (r *ring) isFull() bool {
	extra := 0
	for i, w := range r.watched {
		if i > 0 && w.attempt != nil {
			extra++
		}
	}
	return extra >= maxExtraLinks
}

// dropOldest frees an extra link if it can. A running rank keeps its link, since it would
// seem silent without it.
func (r *ring) dropOldest() bool {
	var oldest *watch
	for _, w := range r.watched[1:] {
		if w.attempt != nil && !w.running && (oldest == nil || w.dialled < oldest.dialled) {
			oldest = w
		}
	}
	if oldest != nil {
		oldest.drop()
	}
	return oldest != nil
}

func (w *watch) link() *link {
	if w.attempt == nil {
		return nil
	}
	return w.attempt.link.Load()
}

func (w *watch) drop() {
	if w.attempt != nil {
		w.attempt.drop()
	}
	w.attempt, w.poll, w.running, w.responds = nil, 0, false, false
}

// check finds whether the rank runs and responds. If it owes an answer to a status poll,
// check also returns the time that it has left.
func (w *watch) check(m *mesh, poll uint64, now clock.Time) (left time.Duration, owes bool) {
	l, known := w.link(), m.gossip.peer(w.peer)
	if l != nil {
		// A rank need not answer a poll that is over, so several heartbeats count as an answer.
		heartbeats := l.heartbeats.Load()
		owes = known.Poll < w.poll && heartbeats < w.heartbeats+silentHeartbeats
		if !owes && poll > w.poll {
			w.poll, w.asked, w.heartbeats = poll, now, heartbeats
			owes = known.Poll < poll
		}
		left = ringWait - now.Sub(w.asked)
	}
	if wakings := m.wakings(w.peer); wakings > w.wakings {
		w.wakings, w.awakeUntil = wakings, now.Add((silentHeartbeats+1)*m.heartbeatInterval)
	}
	if !w.responds {
		w.since = now
	}
	w.running = l != nil && known.Presence == Present && !m.missesHeartbeats(w.peer)
	w.responds = w.running && (!owes || left > 0)
	return left, owes
}
