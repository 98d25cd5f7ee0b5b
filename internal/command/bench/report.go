package bench

import (
	"fmt"
	"strings"
	"time"

	"github.com/shunter-ep/shunter/internal/engine/config"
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
	PeerPath   string `json:"peer_path,omitempty"`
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
	Cap         int    `json:"cap,omitempty"`
	Hidden      int    `json:"hidden"`
	TopK        int    `json:"topk"`
	Experts     int    `json:"experts"`

	CopyGBps      float64  `json:"copy_gbps"`
	Dispatch      *figures `json:"dispatch"`
	Combine       *figures `json:"combine"`
	ReleaseUs     *float64 `json:"release_us,omitempty"`
	TimedRank     *int     `json:"timed_rank,omitempty"`
	TimerUs       *float64 `json:"timer_us,omitempty"`
	RankImbalance float64  `json:"rank_imbalance"`
	ExpertCounts  []int32  `json:"expert_counts"`

	Signals          *signalTimes `json:"signals,omitempty"`
	PCIe             *pcieRates   `json:"pcie,omitempty"`
	DefaultPlacement *baseline    `json:"default_placement,omitempty"`
	Sweep            *sweep       `json:"sweep,omitempty"`

	shape string
}

// figures describe one call. A nil figure does not apply to the run.
type figures struct {
	MedianUs      float64  `json:"median_us"`
	P99Us         float64  `json:"p99_us"`
	FreshMedianUs *float64 `json:"fresh_median_us,omitempty"`
	PerRankUs     *float64 `json:"per_rank_us,omitempty"`
	FloorUs       float64  `json:"floor_us"`
	GBps          float64  `json:"gbps"`
	Waves         int      `json:"waves"`
	Iters         int      `json:"iters"`
	Clock         string   `json:"clock"`

	PeerBytes         int64    `json:"peer_bytes"`
	IdealPeerBytes    int64    `json:"ideal_peer_bytes"`
	NetworkBytes      int64    `json:"network_bytes"`
	IdealNetworkBytes int64    `json:"ideal_network_bytes"`
	BareUs            *float64 `json:"bare_us,omitempty"`
	PCIeUs            *float64 `json:"pcie_us,omitempty"`

	LinkUs     *float64 `json:"link_us,omitempty"`
	LinkGBps   *float64 `json:"link_gbps,omitempty"`
	WireUs     *float64 `json:"wire_us,omitempty"`
	LateHookUs *float64 `json:"late_hook_us,omitempty"`
	GraphUs    *float64 `json:"graph_us,omitempty"`
	Steps      []step   `json:"steps,omitempty"`

	// Only the text shows these.
	allocsPerCall  int
	perExpertBytes int64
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
	f.GBps = ratio(float64(bytes)/1e3, f.MedianUs)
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
	} else if j.Odds != nil {
		tokens += fmt.Sprint(" by the loads of layer ", j.Layer)
	}
	if j.Cap > 0 {
		tokens += fmt.Sprint(" under a cap of ", j.Cap)
	}
	return fmt.Sprintf("%s, hidden %d, top-%d of %d%s; %s by %s, %s, %s%s%s",
		tokens, j.Hidden, j.TopK, j.Experts, either(j.grouped(), fmt.Sprintf(" on %d of the nodes", j.TopKGroups), ""),
		either(j.Decode, "decode", "bulk"), either(j.ByExpert, "expert", "rank"), strings.ToUpper(j.Dtype),
		either(j.Shared, "shared buffer", "ordinary memory"), either(j.LateWeights, ", late weights", ""), either(j.Table != nil, ", placed by a table", ""))
}

func (c *localRanks) newReport(rate float64) *report {
	info := c.info()
	r := &report{
		Version: config.Version, Device: info.Kind, DeviceName: info.Name, Kernels: info.Kernels,
		Ranks: len(c.Nodes), Processes: !c.whole(), PeerPath: string(c.ranks[0].Paths().Peer),
		Mode: either(c.Decode, "decode", "bulk"), Layout: either(c.ByExpert, "expert", "rank"), Dtype: c.Dtype,
		Shared: c.Shared, LateWeights: c.LateWeights, Tokens: c.Tokens, Cap: c.job.shape(0).Cap, Hidden: c.Hidden, TopK: c.TopK, Experts: c.Experts,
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
