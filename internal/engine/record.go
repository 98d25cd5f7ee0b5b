package engine

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/network/proxy"
	"github.com/shunter-ep/shunter/internal/observe/metrics"
	"github.com/shunter-ep/shunter/internal/observe/trace"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Off is the Settings.Trace that writes nothing, and the Settings.Metrics that serves none.
const Off = "off"

// readTime bounds the wait for a GPU's copy of its flight recorder, which follows
// the work on the rank's own stream.
const readTime = 2 * time.Second

// recorder is the host's side of the flight recorder. It takes none of the locks
// of a call, so that it can be read while one hangs.
type recorder struct {
	// header is fixed at set-up, but for its hosts and their sharing, which mu guards.
	header trace.Header
	proxy  atomic.Pointer[proxy.Proxy]
	// reading is held during a copy from the device, and for good after closed.
	reading, closed chan struct{}

	// mu is held while a file is written.
	mu      sync.Mutex
	failure *trace.Failure

	// tables has a recordedTable under each placer's short number.
	tables sync.Map

	metrics     string
	stopMetrics func()
}

// resolveRecording is the part of Resolve for traces and metrics.
func (s *Settings) resolveRecording() error {
	s.Trace = cmp.Or(s.Trace, s.Getenv("SHUNTER_TRACE"))
	if s.Metrics = cmp.Or(s.Metrics, strings.TrimSpace(s.Getenv("SHUNTER_METRICS")), Off); s.Metrics != Off {
		if _, err := metrics.ParseAddress(s.Metrics); err != nil {
			return fmt.Errorf("SHUNTER_METRICS: %w", err)
		}
	}
	return nil
}

// startRecorder is collective, and follows each start of the device.
func (g *Group) startRecorder(ctx context.Context) error {
	info := g.device.Info()
	// Ranks with the same place share a GPU, or the cores of a host.
	places, err := cluster.Gather(ctx, g.member, cmp.Or(info.UUID, g.member.Host(g.Rank())))
	if err != nil {
		return err
	}
	var hosts []string
	var sharing float64
	for rank, place := range places {
		if hosts = append(hosts, g.member.Host(rank)); place == places[g.Rank()] {
			sharing++
		}
	}
	if info.Kind == device.CPU {
		sharing /= float64(runtime.NumCPU())
	}
	r := &g.recorder
	r.mu.Lock()
	running := r.closed != nil
	if !running {
		r.header = trace.Header{
			Shunter: Version, Group: fmt.Sprintf("%.4x", sha256.Sum256([]byte(g.nonce))), Rank: g.Rank(),
			Nodes: slices.Clone(g.Topology().Node), Device: info.Kind, Transport: g.Transport(),
		}
		r.reading, r.closed = make(chan struct{}, 1), make(chan struct{})
	}
	r.header.Hosts, r.header.Sharing, r.failure = hosts, sharing, nil
	r.mu.Unlock()
	if !running {
		err = g.serveMetrics()
	}
	return g.member.Agree(ctx, err)
}

func (g *Group) serveMetrics() error {
	r, s := &g.recorder, &g.settings
	if s.Metrics == Off {
		return nil
	}
	at, err := metrics.ParseAddress(s.Metrics)
	if err == nil {
		r.metrics, r.stopMetrics, err = metrics.Serve(at, g.reading)
	}
	if err != nil {
		return fmt.Errorf("cannot serve metrics at %s; change SHUNTER_METRICS: %w", s.Metrics, err)
	}
	s.Log.Info("serving metrics", "rank", g.Rank(), "url", "http://"+r.metrics+"/metrics")
	return nil
}

// MetricsAddress returns the host and port of the rank's metrics, or "".
func (g *Group) MetricsAddress() string { return g.recorder.metrics }

// stop returns once the recorder no longer uses the device.
func (r *recorder) stop() {
	if r.stopMetrics != nil {
		r.stopMetrics()
	}
	if r.closed != nil {
		close(r.closed)
		r.reading <- struct{}{}
	}
}

// readRecorder returns a copy of the flight recorder, or of a type that leads it.
func readRecorder[T layout.Recorder | layout.Totals](g *Group) (*T, error) {
	r, late := &g.recorder, clock.After(readTime)
	busy := fmt.Errorf("the rank's own stream was busy for %v", readTime)
	select {
	case r.reading <- struct{}{}:
	case <-r.closed:
		return nil, ErrClosed
	case <-late:
		return nil, busy
	}
	to, done := new(T), make(chan error, 1)
	go func() {
		done <- g.device.Record(mem.BytesOf(to))
		<-r.reading
	}()
	select {
	case err := <-done:
		if err != nil {
			return nil, err
		}
		return to, nil
	case <-late:
		return nil, busy
	}
}

// recordedTable has a rank's experts under a placer, and the rank's count of deliveries
// when they came into force. That is beyond any count if it is not known.
type recordedTable struct {
	experts []int
	since   uint64
}

// recordTable lets later traces give a placer's loads by expert. During a recovery it
// does not read the device, so a table that changes then has no rounds until the next swap.
func (g *Group) recordTable(number Placer, p *placer, recovering bool) {
	key, table := layout.Short(int64(number)), recordedTable{experts: p.table.Ranks[g.Rank()]}
	if old, replaces := g.recorder.tables.Load(key); replaces {
		if recovering && slices.Equal(old.(recordedTable).experts, table.experts) {
			return
		}
		if table.since = math.MaxUint64; !recovering {
			if totals, err := readRecorder[layout.Totals](g); err == nil {
				table.since = totals.Steps[layout.OpDeliver]
			}
		}
	}
	g.recorder.tables.Store(key, table)
}

