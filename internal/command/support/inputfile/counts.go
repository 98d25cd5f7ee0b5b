package inputfile

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// count is a cell of text that should hold an expert's load.
type count struct {
	line          line
	column        int
	text          string
	layer, expert int
}

// counts are all those of a file, which together show how it writes numbers.
type counts []count

var (
	// thousands matches a whole number whose digits are grouped in a way that no fraction is.
	thousands = regexp.MustCompile(`^[1-9]\d{0,2}(([ '_’\x{A0}\x{202F}]\d{3})+|(,\d{3}){2,}|(\.\d{3}){2,})$`)
	// eitherMark matches a number whose one mark may group thousands or begin decimals.
	eitherMark = regexp.MustCompile(`^[1-9]\d{0,2}[.,]\d{3}$`)
	notDigit   = regexp.MustCompile(`\D`)
)

func isNumber(cell string) bool {
	_, ok := number(cell)
	return ok || thousands.MatchString(cell)
}

// marks reports whether other cells show that a mark groups thousands, or begins decimals.
func (c counts) marks(mark string) (groups, decimals bool) {
	groups = slices.ContainsFunc(c, func(c count) bool { return strings.Contains(c.text, mark) && thousands.MatchString(c.text) })
	decimals = slices.ContainsFunc(c, func(c count) bool {
		return strings.Contains(c.text, mark) && decimal.MatchString(c.text) && !eitherMark.MatchString(c.text)
	})
	// Fractions would not all have three decimals, beside plain numbers that all have fewer than four digits.
	either, small := 0, false
	for _, c := range c {
		switch n, err := strconv.Atoi(c.text); {
		case err == nil && n >= 1000:
			return groups, decimals
		case err == nil:
			small = small || n > 0
		case strings.Contains(c.text, mark) && eitherMark.MatchString(c.text):
			either++
		}
	}
	return groups || small && either >= 8 && !decimals, decimals
}

func (c counts) addTo(l *Loads) error {
	isGrouping := map[string]bool{}
	for _, mark := range []string{".", ","} {
		if groups, decimals := c.marks(mark); groups != decimals {
			isGrouping[mark] = groups
		}
	}
	for _, c := range c {
		text := c.text
		if eitherMark.MatchString(text) {
			grouping, known := isGrouping[text[len(text)-4:][:1]]
			if !known {
				return c.line.errorf("column %d: %q could be %s or a fraction; save the counts without separators of thousands, or with other than three decimals",
					c.column+1, text, notDigit.ReplaceAllString(text, ""))
			}
			if grouping {
				text = notDigit.ReplaceAllString(text, "")
			}
		} else if thousands.MatchString(text) {
			text = notDigit.ReplaceAllString(text, "")
		}
		load, ok := number(text)
		if !ok && text != "" && !noValue.MatchString(text) {
			return c.line.errorf("column %d: %.40q is not a number; correct it, or start the line with # to skip it", c.column+1, text)
		}
		if err := l.add(c.layer, c.expert, load); err != nil {
			return c.line.errorf("column %d: %w", c.column+1, err)
		}
	}
	return nil
}
