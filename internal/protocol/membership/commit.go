package membership

import (
	"bytes"
	"cmp"
	"slices"
	"time"
)

// A change of state that the ranks share is committed in two phases.
//
//  1. Each rank stages the change, so that nothing can keep it from applying it. It then
//     sends all others its offer, which describes the change, and is prepared.
//  2. A rank that has all offers, and finds them equal, adds the change to its log and
//     says that it is ready. It applies the change once a quorum is ready.
//
// A rank that a failure stops in between is in doubt, and keeps what it has staged. In a
// recovery, all ranks take the log that was accepted last. Only when all have that log do
// they apply or drop what they have staged.
//
// This is safe for two reasons. A log holds a change only if every rank has staged it, so
// every rank can apply it. And any later quorum shares a rank with the quorum that was
// ready, or with the ranks of the recovery, so no later recovery decides otherwise.

// Grace is how long a rank goes on with a commit after the group has failed. In that time,
// the last messages of a rank that has died reach either all other ranks or none. So the
// survivors all apply the change or all stay in doubt, unless one of them is held up too.
const Grace = 500 * time.Millisecond

// An ID names a change. Those of one epoch are numbered from 1.
type ID struct{ Epoch, Number uint64 }

func (id ID) compare(other ID) int {
	return cmp.Or(cmp.Compare(id.Epoch, other.Epoch), cmp.Compare(id.Number, other.Number))
}

// A Log says which changes a group keeps. It does not change once it has been handed on.
type Log struct {
	// Accepted is when a rank took this log: at a change, or with the Number 0 at the
	// start of an epoch.
	Accepted ID
	// Latest is the latest change. Missed has, for each rank that took no part in it, the
	// latest in which that rank did.
	Latest ID
	Missed map[int]ID `json:",omitempty"`
}

// latestWith returns the latest change in which a rank took part.
func (l *Log) latestWith(rank int) ID {
	if id, missed := l.Missed[rank]; missed {
		return id
	}
	return l.Latest
}

// Ledger is one rank's part in commits. The zero Ledger has seen none.
type Ledger struct {
	log Log
	// begun is the latest change that this rank has prepared. inDoubt is the same until
	// that is applied or dropped, and then zero.
	begun, inDoubt ID
}

// A Record is what a rank tells the others of its ledger in a recovery.
type Record struct {
	Log Log
	// InDoubt is the change that the rank has staged, if any.
	InDoubt ID
}

// A Settlement is what a recovery has decided.
type Settlement struct {
	// Completed is the latest change, if the recovery applies it on any rank.
	Completed ID
	// Ended is the change on which this rank was in doubt, and is no longer. The rank
	// applies it if Apply is set, and otherwise drops it.
	Ended ID
	Apply bool
}

// Settle is collective among the ranks of a new epoch. gather gives all of them a record, and
// returns theirs by rank. If that fails, the rank stays in doubt, but Completed may be set.
func (l *Ledger) Settle(epoch uint64, rank int, gather func(Record) ([]Record, error)) (s Settlement, _ error) {
	records, err := gather(Record{l.log, l.inDoubt})
	if err != nil {
		return s, err
	}
	l.log = slices.MaxFunc(records, func(a, b Record) int { return a.Log.Accepted.compare(b.Log.Accepted) }).Log
	l.log.Accepted = ID{Epoch: epoch}
	if slices.ContainsFunc(records, func(r Record) bool { return r.InDoubt == l.log.Latest }) {
		s.Completed = l.log.Latest
	}
	// No rank acts on the log before all have it.
	if _, err := gather(Record{}); err != nil {
		return s, err
	}
	s.Ended, l.inDoubt = l.inDoubt, ID{}
	s.Apply = s.Ended != ID{} && l.log.latestWith(rank) == s.Ended
	return s, nil
}

// A Participant is what is known of one rank in a commit.
type Participant struct {
	// Offer is nil until the rank is prepared.
	Offer []byte
	Ready bool
	// Gone is set once it will say nothing more, and Dead if that is because it has died.
	Gone, Dead bool
}

