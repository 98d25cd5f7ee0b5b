package cluster

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
)

// withoutClock runs a test on a local group, whose waits take no real time.
func withoutClock(t *testing.T, size int, test func(t *testing.T, members []*Member)) {
	synctest.Test(t, func(t *testing.T) {
		members, err := Local(t.Context(), Config{Size: size, Timeout: time.Minute})
		must(t, err)
		defer func() { must(t, together(members, (*Member).Close)...) }()
		test(t, members)
	})
}

// regroupThrough is Regroup for a rank that has its own way to the doors.
func regroupThrough(ctx context.Context, m *Member, way knocker) error {
	m.door.knock = func(dialing context.Context, s auth.Secret, rank int, address string) (net.Conn, error) {
		if ctx.Err() != nil {
			return knock(dialing, s, rank, address)
		}
		return way(dialing, s, rank, address)
	}
	_, err := m.Regroup(ctx, RecoveryOptions{})
	return err
}

func TestARankThatCannotReachTheChairIsTurnedAway(t *testing.T) {
	withoutClock(t, 3, func(t *testing.T, members []*Member) {
		ctx, cancel := context.WithTimeout(t.Context(), members[2].cfg.Timeout)
		defer cancel()
		// Rank 1 reaches rank 0, and so keeps sending rank 2 there.
		err := regroupThrough(ctx, members[2], func(ctx context.Context, s auth.Secret, rank int, address string) (net.Conn, error) {
			if rank == 0 {
				sleep(ctx, time.Second)
				return nil, syscall.EHOSTUNREACH
			}
			return knock(ctx, s, rank, address)
		})
		if wantError(t, err, "cannot reach rank 0 ("); !errors.Is(err, membership.ErrNoQuorum) {
			t.Errorf("got %v", err)
		}
	})
}

// deafened is a connection that breaks when its rank sends its second step.
type deafened struct {
	net.Conn
	steps int
	broke func()
}

func (d *deafened) Write(b []byte) (int, error) {
	n, err := d.Conn.Write(b)
	if !bytes.Contains(b, []byte(`"Steps"`)) {
		return n, err
	}
	if d.steps++; d.steps == 2 {
		d.broke()
		d.Close()
	}
	return n, err
}

// Rank 0 alone learns of an epoch, and the others then begin one with the same number.
func TestRanksThatHaveGoneOnDoNotResign(t *testing.T) {
	withoutClock(t, 3, func(t *testing.T, members []*Member) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		together(members, func(m *Member) error {
			var broken atomic.Bool
			return regroupThrough(ctx, m, func(ctx context.Context, s auth.Secret, rank int, address string) (net.Conn, error) {
				if broken.Load() {
					return nil, syscall.EHOSTUNREACH
				}
				conn, err := knock(ctx, s, rank, address)
				if err != nil || m.rank == 0 {
					return conn, err
				}
				return &deafened{Conn: conn, broke: func() { broken.Store(true); time.AfterFunc(time.Second, cancel) }}, nil
			})
		})
		if first, second := members[0].door.current(), members[1].door.current(); first.Epoch != 1 || second.Epoch != 0 {
			t.Fatalf("only rank 0 was to learn of the epoch, but the views are %v and %v", first, second)
		}
		localDoors.Delete(members[0].door.address)
		must(t, regroup(t.Context(), members, RecoveryOptions{}, 1, 2)...)
		localDoors.Store(members[0].door.address, members[0].door)
		if err := regroup(t.Context(), members, RecoveryOptions{}, 0)[0]; !errors.Is(err, membership.ErrNoQuorum) {
			t.Fatalf("the others have gone on, and rank 0 got %v", err)
		}
		must(t, regroup(t.Context(), members, RecoveryOptions{}, 1, 2)...)
		wantEpoch(t, members, 2, 1, 2)
	})
}

func TestRanksThatNeverComeResign(t *testing.T) {
	withoutClock(t, 3, func(t *testing.T, members []*Member) {
		must(t, regroup(t.Context(), members, RecoveryOptions{}, 2)...)
		wantEpoch(t, members, 1, 2)
		for _, err := range regroup(t.Context(), members, RecoveryOptions{}, 0, 1) {
			if !errors.Is(err, membership.ErrExcluded) {
				t.Errorf("a rank that came too late got %v", err)
			}
		}
	})
}

func TestRanksThatAreAllEvictedOffGoOn(t *testing.T) {
	withoutClock(t, 3, func(t *testing.T, members []*Member) {
		for rank, m := range members {
			m.Evict(rank, []byte("it gave up"))
		}
		must(t, members[0].Close())
		must(t, regroup(t.Context(), members, RecoveryOptions{Readmit: true}, 1, 2)...)
		wantEpoch(t, members, 1, 1, 2)
	})
}

func TestADoorIgnoresStrangersAndNonsense(t *testing.T) {
	cfgs := configs(t, Config{Size: 2})
	members := make([]*Member, len(cfgs))
	must(t, together(cfgs, func(cfg Config) (err error) { members[cfg.Rank], err = Join(t.Context(), cfg); return err })...)
	defer func() { must(t, together(members, (*Member).Close)...) }()
	d, own := members[0].door, members[1].door
	resign := jsonFrame(frameMembership, membership.Message{Kind: membership.KindProbe, Ranks: []int{1}})
	for _, text := range []string{"", "GET / HTTP/1.1\r\n\r\n", string(resign.appendTo(nil)), "shunter1" + strings.Repeat("x", 999)} {
		conn, err := net.Dial("tcp", d.address)
		must(t, err)
		defer conn.Close()
		_, _ = io.WriteString(conn, text) // The door may have hung up already.
	}
	if _, err := knock(t.Context(), auth.ParseSecret("another job's"), 0, d.address); !errors.Is(err, auth.ErrSecret) {
		t.Errorf("another secret gave %v", err)
	}
	for name, poison := range map[string]func(*membership.Request){
		"a lost rank that does not exist": func(a *membership.Request) { a.View.Epoch, a.View.Lost = 9, []int{2} },
		"a void rank that does not exist": func(a *membership.Request) { a.View.Epoch, a.View.Void = 9, []int{-1} },
		"a wish without its own rank":     func(a *membership.Request) { a.Ranks = []int{0} },
		"too few nodes":                   func(a *membership.Request) { a.Nodes = nil },
	} {
		a := membership.Request{Rank: 1, Address: own.address, View: own.current(), Nodes: members[1].Nodes()}
		poison(&a)
		conn, err := knock(t.Context(), d.secret, 0, d.address)
		must(t, err)
		must(t, writeFrame(conn, jsonFrame(frameMembership, membership.Message{Kind: membership.KindRequest, Request: &a})))
		if f, err := readFrame(conn, 2); err == nil {
			t.Errorf("a request with %s got the answer %+v", name, f)
		}
		conn.Close()
	}
	conn, err := knock(t.Context(), d.secret, 0, d.address)
	must(t, err)
	defer conn.Close()
	must(t, writeFrame(conn, jsonFrame(frameMembership, membership.Message{Kind: membership.KindProbe})))
	if f, err := readFrame(conn, 2); err != nil || bytes.Contains(f.body, []byte("Resigned")) {
		t.Errorf("a stranger has made rank 0 resign: %s, %v", f.body, err)
	}
	must(t, regroup(t.Context(), members, RecoveryOptions{}, 0, 1)...)
	wantEpoch(t, members, 1, 0, 1)
}
