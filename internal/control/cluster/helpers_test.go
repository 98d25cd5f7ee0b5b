package cluster

import (
	"context"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
)

// testTimeout is the deadline of waits that are expected to succeed.
const testTimeout = 30 * time.Second

func TestMain(m *testing.M) {
	if spec := os.Getenv(childVariable); spec != "" {
		runChild(spec)
		return
	}
	goleak.VerifyTestMain(m)
}

func noEnv(string) string { return "" }

var givenAddrs sync.Map

// freeAddr returns a loopback address on which nothing listens, and which no other test has.
func freeAddr(t testing.TB) string {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer l.Close()
	if _, given := givenAddrs.LoadOrStore(l.Addr().String(), true); given {
		return freeAddr(t)
	}
	t.Cleanup(func() { givenAddrs.Delete(l.Addr().String()) })
	return l.Addr().String()
}

func must(t testing.TB, errs ...error) {
	t.Helper()
	for i, err := range errs {
		if err != nil {
			t.Fatalf("%d: %v", i, err)
		}
	}
}

// wantError checks that err mentions all the words.
func wantError(t testing.TB, err error, words ...string) {
	t.Helper()
	for _, w := range words {
		if err == nil || !strings.Contains(err.Error(), w) {
			t.Errorf("got error %v, want one with %q", err, w)
		}
	}
}

// together runs f on all the items at once.
func together[T any](items []T, f func(T) error) []error {
	errs := make([]error, len(items))
	var running sync.WaitGroup
	for i, item := range items {
		running.Go(func() { errs[i] = f(item) })
	}
	running.Wait()
	return errs
}

// configs returns cfg for each rank, with a rendezvous on loopback.
func configs(t testing.TB, cfg Config) []Config {
	cfg.Addr, cfg.Getenv = freeAddr(t), noEnv
	if cfg.Timeout == 0 {
		cfg.Timeout = testTimeout
	}
	all := slices.Repeat([]Config{cfg}, cfg.Size)
	for rank := range all {
		all[rank].Rank = rank
	}
	return all
}

// joinAll joins with every config at once, and closes the members after the test.
func joinAll(t testing.TB, cfgs []Config) ([]*Member, []error) {
	members := make([]*Member, len(cfgs))
	errs := make([]error, len(cfgs))
	var running sync.WaitGroup
	for i, cfg := range cfgs {
		running.Go(func() { members[i], errs[i] = Join(t.Context(), cfg) })
	}
	running.Wait()
	closeLater(t, members)
	return members, errs
}

func closeLater(t testing.TB, members []*Member) {
	made := slices.DeleteFunc(slices.Clone(members), func(m *Member) bool { return m == nil })
	t.Cleanup(func() { must(t, together(made, (*Member).Close)...) })
}

func mustJoin(t testing.TB, cfgs []Config) []*Member {
	t.Helper()
	members, errs := joinAll(t, cfgs)
	must(t, errs...)
	return members
}

// throughAllGather makes the configs meet through a local group, not an address.
func throughAllGather(t testing.TB, cfgs []Config) []Config {
	for rank, m := range localGroup(t, Config{Size: len(cfgs)}) {
		cfgs[rank].Addr, cfgs[rank].AllGather = "", m.AllGather
	}
	return cfgs
}

func localGroup(t testing.TB, cfg Config) []*Member {
	if cfg.Timeout == 0 {
		cfg.Timeout = testTimeout
	}
	members, err := Local(t.Context(), cfg)
	must(t, err)
	closeLater(t, members)
	return members
}

// eachKind runs f on a group made in each of the three ways.
func eachKind(t *testing.T, cfg Config, f func(*testing.T, []*Member)) {
	t.Run("local", func(t *testing.T) { f(t, localGroup(t, cfg)) })
	t.Run("address", func(t *testing.T) { f(t, mustJoin(t, configs(t, cfg))) })
	t.Run("allgather", func(t *testing.T) { f(t, mustJoin(t, throughAllGather(t, configs(t, cfg)))) })
}

func barrier(m *Member) error { return m.Agree(context.Background(), nil) }

type departure struct {
	rank  int
	clean bool
}

func watchGone(m *Member) <-chan departure {
	gone := make(chan departure, 2*m.Size())
	m.OnGone(func(rank int, clean bool) { gone <- departure{rank, clean} })
	return gone
}

// wantGone checks that the next departures are those in want, in any order.
func wantGone(t testing.TB, gone <-chan departure, want ...departure) {
	t.Helper()
	for want = slices.Clone(want); len(want) > 0; {
		select {
		case d := <-gone:
			i := slices.Index(want, d)
			if i < 0 {
				t.Fatalf("heard %+v, want one of %+v", d, want)
			}
			want = slices.Delete(want, i, i+1)
		case <-time.After(testTimeout):
			t.Fatalf("never heard of %+v", want)
		}
	}
}

func openDescriptors(t testing.TB) int {
	dir, err := os.Open("/dev/fd")
	must(t, err)
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	must(t, err)
	return len(names)
}

// environment returns a getenv for assignments that are separated by spaces.
func environment(assignments string) func(string) string {
	values := map[string]string{}
	for _, a := range strings.Fields(assignments) {
		name, value, _ := strings.Cut(a, "=")
		values[name] = value
	}
	return func(name string) string { return values[name] }
}
