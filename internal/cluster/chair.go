package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"slices"
	"sync"
	"time"
)

// The ranks that want a new epoch all go to the door of the lowest rank that
// answers, whether or not that rank wants one too. This chair asks at the doors of
// the others, rules on who is admitted, and carries the steps of their joining.

const (
	// silenceTime is how long a door may take to answer, and a chair to speak.
	silenceTime = 3 * time.Second
	// askTime is the time between two questions at one door, and between a chair's
	// signs of life.
	askTime = 200 * time.Millisecond
)

// An applicant is a connection with an application.
type applicant struct {
	application
	conn     net.Conn
	deadline time.Time
	// steps has the frames that follow the application. It is closed after the last.
	steps chan frame
	left  context.Context
}

// receive queues an applicant, and serves it until its connection ends.
func (d *door) receive(conn net.Conn, first frame) {
	a, size := &applicant{conn: conn, steps: make(chan frame, 1)}, len(d.current().Doors)
	if json.Unmarshal(first.body, &a.application) != nil || !a.fits(size) {
		return
	}
	_ = conn.SetDeadline(time.Time{})
	a.deadline = time.Now().Add(time.Duration(a.WaitMs) * time.Millisecond)
	var leave context.CancelFunc
	a.left, leave = context.WithCancel(context.Background())
	defer d.poke()
	defer leave()
	defer close(a.steps)

	d.mu.Lock()
	if d.queue == nil && d.life.Err() == nil {
		d.running.Go(d.chair)
	}
	d.queue = append(d.queue, a)
	d.mu.Unlock()
	d.poke()
	for {
		// An applicant sends a step only once it has the answer to the last.
		f, err := readFrame(conn, size)
		if err != nil || f.kind != frameStep || len(a.steps) > 0 {
			return
		}
		a.steps <- f
	}
}

// fits reports whether the application is one for a group of that size.
func (a *application) fits(size int) bool {
	if a.isNew() {
		return within(size, a.Rank) && a.View.Epoch == 0 && len(a.Ranks) == 0
	}
	return within(size, a.Rank) && a.Check(a.Rank, size) == nil && a.View.fits(size) && len(a.Nodes) == size
}

func (v *view) fits(size int) bool {
	return len(v.Doors) == size && len(v.Hosts) == size && within(size, v.Lost...) && within(size, v.Void...)
}

func within(size int, ranks ...int) bool {
	return !slices.ContainsFunc(ranks, func(rank int) bool { return rank < 0 || rank >= size })
}

func (d *door) poke() {
	select {
	case d.poked <- struct{}{}:
	default:
	}
}

// waiting returns the applicants that are still there, apart from those that have
// been dealt with. Once it has returned none, the next applicant starts a new chair.
func (d *door) waiting(done map[*applicant]bool) []*applicant {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.queue = slices.DeleteFunc(d.queue, func(a *applicant) bool { return done[a] || a.left.Err() != nil }); len(d.queue) == 0 {
		d.queue = nil
	}
	return slices.Clone(d.queue)
}

// chair runs for as long as there are applicants.
func (d *door) chair() {
	survey := d.newSurvey(d.current())
	defer func() { survey.stop() }()
	signs := time.NewTicker(askTime)
	defer signs.Stop()
	for done := map[*applicant]bool{}; d.life.Err() == nil; {
		queue := d.waiting(done)
		if len(queue) == 0 {
			return
		}
		m := muster{chair: d.rank, view: survey.latest()}
		for _, a := range queue {
			if a.overdue = time.Now().After(a.deadline); a.View.Epoch > m.view.Epoch {
				m.view = a.View
			}
			m.applications = append(m.applications, &a.application)
		}
		if m.view.Epoch > survey.view.Epoch {
			survey.stop()
			survey = d.newSurvey(m.view)
		}
		m.standings = survey.standings(m.applications)
		r := m.rule()
		survey.wantResignations(r.resign, r.claimants)
		if done = d.carryOut(&m, &r, queue); len(done) > 0 {
			continue
		}
		select {
		case <-signs.C:
			tellAll(queue, encodedBeat)
		case <-d.poked:
		case <-d.life.Done():
		}
	}
}

// An admission tells an applicant of the epoch that it is to join.
type admission struct {
	View  view
	Nodes []int
}

// refusals are the errors that keep their identity on the way to an applicant.
var refusals = []error{ErrExcluded, ErrNoQuorum}

// carryOut returns the applicants with which it has dealt.
func (d *door) carryOut(m *muster, r *ruling, queue []*applicant) map[*applicant]bool {
	done := map[*applicant]bool{}
	var admitted []*applicant
	for _, a := range queue {
		switch reason := r.refused[&a.application]; {
		case r.yields:
			a.tell(frame{kind: frameRedirect, rank: r.better, body: []byte(m.view.Doors[r.better])}.appendTo(nil))
		case reason != nil:
			kind := slices.IndexFunc(refusals, func(kind error) bool { return errors.Is(reason, kind) })
			a.tell(frame{kind: frameRefusal, number: uint64(kind + 1), body: []byte(errorText(reason))}.appendTo(nil))
		case slices.Contains(r.admitted, &a.application):
			admitted = append(admitted, a)
		default:
			continue
		}
		done[a] = true
	}
	if len(admitted) > 0 {
		next := admission{View: r.next}
		next.View.Doors, next.View.Hosts = m.view.Doors, m.view.Hosts
		next.Nodes = r.admitted[slices.IndexFunc(r.admitted, func(a *application) bool { return !a.isNew() })].Nodes
		slices.SortFunc(admitted, func(a, b *applicant) int { return a.Rank - b.Rank })
		d.spawn(func() { d.convene(admitted, next) })
	}
	return done
}

// convene carries the steps of the admitted, until one of them hangs up or is too
// slow. It then hangs up on all, and those that have not joined apply again.
func (d *door) convene(admitted []*applicant, next admission) {
	defer func() {
		for _, a := range admitted {
			a.conn.Close()
		}
	}()
	for news := jsonFrame(frameAdmission, next).appendTo(nil); ; {
		tellAll(admitted, news)
		news = nil
		late := time.After(greetingTimeout)
		// Whoever hangs up after the last step must not take that step from the others.
		for _, a := range admitted {
			select {
			case f, ok := <-a.steps:
				if !ok {
					return
				}
				news = frame{kind: frameStep, rank: a.Rank, body: f.body}.appendTo(news)
			case <-late:
				return
			case <-d.life.Done():
				return
			}
		}
	}
}

func tellAll(applicants []*applicant, encoded []byte) {
	var sending sync.WaitGroup
	for _, a := range applicants {
		sending.Go(func() { a.tell(encoded) })
	}
	sending.Wait()
}

func (a *applicant) tell(encoded []byte) { (&visitor{conn: a.conn}).send(encoded, silenceTime) }
