package report

import (
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
)

// mostNamed bounds the items that one sentence lists.
const mostNamed = 6

func few[T any](items []T) string {
	var words []string
	for _, item := range items[:min(len(items), mostNamed)] {
		words = append(words, fmt.Sprint(item))
	}
	if len(items) > mostNamed {
		words = append(words, fmt.Sprint(len(items)-mostNamed, " more"))
	}
	if last := len(words) - 1; last > 0 {
		return strings.Join(words[:last], ", ") + " and " + words[last]
	}
	return strings.Join(words, "")
}

// names returns some ranks, with their host if they have one between them.
func (g *group) names(ranks ...int) string {
	text := "rank " + few(ranks)
	if len(ranks) > 1 {
		text = "ranks " + few(ranks)
	}
	if host := g.Hosts[ranks[0]]; !slices.ContainsFunc(ranks, func(rank int) bool { return g.Hosts[rank] != host }) {
		text += " (" + host + ")"
	}
	return text
}

func capital(text string) string {
	if text != "" && 'a' <= text[0] && text[0] <= 'z' {
		return strings.ToUpper(text[:1]) + text[1:]
	}
	return text
}

func duration(ns int64) string {
	value := float64(ns)
	for _, unit := range []string{"ns", "µs", "ms"} {
		if value < 999.5 {
			return fmt.Sprintf("%.3g %s", value, unit)
		}
		value /= 1000
	}
	return fmt.Sprintf("%.1f s", value)
}

func size(bytes int64) string { return humanize.Bytes(uint64(max(bytes, 0))) }
