package soak

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/device"
)

// kind is a kind of failure. Within an iteration, an earlier kind tends to be the cause
// of a later one.
type kind int

const (
	wrongResult kind = iota
	hang
	callError
	leak
)

type failure struct {
	Kind      kind
	Iteration int
	Text      string
}

// findings are what one rank tells the others.
type findings struct {
	// Iterations counts those that ran to their end.
	Iterations              int
	Failures                []failure
	Waves, Rails, LateCalls int
	LateAcks, ShutRails     int64
	// Warnings counts those of the rank's process that name a rank with an outage.
	Recoveries, Warnings int
	LongestRecovery      time.Duration
	Growth               usage
}

// report is the result of a run. docs/soak.md describes the fields.
type report struct {
	Passed          bool `json:"passed"`
	Iterations      int  `json:"rounds"`
	WrongIterations int  `json:"wrong_rounds"`
	Hangs           int  `json:"hangs"`
	Errors          int  `json:"errors"`

	Failure string `json:"failure,omitempty"`
	Repeat  string `json:"repeat,omitempty"`

	Scenario  string   `json:"scenario,omitempty"`
	Faults    []string `json:"faults"`
	Seed      uint64   `json:"seed"`
	Device    string   `json:"device"`
	Kernels   string   `json:"kernels"`
	Transport string   `json:"transport,omitempty"`
	Ranks     int      `json:"ranks"`
	NodeSizes []int    `json:"node_sizes"`
	HeapBytes int64    `json:"heap_bytes"`
	Seconds   float64  `json:"seconds"`

	Waves      int   `json:"waves"`
	LostRails  int64 `json:"lost_rails,omitempty"`
	Recoveries int   `json:"recoveries,omitempty"`
	// RecoverySeconds is the longest time from a kill to the end of the next good iteration.
	RecoverySeconds float64 `json:"recovery_seconds,omitempty"`
	LostRanks       []int   `json:"lost_ranks,omitempty"`
	Growth          usage   `json:"growth"`

	// These are for the text, and for a scenario's condition.
	modes                      map[string]int
	rails, lateCalls, warnings int
	lateAcks                   int64
}

// seconds rounds to milliseconds.
func seconds(d time.Duration) float64 { return float64(d.Milliseconds()) / 1000 }

func (c *localRanks) report(took time.Duration) *report {
	c.mu.Lock()
	defer c.mu.Unlock()
	g := c.ranks[0]
	info := g.Device().Info()
	r := &report{
		Iterations: c.known[g.Rank()].Iterations, Scenario: c.scenario.name, Faults: c.faults.names(), Seed: c.seed,
		Device: info.Kind, Kernels: info.Kernels, Transport: g.Transport(), Ranks: g.Size(), NodeSizes: spawn.NodeSizes(c.job.Nodes),
		HeapBytes: g.HeapBytes(), Seconds: seconds(took), modes: maps.Clone(c.modes), LostRanks: g.Lost(),
	}
	var failures []failure
	for _, f := range c.known {
		failures = append(failures, f.Failures...)
		r.Waves, r.rails, r.Growth = max(r.Waves, f.Waves), max(r.rails, f.Rails), r.Growth.atLeast(f.Growth)
		r.lateAcks, r.lateCalls = r.lateAcks+f.LateAcks, r.lateCalls+f.LateCalls
		r.LostRails, r.warnings = r.LostRails+f.ShutRails, r.warnings+f.Warnings
		r.Recoveries, r.RecoverySeconds = max(r.Recoveries, f.Recoveries), max(r.RecoverySeconds, seconds(f.LongestRecovery))
	}
	// Both ends shut a rail.
	r.LostRails = (r.LostRails + 1) / 2
	slices.SortStableFunc(failures, func(a, b failure) int { return cmp.Or(a.Iteration-b.Iteration, int(a.Kind-b.Kind)) })
	// An iteration counts once, however many ranks saw it fail.
	for _, f := range slices.CompactFunc(failures, func(a, b failure) bool { return a.Iteration == b.Iteration }) {
		switch {
		case f.Kind == wrongResult:
			r.WrongIterations++
		case r.Hangs+r.Errors > 0:
			// The first of these ends the run, and the others follow from it.
		case f.Kind == hang:
			r.Hangs++
		default:
			r.Errors++
		}
	}
	iterations := c.job.Iterations
	if len(failures) > 0 {
		r.Failure, iterations = failures[0].Text, max(failures[0].Iteration, 1)
	} else if slices.Contains(r.Faults, railFault) && r.LostRails == 0 {
		r.Failure = "no rail was lost; run more iterations, and use --rails 2 or more, with --transport tcp if a rank has one port"
	} else if c.scenario.checkHazard != nil {
		if err := c.scenario.checkHazard(r); err != nil {
			r.Failure = fmt.Sprintf("the run does not prove the scenario %s: %v", c.scenario.name, err)
		}
	}
	if r.Passed = r.Failure == ""; !r.Passed {
		r.Repeat = c.repeat(c.job, info.Kind, iterations)
	}
	return r
}

func (r *report) print(w io.Writer, asJSON bool) error {
	if asJSON {
		return json.NewEncoder(w).Encode(r)
	}
	var text strings.Builder
	line := func(label, format string, args ...any) {
		fmt.Fprintf(&text, "%-9s%s\n", label, fmt.Sprintf(format, args...))
	}
	over := ""
	if len(r.NodeSizes) > 1 {
		over = " over " + r.Transport
	}
	line("ranks", "%d (%s)%s, %s (%s), heaps of %s", r.Ranks, cli.Nodes(r.NodeSizes), over, r.Device, r.Kernels, cli.Size(float64(r.HeapBytes)))
	var modes []string
	for _, name := range slices.Sorted(maps.Keys(r.modes)) {
		modes = append(modes, fmt.Sprint(name, " ", r.modes[name]))
	}
	label := "modes"
	for some := range slices.Chunk(modes, 5) {
		line(label, "%s", strings.Join(some, ", "))
		label = ""
	}
	if len(r.Faults) > 0 {
		line("faults", "%s", strings.Join(r.Faults, ", "))
	}
	if r.rails > 0 {
		line("network", "rails %d, lost rails %d, late acknowledgements %d", r.rails, r.LostRails, r.lateAcks)
	}
	if r.lateCalls > 0 {
		line("late", "%s held back", cli.Count(r.lateCalls, "call"))
	}
	if r.Recoveries > 0 {
		line("outages", "recoveries %d, lost ranks %v", r.Recoveries, r.LostRanks)
	}
	if r.RecoverySeconds > 0 {
		line("", "%.2f s from the kill to the end of the next good iteration", r.RecoverySeconds)
	}
	line("growth", "Go's heap %s, memory %s, descriptors %d, goroutines %d",
		cli.Size(float64(r.Growth.GoBytes)), cli.Size(float64(r.Growth.PrivateBytes)), r.Growth.Descriptors, r.Growth.Goroutines)
	if g := r.Growth; r.Device == device.CUDA {
		line("", "on the GPU: pool %s, mapped %s, all processes together %s",
			cli.Size(float64(g.GPUPoolBytes)), cli.Size(float64(g.GPUMappedBytes)), cli.Size(float64(g.GPUTotalBytes)))
	}
	result := "passed"
	if !r.Passed {
		result = "FAILED"
	}
	line(result, "%s in %.1f s with seed %d: wrong %d, hangs %d, errors %d", cli.Count(r.Iterations, "iteration"), r.Seconds, r.Seed, r.WrongIterations, r.Hangs, r.Errors)
	_, err := io.WriteString(w, text.String())
	return err
}
