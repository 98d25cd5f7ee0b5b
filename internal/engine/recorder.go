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
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/network/proxy"
	"github.com/shunter-ep/shunter/internal/observe/metrics"
	"github.com/shunter-ep/shunter/internal/observe/trace"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// readTime bounds the wait for a GPU's copy of its flight recorder, which follows
// the work on the rank's own stream.
const readTime = 2 * time.Second

// recorder is the host's side of the flight recorder. It takes none of the locks
// of a call, so that it can be read while one hangs.
type recorder struct {
	*rankInfo
	control *control

	// header is fixed at set-up, except for Hosts and Sharing, which mu guards.
	header trace.Header
	proxy  atomic.Pointer[proxy.Proxy]
	// reading is a semaphore that is held during a copy from the device. stop closes stopped,
	// and then takes reading and keeps it.
	reading, stopped chan struct{}

	// mu is held while a file is written.
	mu      sync.Mutex
	failure *trace.Failure

	// placements has a recordedTable under each placer's short number.
	placements sync.Map

	metrics     string
	stopMetrics func()
}

// start is collective, and follows each start of the device.
func (r *recorder) start(ctx context.Context, transport string) error {
	info := r.device.Info()
	// Ranks that send the same string share a GPU, or the cores of a host.
	devices, err := cluster.Gather(ctx, r.member, cmp.Or(info.UUID, r.member.Host(r.Rank())))
	if err != nil {
		return err
	}
	var hosts []string
	var sharing float64
	for rank, theirs := range devices {
		if hosts = append(hosts, r.member.Host(rank)); theirs == devices[r.Rank()] {
			sharing++
		}
	}
	if info.Kind == device.CPU {
		sharing /= float64(runtime.NumCPU())
	}
	r.mu.Lock()
	running := r.stopped != nil
	if !running {
		r.header = trace.Header{
			Shunter: config.Version, Group: fmt.Sprintf("%.4x", sha256.Sum256([]byte(r.params.Nonce))), Rank: r.Rank(),
			Nodes: slices.Clone(r.Topology().Node), Device: info.Kind, Transport: transport,
		}
		r.reading, r.stopped = make(chan struct{}, 1), make(chan struct{})
	}
	r.header.Hosts, r.header.Sharing, r.failure = hosts, sharing, nil
	r.mu.Unlock()
	if !running {
		err = r.serveMetrics()
	}
	return r.member.Agree(ctx, err)
}

func (r *recorder) serveMetrics() error {
	s := &r.settings
	if s.Metrics == config.Off {
		return nil
	}
	at, err := metrics.ParseAddress(s.Metrics)
	if err == nil {
		r.metrics, r.stopMetrics, err = metrics.Serve(at, r.readMetrics)
	}
	if err != nil {
		return fmt.Errorf("cannot serve metrics at %s; change SHUNTER_METRICS: %w", s.Metrics, err)
	}
	s.Log.Info("serving metrics", "rank", r.Rank(), "url", "http://"+r.metrics+"/metrics")
	return nil
}

// MetricsAddress returns the host and port of the rank's metrics, or "".
func (r *recorder) MetricsAddress() string { return r.metrics }

// stop returns once the recorder no longer uses the device.
func (r *recorder) stop() {
	if r.stopMetrics != nil {
		r.stopMetrics()
	}
	if r.stopped != nil {
		close(r.stopped)
		r.reading <- struct{}{}
	}
}

