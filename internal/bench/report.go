package bench

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/shunter-ep/shunter/internal/engine"
)

// report is the result of a run. Scripts rely on its JSON names.
type report struct {
	Verified bool   `json:"verified"`
	Wrong    string `json:"wrong,omitempty"`
	Version  string `json:"version"`

	Device     string `json:"device"`
	DeviceName string `json:"device_name"`
	Kernels    string `json:"kernels"`
	Transport  string `json:"transport,omitempty"`
	Ranks      int    `json:"ranks"`
	NodeSizes  []int  `json:"node_sizes"`
	Processes  bool   `json:"processes"`
	HeapBytes  int64  `json:"heap_bytes"`

	Mode        string `json:"mode"`
	Layout      string `json:"layout"`
	Dtype       string `json:"dtype"`
	Shared      bool   `json:"shared"`
	LateWeights bool   `json:"late_weights"`
	Tokens      int    `json:"tokens"`
	Hidden      int    `json:"hidden"`
	TopK        int    `json:"topk"`
	Experts     int    `json:"experts"`

	CopyGBps      float64  `json:"copy_gbps"`
	Dispatch      *figures `json:"dispatch"`
	Combine       *figures `json:"combine"`
	ReleaseUs     *float64 `json:"release_us,omitempty"`
	RankImbalance float64  `json:"rank_imbalance"`
	ExpertCounts  []int32  `json:"expert_counts"`

	shape string
}

// figures describe one call. A nil figure does not apply to the run.
type figures struct {
	MedianUs      float64  `json:"median_us"`
	P99Us         float64  `json:"p99_us"`
	FreshMedianUs *float64 `json:"fresh_median_us,omitempty"`
	PerRankUs     *float64 `json:"per_rank_us,omitempty"`
	FloorUs       float64  `json:"floor_us"`
	OverFloor     float64  `json:"over_floor"`
	GBps          float64  `json:"gbps"`
	Waves         int      `json:"waves"`
	Iters         int      `json:"iters"`
	Clock         string   `json:"clock"`
	AllocsPerCall *int     `json:"allocs_per_call,omitempty"`

	PeerBytes             int64    `json:"peer_bytes"`
	IdealPeerBytes        int64    `json:"ideal_peer_bytes"`
	NetworkBytes          int64    `json:"network_bytes"`
	IdealNetworkBytes     int64    `json:"ideal_network_bytes"`
	PerExpertNetworkBytes int64    `json:"per_expert_network_bytes"`
	BareUs                *float64 `json:"bare_us,omitempty"`
	BareShare             *float64 `json:"bare_share,omitempty"`
}

func micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

// ratio returns a/b, or 0 where that has no meaning. JSON has no infinity.
func ratio(a, b float64) float64 {
	if b == 0 {
		return 0
	}
	return a / b
}

func (f *figures) setTimes(times samples, bytes int64, rate float64) {
	f.MedianUs, f.P99Us, f.FloorUs = micros(times.median()), micros(times.p99()), 1e6*ratio(float64(bytes), rate)
	f.OverFloor, f.GBps = ratio(f.MedianUs, f.FloorUs), ratio(float64(bytes)/1e3, f.MedianUs)
}

func either(yes bool, a, b string) string {
	if yes {
		return a
	}
	return b
}

// describe names the job in words.
func (j *job) describe() string {
	tokens := fmt.Sprintf("%d tokens per rank", j.Tokens)
	if j.File != nil {
		tokens = fmt.Sprintf("%d tokens from a file", len(j.File)/j.TopK)
	}
	return fmt.Sprintf("%s, hidden %d, top-%d of %d%s; %s by %s, %s, %s%s",
		tokens, j.Hidden, j.TopK, j.Experts, either(j.grouped(), fmt.Sprintf(" on %d of the nodes", j.TopKGroups), ""),
		either(j.Decode, "decode", "bulk"), either(j.ByExpert, "expert", "rank"), either(j.FP8, "FP8", "BF16"),
		either(j.Shared, "shared buffer", "ordinary memory"), either(j.LateWeights, ", late weights", ""))
}

func (c *crew) newReport(rate float64) *report {
	info := c.info()
	r := &report{
		Version: engine.Version, Device: info.Kind, DeviceName: info.Name, Kernels: info.Kernels,
		Ranks: len(c.Nodes), Processes: !c.whole(),
		Mode: either(c.Decode, "decode", "bulk"), Layout: either(c.ByExpert, "expert", "rank"), Dtype: either(c.FP8, "fp8", "bf16"),
		Shared: c.Shared, LateWeights: c.LateWeights, Tokens: c.Tokens, Hidden: c.Hidden, TopK: c.TopK, Experts: c.Experts,
		CopyGBps: rate / 1e9, shape: c.describe(),
	}
	for _, members := range c.ranks[0].Topology().Members {
		r.NodeSizes = append(r.NodeSizes, len(members))
	}
	if len(r.NodeSizes) > 1 {
		r.Transport = c.ranks[0].Transport()
	}
	return r
}

