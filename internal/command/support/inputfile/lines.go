package inputfile

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"unicode"

	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// line is a line of text that is neither empty nor a comment.
type line struct {
	number int
	text   string
}

func (l line) errorf(format string, args ...any) error {
	return fmt.Errorf("line %d: %w", l.number, fmt.Errorf(format, args...))
}

// decode returns data as UTF-8. Other 8-bit encodings pass through, since they
// differ from it only in titles and names.
func decode(data []byte) (string, error) {
	text, _, err := transform.Bytes(textunicode.BOMOverride(transform.Nop), data)
	return string(text), err
}

var (
	// lineEnds also drops byte-order marks, which joining files leaves anywhere,
	// and takes the CR CR LF of Python's csv module on Windows as one end.
	lineEnds = strings.NewReplacer("\r\r\n", "\n", "\r\n", "\n", "\r", "\n", "\uFEFF", "", "\u2212", "-")
	// noValue matches what programs write in place of a number.
	noValue = regexp.MustCompile(`(?i)^([-+]?(nan|inf|infinity)|n/?a|<na>|null|none|#n/a|#[a-z/0]+[!?]|#{3,})$`)
	// sheetError matches a row that starts with a spreadsheet's error value.
	sheetError = regexp.MustCompile(`^#(N/A|[A-Z/0]+[!?]|#{2,}\s*[,;|\t]\s*-?\d)`)
	// decoration matches a Markdown fence or rule, and Excel's separator hint.
	decoration = regexp.MustCompile("^(```.*|[-|: ]*---[-|: ]*|\"?sep=.?\"?)$")
)

func splitLines(text string) ([]line, error) {
	var lines []line
	number := 0
	for s := range strings.SplitSeq(strings.TrimSuffix(lineEnds.Replace(text), "\x1A"), "\n") {
		number++
		if i := strings.IndexFunc(s, func(r rune) bool { return r < ' ' && !unicode.IsSpace(r) }); i >= 0 {
			return nil, line{number: number}.errorf("byte %#02x is not text, so the file is damaged or in another format, "+
				"such as UTF-32, or UTF-16 without a byte-order mark; %s", s[i], saveAgain)
		}
		s, _, _ = strings.Cut(s, " # ")
		bare := strings.TrimFunc(s, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(`,;|"'`, r) })
		isComment := strings.HasPrefix(strings.TrimLeft(s, " \t\""), "#") && !sheetError.MatchString(bare)
		if bare != "" && !isComment && (isDigit(bare[0]) || !decoration.MatchString(strings.TrimSpace(s))) {
			lines = append(lines, line{number, s})
		}
	}
	return lines, nil
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }

// separators are tried in this order, which lets a comma be a decimal mark
// between any of the others. A space stands for any run of spaces and tabs.
const separators = ";\t|, "

// cells splits l, trims and unquotes each cell, and drops empty cells at the end.
// It is not encoding/csv, which knows no runs of spaces and would join the lines
// after a stray quote.
func (l line) cells(separator byte) []string {
	var cells []string
	start, quoted := 0, false
	for i := 0; i <= len(l.text); i++ {
		if i < len(l.text) {
			c := l.text[i]
			quoted = quoted != (c == '"')
			if quoted || c != separator && (separator != ' ' || c != '\t') {
				continue
			}
		}
		if cell := strings.TrimSpace(l.text[start:i]); cell != "" || separator != ' ' {
			cells = append(cells, unquote(cell))
		}
		start = i + 1
	}
	for len(cells) > 0 && cells[len(cells)-1] == "" {
		cells = cells[:len(cells)-1]
	}
	return cells
}

func unquote(s string) string {
	if n := len(s); n >= 2 && s[0] == s[n-1] && (s[0] == '"' || s[0] == '\'') {
		return strings.TrimSpace(s[1 : n-1])
	}
	return s
}

var decimal = regexp.MustCompile(`^[-+]?(\d+(\.\d*|,\d+)?|\.\d+)([eE][-+]?\d+)?$`)

// number parses a decimal number, with a point or a comma as its mark.
func number(cell string) (v float64, ok bool) {
	if n, err := strconv.Atoi(cell); err == nil {
		return float64(n), true
	}
	if !decimal.MatchString(cell) {
		return math.NaN(), false
	}
	// The only error left is overflow, which gives an infinity.
	v, _ = strconv.ParseFloat(strings.Replace(cell, ",", ".", 1), 64)
	return v, true
}

// countNumbers returns how many cells are numbers or stand in for one, and how
// many are other text.
func countNumbers(cells []string) (numbers, words int) {
	for _, cell := range cells {
		if _, ok := number(cell); ok || noValue.MatchString(cell) {
			numbers++
		} else if cell != "" {
			words++
		}
	}
	return numbers, words
}
