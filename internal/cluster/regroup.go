package cluster

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"
)

const (
	// knockTime is how long an applicant tries a door before it goes on to the
	// next. A chair that finds a lower door open after all sends it back there.
	knockTime = 250 * time.Millisecond
	// spareTime is how long past its timeout a rank applies again when a chair, or
	// one of the admitted, has gone or frozen.
	spareTime = 4*silenceTime + greetingTimeout
	// strayTime is how long a rank is sent to a door that it cannot reach before it
	// gives up. A chair has found out by then if nobody can.
	strayTime = 3 * silenceTime
)

// Regroup leaves the member's epoch, and returns the rank's member in the next. It
// is collective among the ranks that go on, whichever those turn out to be: see
// [Wish] and [Quorum]. The caller closes only the latest member that it has got.
// After an error that is still m, which may try again.
func (m *Member) Regroup(ctx context.Context, wish Wish) (*Member, error) {
	if err := wish.Check(m.rank, m.Size()); err != nil {
		return nil, err
	}
	wish.Ranks = slices.Compact(slices.Sorted(slices.Values(wish.Ranks)))
	m.Leave()
	d := m.door
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	// A dialer would meet a deadline before the context does, and blame the network.
	caller := ctx
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(caller))
	defer cancel(nil)
	defer context.AfterFunc(caller, func() { cancel(context.Cause(caller)) })()
	defer context.AfterFunc(d.life, func() { cancel(ErrClosed) })()
	d.mu.Lock()
	d.applying, d.resigned = true, d.resigned || m.Struck(m.rank) != nil
	d.mu.Unlock()
	defer func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.applying = false
	}()
	return (&candidacy{cfg: m.cfg, past: m, wish: wish, knock: knock}).run(ctx)
}

// A candidacy is one rank's way into a group's next epoch.
type candidacy struct {
	cfg   Config
	wish  Wish
	knock knocker
	// A rank has its past member, and a new process an invitation.
	past       *Member
	invitation *invitation
}

// errUnfinished marks the failure of one attempt, which another may mend.
var errUnfinished = errors.New("a rank left or froze during the recovery")

func (c *candidacy) run(ctx context.Context) (*Member, error) {
	deadline := time.Now().Add(c.cfg.Timeout)
	// next is the door to which a chair has sent this rank, first at the time sent.
	var next contact
	var sent time.Time
	for {
		var better contact
		s, err := c.apply(ctx, next, deadline)
		if err == nil {
			var m *Member
			if m, better, err = c.attend(ctx, s); m != nil {
				return m, nil
			}
		}
		overdue := time.Since(deadline) > spareTime
		switch {
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case err != nil && (overdue || !errors.Is(err, errUnfinished)):
			return nil, err
		case err == nil && (overdue || better == next && time.Since(sent) > strayTime):
			return nil, fmt.Errorf("%w: it cannot reach rank %d (%s), as other ranks can; mend the network and recover again", ErrNoQuorum, better.Rank, better.Door)
		case err != nil || better == next:
			sleep(ctx, retryPause)
		}
		if better != next {
			next, sent = better, time.Now()
		}
	}
}

// A contact is a rank's door.
type contact struct {
	Rank int
	Door string
}

func (v *view) contacts() (all []contact) {
	for rank, door := range v.Doors {
		if !slices.Contains(v.Void, rank) {
			all = append(all, contact{rank, door})
		}
	}
	return all
}