func (r *report) print(out output) error {
	if out.json {
		return json.NewEncoder(out.stdout).Encode(r)
	}
	var text strings.Builder
	nodes := fmt.Sprintf("nodes of %s", strings.Trim(fmt.Sprint(r.NodeSizes), "[]"))
	if slices.Min(r.NodeSizes) == slices.Max(r.NodeSizes) {
		nodes = fmt.Sprintf("%d × %d", len(r.NodeSizes), r.NodeSizes[0])
	}
	fmt.Fprintf(&text, "device     %s (%s), %s kernels, copies at %.1f GB/s\n", r.Device, r.DeviceName, r.Kernels, r.CopyGBps)
	fmt.Fprintf(&text, "ranks      %d (%s) as %s, %s of heap each\n", r.Ranks, nodes, either(r.Processes, "processes", "goroutines"), humanize.IBytes(uint64(r.HeapBytes)))
	fmt.Fprintf(&text, "transport  %s\n", either(r.Transport == "", "none: one node", r.Transport))
	fmt.Fprintf(&text, "shape      %s\n", r.shape)
	fmt.Fprintf(&text, "imbalance  the busiest rank has %.2f times the mean\n\n", r.RankImbalance)
	r.table(&text)
	if r.ReleaseUs != nil {
		fmt.Fprintf(&text, "\nrelease    %.1f µs after the last arrival", *r.ReleaseUs)
	}
	fmt.Fprintf(&text, "\n%s\n", either(r.Verified, "verified   every row matches the reference", "WRONG      "+r.Wrong))
	_, err := io.WriteString(out.stdout, text.String())
	return err
}

func (r *report) table(text io.Writer) {
	w := tabwriter.NewWriter(text, 0, 0, 2, ' ', tabwriter.AlignRight)
	line := func(name string, cell func(*figures) string) {
		if d, c := cell(r.Dispatch), cell(r.Combine); d != "" || c != "" {
			fmt.Fprintf(w, "%-26s\t%s\t%s\t\n", name, d, c)
		}
	}
	number := func(name, format string, value func(*figures) *float64) {
		line(name, func(f *figures) string {
			if value(f) == nil {
				return ""
			}
			return fmt.Sprintf(format, *value(f))
		})
	}
	bytes := func(name string, value func(*figures) (moved, ideal int64)) {
		line(name+" bytes", func(f *figures) string { moved, _ := value(f); return humanize.Comma(moved) })
		line("  ideal", func(f *figures) string { _, ideal := value(f); return humanize.Comma(ideal) })
	}
	line("", func(f *figures) string { return either(f == r.Dispatch, "dispatch", "combine") })
	number("median, µs", "%.1f", func(f *figures) *float64 { return &f.MedianUs })
	number("99th percentile, µs", "%.1f", func(f *figures) *float64 { return &f.P99Us })
	if r.Mode == "bulk" {
		number("median with planning, µs", "%.1f", func(f *figures) *float64 { return f.FreshMedianUs })
	}
	number("per rank in turn, µs", "%.1f", func(f *figures) *float64 { return f.PerRankUs })
	number("floor, µs", "%.1f", func(f *figures) *float64 { return &f.FloorUs })
	number("time over the floor", "%.2f", func(f *figures) *float64 { return &f.OverFloor })
	number("GB/s read and written", "%.1f", func(f *figures) *float64 { return &f.GBps })
	line("waves", func(f *figures) string { return fmt.Sprint(f.Waves) })
	line("calls timed (clock)", func(f *figures) string { return fmt.Sprintf("%d (%s)", f.Iters, f.Clock) })
	if r.Mode == "decode" {
		line("Go allocations per call", func(f *figures) string { return fmt.Sprint(*f.AllocsPerCall) })
	}
	if slices.Max(r.NodeSizes) > 1 {
		bytes("peer", func(f *figures) (int64, int64) { return f.PeerBytes, f.IdealPeerBytes })
	}
	if len(r.NodeSizes) > 1 {
		bytes("network", func(f *figures) (int64, int64) { return f.NetworkBytes, f.IdealNetworkBytes })
		line("  with a row per expert", func(f *figures) string { return humanize.Comma(f.PerExpertNetworkBytes) })
	}
	number("bare transport, µs", "%.1f", func(f *figures) *float64 { return f.BareUs })
	number("share of its rate", "%.2f", func(f *figures) *float64 { return f.BareShare })
	_ = w.Flush()
}
