package nettest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/faulty"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// sharedLog collects what the ranks of one process log.
type sharedLog struct {
	mu   sync.Mutex
	text strings.Builder
}

func (j *sharedLog) Write(p []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.text.Write(p)
}

func (j *sharedLog) String() string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.text.String()
}

var railWarning = regexp.MustCompile(`a rail between rank (\d+) \(.*?\) and rank (\d+) \(.*?\) has failed.*?: rail (\d+) to rank \d+ \(.* to .*\): `)

// lostRails returns the warnings in a log, as "0-2/1" for rail 1 between ranks 0 and 2.
func lostRails(log string) (rails []string) {
	for _, m := range railWarning.FindAllStringSubmatch(log, -1) {
		rails = append(rails, min(m[1], m[2])+"-"+max(m[1], m[2])+"/"+m[3])
	}
	return rails
}

// stripe runs a layer whose messages take several rails, and one that relays forward.
func stripe(ctx context.Context, g *engine.Group) error {
	if err := (layer{seed: 1, tokens: 24, hidden: 4096}).run(ctx, g); err != nil {
		return err
	}
	return layer{seed: 2, tokens: 8, hidden: 256, decode: true}.run(ctx, g)
}

func stripeAll(t *testing.T, groups []*engine.Group) {
	t.Helper()
	must(t, each(groups, func(g *engine.Group) error { return stripe(t.Context(), g) }))
}

// joinFaulty returns a group with two rails, whose endpoints take faults.
func joinFaulty(t *testing.T, s engine.Settings, nodeSizes ...int) ([]*engine.Group, []*faulty.Endpoint, *sharedLog) {
	endpoints, log := make([]*faulty.Endpoint, 8), new(sharedLog)
	s.Rails, s.Log = max(s.Rails, 2), slog.New(slog.NewTextHandler(log, nil))
	s.WrapEndpoint = func(rank int, inner transport.Endpoint) transport.Endpoint {
		endpoints[rank] = faulty.Wrap(inner, uint64(rank), faulty.Faults{})
		return endpoints[rank]
	}
	return joinLocal(t, s, nodeSizes...), endpoints, log
}

// testFailover takes rail 1 from rank 0 in either way.
func testFailover(t *testing.T, s engine.Settings) {
	rail := []faulty.Link{{Peer: faulty.Any, Rail: 1}}
	for want, faults := range map[string]faulty.Faults{"it carries nothing": {Cut: rail}, "killed by": {Dead: rail}} {
		t.Run(want, func(t *testing.T) {
			groups, endpoints, log := joinFaulty(t, s, 2, 2)
			stripeAll(t, groups)
			endpoints[0].Set(faults)
			stripeAll(t, groups)
			if got := fmt.Sprint(lostRails(log.String())); got != "[0-2/1]" || !strings.Contains(log.String(), want) {
				t.Errorf("the warnings name %s:\n%s", got, log)
			}
		})
	}
}

func TestFailoverOnTCP(t *testing.T) {
	t.Parallel()
	testFailover(t, engine.Settings{})
}

// The rank whose message was lost has its results, and makes no further call.
func TestAnIdleRankSendsItsPiecesAgain(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	groups, endpoints, log := joinFaulty(t, engine.Settings{}, 1, 1)
	small := func(g *engine.Group) error {
		return layer{seed: 1, tokens: 2, hidden: 8, decode: true}.run(t.Context(), g)
	}
	// Small messages take the rails in turn, so this swallows only the combine's.
	endpoints[0].Set(faulty.Faults{Cut: []faulty.Link{{Peer: 1, Rail: 1}}})
	if must(t, each(groups, small)); len(lostRails(log.String())) != 1 {
		t.Errorf("the log is:\n%s", log)
	}
}

func TestALateRankLosesNoRail(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	groups, _, log := joinFaulty(t, engine.Settings{}, 1, 1)
	must(t, each(groups, func(g *engine.Group) error {
		time.Sleep(time.Duration(g.Rank()) * 3 * time.Second)
		return stripe(t.Context(), g)
	}))
	if len(lostRails(log.String())) > 0 {
		t.Errorf("the log is:\n%s", log)
	}
}

func TestTheLastRailIsLeftToTheDiagnosis(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	groups, endpoints, log := joinFaulty(t, engine.Settings{Rails: 3, Timeout: 5 * time.Second}, 1, 1)
	faults := faulty.Faults{Dead: []faulty.Link{{Peer: 1, Rail: 0}}, Cut: []faulty.Link{{Peer: 1, Rail: 2}}}
	endpoints[0].Set(faults)
	stripeAll(t, groups)
	faults.Cut[0].Rail = faulty.Any
	endpoints[0].Set(faults)
	for rank, err := range each(groups, func(g *engine.Group) error { return stripe(t.Context(), g) }) {
		// The rails that were made up for are no part of the cause.
		if e := new(engine.Error); !errors.As(err, &e) || e.Cause != diagnosis.CauseLink || fmt.Sprint(e.Ranks) != "[0 1]" || strings.Contains(err.Error(), "rail") {
			t.Errorf("rank %d got %v", rank, err)
		}
	}
	if got := fmt.Sprint(lostRails(log.String())); got != "[0-1/0 0-1/2]" {
		t.Errorf("the warnings name %s", got)
	}
}

// testSoftRoCERailDown takes a device's link down while rounds are under way.
func testSoftRoCERailDown(t *testing.T, s engine.Settings) {
	const command = "ip link set rail1 down"
	log := new(sharedLog)
	s.Rails, s.Log = 2, slog.New(slog.NewTextHandler(log, nil))
	groups := joinLocal(t, s, 1, 1)
	stripeAll(t, groups)
	ctx, cut := context.WithCancel(t.Context())
	go func() {
		defer cut()
		if out, err := exec.Command("sh", "-c", command).CombinedOutput(); err != nil {
			t.Errorf("%s: %v: %s", command, err, out)
		}
	}()
	for ctx.Err() == nil {
		stripeAll(t, groups)
	}
	stripeAll(t, groups)
	t.Log(log)
	if got := fmt.Sprint(lostRails(log.String())); got != "[0-1/1]" {
		t.Errorf("the warnings name %s", got)
	}
}