func (r *recorder) rails() (rails []trace.Rail) {
	if p := r.proxy.Load(); p != nil {
		for _, l := range p.Loads(nil) {
			rails = append(rails, trace.Rail{Peer: l.Peer, Rail: l.Rail, Name: l.Name, Bytes: l.Bytes, Failed: l.Failed})
		}
	}
	return rails
}

// state reports whether a wait is taking long, and whether the group is broken.
func (g *Group) state() (stalled, broken bool) {
	g.onControlBlock(func(b *layout.ControlBlock) {
		stalled, broken = atomic.LoadUint32(&b.Stall.Waiting) != 0, atomic.LoadUint32(&b.Failed)|atomic.LoadUint32(&b.Abort) != 0
	})
	return stalled, broken
}

func (g *Group) reading() metrics.Reading {
	r := &g.recorder
	m := metrics.Reading{Group: r.header.Group, Rank: r.header.Rank, Ranks: g.Size(), Lost: len(g.Lost()), Rails: r.rails()}
	m.Stalled, m.Broken = g.state()
	// The rest is worth having without the device's part.
	m.Totals, _ = readRecorder[layout.Totals](g)
	return m
}

// trace returns what has been recorded. The caller holds the recorder's mu.
func (g *Group) trace(broken bool) (*trace.Trace, error) {
	r := &g.recorder
	t := &trace.Trace{Header: r.header, Rails: r.rails()}
	member := g.Member()
	t.Dead, t.Lost = member.Dead(), member.LostRanks()
	if t.Written = time.Now().UTC(); broken {
		t.Failure = r.failure
	}
	switch ring, err := readRecorder[layout.Recorder](g); {
	case errors.Is(err, ErrClosed):
		return nil, err
	case err != nil:
		t.Unread = err.Error()
	default:
		t.Take(ring)
		for number, value := range r.tables.Range {
			table, deliveries := value.(recordedTable), ring.Totals.Steps[layout.OpDeliver]
			t.AddSeats(int(number.(uint16)), table.experts, deliveries-min(table.since, deliveries))
		}
	}
	if p := r.proxy.Load(); p != nil {
		for _, s := range p.BusyIntervals(nil) {
			if round := t.Round(uint32(s.Round)); round != nil {
				round.AddSent(trace.Sent{Peer: s.Peer, Rail: s.Rail, Bytes: s.Bytes, Ns: int64(s.Time)})
			}
		}
		for _, l := range p.Lags(nil) {
			if round := t.Round(uint32(l.Round)); round != nil {
				round.Lags = append(round.Lags, trace.Lag{Peer: l.Peer, Ns: int64(l.Time)})
			}
		}
	}
	return t, nil
}

// Trace returns what the rank has recorded. It is not collective, and does not
// wait for a call in progress.
func (g *Group) Trace() (*trace.Trace, error) {
	g.recorder.mu.Lock()
	defer g.recorder.mu.Unlock()
	_, broken := g.state()
	return g.trace(broken)
}

// WriteTrace saves the result of Trace in a directory, and returns the file's path.
func (g *Group) WriteTrace(dir string) (string, error) {
	g.recorder.mu.Lock()
	defer g.recorder.mu.Unlock()
	_, broken := g.state()
	t, err := g.trace(broken)
	if err != nil {
		return "", err
	}
	path, err := t.Save(dir)
	if err != nil {
		return "", fmt.Errorf("shunter: cannot write the trace of rank %d into %q: %w", t.Rank, dir, err)
	}
	return path, nil
}

func traced(failure error) *trace.Failure {
	f := &trace.Failure{Message: strings.TrimPrefix(failure.Error(), "shunter: ")}
	if e, ok := errors.AsType[*Error](failure); ok {
		f.Cause, f.Ranks = string(e.Cause), e.Ranks
	}
	return f
}

// note keeps a failure for later traces, unless an earlier one has broken the group.
func (r *recorder) note(failure error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failure = cmp.Or(r.failure, traced(failure))
}

// recordFailure writes the trace of a failure that has broken the group, unless it
// has already, and returns the failure. The process may then exit.
func (g *Group) recordFailure(failure error) error {
	if failure == nil {
		return nil
	}
	r, f := &g.recorder, traced(failure)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed == nil || r.failure != nil && r.failure.Message == f.Message {
		return failure
	}
	r.failure = f
	if g.settings.Trace == Off {
		return failure
	}
	switch dir, err := g.saveFailure(); {
	case err != nil:
		g.settings.Log.Warn("cannot write the trace of a failure; set SHUNTER_TRACE to another directory, or to off", "rank", r.header.Rank, "reason", err)
	case r.speaksForHost():
		g.settings.Log.Info("the ranks of this host leave traces for shunter report", "directory", dir)
	}
	return failure
}

func (g *Group) saveFailure() (dir string, err error) {
	t, err := g.trace(true)
	if err != nil {
		return "", err
	}
	if dir = g.settings.Trace; dir == "" {
		// Other users have no business there. The first rank of a host makes it.
		dir = filepath.Join(os.TempDir(), "shunter-trace-"+t.Group)
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return "", err
		}
	}
	_, err = t.Save(dir)
	return dir, err
}

// speaksForHost reports whether this rank is the first of its host that the
// failure does not blame.
func (r *recorder) speaksForHost() bool {
	for rank, host := range r.header.Hosts {
		if host == r.header.Hosts[r.header.Rank] && !slices.Contains(r.failure.Ranks, rank) {
			return rank == r.header.Rank
		}
	}
	return true
}
