package report

import (
	"cmp"
	_ "embed" // The page's parts are embedded.
	"fmt"
	"html/template"
	"io"
	"slices"

	"github.com/shunter-ep/shunter/internal/observe/trace"
)

var (
	//go:embed page.html
	pageHTML string
	//go:embed page.css
	pageCSS string
	//go:embed page.js
	pageJS string
)

const (
	// timelineSteps bounds the size of the page. Perfetto's file has all steps.
	timelineSteps = 120_000
	// mostRows bounds a table that is not folded away.
	mostRows = 12
)

// page is what the template shows.
type page struct {
	*analysis
	Header        trace.Header
	Nodes, Rounds int
	// First are the findings that are always shown, and Rest the others.
	First, Rest []finding
	Shown       int
	Awaited     []bar
	Rails       []railRow
	AllRails    int
	Experts     []bar
	Dispatches  int
	Ranks       []rankRow
	Charts      charts
	Style       template.CSS
	Script      template.JS
}

// bar is a row with a value, whose Percent is of the largest in its table.
type bar struct {
	Label, Value string
	Percent      float64
	Blamed       bool
}

type railRow struct {
	bar
	Name, Bytes, Time string
}

type rankRow struct {
	Rank                       int
	Host, File                 string
	Moving, Waiting, Elsewhere string
}

// charts is what the script draws. A matrix is by row, and a row is null for a
// rank without a file.
type charts struct {
	Hosts  []string
	Nodes  []int
	Blamed []int
	// Labels name the steps. Timeline has, by rank, five numbers for each step: its
	// label, round, begin, length, and the last rank to arrive or -1.
	Labels   []string
	Timeline [][]int64
	Waits    [][]int64
	Received [][]int64
	Rates    [][]int64
	Experts  []float64
	Hot      []int
	Mean     float64
}

// writePage needs the ranks to have had their clocks aligned.
func (g *group) writePage(w io.Writer, v *analysis) error {
	shown := min(len(v.Findings), 3)
	p := &page{
		analysis: v, Header: g.Header, Nodes: len(slices.Compact(slices.Sorted(slices.Values(g.Nodes)))),
		First: v.Findings[:shown], Rest: v.Findings[shown:], Charts: charts{Hosts: g.Hosts, Nodes: g.Nodes},
		Style: template.CSS(pageCSS), Script: template.JS(pageJS),
	}
	for _, f := range v.Findings {
		// Many slow ways of one rank are that rank's doing.
		if (f.Cause == slowLink || f.Rails != nil) && len(f.Ranks) > 2 {
			f.Ranks = f.Ranks[:1]
		}
		p.Charts.Blamed, p.Charts.Hot = append(p.Charts.Blamed, f.Ranks...), append(p.Charts.Hot, f.Experts...)
	}
	p.addTimeline(g)
	p.addWaits(g)
	p.addRails(g)
	p.addExperts()
	p.addRanks(g)
	return template.Must(template.New("page").Parse(pageHTML)).Execute(w, p)
}

func (p *page) addTimeline(g *group) {
	steps, c := 1, &p.Charts
	for _, r := range g.traced() {
		p.Rounds = max(p.Rounds, len(r.Rounds))
		for _, round := range r.Rounds {
			steps += len(round.Steps)
		}
	}
	p.Shown = min(p.Rounds, max(p.Rounds*timelineSteps/steps, 1))
	c.Timeline = make([][]int64, len(g.ranks))
	labels := map[string]int64{}
	for _, r := range g.traced() {
		row := []int64{}
		for _, round := range r.Rounds[max(len(r.Rounds)-p.Shown, 0):] {
			for _, step := range round.Steps {
				label, last := round.Kind+" "+step.Name, -1
				if _, ok := labels[label]; !ok {
					labels[label], c.Labels = int64(len(c.Labels)), append(c.Labels, label)
				}
				if step.Last != nil {
					last = *step.Last
				}
				row = append(row, labels[label], int64(round.Number), step.BeginNs+r.offsetNs, step.Ns, int64(last))
			}
		}
		c.Timeline[r.Rank] = row
	}
}

