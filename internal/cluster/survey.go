package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"iter"
	"slices"
	"sync"
	"time"
)

// A survey keeps asking at the doors of one epoch's ranks, for a chair.
type survey struct {
	door *door
	view view

	ctx    context.Context
	cancel context.CancelFunc
	asking sync.WaitGroup

	mu sync.Mutex
	// newest is the latest view of which a door has told.
	newest view
	places []place
	// claimants are the ranks for whose sake others are asked to resign.
	claimants []int
}

// A place is a survey's knowledge of one rank.
type place struct {
	standing standing
	// asked is set while a goroutine asks at its door, which it does until the
	// rank has applied. resign is what it asks for.
	asked, applied, resign bool
}

func (d *door) newSurvey(v view) *survey {
	s := &survey{door: d, view: v, newest: v, places: make([]place, len(v.Doors))}
	s.ctx, s.cancel = context.WithCancel(d.life)
	return s
}

func (s *survey) stop() {
	s.cancel()
	s.asking.Wait()
}

func (s *survey) latest() view {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.newest
}

// standings returns what is known so far, and has the ranks asked that have not applied.
func (s *survey) standings(applications []*application) []standing {
	s.mu.Lock()
	defer s.mu.Unlock()
	for rank := range s.places {
		s.places[rank].applied = false
	}
	for _, a := range applications {
		if p := &s.places[a.Rank]; a.Door == s.view.Doors[a.Rank] {
			p.applied, p.standing = true, unknown
		}
	}
	all := make([]standing, len(s.places))
	for rank := range s.places {
		p := &s.places[rank]
		if all[rank] = p.standing; !p.applied && !p.asked && !slices.Contains(s.view.Void, rank) {
			p.asked = true
			s.asking.Go(func() { s.follow(rank) })
		}
	}
	return all
}

func (s *survey) wantResignations(ranks, claimants []int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.claimants = claimants
	for rank := range s.places {
		s.places[rank].resign = slices.Contains(ranks, rank)
	}
}

// follow asks at a rank's door, until the rank has applied or ended.
func (s *survey) follow(rank int) {
	p := &s.places[rank]
	for {
		s.mu.Lock()
		var claimants []int
		if p.resign {
			claimants = s.claimants
		}
		p.asked = !p.applied
		asked := p.asked
		s.mu.Unlock()
		if !asked {
			return
		}
		found, told := s.ask(rank, claimants)
		s.mu.Lock()
		if told != nil && told.Epoch > s.newest.Epoch && told.fits(len(s.places)) {
			s.newest = *told
		}
		news := found != p.standing || told != nil
		p.standing = found
		s.mu.Unlock()
		if news {
			s.door.poke()
		}
		if found == ended || !sleep(s.ctx, askTime) {
			return
		}
	}
}

// canvass asks once at the doors of some ranks, and yields their standings as they
// come. Only those that the view has lost are asked to resign for the claimants: one
// of the epoch that has not heard of its strike may be voting with another side.
func (d *door) canvass(ctx context.Context, v view, ranks, claimants []int) iter.Seq2[int, standing] {
	return func(yield func(int, standing) bool) {
		s := d.newSurvey(v)
		defer s.stop()
		defer context.AfterFunc(ctx, s.cancel)()
		answered := make(chan int, len(ranks))
		for _, rank := range ranks {
			s.asking.Go(func() {
				if v.has(rank) {
					s.places[rank].standing, _ = s.ask(rank, nil)
				} else {
					s.places[rank].standing, _ = s.ask(rank, claimants)
				}
				answered <- rank
			})
		}
		for range ranks {
			if rank := <-answered; !yield(rank, s.places[rank].standing) {
				return
			}
		}
	}
}

// ask returns a rank's standing, and its view if that is later than the survey's.
// With claimants, it asks the rank to resign.
func (s *survey) ask(rank int, claimants []int) (standing, *view) {
	ctx, cancel := context.WithTimeout(s.ctx, silenceTime)
	defer cancel()
	question, resign := frame{kind: frameAsk}, claimants != nil
	if resign {
		question = jsonFrame(frameResign, claimants)
	}
	question.number = s.view.Epoch
	for tries := 0; ; tries++ {
		var r reply
		conn, err := knock(ctx, s.door.secret, rank, s.view.Doors[rank], question)
		if err == nil {
			err = during(ctx, conn, func() error {
				f, err := readFrame(conn, 1)
				return errors.Join(err, json.Unmarshal(f.body, &r))
			})
			conn.Close()
		}
		switch {
		case err == nil && r.Resigned:
			return resigned, r.View
		case err == nil && resign:
			return unwilling, r.View
		case err == nil:
			return running, r.View
		// A door that hangs up may only have lost patience with a chair that was paused.
		case tries > 0 && (turnedAway(err) || errors.Is(err, io.ErrClosedPipe)):
			return ended, nil
		case !sleep(ctx, time.Duration(min(tries, 10))*retryPause):
			return silent, nil
		}
	}
}
