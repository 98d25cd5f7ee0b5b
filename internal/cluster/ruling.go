package cluster

import (
	"errors"
	"fmt"
	"slices"
)

// The reasons for which a muster turns a rank away for good.
var (
	// ErrExcluded means that the group has gone on without this rank.
	ErrExcluded = errors.New("the group has gone on without this rank")
	// ErrNoQuorum means that too few ranks came to rule out a second group.
	ErrNoQuorum = errors.New("too few ranks are left to go on")
)

// A Wish says whom a rank wants in the next epoch. The zero Wish takes all who
// come, and waits for those of the present epoch that are running.
type Wish struct {
	// Ranks, if there are any, are waited for, and no others are taken. They need no quorum.
	Ranks []int `json:",omitempty"`
	// Skip has ranks that are not waited for.
	Skip []int `json:",omitempty"`
	// Readmit also waits for lost ranks that are running.
	Readmit bool `json:",omitempty"`
}

// Check returns why a rank of a group of that size cannot have the wish, or nil.
func (w *Wish) Check(self, size int) error {
	for _, rank := range w.Ranks {
		if rank < 0 || rank >= size {
			return fmt.Errorf("it names rank %d, but the ranks run from 0 to %d", rank, size-1)
		}
	}
	if len(w.Ranks) > 0 && !slices.Contains(w.Ranks, self) {
		return fmt.Errorf("it names the ranks %v, but not itself; close a rank that is not to go on", w.Ranks)
	}
	return nil
}

// An application asks for a place in the next epoch.
type application struct {
	Rank int
	Wish
	// Door is empty for a new process, which has neither a View nor Nodes.
	Door     string
	View     view
	Nodes    []int
	Resigned bool
	// WaitMs is for how much longer the applicant would wait for running ranks.
	WaitMs int64

	// overdue is set by the chair once that time is up.
	overdue bool
}

func (a *application) isNew() bool { return a.Door == "" }

// patient reports whether it would wait for a group that has gone on without it.
func (a *application) patient() bool { return a.isNew() || a.Readmit || len(a.Ranks) > 0 }

// standing is that of an applicant which is not new.
func (a *application) standing() standing {
	if a.Resigned {
		return resigned
	}
	return allied
}

// A standing is what a chair has learned at the door of a rank.
type standing byte

const (
	unknown standing = iota
	silent
	ended
	running
	// unwilling is for a rank that was asked to resign, but is applying elsewhere,
	// or is going on without the applicants.
	unwilling
	resigned
	// allied is for a rank of the side that is counting. No door says that.
	allied
)

// A muster is all that a chair knows at one moment.
type muster struct {
	chair int
	// view is the latest of which anyone has told.
	view         view
	applications []*application
	standings    []standing
}

// A ruling is what a chair does next. The zero ruling waits.
type ruling struct {
	// yields is set if all are to go to the door of the rank better instead.
	yields bool
	better int
	// resign has the ranks that are to be asked to resign, for the claimants' sake.
	resign, claimants []int
	refused           map[*application]error
	// admitted, in rank order, make up the epoch next.
	admitted []*application
	next     view
}

// rule does no I/O and reads no clock.
func (m *muster) rule() (r ruling) {
	r.refused = map[*application]error{}
	holders, sponsors := m.sort(r.refused)
	for rank, s := range m.standings {
		// Nobody looks for a rank that is void.
		better := rank < m.chair || rank != m.chair && slices.Contains(m.view.Void, m.chair)
		if better && s >= running && (holders[rank] == nil || holders[rank].isNew()) {
			return ruling{yields: true, better: rank}
		}
	}
	namers := sponsors
	if len(namers) == 0 {
		namers = slices.DeleteFunc(slices.Clone(holders), func(a *application) bool { return a == nil || a.isNew() })
	}
	switch named, err := m.named(namers); {
	case err != nil:
		refuseAll(r.refused, namers, err)
	case named != nil:
		m.ruleOnNamed(&r, named, holders, namers)
	case len(sponsors) > 0:
		m.ruleByVote(&r, holders, sponsors)
	case m.allAreHere(holders):
		m.admit(&r, holders)
	}
	for _, a := range holders {
		if a == nil || r.refused[a] != nil || slices.Contains(r.admitted, a) || slices.Contains(sponsors, a) {
			continue
		}
		if a.overdue || len(sponsors) == 0 && !a.patient() && !m.view.has(a.Rank) {
			r.refused[a] = m.notAdmitted(a)
		}
	}
	return r
}

// sort returns the applicant for each place, and those of them who can begin an
// epoch: they have a vote and are part of the present one.
func (m *muster) sort(refused map[*application]error) (holders, sponsors []*application) {
	holders = make([]*application, len(m.standings))
	for _, a := range m.applications {
		rival := holders[a.Rank]
		switch {
		case !a.isNew() && a.Door != m.view.Doors[a.Rank]:
			refused[a] = fmt.Errorf("%w: another process has taken the place of rank %d", ErrExcluded, a.Rank)
		case a.isNew() && rival != nil:
			refused[a] = m.taken(a)
		default:
			if holders[a.Rank] = a; rival != nil {
				refused[rival] = m.taken(rival)
			}
		}
	}
	for _, a := range holders {
		if a != nil && !a.isNew() && !a.Resigned && m.view.has(a.Rank) {
			sponsors = append(sponsors, a)
		}
	}
	return holders, sponsors
}

