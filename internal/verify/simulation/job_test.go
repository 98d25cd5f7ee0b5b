package simulation

import (
	"fmt"
	"io"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/membership"
)

// job is one history of commits and recoveries. Faults happen when a peer reaches a stage.
type job struct {
	*world
	// peers has the latest process of each rank, and everyone has all there ever were.
	peers, everyone []*peer
	epochs          []*epoch
	// changes has the ranks that each change was for.
	changes map[membership.ID][]*epoch
	tempo   time.Duration
	// held has the messages that a partition holds up.
	held []func()

	plans []faultPlan
	// injected counts the faults so far by kind, and ending those that are yet to begin or end.
	injected map[string]int
	ending   int
	// disturbed is when a fault last began or ended, or a peer began a recovery.
	disturbed              time.Duration
	refusals, resignations bool
}

// faultPlan has a fault happen when a stage has been reached so many times.
type faultPlan struct {
	kind, stage string
	after       int
}

var (
	faultKinds = []string{"kill", "freeze", "partition", "pause of the job"}
	stages     = []string{
		"prepared", "ready", "applied", "in doubt", "requested", "admitted", "introduced", "listening", "connected",
		"gathering", "accepted", "settled", "recovered",
	}
)

// reach injects the faults that are planned for a stage.
func (p *peer) reach(stage string) {
	p.note(p.rank, "has reached the stage "+stage)
	for i := range p.plans {
		if plan := &p.plans[i]; plan.stage == stage {
			if plan.after--; plan.after == 0 {
				p.seen[plan.kind+" when "+stage]++
				victim := pick(p.world, p, p, p.peers[0], pick(p.world, p.peers...))
				p.later(pick(p.world, 0, p.upTo(2*p.tempo)), func() { p.inject(plan.kind, victim) })
			}
		}
	}
	// Others may run between this stage and the next.
	p.waitUntil(p.clock()+p.upTo(p.tempo/4), func() bool { return false })
}

// later begins or ends a fault.
func (j *job) later(d time.Duration, do func()) {
	j.ending++
	j.after(d, func() {
		j.ending, j.disturbed = j.ending-1, j.now
		do()
	})
}

func (j *job) inject(kind string, victim *peer) {
	// Some faults end just when the others give up, and some outlast every deadline.
	length := pick(j.world, j.upTo(time.Second), membership.Silence+j.upTo(time.Second)-time.Second/2, timeout+j.upTo(time.Second), 3*timeout)
	j.note(victim.rank, "suffers a "+kind+" of %d ms", length.Milliseconds())
	j.injected[kind]++
	switch kind {
	case "kill":
		if !victim.dead {
			victim.kill()
		}
	case "freeze":
		victim.stop()
		j.later(length, victim.proceed)
	case "partition":
		for _, p := range j.peers {
			if p == victim || j.oneIn(3) {
				p.side = j.injected[kind]
			}
		}
		j.later(length, j.heal)
	default:
		for _, p := range j.peers {
			j.later(j.upTo(20*time.Millisecond), p.stop)
			j.later(length+20*time.Millisecond+j.upTo(20*time.Millisecond), p.proceed)
		}
	}
}

func (j *job) heal() {
	held := j.held
	j.held = nil
	for _, p := range j.peers {
		p.side = 0
	}
	for _, arrive := range held {
		arrive()
	}
}

// only reports whether no faults but those of some kinds have happened.
func (j *job) only(kinds ...string) bool {
	return !slices.ContainsFunc(faultKinds, func(kind string) bool { return j.injected[kind] > 0 && !slices.Contains(kinds, kind) })
}

func (j *job) checkCulprits(e *epoch, culprits []int) {
	if j.only("pause of the job") {
		violate("the ranks %v are blamed in epoch %d, though nothing has failed", culprits, e.view.Epoch)
	}
}

// checkDuration requires that each rank which stops answering costs a recovery little more
// than the silence. Ranks that have given up are waited for, and so void the bound.
func (p *peer) checkDuration(start time.Duration) {
	outages := p.injected["freeze"] + 2*p.injected["partition"]
	limit := time.Duration(outages)*membership.Silence + 1500*time.Millisecond
	if took := p.now - max(start, p.disturbed); took > limit && !p.refusals && p.injected["pause of the job"] == 0 {
		violate("rank %d has recovered only %v after the last fault, of %v", p.rank, took, p.injected)
	}
}

// checkEpoch compares a peer that has just recovered with the others that have.
func (p *peer) checkEpoch(e *epoch) {
	for _, other := range p.epochs {
		together := other == e.members[other.rank]
		// A side that has lost a rank can make no round before it has a quorum again.
		if other.ready && !together && other.view.Epoch == e.view.Epoch && other.intact() && e.intact() {
			violate("two sides go on in epoch %d, without the ranks %v and without %v", e.view.Epoch, e.view.Lost, other.view.Lost)
		}
		if other.ready && together {
			p.checkChanges(other.peer, e.view.Epoch)
			other.checkChanges(p, e.view.Epoch)
		}
	}
	for _, rank := range e.view.Lost {
		if !p.everyone[rank].dead && p.only("kill", "pause of the job") {
			violate("rank %d is lost, though it has been running whenever the others were", rank)
		}
	}
}