// apply hands the application in at the given door, or else at the lowest that is open.
func (c *candidacy) apply(ctx context.Context, to contact, deadline time.Time) (*session, error) {
	a := application{Rank: c.cfg.Rank, Wish: c.wish}
	var key groupKey
	var doors []contact
	if c.past == nil {
		key, doors = c.invitation.Key, c.invitation.Doors
	} else {
		d := c.past.door
		d.mu.Lock()
		a.Door, a.View, a.Nodes, a.Resigned = d.address, d.view, c.past.Nodes(), d.resigned
		d.mu.Unlock()
		key, doors = d.key, a.View.contacts()
	}
	if to.Door != "" {
		doors = append([]contact{to}, doors...)
	}
	a.WaitMs = time.Until(deadline).Milliseconds()
	first, secret, hope := jsonFrame(frameApply, a), key.secret(c.cfg.Secret), errUnfinished
	var err error
	for _, door := range doors {
		patience := knockTime
		if door == to || door.Door == a.Door || c.past == nil {
			patience = silenceTime
		}
		knocking, cancel := context.WithTimeout(ctx, patience)
		var conn net.Conn
		conn, err = c.knock(knocking, secret, door.Rank, door.Door, first)
		if cancel(); err == nil {
			return &session{conn: conn, in: bufio.NewReader(conn), size: c.cfg.Size, key: key}, nil
		}
	}
	if c.past == nil {
		hope = errors.New("check that its ranks are running and can be reached, and that SHUNTER_SECRET is theirs")
	}
	return nil, fmt.Errorf("no rank of the group answers (%w): %w", err, hope)
}

// attend waits for a chair's ruling, and returns the new member or a better door.
func (c *candidacy) attend(ctx context.Context, s *session) (_ *Member, better contact, _ error) {
	defer s.close()
	f := frame{kind: frameBeat}
	var err error
	for err == nil && f.kind == frameBeat {
		f, err = s.read(ctx, silenceTime)
	}
	var admitted admission
	switch {
	case err != nil:
		return nil, better, err
	case f.kind == frameRedirect:
		return nil, contact{f.rank, string(f.body)}, nil
	case f.kind == frameRefusal:
		return nil, better, &turnedDown{string(f.body), f.number}
	case f.kind != frameAdmission || json.Unmarshal(f.body, &admitted) != nil || !admitted.View.fits(s.size) || !admitted.View.has(c.cfg.Rank) || len(admitted.Nodes) != s.size:
		return nil, better, f.unexpected()
	}
	s.view = admitted.View
	j := &joining{cfg: c.cfg, meeting: s, view: admitted.View, key: s.key, nodes: admitted.Nodes, past: c.past}
	j.local = c.past != nil && c.past.mesh == nil || c.past == nil && !s.contact().IsValid()
	m, err := j.run(ctx)
	return m, better, err
}

// turnedDown is a chair's refusal.
type turnedDown struct {
	reason string
	// kind counts refusals from 1.
	kind uint64
}

func (t *turnedDown) Error() string { return t.reason }

func (t *turnedDown) Unwrap() error {
	if t.kind == 0 || t.kind > uint64(len(refusals)) {
		return nil
	}
	return refusals[t.kind-1]
}

// A session is a connection to a chair. Once the rank is admitted, it is the
// meeting of the ranks of a view.
type session struct {
	conn net.Conn
	in   *bufio.Reader
	size int
	key  groupKey
	view view
}

func (s *session) read(ctx context.Context, within time.Duration) (f frame, err error) {
	_ = s.conn.SetReadDeadline(time.Now().Add(within))
	err = during(ctx, s.conn, func() (err error) {
		f, err = readFrame(s.in, s.size)
		return err
	})
	if err != nil {
		return f, fmt.Errorf("%w: %w", errUnfinished, err)
	}
	return f, nil
}

func (s *session) gather(ctx context.Context, mine []byte) ([][]byte, error) {
	// What has failed because this rank gave up is no concern of the others.
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	// If the chair has hung up, the next read says so.
	(&visitor{conn: s.conn}).send(frame{kind: frameStep, body: mine}.appendTo(nil), greetingTimeout)
	all := make([][]byte, s.size)
	for range s.size - len(s.view.Lost) {
		f, err := s.read(ctx, greetingTimeout+silenceTime)
		if err != nil {
			return nil, err
		}
		if f.kind != frameStep {
			return nil, f.unexpected()
		}
		all[f.rank] = f.body
	}
	return all, nil
}

func (s *session) contact() netip.Addr {
	if remote, ok := s.conn.RemoteAddr().(*net.TCPAddr); ok {
		return remote.AddrPort().Addr().Unmap()
	}
	return netip.Addr{}
}

func (s *session) close() { s.conn.Close() }
