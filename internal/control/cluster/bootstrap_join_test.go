package cluster

import (
	"bytes"
	"context"
	"errors"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/control/fdpass"
	"github.com/shunter-ep/shunter/internal/control/frame"
)

func TestMembersDescribeTheGroup(t *testing.T) {
	eachKind(t, Config{Size: 3}, func(t *testing.T, group []*Member) {
		for rank, m := range group {
			if m.Rank() != rank || m.Size() != 3 || m.Host(2) != hostName() || !m.SameProcess(2) || !m.Address().IsLoopback() {
				t.Errorf("rank %d is %d of %d on %s at %v", rank, m.Rank(), m.Size(), m.Host(2), m.Address())
			}
			if m.Secret() != group[0].Secret() || m.Secret() == (auth.Secret{}) {
				t.Errorf("rank %d lacks the group's secret", rank)
			}
		}
	})
}

func TestGroupsFollowEachOtherAtOneAddress(t *testing.T) {
	must(t, together(configs(t, Config{Size: 4, Secret: "job"}), func(cfg Config) error {
		seen := map[auth.Secret]bool{}
		for i := range 6 {
			m, err := Join(t.Context(), cfg)
			if err != nil {
				return err
			}
			defer m.Close()
			if seen[m.Secret()] {
				return errors.New("two groups have one secret")
			}
			seen[m.Secret()] = true
			if err := barrier(m); err != nil {
				return err
			}
			if i%2 == 0 {
				m.Close()
			}
		}
		return nil
	})...)
}

func TestDifferencesAreNamedOnEveryRank(t *testing.T) {
	host := " on " + hostName()
	for name, c := range map[string]struct {
		change func(*Config)
		words  []string
	}{
		"value": {func(c *Config) { c.Settings = map[string]string{"version": "2"} }, []string{`version is "1" for rank 0` + host + ` but "2" for rank 2` + host}},
		"unset": {func(c *Config) { c.Settings = nil }, []string{"version", "unset for rank 2"}},
		"nodes": {func(c *Config) { c.RanksPerNode = 2 }, []string{"ranks per node", `"2" for rank 2`}},
		"interface": {
			func(c *Config) { c.Getenv = environment("NCCL_SOCKET_IFNAME=absent0") },
			[]string{"rank 2" + host, "NCCL_SOCKET_IFNAME=absent0"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			for _, borrow := range []bool{false, true} {
				cfgs := configs(t, Config{Size: 4, Settings: map[string]string{"version": "1"}})
				c.change(&cfgs[2])
				if borrow {
					throughAllGather(t, cfgs)
				}
				_, errs := joinAll(t, cfgs)
				for _, err := range errs {
					wantError(t, err, c.words...)
				}
			}
		})
	}
}

func TestRendezvousFaults(t *testing.T) {
	for name, c := range map[string]struct {
		change func([]Config) []Config
		words  []string
	}{
		"duplicate": {func(c []Config) []Config { c[3].Rank = 1; return c }, []string{"rank 1 came twice"}},
		"size":      {func(c []Config) []Config { c[2].Size = 9; return c }, []string{"is 4 for rank 0", "9 for rank 2"}},
		"missing":   {func(c []Config) []Config { return []Config{c[0], c[2]} }, []string{"rank 1, rank 3 did not arrive"}},
		"no rank 0": {func(c []Config) []Config { return c[1:] }, []string{"rank 0 never answered", "refused"}},
		"rank 0 would wait longer": {
			func(c []Config) []Config { c[0].Timeout = time.Hour; return c[:3] },
			[]string{": rank 3 did not arrive"},
		},
		"secret": {
			func(c []Config) []Config { c[1].Secret = "other"; return c },
			[]string{"different secret", "SHUNTER_SECRET"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, errs := joinAll(t, c.change(configs(t, Config{Size: 4, Timeout: 1500 * time.Millisecond})))
			for _, err := range errs {
				wantError(t, err, c.words...)
			}
		})
	}
}

func TestTakenPortIsNamed(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer l.Close()
	_, err = Join(t.Context(), Config{Size: 2, Addr: l.Addr().String(), Timeout: 50 * time.Millisecond})
	wantError(t, err, "a second rank 0", l.Addr().String())
}

