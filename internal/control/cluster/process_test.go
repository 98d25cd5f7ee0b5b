package cluster

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/control/socket"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// childVariable holds a childSpec, and turns the test binary into one rank.
const childVariable = "SHUNTER_TEST_RANK"

type childSpec struct {
	Rank, Size   int
	Addr, Secret string
	GatherDir    string // If set, ranks meet through files in this directory.
	Interface    string
	UID          int
}

// A childReport is what a child prints once it has joined and shared memory.
type childReport struct {
	Nodes, Shared []int
	SameProcess   bool // With the next rank.
	Address       string
	Error         string
}

// runChild joins, shares memory, reports, and closes when its input ends.
func runChild(encoded string) {
	var r childReport
	m, err := joinAsChild(encoded)
	if err == nil {
		defer m.Close()
		r = childReport{Nodes: m.Nodes(), SameProcess: m.SameProcess((m.Rank() + 1) % m.Size()), Address: m.Address().String()}
		r.Shared, err = shareSegments(context.Background(), m)
	}
	r.Error = errorText(err)
	_ = json.NewEncoder(os.Stdout).Encode(r)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func joinAsChild(encoded string) (*Member, error) {
	var s childSpec
	if err := json.Unmarshal([]byte(encoded), &s); err != nil {
		return nil, err
	}
	if s.UID != 0 {
		if err := syscall.Setuid(s.UID); err != nil {
			return nil, err
		}
	}
	cfg := Config{Rank: s.Rank, Size: s.Size, Addr: s.Addr, Secret: s.Secret, Timeout: testTimeout,
		Getenv: environment("NCCL_SOCKET_IFNAME=" + s.Interface)}
	if s.GatherDir != "" {
		cfg.AllGather = fileAllGather(s)
	}
	return Join(context.Background(), cfg)
}

func fileAllGather(s childSpec) func(context.Context, []byte) ([][]byte, error) {
	collective := 0
	return func(ctx context.Context, mine []byte) (all [][]byte, err error) {
		collective++
		name := func(rank int) string { return filepath.Join(s.GatherDir, fmt.Sprint(collective, "-", rank)) }
		draft := name(s.Rank) + ".draft"
		if err := errors.Join(os.WriteFile(draft, mine, 0o600), os.Rename(draft, name(s.Rank))); err != nil {
			return nil, err
		}
		for len(all) < s.Size {
			if message, err := os.ReadFile(name(len(all))); err == nil {
				all = append(all, message)
			} else if !socket.Sleep(ctx, socket.RetryPause) {
				return nil, err
			}
		}
		return all, nil
	}
}

type child struct {
	*os.Process
	in  io.Closer
	out *bufio.Reader
}

// startChild starts a rank as a process, in the namespace if one is given.
func startChild(t *testing.T, s childSpec, in *testenv.Namespace) *child {
	self, err := os.Executable()
	must(t, err)
	cmd := exec.CommandContext(t.Context(), self)
	if in != nil {
		cmd = in.Command(t.Context(), self)
	}
	encoded, err := json.Marshal(s)
	must(t, err)
	cmd.Env, cmd.Stderr = append(os.Environ(), childVariable+"="+string(encoded)), os.Stderr
	stdin, err := cmd.StdinPipe()
	must(t, err)
	stdout, err := cmd.StdoutPipe()
	must(t, err, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // The end of the test's context kills it.
	return &child{cmd.Process, stdin, bufio.NewReader(stdout)}
}

func (c *child) report(t *testing.T) (r childReport) {
	t.Helper()
	must(t, json.NewDecoder(c.out).Decode(&r))
	return r
}

// mixedGroup makes a group in which the listed ranks are processes. It returns the
// other ranks' members, and the children by rank.
func mixedGroup(t *testing.T, size int, processes ...int) ([]*Member, map[int]*child) {
	cfgs := configs(t, Config{Size: size})
	children := map[int]*child{}
	for _, rank := range processes {
		children[rank] = startChild(t, childSpec{Rank: rank, Size: size, Addr: cfgs[0].Addr}, nil)
	}
	members := mustJoin(t, slices.DeleteFunc(cfgs, func(c Config) bool { return children[c.Rank] != nil }))
	must(t, together(members, func(m *Member) error {
		_, err := shareSegments(t.Context(), m)
		return err
	})...)
	for rank, c := range children {
		if r := c.report(t); r.Error != "" || len(r.Shared) != size || r.SameProcess {
			t.Fatalf("rank %d reports %+v", rank, r)
		}
	}
	return members, children
}

func TestDeathIsHeardWhoeverDies(t *testing.T) {
	for _, victim := range []int{0, 1, 6} {
		members, children := mixedGroup(t, 7, victim)
		gone := column(members, watchGone)
		start := time.Now()
		must(t, children[victim].Kill())
		for _, g := range gone {
			wantGone(t, g, departure{victim, false})
		}
		t.Logf("all heard of rank %d's death after %v", victim, time.Since(start))
		for _, err := range together(members, barrier) {
			wantError(t, err, fmt.Sprintf("rank %d on %s died", victim, hostName()))
		}
	}
}

func TestDeathIsHeardAfterRankZeroHasClosed(t *testing.T) {
	members, children := mixedGroup(t, 5, 0, 3)
	gone := column(members, watchGone)
	must(t, children[0].in.Close())
	for _, g := range gone {
		wantGone(t, g, departure{0, true})
	}
	must(t, children[3].Kill())
	for _, g := range gone {
		wantGone(t, g, departure{3, false})
	}
}

// Rank 2 dies along with all its neighbours, as when a host fails.
func TestADeathAmongDeadNeighboursIsFound(t *testing.T) {
	members, children := mixedGroup(t, 6, 0, 1, 2, 3)
	gone := column(members, watchGone)
	for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
		for _, c := range children {
			must(t, c.Signal(signal))
		}
	}
	for _, g := range gone {
		wantGone(t, g, departure{0, false}, departure{1, false}, departure{2, false}, departure{3, false})
	}
}

// Rank 1 carries the parts of ranks 5 and 6, which must not share its blame.
func TestFrozenRankIsNamedAloneAndIsNotDead(t *testing.T) {
	testenv.From(t, testenv.Full)
	members, children := mixedGroup(t, 7, 1)
	gone := watchGone(members[0])
	must(t, children[1].Signal(syscall.SIGSTOP))
	for _, err := range together(members, func(m *Member) error {
		m.cfg.Timeout = time.Second
		return barrier(m)
	}) {
		wantError(t, err, ": rank 1 on "+hostName()+" did not arrive")
	}
	// Gossip gets past the frozen rank, and closing does not wait for it for ever.
	must(t, members[4].Close())
	wantGone(t, gone, departure{5, true})
	must(t, children[1].Signal(syscall.SIGCONT), children[1].in.Close())
	wantGone(t, gone, departure{1, true})
}

func TestOtherUsersAreAnotherNode(t *testing.T) {
	testenv.Need(t, os.Geteuid() == 0, "running a rank as another user takes root")
	const nobody = 65534
	addr := freeAddr(t)
	var children []*child
	for rank, uid := range []int{0, nobody, 0, nobody} {
		children = append(children, startChild(t, childSpec{Rank: rank, Size: 4, Addr: addr, Secret: "shared by two users", UID: uid}, nil))
	}
	for rank, c := range children {
		if r := c.report(t); r.Error != "" || !slices.Equal(r.Nodes, []int{0, 1, 0, 1}) {
			t.Errorf("rank %d reports %+v", rank, r)
		}
	}
}

func TestNamespacesAreNodes(t *testing.T) {
	hosts := testenv.Network(t, 2)
	addr := net.JoinHostPort(hosts[0].Addr.String(), "7000")
	for name, spec := range map[string]childSpec{
		"address":   {Addr: addr, Secret: "job"},
		"interface": {Addr: addr, Secret: "job", Interface: "^docker"},
		"allgather": {GatherDir: t.TempDir()},
	} {
		t.Run(name, func(t *testing.T) {
			var children []*child
			for spec.Size = 4; spec.Rank < spec.Size; spec.Rank++ {
				children = append(children, startChild(t, spec, hosts[spec.Rank%2]))
			}
			for rank, c := range children {
				r := c.report(t)
				if r.Error != "" || !slices.Equal(r.Nodes, []int{0, 1, 0, 1}) ||
					!slices.Equal(r.Shared, []int{rank % 2, rank%2 + 2}) || r.Address != hosts[rank%2].Addr.String() {
					t.Errorf("rank %d reports %+v", rank, r)
				}
			}
		})
	}
	for name, c := range map[string]struct {
		spec  childSpec
		words string
	}{
		"no secret":   {childSpec{Addr: addr}, "set SHUNTER_SECRET"},
		"unreachable": {childSpec{Addr: addr, Secret: "job", Interface: "lo"}, "cannot reach rank 1"},
	} {
		t.Run(name, func(t *testing.T) {
			var children []*child
			for c.spec.Size = 2; c.spec.Rank < 2; c.spec.Rank++ {
				children = append(children, startChild(t, c.spec, hosts[c.spec.Rank]))
			}
			for _, child := range children {
				wantError(t, errors.New(child.report(t).Error), c.words)
			}
		})
	}
}
