package metrics

import (
	"slices"
	"strconv"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/shunter-ep/shunter/internal/observe/trace"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// Reading is the state of one rank.
type Reading struct {
	Group       string
	Rank, Ranks int
	// Lost counts the ranks that this one goes on without.
	Lost int
	// Totals is nil if the device could not be read.
	Totals *layout.Totals
	Rails  []trace.Rail
	// Stalled is set during a long wait.
	Stalled, Broken bool
}

// Source reads a rank, within a bounded time. Any goroutine may call it.
type Source func() Reading

func describe(name, help string, labels ...string) *prometheus.Desc {
	d := prometheus.NewDesc("shunter_"+name, help, append([]string{"group", "rank"}, labels...), nil)
	descriptions = append(descriptions, d)
	return d
}

var descriptions []*prometheus.Desc

var (
	rounds       = describe("rounds_total", "Rounds that the rank has sent.")
	stepSeconds  = describe("step_seconds_total", "Time spent in each step.", "step")
	earlyWaves   = describe("early_waves_total", "Waves of which this step has moved a part early, beside the transfer of the rest.", "step")
	awaited      = describe("awaited_seconds_total", "Time of the waits at which this peer arrived last.", "peer")
	received     = describe("received_bytes_total", "Bytes of the tokens that dispatches have brought from this peer.", "peer")
	expertRows   = describe("expert_rows_total", "Rows for each of the rank's experts, counted from 0 on each rank.", "expert")
	networkBytes = describe("network_bytes_total", "Bytes sent to this peer over this rail.", "peer", "rail")
	railFailed   = describe("rail_failed", "1 if the rank has seen this rail to this peer fail.", "peer", "rail")
	stalled      = describe("stalled", "1 while a wait has lasted over 0.1 s.")
	broken       = describe("broken", "1 while the group is broken.")
	lostRanks    = describe("lost_ranks", "The number of ranks that this one goes on without.")
)

// collector is the prometheus.Collector of some ranks.
type collector struct {
	mu    sync.Mutex
	ranks []*Source
}

func (c *collector) add(rank *Source) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ranks = append(c.ranks, rank)
}

// remove returns the number of ranks that are left.
func (c *collector) remove(rank *Source) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ranks = slices.DeleteFunc(c.ranks, func(other *Source) bool { return other == rank })
	return len(c.ranks)
}

func (c *collector) Describe(to chan<- *prometheus.Desc) {
	for _, d := range descriptions {
		to <- d
	}
}

// Collect reads the ranks side by side, since each may take its whole time.
func (c *collector) Collect(to chan<- prometheus.Metric) {
	var reading sync.WaitGroup
	c.mu.Lock()
	for _, rank := range c.ranks {
		reading.Go(func() { (*rank)().collect(to) })
	}
	c.mu.Unlock()
	reading.Wait()
}

func (r Reading) collect(to chan<- prometheus.Metric) {
	put := func(d *prometheus.Desc, kind prometheus.ValueType, value float64, labels ...string) {
		to <- prometheus.MustNewConstMetric(d, kind, value, append([]string{r.Group, strconv.Itoa(r.Rank)}, labels...)...)
	}
	put(stalled, prometheus.GaugeValue, oneIf(r.Stalled))
	put(broken, prometheus.GaugeValue, oneIf(r.Broken))
	put(lostRanks, prometheus.GaugeValue, float64(r.Lost))
	for _, rail := range r.Rails {
		peer, index := strconv.Itoa(rail.Peer), strconv.Itoa(rail.Rail)
		put(networkBytes, prometheus.CounterValue, float64(rail.Bytes), peer, index)
		put(railFailed, prometheus.GaugeValue, oneIf(rail.Failed), peer, index)
	}
	t := r.Totals
	if t == nil {
		return
	}
	put(rounds, prometheus.CounterValue, float64(t.Steps[layout.OpNone]+t.Steps[layout.OpPack]+t.Steps[layout.OpReturn]))
	for phase, name := range trace.StepNames {
		put(stepSeconds, prometheus.CounterValue, float64(t.StepNs[phase])/1e9, name)
	}
	put(earlyWaves, prometheus.CounterValue, float64(t.EarlyDelivers), trace.StepNames[layout.OpDeliver])
	put(earlyWaves, prometheus.CounterValue, float64(t.EarlySums), trace.StepNames[layout.OpSum])
	for peer := range r.Ranks {
		put(awaited, prometheus.CounterValue, float64(t.AwaitedNs[peer])/1e9, strconv.Itoa(peer))
		put(received, prometheus.CounterValue, float64(t.Received[peer]), strconv.Itoa(peer))
	}
	for expert, rows := range t.ExpertRows {
		if rows > 0 {
			put(expertRows, prometheus.CounterValue, float64(rows), strconv.Itoa(expert))
		}
	}
}

func oneIf(yes bool) float64 {
	if yes {
		return 1
	}
	return 0
}