func TestBadConfigs(t *testing.T) {
	short := func(context.Context, []byte) ([][]byte, error) { return make([][]byte, 1), nil }
	garbled := func(context.Context, []byte) ([][]byte, error) { return make([][]byte, 2), nil }
	swapped := func(context.Context, []byte) ([][]byte, error) {
		return [][]byte{[]byte(`{"Rank":1}`), []byte(`{"Rank":0}`)}, nil
	}
	for words, cfg := range map[string]Config{
		"not 0":                   {},
		"rank 2 is outside":       {Rank: 2, Size: 2},
		"add up to 3":             {Size: 4, NodeSizes: []int{2, 1}},
		"each must be":            {Size: 4, NodeSizes: []int{4, 0}},
		"give one of them":        {Size: 2, NodeSizes: []int{2}, RanksPerNode: 2},
		"timeout is -1s":          {Size: 2, Timeout: -time.Second},
		"no rendezvous address":   {Size: 2},
		"is not host:port":        {Size: 2, Addr: "127.0.0.1"},
		"a port from 1":           {Size: 2, Addr: "127.0.0.1:0"},
		"returned 1 messages":     {Rank: 1, Size: 2, AllGather: short},
		"rank 0 sent a malformed": {Rank: 1, Size: 2, AllGather: garbled},
		"was started as rank 1":   {Rank: 1, Size: 2, AllGather: swapped},
	} {
		_, err := Join(t.Context(), cfg)
		wantError(t, err, words)
	}
}

func TestCancelEndsJoin(t *testing.T) {
	for _, cfg := range configs(t, Config{Size: 2}) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(20*time.Millisecond, cancel)
		if _, err := Join(ctx, cfg); !errors.Is(err, context.Canceled) {
			t.Errorf("rank %d: %v", cfg.Rank, err)
		}
	}
}

// connectBadly leaves connections at a listener of the test's group that are silent,
// garbled, cut short, of another secret, and malformed after the handshake.
func connectBadly(t *testing.T, network, address string, secret auth.Secret, purpose string) {
	connect := func() net.Conn {
		for start := time.Now(); ; time.Sleep(time.Millisecond) {
			conn, err := net.Dial(network, address)
			if err == nil {
				t.Cleanup(func() { conn.Close() })
				must(t, conn.SetDeadline(time.Now().Add(testTimeout)))
				return conn
			}
			if time.Since(start) > testTimeout {
				t.Fatal(err)
			}
		}
	}
	write := func(conn net.Conn, b []byte) {
		_, err := conn.Write(b)
		must(t, err)
	}
	connect()
	write(connect(), []byte("GET / HTTP/1.1\r\n\r\n"))
	write(connect(), []byte("shunt"))
	if err := auth.Dial(connect(), auth.ParseSecret("another job"), purpose); !errors.Is(err, auth.ErrSecret) {
		t.Errorf("another secret got %v", err)
	}
	for _, junk := range [][]byte{nil, bytes.Repeat([]byte{0xff}, 40), frame.Frame{Kind: frame.Part}.AppendTo(nil)} {
		conn := connect()
		must(t, auth.Dial(conn, secret, purpose))
		write(conn, junk)
	}
}

func TestStrayConnectionsDoNoHarm(t *testing.T) {
	cfgs := configs(t, Config{Size: 3, Secret: "job"})
	first := make(chan []*Member, 1)
	go func() {
		members, _ := joinAll(t, cfgs[:1])
		first <- members
	}()
	connectBadly(t, "tcp", cfgs[0].Addr, auth.ParseSecret("job"), rendezvousPurpose)
	others := mustJoin(t, cfgs[1:])
	group := slices.Concat(<-first, others)
	for _, m := range group {
		connectBadly(t, "tcp", m.mesh.address().String(), m.Secret(), linkPurpose(m.Rank()))
		connectBadly(t, "unix", m.fds.Name(), m.Secret(), fdpass.Purpose)
	}
	must(t, together(group, func(m *Member) error {
		_, err := shareSegments(t.Context(), m)
		return err
	})...)
}