// allAreHere reports whether a rank of the present epoch has applied, and all others
// have too or can never go on. Nobody then needs a vote, since there is no other side.
func (m *muster) allAreHere(holders []*application) (some bool) {
	for rank, a := range holders {
		if a != nil && !a.isNew() {
			some = some || m.view.has(rank)
		} else if m.standings[rank] != ended && !slices.Contains(m.view.Void, rank) {
			return false
		}
	}
	return some
}

func (m *muster) taken(a *application) error {
	return fmt.Errorf("another process holds or wants the place of rank %d; give each process its own rank", a.Rank)
}

func (m *muster) notAdmitted(a *application) error {
	if a.patient() {
		return fmt.Errorf("%w: its ranks did not recover with rank %d in time; have them recover, naming this rank among the others", ErrExcluded, a.Rank)
	}
	return fmt.Errorf("%w: to bring rank %d back, recover on all ranks and name it among them", ErrExcluded, a.Rank)
}

// named returns the ranks that the applicants name, if any does.
func (m *muster) named(namers []*application) ([]int, error) {
	var first *application
	for _, a := range namers {
		switch {
		case len(a.Ranks) == 0:
		case first == nil:
			first = a
		case !slices.Equal(a.Ranks, first.Ranks):
			return nil, fmt.Errorf("%s names the ranks %v, but %s names %v; name the same on all ranks",
				m.view.Hosts.one(first.Rank), first.Ranks, m.view.Hosts.one(a.Rank), a.Ranks)
		}
	}
	if first == nil {
		return nil, nil
	}
	return first.Ranks, nil
}

func (m *muster) ruleOnNamed(r *ruling, named []int, holders, namers []*application) {
	missing := slices.DeleteFunc(slices.Clone(named), func(rank int) bool { return holders[rank] != nil })
	if len(missing) > 0 {
		if anyOverdue(namers) {
			refuseAll(r.refused, namers, fmt.Errorf("%s did not come to the recovery in time; look at the output there, or name other ranks", m.view.Hosts.many(missing)))
		}
		return
	}
	r.next = view{Epoch: m.view.Epoch + 1}
	for rank, a := range holders {
		if slices.Contains(named, rank) {
			r.admitted = append(r.admitted, a)
			continue
		}
		// The caller answers for it that the others do not go on.
		r.next.Lost, r.next.Void = append(r.next.Lost, rank), append(r.next.Void, rank)
		if a != nil {
			r.refused[a] = fmt.Errorf("%w: rank %d is not among the ranks %v that were named", ErrExcluded, rank, named)
		}
	}
}

func (m *muster) ruleByVote(r *ruling, holders, sponsors []*application) {
	var wish Wish
	for _, a := range sponsors {
		wish.Skip, wish.Readmit = append(wish.Skip, a.Skip...), wish.Readmit || a.Readmit
		r.claimants = append(r.claimants, a.Rank)
	}
	overdue, votes := anyOverdue(sponsors), make([]Vote, len(holders))
	// awaited is set if a rank that is wanted may yet come, and open if a vote may yet change.
	var awaited, open bool
	for rank, a := range holders {
		wanted := wish.Readmit || m.view.has(rank) && !slices.Contains(wish.Skip, rank)
		s, applied := m.standings[rank], a != nil && !a.isNew()
		if applied {
			s = a.standing()
		}
		switch votes[rank] = m.view.vote(rank, s); {
		case applied, s == ended, slices.Contains(m.view.Void, rank):
		case s == unknown:
			awaited, open = awaited || wanted, true
		case s >= running && wanted && !overdue:
			awaited = true
		case s == unwilling:
			r.resign, open = append(r.resign, rank), open || !overdue
		case s == running:
			r.resign, open = append(r.resign, rank), true
		}
	}
	switch quorum := Quorum(votes); {
	case awaited, open && !quorum:
	case quorum:
		m.admit(r, holders)
	default:
		refuseAll(r.refused, sponsors, NoQuorum(votes, m.view.Hosts))
	}
}

func (m *muster) admit(r *ruling, holders []*application) {
	r.next = view{Epoch: m.view.Epoch + 1}
	for rank, a := range holders {
		if a != nil {
			r.admitted = append(r.admitted, a)
			continue
		}
		r.next.Lost = append(r.next.Lost, rank)
		if s := m.standings[rank]; s == ended || slices.Contains(m.view.Void, rank) {
			r.next.Void = append(r.next.Void, rank)
		}
	}
}

func anyOverdue(applications []*application) bool {
	return slices.ContainsFunc(applications, func(a *application) bool { return a.overdue })
}

func refuseAll(refused map[*application]error, applications []*application, reason error) {
	for _, a := range applications {
		refused[a] = reason
	}
}
