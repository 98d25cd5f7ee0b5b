package doctor

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/shunter-ep/shunter/internal/engine/config"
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

// rankInfo is what a rank tells the others about itself.
type rankInfo struct {
	Host     string
	Findings []finding
	// Alike has what should not differ among the ranks of a job.
	Alike map[string]string
	// RanksPerNode is the rank's setting. WhyNoRDMA says why it has no RDMA port to use. It is
	// empty if the rank has one, or was told to use TCP.
	RanksPerNode int
	WhyNoRDMA    string
	// Collects says that it was given --collect.
	Collects bool
}

// add notes a finding about the given ranks. Nil stands for this rank.
func (e *checker) add(l level, check string, ranks []int, text, fix string) {
	e.own.Findings = append(e.own.Findings, finding{l, check, ranks, e.hide(text), e.hide(fix)})
}

func (e *checker) note(check, text string)      { e.add(fine, check, nil, text, "") }
func (e *checker) warn(check, text, fix string) { e.add(warning, check, nil, text, fix) }
func (e *checker) fail(check, text, fix string) { e.add(failure, check, nil, text, fix) }

// hide removes the secret from a text. An error quotes a bad value, which may be the secret
// assigned to the wrong variable. A very short secret is left, since blanking its letters
// in ordinary words would reveal it.
func (e *checker) hide(text string) string {
	const shortest = 4
	if secret := strings.TrimSpace(e.getenv("SHUNTER_SECRET")); len(secret) >= shortest {
		quoted := strconv.Quote(secret)
		return strings.NewReplacer(secret, "(the secret)", quoted[1:len(quoted)-1], "(the secret)").Replace(text)
	}
	return text
}

// report merges the findings that ranks have in common, and puts the worst first.
func (e *checker) report() *report {
	r := &report{Format: format, Version: config.Version, CanRun: true, Links: append([]link{}, e.links...), Runs: e.runs}
	infos := make([]rankInfo, e.launcher.Size)
	copy(infos, e.infos)
	infos[e.launcher.Rank] = e.own
	index := map[[4]string]int{}
	for rank, c := range infos {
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