// readRecorder returns a copy of the flight recorder, or of the totals at its start.
func readRecorder[T layout.Recorder | layout.Totals](r *recorder) (*T, error) {
	late := clock.After(readTime)
	busy := fmt.Errorf("the rank's own stream was busy for %v", readTime)
	select {
	case r.reading <- struct{}{}:
	case <-r.stopped:
		return nil, ErrClosed
	case <-late:
		return nil, busy
	}
	to, done := new(T), make(chan error, 1)
	go func() {
		done <- r.device.Record(mem.BytesOf(to))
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

// recordedTable has a rank's experts under a placer. since is the rank's count of deliveries
// when the table came into force, or the largest uint64 if that is not known.
type recordedTable struct {
	experts []int
	since   uint64
}

// recordTable lets later traces give a placer's loads by expert. It does not read the device
// during a recovery, so traces attribute no rounds to a table that changes then, until it is
// replaced.
func (r *recorder) recordTable(number Placer, p *placer, recovering bool) {
	key, table := layout.Short(int64(number)), recordedTable{experts: p.table.Ranks[r.Rank()]}
	if old, replaces := r.placements.Load(key); replaces {
		if recovering && slices.Equal(old.(recordedTable).experts, table.experts) {
			return
		}
		if table.since = math.MaxUint64; !recovering {
			if totals, err := readRecorder[layout.Totals](r); err == nil {
				table.since = totals.Steps[layout.OpDeliver]
			}
		}
	}
	r.placements.Store(key, table)
}

func (r *recorder) rails() (rails []trace.Rail) {
	if p := r.proxy.Load(); p != nil {
		for _, l := range p.Loads(nil) {
			rails = append(rails, trace.Rail{Peer: l.Peer, Rail: l.Rail, Name: l.Name, Bytes: l.Bytes, Failed: l.Failed})
		}
	}
	return rails
}

func (r *recorder) readMetrics() metrics.Reading {
	m := metrics.Reading{Group: r.header.Group, Rank: r.header.Rank, Ranks: r.Size(), Lost: len(r.control.Lost()), Rails: r.rails()}
	m.Stalled, m.Broken = r.control.state()
	// The other metrics are still useful if the device cannot be read.
	m.Totals, _ = readRecorder[layout.Totals](r)
	return m
}

// trace returns what has been recorded. The caller holds the recorder's mu.
func (r *recorder) trace(broken bool) (*trace.Trace, error) {
	t := &trace.Trace{Header: r.header, Rails: r.rails()}
	member := r.Member()
	t.Dead, t.Lost = member.Dead(), member.LostRanks()
	if t.Written = time.Now().UTC(); broken {
		t.Failure = r.failure
	}
	switch ring, err := readRecorder[layout.Recorder](r); {
	case errors.Is(err, ErrClosed):
		return nil, err
	case err != nil:
		t.Unread = err.Error()
	default:
		t.Take(ring)
		for number, value := range r.placements.Range {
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
func (r *recorder) Trace() (*trace.Trace, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, broken := r.control.state()
	return r.trace(broken)
}

// WriteTrace saves the result of Trace in a directory, and returns the file's path.
func (r *recorder) WriteTrace(dir string) (string, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, broken := r.control.state()
	t, err := r.trace(broken)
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
func (r *recorder) recordFailure(failure error) error {
	if failure == nil {
		return nil
	}
	f := traced(failure)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stopped == nil || r.failure != nil && r.failure.Message == f.Message {
		return failure
	}
	r.failure = f
	if r.settings.Trace == config.Off {
		return failure
	}
	switch dir, err := r.saveFailure(); {
	case err != nil:
		r.settings.Log.Warn("cannot write the trace of a failure; set SHUNTER_TRACE to another directory, or to off", "rank", r.header.Rank, "reason", err)
	case r.logsForHost():
		r.settings.Log.Info("the ranks of this host leave traces for shunter report", "directory", dir)
	}
	return failure
}

func (r *recorder) saveFailure() (dir string, err error) {
	t, err := r.trace(true)
	if err != nil {
		return "", err
	}
	if dir = r.settings.Trace; dir == "" {
		// Other users must not read the directory. The first rank of a host makes it.
		dir = filepath.Join(os.TempDir(), "shunter-trace-"+t.Group)
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return "", err
		}
	}
	_, err = t.Save(dir)
	return dir, err
}

// logsForHost reports whether this rank is the first of its host that the
// failure does not blame.
func (r *recorder) logsForHost() bool {
	for rank, host := range r.header.Hosts {
		if host == r.header.Hosts[r.header.Rank] && !slices.Contains(r.failure.Ranks, rank) {
			return rank == r.header.Rank
		}
	}
	return true
}