// checkChanges requires that another peer has applied the changes before an epoch that this
// one has, if it was part of them. A peer that was left out may only differ if the others
// could make up a quorum without any rank that knew of its change.
func (p *peer) checkChanges(other *peer, epoch uint64) {
	if (p.omitted || other.omitted) && (p.resignations || p.injected["kill"] > 0) {
		return
	}
	for _, id := range p.applied {
		if part := p.changes[id][other.rank]; id.Epoch < epoch && part != nil && part.peer == other && !slices.Contains(other.applied, id) {
			violate("rank %d has applied change %d of epoch %d, but rank %d has not", p.rank, id.Number, id.Epoch, other.rank)
		}
	}
}

// checkEnd runs once all faults have ended and all peers are idle.
func (j *job) checkEnd() {
	var living []*peer
	for _, p := range j.peers {
		if !p.dead {
			living = append(living, p)
		}
	}
	for _, p := range living {
		if p.refusal != nil && j.only("kill", "pause of the job") {
			violate("rank %d may not go on, though all others are running or dead: %v", p.rank, p.refusal)
		}
		if j.only("kill") && j.injected["kill"] == 1 && !slices.Equal(p.returned, living[0].returned) {
			violate("after one death, the calls %v have returned on rank %d, but %v on rank %d", p.returned, p.rank, living[0].returned, living[0].rank)
		}
	}
	if j.only("freeze") && j.injected["freeze"] == 1 && len(j.peers) > 2 && len(slices.DeleteFunc(living, func(p *peer) bool { return p.refusal == nil })) > 1 {
		violate("one freeze has cost more than one rank")
	}
}

// reunite has all living peers recover by name, with new processes for the dead.
func (j *job) reunite() {
	var ranks []int
	var contacts []membership.Contact
	for rank, p := range j.peers {
		if ranks = append(ranks, rank); !p.dead {
			contacts = append(contacts, membership.Contact{Rank: rank, Address: p.address})
		}
	}
	if j.plans = nil; contacts == nil {
		return
	}
	j.refusals = true // No bound on the time holds for this recovery.
	for rank, p := range j.peers {
		enter := func() { p.recover(membership.Options{Ranks: ranks}) }
		if p.dead {
			p = j.newPeer(rank)
			enter = func() { p.join(p.node.Join(p.clock(), timeout, contacts)) }
			j.seen["new processes"]++
		} else if p.refusal != nil {
			j.seen["ranks that come back"]++
		}
		p.idle = false
		p.start(func() {
			if enter(); p.refusal != nil || p.epoch.view.Lost != nil || !p.commit() {
				violate("rank %d has not come back: %v", rank, p.refusal)
			}
			p.idle = true
		})
	}
	j.runUntil(j.quiet, 10*timeout)
}

func (j *job) quiet() bool {
	return j.ending == 0 && !slices.ContainsFunc(j.peers, func(p *peer) bool { return !p.dead && !p.idle })
}

// playJob returns the digest of a seed's history, and counts what it has met in seen.
func playJob(seed uint64, log io.Writer, seen map[string]int) (digest uint64, err error) {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 1)), log: log, seen: seen}
	j := &job{world: w, peers: make([]*peer, 2+w.IntN(5)), changes: map[membership.ID][]*epoch{}, tempo: w.tempo(), injected: map[string]int{}}
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case violation:
			err = fmt.Errorf("seed %d, at %v: %s", seed, w.now, cause)
		default:
			err = fmt.Errorf("seed %d crashed at %v: %v\n%s", seed, w.now, cause, debug.Stack())
		}
		for _, p := range j.everyone {
			p.quit()
		}
	}()
	size := len(j.peers)
	for range pick(w, 1, 1, 2, 2, 3, 4) {
		j.plans = append(j.plans, faultPlan{pick(w, faultKinds...), pick(w, stages...), 1 + w.IntN(pick(w, size, 2*size))})
	}
	view, first := membership.View{Addresses: make([]string, size), Hosts: make(membership.Hosts, size)}, make([]*epoch, size)
	for rank := range size {
		p := j.newPeer(rank)
		view.Addresses[rank], first[rank] = p.address, &epoch{peer: p, view: view, members: first}
		p.install(first[rank])
		p.start(p.train)
	}
	// News may still be under way when all are idle, so the history runs until nothing is.
	for end := 100 * timeout; len(w.agenda) > 0; {
		if w.step(); w.now > end {
			violate("the group never comes to rest")
		}
	}
	if !j.quiet() {
		violate("the group hangs")
	}
	j.checkEnd()
	j.reunite()
	return w.digest, nil
}

func TestRecoveryHistories(t *testing.T) {
	if *onlySeed >= 0 {
		if _, err := playJob(uint64(*onlySeed), t.Output(), map[string]int{}); err != nil {
			t.Error(err)
		}
		return
	}
	wanted := []string{
		"refused changes", "changes applied by a recovery", "changes dropped by a recovery", "aborted attempts", "aborted set-ups",
		"ranks that come back", "new processes",
	}
	for _, kind := range faultKinds {
		for _, stage := range stages {
			wanted = append(wanted, kind+" when "+stage)
		}
	}
	playSeeds(t, wanted, func(seen map[string]int) func(uint64) error {
		return func(seed uint64) error {
			_, err := playJob(seed, nil, seen)
			return err
		}
	})
}

func TestOneSeedGivesOneJob(t *testing.T) {
	for seed := range uint64(50) {
		one, _ := playJob(seed, nil, map[string]int{})
		if two, _ := playJob(seed, nil, map[string]int{}); one != two {
			t.Errorf("seed %d gave the histories %#x and %#x", seed, one, two)
		}
	}
}
