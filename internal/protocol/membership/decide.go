package membership

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// The reasons for which a coordinator turns a rank away for good.
var (
	// ErrExcluded means that the group has gone on without this rank.
	ErrExcluded = errors.New("the group has gone on without this rank")
	// ErrNoQuorum means that too few ranks came to rule out a second group.
	ErrNoQuorum = errors.New("too few ranks are left to go on")
)

// A Request asks for a place in the next epoch.
type Request struct {
	Rank int
	Options
	// Address is empty for a new process, which has neither a View nor Nodes.
	Address  string
	View     View
	Nodes    []int
	Resigned bool
	// Wait is for how much longer the rank would wait for those that are running.
	Wait time.Duration

	// overdue is set by the coordinator once that time is up.
	overdue bool
}

// fits reports whether the request is one for a group of that size.
func (r *Request) fits(size int) bool {
	switch {
	case r == nil || !within(size, r.Rank):
		return false
	case r.isNew():
		return r.View.Epoch == 0 && len(r.Ranks) == 0
	}
	return r.Check(r.Rank, size) == nil && r.View.fits(size) && len(r.Nodes) == size
}

func (r *Request) isNew() bool { return r.Address == "" }

// patient reports whether the rank would wait for a group that has gone on without it.
func (r *Request) patient() bool { return r.isNew() || r.Readmit || len(r.Ranks) > 0 }

// state returns how the sender of the request counts in a vote. The sender must not be a
// new process.
func (r *Request) state() peerState {
	if r.Resigned {
		return resigned
	}
	return onThisSide
}

// A peerState is what a probe has found out about a rank.
type peerState byte

const (
	unknown peerState = iota
	silent
	ended
	running
	// unwilling is for a rank that was asked to resign, but has a request elsewhere,
	// or is going on without the side that asked.
	unwilling
	// resigned is for a rank that has given up its vote until some side admits it.
	resigned
	// onThisSide is for a rank of the side that is counting. No probe finds that.
	onThisSide
)

// knowledge is all that a coordinator knows at one moment.
type knowledge struct {
	coordinator int
	// view is the latest of which anyone has told.
	view     View
	requests []*Request
	states   []peerState
}

// A decision is what a coordinator does next. The zero decision waits.
type decision struct {
	// redirects is set if all are to send their requests to the rank better instead.
	redirects bool
	better    int
	// resign has the ranks that are to be asked to resign, for the sake of those in side.
	resign, side []int
	refused      map[*Request]error
	// admitted, in rank order, make up the epoch next.
	admitted []*Request
	next     View
}

func (k *knowledge) decide() (d decision) {
	d.refused = map[*Request]error{}
	byRank, voters := k.sort(d.refused)
	for rank, s := range k.states {
		// No rank sends its request to a void rank, so a void coordinator gives way to any other.
		better := rank < k.coordinator || rank != k.coordinator && slices.Contains(k.view.Void, k.coordinator)
		if better && s >= running && (byRank[rank] == nil || byRank[rank].isNew()) {
			return decision{redirects: true, better: rank}
		}
	}
	naming := voters
	if len(naming) == 0 {
		naming = slices.DeleteFunc(slices.Clone(byRank), func(r *Request) bool { return r == nil || r.isNew() })
	}
	switch named, err := k.named(naming); {
	case err != nil:
		refuseAll(d.refused, naming, err)
	case named != nil:
		k.decideOnNamed(&d, named, byRank, naming)
	case len(voters) > 0:
		k.decideByVote(&d, byRank, voters)
	case k.allAreHere(byRank):
		k.admit(&d, byRank)
	}
	for _, r := range byRank {
		if r == nil || d.refused[r] != nil || slices.Contains(d.admitted, r) || slices.Contains(voters, r) {
			continue
		}
		if r.overdue || len(voters) == 0 && !r.patient() && !k.view.Has(r.Rank) {
			d.refused[r] = k.notAdmitted(r)
		}
	}
	return d
}

// sort returns the request for each rank, and those of them that can begin an
// epoch: they have a vote and are part of the present one.
func (k *knowledge) sort(refused map[*Request]error) (byRank, voters []*Request) {
	byRank = make([]*Request, len(k.states))
	for _, r := range k.requests {
		rival := byRank[r.Rank]
		switch {
		case !r.isNew() && r.Address != k.view.Addresses[r.Rank]:
			refused[r] = fmt.Errorf("%w: another process has taken the place of rank %d", ErrExcluded, r.Rank)
		case r.isNew() && rival != nil:
			refused[r] = k.taken(r)
		default:
			if byRank[r.Rank] = r; rival != nil {
				refused[rival] = k.taken(rival)
			}
		}
	}
	for _, r := range byRank {
		if r != nil && !r.isNew() && !r.Resigned && k.view.Has(r.Rank) {
			voters = append(voters, r)
		}
	}
	return byRank, voters
}

