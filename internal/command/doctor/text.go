package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
)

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
