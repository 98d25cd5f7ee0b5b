package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/shunter-ep/shunter/internal/cli"
	"github.com/shunter-ep/shunter/internal/engine"
)

// format is the version of the report, which --collect stores.
const format = 1

// level says how bad a finding is.
type level string

const (
	fine    level = "ok"
	warning level = "warning"
	// failure means that a job could not run.
	failure level = "failure"
)

var worstFirst = []level{failure, warning, fine}

// report is the result. docs/doctor.md describes the fields.
type report struct {
	Format   int       `json:"format"`
	Version  string    `json:"version"`
	CanRun   bool      `json:"can_run"`
	Hosts    []string  `json:"hosts"`
	Findings []finding `json:"findings"`
	Links    []link    `json:"links"`
	Runs     []run     `json:"runs,omitempty"`
}

type finding struct {
	Level level  `json:"level"`
	Check string `json:"check"`
	Ranks []int  `json:"ranks"`
	Text  string `json:"text"`
	Fix   string `json:"fix,omitempty"`
}

// card is what a rank tells the others about itself.
type card struct {
	Host     string
	Findings []finding
	// Alike has what should not differ among the ranks of a job.
	Alike map[string]string
	// RanksPerNode is the setting. Apart says that it has no RDMA port to use,
	// although it was not told to do without, and why.
	RanksPerNode int
	Apart        string
	// Collects says that it was given --collect.
	Collects bool
}

// add notes a finding about the given ranks. Nil stands for this rank.
func (e *exam) add(l level, check string, ranks []int, text, fix string) {
	e.own.Findings = append(e.own.Findings, finding{l, check, ranks, e.hide(text), e.hide(fix)})
}

func (e *exam) note(check, text string)      { e.add(fine, check, nil, text, "") }
func (e *exam) warn(check, text, fix string) { e.add(warning, check, nil, text, fix) }
func (e *exam) fail(check, text, fix string) { e.add(failure, check, nil, text, fix) }

// hide takes the secret out of a text, where a slip may have put it: an error
// quotes a bad value. To blank a few letters would only give them away.
func (e *exam) hide(text string) string {
	const shortest = 4
	if secret := strings.TrimSpace(e.getenv("SHUNTER_SECRET")); len(secret) >= shortest {
		quoted := strconv.Quote(secret)
		return strings.NewReplacer(secret, "(the secret)", quoted[1:len(quoted)-1], "(the secret)").Replace(text)
	}
	return text
}

// report merges the findings that ranks have in common, and puts the worst first.
func (e *exam) report() *report {
	r := &report{Format: format, Version: engine.Version, CanRun: true, Links: append([]link{}, e.links...), Runs: e.runs}
	cards := make([]card, e.launcher.Size)
	copy(cards, e.cards)
	cards[e.launcher.Rank] = e.own
	index := map[[4]string]int{}
	for rank, c := range cards {
		r.Hosts = append(r.Hosts, c.Host)
		for _, f := range c.Findings {
			if f.Ranks == nil {
				f.Ranks = []int{rank}
			}
			key := [...]string{string(f.Level), f.Check, f.Text, f.Fix}
			if i, seen := index[key]; seen {
				r.Findings[i].Ranks = union(r.Findings[i].Ranks, f.Ranks)
			} else {
				index[key], r.Findings = len(r.Findings), append(r.Findings, f)
			}
			r.CanRun = r.CanRun && f.Level != failure
		}
	}
	order := map[string]int{}
	for i, f := range slices.Backward(r.Findings) {
		order[f.Check] = i
	}
	slices.SortStableFunc(r.Findings, func(a, b finding) int {
		return cmp.Or(slices.Index(worstFirst, a.Level)-slices.Index(worstFirst, b.Level), order[a.Check]-order[b.Check])
	})
	return r
}

func union(a, b []int) []int {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

// text is the report for people. Of a check's many findings it shows the first.
func (r *report) text() string {
	const most = 12
	var b strings.Builder
	levels, seen := map[level]int{}, map[string]int{}
	for _, f := range r.Findings {
		levels[f.Level]++
	}
	subject := "on this host"
	if len(r.Hosts) > 1 {
		subject = fmt.Sprintf("on these %d ranks", len(r.Hosts))
	}
	if r.CanRun {
		fmt.Fprintf(&b, "A job can run %s: %s.\n\n", subject, cli.Count(levels[warning], "warning"))
	} else {
		fmt.Fprintf(&b, "A job cannot run %s: %s and %s.\n\n", subject, cli.Count(levels[failure], "failure"), cli.Count(levels[warning], "warning"))
	}
	for _, f := range r.Findings {
		kind := fmt.Sprintf("%-8s %-10s", f.Level, f.Check)
		if seen[kind]++; seen[kind] == most+1 {
			fmt.Fprintln(&b, kind, "There are more of these, which --json lists.")
		}
		if seen[kind] > most {
			continue
		}
		fmt.Fprintln(&b, kind, cli.Printable(r.where(f.Ranks)+f.Text))
		if f.Fix != "" {
			fmt.Fprintf(&b, "%19s %s\n", "fix:", cli.Printable(f.Fix))
		}
	}
	return b.String()
}

// where names some of the ranks and their hosts, and is empty for all.
func (r *report) where(ranks []int) string {
	const most = 3
	if len(ranks) == len(r.Hosts) {
		return ""
	}
	set := map[string]bool{}
	for _, rank := range ranks {
		set[cmp.Or(r.Hosts[rank], "an unknown host")] = true
	}
	hosts := slices.Sorted(maps.Keys(set))
	if len(hosts) > most {
		hosts = append(hosts[:most], fmt.Sprint(len(hosts)-most, " more"))
	}
	return fmt.Sprintf("[%s on %s] ", rankList(ranks), strings.Join(hosts, ", "))
}

// rankList writes ascending ranks as "ranks 0-7,9".
func rankList(ranks []int) string {
	if len(ranks) == 1 {
		return fmt.Sprint("rank ", ranks[0])
	}
	return "ranks " + spans(ranks)
}

func spans(numbers []int) string {
	const most = 8
	var parts []string
	for len(numbers) > 0 && len(parts) < most {
		n := 1
		for n < len(numbers) && numbers[n] == numbers[0]+n {
			n++
		}
		part := strconv.Itoa(numbers[0])
		if n > 1 {
			part += fmt.Sprint("-", numbers[n-1])
		}
		parts, numbers = append(parts, part), numbers[n:]
	}
	if len(numbers) > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(parts, ","), len(numbers))
	}
	return strings.Join(parts, ",")
}
