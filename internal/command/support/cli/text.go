package cli

import (
	"fmt"
	"math/big"
	"slices"
	"strings"
	"unicode"

	"github.com/dustin/go-humanize"
)

// Size prints a number of bytes, which may be beyond 64 bits.
func Size(bytes float64) string {
	whole, _ := big.NewFloat(bytes).Int(nil)
	return humanize.BigIBytes(whole)
}

// Count prints a number of things whose plural ends in s.
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// Printable keeps text from elsewhere on one line, and from steering a terminal.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.In(r, unicode.Cc, unicode.Bidi_Control) {
			return ' '
		}
		return r
	}, strings.ReplaceAll(text, "\n", "; "))
}

// Nodes prints the sizes of a group's nodes.
func Nodes(sizes []int) string {
	if slices.Min(sizes) == slices.Max(sizes) {
		return fmt.Sprintf("%d × %d", len(sizes), sizes[0])
	}
	return "nodes of " + strings.Trim(fmt.Sprint(sizes), "[]")
}
