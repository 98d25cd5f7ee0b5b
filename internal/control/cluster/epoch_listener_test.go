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
	"github.com/shunter-ep/shunter/internal/control/frame"
	"github.com/shunter-ep/shunter/internal/control/socket"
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

// regroupThrough is Regroup for a rank that dials the listeners in its own way.
func regroupThrough(ctx context.Context, m *Member, way listenerDialer) error {
	m.listener.dialListener = func(dialing context.Context, s auth.Secret, rank int, address string) (net.Conn, error) {
		if ctx.Err() != nil {
			return dialListener(dialing, s, rank, address)
		}
		return way(dialing, s, rank, address)
	}
	_, err := m.Regroup(ctx, RecoveryOptions{})
	return err
}

func TestARankThatCannotReachTheCoordinatorIsRefused(t *testing.T) {
	withoutClock(t, 3, func(t *testing.T, members []*Member) {
		ctx, cancel := context.WithTimeout(t.Context(), members[2].cfg.Timeout)
		defer cancel()
		// Rank 1 reaches rank 0, and so keeps sending rank 2 there.
		err := regroupThrough(ctx, members[2], func(ctx context.Context, s auth.Secret, rank int, address string) (net.Conn, error) {
			if rank == 0 {
				socket.Sleep(ctx, time.Second)
				return nil, syscall.EHOSTUNREACH
			}
			return dialListener(ctx, s, rank, address)
		})
		if wantError(t, err, "cannot reach rank 0 ("); !errors.Is(err, membership.ErrNoQuorum) {
			t.Errorf("got %v", err)
		}
	})
}

// breakingConn is a connection that breaks when its rank sends its part of the second
// phase.
type breakingConn struct {
	net.Conn
	phases atomic.Int32
	broke  func()
}

func (c *breakingConn) Write(b []byte) (int, error) {
	if bytes.Contains(b, []byte(`"Parts"`)) && c.phases.Add(1) == 2 {
		c.broke()
		// A break before the other ranks' parts have come would end the attempt.
		time.AfterFunc(time.Millisecond, func() { _ = c.Close() })
	}
	return c.Conn.Write(b)
}

// Read drops an answer that arrives between the second part and the break.
func (c *breakingConn) Read(b []byte) (int, error) {
	for {
		if n, err := c.Conn.Read(b); err != nil || c.phases.Load() < 2 {
			return n, err
		}
	}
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
				conn, err := dialListener(ctx, s, rank, address)
				if err != nil || m.rank == 0 {
					return conn, err
				}
				return &breakingConn{Conn: conn, broke: func() { broken.Store(true); time.AfterFunc(time.Second, cancel) }}, nil
			})
		})
		if first, second := members[0].listener.current(), members[1].listener.current(); first.Epoch != 1 || second.Epoch != 0 {
			t.Fatalf("only rank 0 was to learn of the epoch, but the views are %v and %v", first, second)
		}
		localListeners.Delete(members[0].listener.address)
		must(t, regroup(t.Context(), members, RecoveryOptions{}, 1, 2)...)
		localListeners.Store(members[0].listener.address, members[0].listener)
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

func TestRanksThatAreAllEvictedGoOn(t *testing.T) {
	withoutClock(t, 3, func(t *testing.T, members []*Member) {
		for rank, m := range members {
			m.Evict(rank, []byte("it gave up"))
		}
		must(t, members[0].Close())
		must(t, regroup(t.Context(), members, RecoveryOptions{Readmit: true}, 1, 2)...)
		wantEpoch(t, members, 1, 1, 2)
	})
}

func TestAListenerIgnoresStrangersAndNonsense(t *testing.T) {
	cfgs := configs(t, Config{Size: 2})
	members := make([]*Member, len(cfgs))
	must(t, together(cfgs, func(cfg Config) (err error) { members[cfg.Rank], err = Join(t.Context(), cfg); return err })...)
	defer func() { must(t, together(members, (*Member).Close)...) }()
	d, own := members[0].listener, members[1].listener
	resign := jsonFrame(frame.Membership, membership.Message{Kind: membership.KindProbe, Ranks: []int{1}})
	for _, text := range []string{"", "GET / HTTP/1.1\r\n\r\n", string(resign.AppendTo(nil)), "shunter1" + strings.Repeat("x", 999)} {
		conn, err := net.Dial("tcp", d.address)
		must(t, err)
		defer conn.Close()
		_, _ = io.WriteString(conn, text) // The listener may have hung up already.
	}
	if _, err := dialListener(t.Context(), auth.ParseSecret("another job's"), 0, d.address); !errors.Is(err, auth.ErrSecret) {
		t.Errorf("another secret gave %v", err)
	}
	for name, damage := range map[string]func(*membership.Request){
		"a lost rank that does not exist": func(a *membership.Request) { a.View.Epoch, a.View.Lost = 9, []int{2} },
		"a void rank that does not exist": func(a *membership.Request) { a.View.Epoch, a.View.Void = 9, []int{-1} },
		"options without its own rank":    func(a *membership.Request) { a.Ranks = []int{0} },
		"too few nodes":                   func(a *membership.Request) { a.Nodes = nil },
	} {
		a := membership.Request{Rank: 1, Address: own.address, View: own.current(), Nodes: members[1].Nodes()}
		damage(&a)
		conn, err := dialListener(t.Context(), d.secret, 0, d.address)
		must(t, err)
		must(t, frame.Write(conn, jsonFrame(frame.Membership, membership.Message{Kind: membership.KindRequest, Request: &a})))
		if f, err := frame.Read(conn, 2); err == nil {
			t.Errorf("a request with %s got the answer %+v", name, f)
		}
		conn.Close()
	}
	conn, err := dialListener(t.Context(), d.secret, 0, d.address)
	must(t, err)
	defer conn.Close()
	must(t, frame.Write(conn, jsonFrame(frame.Membership, membership.Message{Kind: membership.KindProbe})))
	if f, err := frame.Read(conn, 2); err != nil || bytes.Contains(f.Body, []byte("Resigned")) {
		t.Errorf("a stranger has made rank 0 resign: %s, %v", f.Body, err)
	}
	must(t, regroup(t.Context(), members, RecoveryOptions{}, 0, 1)...)
	wantEpoch(t, members, 1, 0, 1)
}