func (p *page) addWaits(g *group) {
	c, awaited := &p.Charts, make([]float64, len(g.ranks))
	c.Waits, c.Received = make([][]int64, len(g.ranks)), make([][]int64, len(g.ranks))
	traced := g.traced()
	for _, r := range traced {
		c.Waits[r.Rank], c.Received[r.Rank] = make([]int64, len(g.ranks)), r.Received
		for _, round := range r.Rounds {
			for _, step := range round.Steps {
				if step.Last != nil {
					last := g.behind(r.Rank, round.Number, step)
					c.Waits[r.Rank][last] += step.Ns
					awaited[last] += float64(step.Ns) / float64(len(traced))
				}
			}
		}
	}
	p.Awaited = largest(awaited, func(rank int) bar {
		return bar{Label: g.names(rank), Value: duration(int64(awaited[rank])), Blamed: slices.Contains(c.Blamed, rank)}
	})
}

// largest returns the bars of the largest values above 0.
func largest(values []float64, describe func(i int) bar) (bars []bar) {
	order := largestFirst(values)
	for _, i := range order[:min(len(order), mostRows)] {
		b := describe(i)
		b.Percent = 100 * values[i] / values[order[0]]
		bars = append(bars, b)
	}
	return bars
}

func (p *page) addRails(g *group) {
	rails := slices.Clone(p.rails)
	if p.AllRails = len(rails); p.AllRails == 0 {
		return
	}
	p.Charts.Rates = make([][]int64, len(g.ranks))
	for _, r := range g.traced() {
		p.Charts.Rates[r.Rank] = make([]int64, len(g.ranks))
	}
	fastest := 1.0
	for _, r := range rails {
		fastest = max(fastest, r.rate())
		if least := &p.Charts.Rates[r.sender][r.Peer]; r.rate() >= 1 && (*least == 0 || int64(r.rate()) < *least) {
			*least = int64(r.rate())
		}
	}
	order := func(r rail) int {
		return slices.Index([]bool{r.slow, r.rate() > 0, true}, true)
	}
	slices.SortStableFunc(rails, func(a, b rail) int { return cmp.Or(cmp.Compare(order(a), order(b)), cmp.Compare(a.rate(), b.rate())) })
	for _, r := range rails[:min(len(rails), mostRows)] {
		row := railRow{Name: r.Name, Bytes: size(r.Bytes), bar: bar{
			Label: fmt.Sprintf("%d → %d, rail %d", r.sender, r.Peer, r.Rail.Rail), Value: "idle", Percent: 100 * r.rate() / fastest, Blamed: r.slow,
		}}
		if r.rate() > 0 {
			row.Value, row.Time = size(int64(r.rate()))+"/s", duration(r.recentNs/int64(r.rounds))
		}
		p.Rails = append(p.Rails, row)
	}
}

func (p *page) addExperts() {
	e := p.experts
	if e == nil {
		return
	}
	p.Charts.Experts, p.Charts.Mean, p.Dispatches = e.rows, e.mean, e.dispatches
	p.Experts = largest(e.rows, func(expert int) bar {
		return bar{
			Label: fmt.Sprint("expert ", expert), Blamed: slices.Contains(p.Charts.Hot, expert),
			Value: fmt.Sprintf("%.1f × mean", e.rows[expert]/e.mean),
		}
	})
}

func (p *page) addRanks(g *group) {
	for number, r := range g.ranks {
		row := rankRow{Rank: number, Host: g.Hosts[number], File: "missing"}
		if r != nil {
			if row.File = "whole"; r.CutShort {
				row.File = "cut short"
			}
			var moving, waiting, elsewhere int64
			for _, t := range r.byNumber {
				moving, waiting, elsewhere = moving+t.ownNs-t.outsideNs, waiting+t.waitNs, elsewhere+t.outsideNs
			}
			row.Moving, row.Waiting, row.Elsewhere = duration(moving), duration(waiting), duration(max(elsewhere, 0))
		}
		p.Ranks = append(p.Ranks, row)
	}
}