// allAreHere reports whether a rank of the present epoch has sent a request, and every
// other rank has too or can never go on. No vote is needed then, since there is no other
// side.
func (k *knowledge) allAreHere(byRank []*Request) (some bool) {
	for rank, r := range byRank {
		if r != nil && !r.isNew() {
			some = some || k.view.Has(rank)
		} else if k.states[rank] != ended && !slices.Contains(k.view.Void, rank) {
			return false
		}
	}
	return some
}

func (k *knowledge) taken(r *Request) error {
	return fmt.Errorf("another process holds or wants the place of rank %d; give each process its own rank", r.Rank)
}

func (k *knowledge) notAdmitted(r *Request) error {
	if r.patient() {
		return fmt.Errorf("%w: its ranks did not recover with rank %d in time; have them recover, naming this rank among the others", ErrExcluded, r.Rank)
	}
	return fmt.Errorf("%w: to bring rank %d back, recover on all ranks and name it among them", ErrExcluded, r.Rank)
}

// named returns the ranks that the requests name, if any does.
func (k *knowledge) named(naming []*Request) ([]int, error) {
	var first *Request
	for _, r := range naming {
		switch {
		case len(r.Ranks) == 0:
		case first == nil:
			first = r
		case !slices.Equal(r.Ranks, first.Ranks):
			return nil, fmt.Errorf("%s names the ranks %v, but %s names %v; name the same on all ranks",
				k.view.Hosts.One(first.Rank), first.Ranks, k.view.Hosts.One(r.Rank), r.Ranks)
		}
	}
	if first == nil {
		return nil, nil
	}
	return first.Ranks, nil
}

func (k *knowledge) decideOnNamed(d *decision, named []int, byRank, naming []*Request) {
	missing := slices.DeleteFunc(slices.Clone(named), func(rank int) bool { return byRank[rank] != nil })
	if len(missing) > 0 {
		if anyOverdue(naming) {
			refuseAll(d.refused, naming, fmt.Errorf("%s did not come to the recovery in time; look at the output there, or name other ranks", k.view.Hosts.Many(missing)))
		}
		return
	}
	d.next = View{Epoch: k.view.Epoch + 1}
	for rank, r := range byRank {
		if slices.Contains(named, rank) {
			d.admitted = append(d.admitted, r)
			continue
		}
		// A caller that names the ranks guarantees that the others do not go on.
		d.next.Lost, d.next.Void = append(d.next.Lost, rank), append(d.next.Void, rank)
		if r != nil {
			d.refused[r] = fmt.Errorf("%w: rank %d is not among the ranks %v that were named", ErrExcluded, rank, named)
		}
	}
}

func (k *knowledge) decideByVote(d *decision, byRank, voters []*Request) {
	var options Options
	for _, r := range voters {
		options.Skip, options.Readmit = append(options.Skip, r.Skip...), options.Readmit || r.Readmit
		d.side = append(d.side, r.Rank)
	}
	overdue, votes := anyOverdue(voters), make([]Vote, len(byRank))
	// awaited is set if a rank that is wanted may yet come, and open if a vote may yet change.
	var awaited, open bool
	for rank, r := range byRank {
		wanted := options.Readmit || k.view.Has(rank) && !slices.Contains(options.Skip, rank)
		s, asked := k.states[rank], r != nil && !r.isNew()
		if asked {
			s = r.state()
		}
		switch votes[rank] = k.view.vote(rank, s); {
		case asked, s == ended, slices.Contains(k.view.Void, rank):
		case s == unknown:
			awaited, open = awaited || wanted, true
		case s >= running && wanted && !overdue:
			awaited = true
		case s == unwilling:
			d.resign, open = append(d.resign, rank), open || !overdue
		case s == running:
			d.resign, open = append(d.resign, rank), true
		}
	}
	switch quorum := Quorum(votes); {
	case awaited, open && !quorum:
	case quorum:
		k.admit(d, byRank)
	default:
		refuseAll(d.refused, voters, NoQuorum(votes, k.view.Hosts))
	}
}

func (k *knowledge) admit(d *decision, byRank []*Request) {
	d.next = View{Epoch: k.view.Epoch + 1}
	for rank, r := range byRank {
		if r != nil {
			d.admitted = append(d.admitted, r)
			continue
		}
		d.next.Lost = append(d.next.Lost, rank)
		if s := k.states[rank]; s == ended || slices.Contains(k.view.Void, rank) {
			d.next.Void = append(d.next.Void, rank)
		}
	}
}

func anyOverdue(requests []*Request) bool {
	return slices.ContainsFunc(requests, func(r *Request) bool { return r.overdue })
}

func refuseAll(refused map[*Request]error, requests []*Request, reason error) {
	for _, r := range requests {
		refused[r] = reason
	}
}
