package conformance

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime/pprof"
	"strings"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/faulty"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// spec describes a group.
type spec struct {
	Path path
	// Nodes has the size of each node.
	Nodes []int
	// Processes gives each rank a process in place of a goroutine.
	Processes      bool
	Faulty, Shrink bool
	// Overlap moves every wave in two parts, as is done for large ones on a link. Between nodes it streams.
	Overlap bool
	// TwoGPUs spreads the ranks over both of the emulator's GPUs.
	TwoGPUs bool
	// Machine, if set, decides where the processes run. Nodes is then what set-up must find.
	Machine *machine `json:",omitempty"`
	// Heap is raised to the minimum. Zero is the default of the tests.
	Heap       int64
	FirstRound layout.Round
	Timeout    time.Duration
}

func (s spec) ranks() (n int) {
	for _, size := range s.Nodes {
		n += size
	}
	return n
}

// timeout is short where time is dear, and long where many ranks share few cores.
func (s spec) timeout() time.Duration {
	return cmp.Or(s.Timeout, by(s.Path, 20*time.Second, time.Minute, 10*time.Second)*time.Duration(1+s.ranks()/64))
}

func (s spec) heap() int64 { return cmp.Or(s.Heap, by[int64](s.Path, 8<<20, 16<<20, 128<<20)) }

func (s spec) settings() engine.Settings {
	settings := engine.Settings{
		Size: s.ranks(), Kernels: s.Path.Kernels, Transport: cmp.Or(os.Getenv("SHUNTER_TRANSPORT"), "tcp"),
		Heap: s.heap(), RaiseHeap: true, Timeout: s.timeout(), FirstRound: s.FirstRound, Shrink: s.Shrink,
		Log: slog.New(slog.DiscardHandler),
	}
	if s.Overlap {
		settings.Overlap = config.Always
	}
	if len(s.Nodes) > 1 && s.Machine == nil {
		settings.NodeSizes = s.Nodes
	}
	if s.Machine != nil && s.ranks() > 64 {
		// So many processes on a few cores miss heartbeats, and passing each suspicion on to all of
		// them takes CPU time from the test.
		settings.HeartbeatInterval = time.Minute
	}
	if s.Path.Emulated {
		// The emulator's time goes by the number of threads.
		settings.SMs = 2
		if s.Overlap && len(s.Nodes) > 1 {
			settings.SMs = 4
		}
	}
	if s.Path.Emulated && !s.TwoGPUs {
		settings.GPU = new(0)
	}
	if s.Faulty {
		settings.WrapEndpoint = func(rank int, inner transport.Endpoint) transport.Endpoint {
			return faulty.Wrap(inner, uint64(rank), transporttest.LosslessFaults())
		}
	}
	return settings
}

// job is what all ranks of a team do together: a script and its arguments.
type job struct {
	Script string
	Plans  []exchange
	Bursts [][]move `json:",omitempty"`
	// Fault names a mistake, and Culprits are the ranks that make it.
	Fault    string `json:",omitempty"`
	Culprits []int  `json:",omitempty"`
	Repeats  int    `json:",omitempty"`
	// Waves is the least number that a call must take.
	Waves int `json:",omitempty"`
}

func (j job) String() string {
	text, _ := json.Marshal(j)
	return string(text)
}

// player is one rank, in this process or in another.
type player interface {
	play(ctx context.Context, j job) error
	close() error
}

// team is a group that plays one job after another. It joins when it is first
// needed, and anew after a failure, which may have left its ranks out of step.
type team struct {
	spec
	players []player
}

func newTeam(t *testing.T, s spec) *team {
	m := &team{spec: s}
	t.Cleanup(func() { check(t, m.close()) })
	return m
}

func (m *team) join() (err error) {
	if m.Processes {
		m.players, err = startChildren(m.spec)
		return err
	}
	groups, err := engine.JoinLocal(context.Background(), m.settings())
	shared := new(layers)
	for _, g := range groups {
		m.players = append(m.players, newRank(g, m.spec, shared))
	}
	return err
}

func (m *team) close() error {
	results := make(chan error)
	for _, p := range m.players {
		go func() { results <- p.close() }()
	}
	var err error
	for range m.players {
		err = errors.Join(err, <-results)
	}
	m.players = nil
	return err
}

// play runs a job on all ranks. Its error begins with the first failure.
func (m *team) play(j job) error {
	if m.players == nil {
		if err := m.join(); err != nil {
			return fmt.Errorf("join: %w", err)
		}
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	// The engine bounds every wait, so a job that outlasts this will never end.
	watchdog := time.AfterFunc(3*m.timeout()+time.Duration(j.Repeats)*time.Second/10, func() {
		_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 1)
		fmt.Fprintf(os.Stderr, "%+v hangs in %v\n", m.spec, j)
		os.Exit(2)
	})
	defer watchdog.Stop()
	results := make(chan error)
	for _, p := range m.players {
		go func() { results <- p.play(ctx, j) }()
	}
	var failures []string
	for range m.players {
		if err := <-results; err != nil {
			failures = append(failures, err.Error())
			time.AfterFunc(time.Second/4, cancel)
		}
	}
	if failures == nil {
		return nil
	}
	_ = m.close()
	return fmt.Errorf("%d of %d ranks failed:\n%s\ncase: %v", len(failures), m.ranks(), strings.Join(failures[:min(len(failures), 3)], "\n"), j)
}

// mustPlay plays jobs, and ends the test at the first that fails.
func (m *team) mustPlay(t *testing.T, jobs ...job) {
	t.Helper()
	for i, j := range jobs {
		if err := m.play(j); err != nil {
			t.Fatalf("case %d: %v", i, err)
		}
	}
}