// Outcome says how a commit stands on one rank.
type Outcome byte

// The outcomes. All but Pending are final.
const (
	// Pending waits for another rank's message, or for the time Wake.
	Pending Outcome = iota
	// Apply has the rank apply the change.
	Apply
	// Drop has it drop the change, as all ranks do: the offers differ, or are refusals.
	Drop
	// InDoubt has it keep what it has staged, until a recovery settles the change.
	InDoubt
)

// A Commit is one change on one rank.
type Commit struct {
	ID ID
	// Ready is set once the rank is to tell the others that it is.
	Ready bool
	// Awaited has the ranks that the commit is waiting for.
	Awaited []int
	// Culprits is set once the commit has stalled, to the ranks that have gone or are late.
	// The caller then fails the group.
	Culprits []int
	// Wake is when Step must be called even if no message has arrived.
	Wake time.Duration

	ledger *Ledger
	view   *View
	able   bool
	// failing is set once the grace has begun.
	failing bool
}

// Prepare begins a commit among the ranks of a view. able says whether this rank has
// staged the change. The caller then sends its offer. If the rank is not able, that offer
// must differ from the offer of every rank that is. The rank must not be in doubt.
func (l *Ledger) Prepare(now, timeout time.Duration, v *View, able bool) *Commit {
	if l.begun.Epoch != v.Epoch {
		l.begun = ID{Epoch: v.Epoch}
	}
	l.begun.Number++
	l.inDoubt = l.begun
	return &Commit{ID: l.begun, Wake: now + timeout, ledger: l, view: v, able: able}
}

// Step takes what is known of all ranks, this one included, and whether the group has failed.
func (c *Commit) Step(now time.Duration, ranks []Participant, failed bool) Outcome {
	awaited := c.lacking(ranks, func(p *Participant) bool { return p.Offer == nil })
	if !c.Ready && awaited == nil {
		first := ranks[slices.IndexFunc(ranks, func(p Participant) bool { return p.Offer != nil })].Offer
		if !c.able || c.lacking(ranks, func(p *Participant) bool { return !bytes.Equal(p.Offer, first) }) != nil {
			c.ledger.inDoubt = ID{}
			return Drop
		}
		c.accept()
	}
	if c.Ready {
		awaited = c.lacking(ranks, func(p *Participant) bool { return !p.Ready && !p.Dead })
		if awaited == nil || c.quorumIsReady(ranks) {
			c.ledger.inDoubt = ID{}
			return Apply
		}
	}
	c.Awaited = awaited
	gone := slices.DeleteFunc(slices.Clone(awaited), func(rank int) bool { return !ranks[rank].Gone })
	switch {
	case c.failing && now >= c.Wake:
		return InDoubt
	case c.failing:
		return Pending
	case failed:
	case len(gone) == len(awaited) || len(gone) > 0 && !c.Ready:
		c.Culprits = gone
	case now >= c.Wake:
		c.Culprits = awaited
	default:
		return Pending
	}
	c.failing, c.Wake = true, now+Grace
	return Pending
}

// lacking returns the ranks of the view that match.
func (c *Commit) lacking(ranks []Participant, match func(*Participant) bool) (found []int) {
	for rank := range ranks {
		if match(&ranks[rank]) && c.view.Has(rank) {
			found = append(found, rank)
		}
	}
	return found
}

func (c *Commit) accept() {
	next := Log{Accepted: c.ID, Latest: c.ID, Missed: map[int]ID{}}
	for _, rank := range c.view.Lost {
		next.Missed[rank] = c.ledger.log.latestWith(rank)
	}
	c.ledger.log, c.Ready = next, true
}

func (c *Commit) quorumIsReady(ranks []Participant) bool {
	votes := make([]Vote, len(ranks))
	for rank, p := range ranks {
		s := unknown
		if p.Ready {
			s = onThisSide
		} else if p.Dead {
			s = ended
		}
		votes[rank] = c.view.vote(rank, s)
	}
	return Quorum(votes)
}
