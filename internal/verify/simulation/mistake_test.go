package simulation

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// mistake is a change to the product that the histories must catch.
type mistake struct {
	name, file, right, wrong string
}

var mistakes = []mistake{
	{
		"leaving a change half done", "protocol/membership/commit.go",
		"s.Apply = s.Ended != ID{} && l.log.latestWith(rank) == s.Ended", "s.Apply = false",
	},
	{
		"applying a change before a quorum is ready", "protocol/membership/commit.go",
		"awaited == nil || c.quorumIsReady(ranks)", "true",
	},
	{
		"not watching the ranks of a recovery", "protocol/membership/coordinator.go",
		"case len(frozen) > 0, parts > 0 &&", "case parts > 0 &&",
	},
	{
		"waiting twice for a frozen rank", "protocol/membership/probe.go",
		"limit = shortWait", "limit = Silence",
	},
	{
		"going on without a quorum", "protocol/membership/decide.go",
		"case quorum:", "case true:",
	},
	{
		"trusting write order", "network/proxy/receive.go",
		"return s.total > 0 && s.count == s.total", "return s.total > 0",
	},
	{
		"reusing a slot early", "protocol/layout/group.go",
		"p.Slots.Add(int64(r.Slot()) * g.SlotBytes)", "p.Slots.Add(int64(r%2) * g.SlotBytes)",
	},
	{
		"dropping the round tag of a header", "protocol/round/wait.go",
		"atomic.LoadUint32(word) == w.Round.Tag()", "atomic.LoadUint32(word) != 0",
	},
	{
		"dropping the round tag of a piece", "network/proxy/tag.go",
		"& (1<<c.roundBits() - 1)", "& (layout.Slots - 1)",
	},
	{
		"a 32-bit offset on the network", "network/proxy/send.go",
		"Offset: part.To}", "Offset: int64(uint32(part.To))}",
	},
	{
		"a 32-bit offset in a node", "protocol/layout/group.go",
		"p.Slots.Add(int64(r.Slot()) * g.SlotBytes)", "p.Slots.Add(int64(uint32(r.Slot()) * uint32(g.SlotBytes)))",
	},
	{
		"comparing rounds as if they never wrapped", "protocol/diagnosis/evidence.go",
		"return int32(a-b) < 0", "return a < b",
	},
	{
		"sending to a masked relay", "protocol/round/standby.go",
		"!t.Lost(relay) && !evicted(relay)", "!t.Lost(relay)",
	},
	{
		"summing rows that a masked relay has not brought", "protocol/round/standby.go",
		"; !route.Serves(c, active) {\n\t\t\t*route = 0", "; !route.Serves(c, active) {",
	},
	{
		"a masked rank's link stays open", "network/proxy/mask.go",
		"m.network.Shut(l.rank, rail, errMasked)", "error(nil)",
	},
	{
		"reusing a slot that a write to a masked rank still reads", "network/proxy/mask.go",
		"l.writes > 0 || l.unsettled != 0", "false",
	},
	{
		"resending without shutting the rail", "network/proxy/failover.go",
		"m.network.Shut(l.rank, rail, errAsked)", "error(nil)",
	},
	{
		"resending pieces that have arrived", "network/proxy/failover.go",
		" && incomplete.has(log.round)", "",
	},
	{
		"counting the time for which the process was paused", "sys/clock/clock.go",
		"c.paused.Add(int64(now - limit))\n\t\tnow = limit", "",
	},
	{
		"ending a poll before the ranks of a paused job have resumed", "protocol/monitor/poll.go",
		"m.now-max(m.heard, m.resumed) >= quietTime", "m.now-m.heard >= resumeTime",
	},
	{
		"masking a rank whose connection broke, without a quorum", "protocol/monitor/mask.go",
		"case ok:", "case ok || d.Cause == diagnosis.CauseDead:",
	},
	{
		"recovering at a safe point that a rank has passed", "protocol/monitor/safepoint.go",
		"a.Vetoed || p.Readiness > readiness", "false",
	},
}

// caught matches the finding of a check, which a mere crash is not.
var caught = regexp.MustCompile(`seed \d+, at .*`)

// plant returns the path of the mistake's file, and its source with the mistake in it.
func (m mistake) plant(t *testing.T) (file, source string) {
	file, err := filepath.Abs(filepath.Join("..", "..", m.file))
	if err != nil {
		t.Fatal(err)
	}
	right, err := os.ReadFile(file)
	if n := strings.Count(string(right), m.right); err != nil || n != 1 {
		t.Fatalf("%s has %q %d times: %v", m.file, m.right, n, err)
	}
	return file, strings.Replace(string(right), m.right, m.wrong, 1)
}

func TestMistakesStillFitTheCode(t *testing.T) {
	for _, m := range mistakes {
		t.Run(m.name, func(t *testing.T) { m.plant(t) })
	}
}

// Each mistake is planted in a copy of its file, which the build takes instead.
func TestPlantedMistakesAreCaught(t *testing.T) {
	testenv.From(t, testenv.Long)
	for _, m := range mistakes {
		t.Run(m.name, func(t *testing.T) {
			file, source := m.plant(t)
			output := playWith(t, file, source, 2000)
			if !caught.MatchString(output) {
				// Some mistakes show in one history of several thousand.
				output = playWith(t, file, source, 20_000)
			}
			if t.Log(caught.FindString(output)); !caught.MatchString(output) {
				t.Errorf("no history caught it:\n%s", output)
			}
		})
	}
}

// playWith returns the output of that many histories of each kind, given other source for a file.
func playWith(t *testing.T, file, source string, seeds int) string {
	write := func(name string, data []byte) string {
		path := filepath.Join(t.TempDir(), name)
		if err := os.WriteFile(path, data, 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": {file: write("mistaken.go", []byte(source))}})
	if err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), "go", "test", "-count=1", "-failfast", "-vet=off", "-timeout=5m", "-run=Histories$", "-overlay="+write("overlay.json", overlay), ".", "-seeds="+strconv.Itoa(seeds))
	cmd.Env = append(os.Environ(), "SHUNTER_TEST_TIER=full")
	output, _ := cmd.CombinedOutput() // It is meant to fail, and the output says how.
	return string(output)
}
