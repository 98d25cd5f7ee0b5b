package stalltest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

func TestMain(m *testing.M) {
	if text := os.Getenv(childVariable); text != "" {
		if err := serve(text); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	goleak.VerifyTestMain(m)
}

// rank makes the smallest calls that there are: one token for expert 0.
type rank struct {
	*engine.Group
	plan              engine.Plan
	ids, tokens, rows mem.Span
	// split has relays forward a combine's rows, instead of summing them.
	split bool
}

const hidden = 16

func newRank(g *engine.Group, s spec) (r *rank, err error) {
	r = &rank{Group: g, split: s.Split}
	// Only a call without partial sums can do without a rank.
	tree := plan.Tree{Ranks: !s.Shrink, Nodes: !s.Shrink}
	r.plan, err = g.NewPlan(plan.Shape{Tokens: 1, TopK: 1, Experts: g.Size(), ByExpert: s.Shrink, Tree: tree, Capacity: true, Cap: 1})
	alloc := func(bytes int64) (s mem.Span) {
		if err == nil {
			s, err = g.Alloc(bytes)
		}
		return s
	}
	r.plan.SendTable, r.plan.RecvTable = alloc(r.plan.SendTableBytes()), alloc(r.plan.RecvTableBytes())
	r.ids, r.tokens, r.rows = alloc(8), alloc(2*hidden), alloc(int64(2*hidden*r.plan.Rows()))
	if err != nil {
		return nil, err
	}
	return r, g.Write(r.ids.Addr, make([]byte, 8))
}

func (r *rank) dispatch(ctx context.Context) error {
	d := engine.Dispatch{Route: true, Routing: engine.Routing{IDs: r.ids}, In: r.tokens, RowBytes: 2 * hidden, Out: r.rows, Split: r.split}
	sent, err := r.Dispatch(ctx, &r.plan, &d, r.Queue())
	return r.finish(ctx, sent, err)
}

func (r *rank) combine(ctx context.Context) error {
	sent, err := r.Combine(ctx, &r.plan, &engine.Combine{In: r.rows, Out: r.tokens, Hidden: hidden, Split: r.split}, r.Queue())
	return r.finish(ctx, sent, err)
}

func (r *rank) finish(ctx context.Context, sent engine.Sent, err error) error {
	if err == nil {
		err = r.Receive(ctx, sent.Serial, r.Queue().Stream)
	}
	if err == nil {
		err = r.Sync(ctx, r.Queue().Stream)
	}
	return err
}

func (r *rank) layer(ctx context.Context) error {
	if err := r.dispatch(ctx); err != nil {
		return err
	}
	return r.combine(ctx)
}

// untilFailure runs layers until one fails.
func (r *rank) untilFailure(ctx context.Context) (err error) {
	for err == nil {
		err = r.layer(ctx)
	}
	return err
}

// outcome is an error in a form that can be compared and sent.
type outcome struct {
	Cause         diagnosis.Cause
	Ranks         []int
	Round         uint32
	Step, Message string
}

func outcomeOf(err error) outcome {
	if e, ok := errors.AsType[*engine.Error](err); ok && errors.Is(err, engine.ErrBroken) {
		return outcome{e.Cause, e.Ranks, e.Round, e.Step, e.Error()}
	}
	return outcome{Message: fmt.Sprint(err)}
}

// wantSame checks that all outcomes are one, of that cause and those ranks, and
// that its message names them and no other. It returns that outcome.
func wantSame(t *testing.T, outcomes []outcome, cause diagnosis.Cause, ranks ...int) outcome {
	t.Helper()
	first := outcomes[0]
	for _, o := range outcomes {
		if o.Cause != cause || !slices.Equal(o.Ranks, ranks) || o.Round != first.Round || o.Step != first.Step || o.Message != first.Message {
			t.Fatalf("wanted the cause %q and the ranks %v everywhere, but got\n%+v\n%+v", cause, ranks, first, o)
		}
	}
	wantNames(t, first.Message, ranks...)
	if where := fmt.Sprintf("round %d (%s)", first.Round, first.Step); !strings.Contains(first.Message, where) {
		t.Errorf("%q lacks %q", first.Message, where)
	}
	return first
}

func wantNames(t *testing.T, message string, ranks ...int) {
	t.Helper()
	host, err := os.Hostname()
	must(t, err)
	for _, rank := range ranks {
		if name := fmt.Sprintf("rank %d (%s)", rank, host); !strings.Contains(message, name) {
			t.Errorf("%q lacks %q", message, name)
		}
	}
	if strings.Count(message, "("+host+")") != len(ranks) {
		t.Errorf("%q names other ranks than %v", message, ranks)
	}
}

// sharedLog collects the warnings of any number of ranks.
type sharedLog struct {
	mu    sync.Mutex
	lines []string
}

func (l *sharedLog) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = append(l.lines, string(line))
	return len(line), nil
}

func (l *sharedLog) logger() *slog.Logger {
	return slog.New(slog.NewTextHandler(l, &slog.HandlerOptions{Level: slog.LevelWarn}))
}

func (l *sharedLog) warnings() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.lines)
}

func (l *sharedLog) forget() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines = nil
}

func wantOneWarning(t *testing.T, warnings []string, ranks ...int) {
	t.Helper()
	if len(warnings) != 1 {
		t.Fatalf("wanted one warning, but got %q", warnings)
	}
	wantNames(t, warnings[0], ranks...)
}

func must(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// each runs f on all items at once.
func each[T, R any](items []T, f func(T) R) []R {
	results := make([]R, len(items))
	var running sync.WaitGroup
	for i, item := range items {
		running.Go(func() { results[i] = f(item) })
	}
	running.Wait()
	return results
}

// without returns the items apart from those of the given ranks.
func without[T any](items []T, ranks ...int) (rest []T) {
	for rank, item := range items {
		if !slices.Contains(ranks, rank) {
			rest = append(rest, item)
		}
	}
	return rest
}

// together runs sub-tests all at once. They mostly sleep, so the limit on
// parallel tests would only make them slow.
type together struct {
	*testing.T
	running sync.WaitGroup
}

func (t *together) run(name string, f func(*testing.T)) { t.running.Go(func() { t.Run(name, f) }) }
