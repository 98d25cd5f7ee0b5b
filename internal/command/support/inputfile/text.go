package inputfile

import (
	"errors"
	"regexp"
	"slices"
	"strings"
)

// sheet is a text file on its way to becoming a table.
type sheet struct {
	separator byte
	// margin is the number of empty columns to the left of the table.
	margin int
	// above holds titles and the header, and rows holds the rest.
	above, rows []line
	// names is the header's cells, or nil if there is no header.
	header line
	names  []string
	// values has width numbers for each of rows.
	width  int
	values []int64
}

func parseText(data []byte) (*Table, error) {
	text, err := decode(data)
	if err != nil {
		return nil, err
	}
	lines, err := splitLines(text)
	if err != nil {
		return nil, err
	}
	if len(lines) == 0 {
		return nil, errors.New("it has no rows; write one row of expert ids for each token")
	}
	s, err := findRows(lines)
	if err != nil {
		return nil, err
	}
	for _, step := range []func() error{s.findHeader, s.checkTitles, s.readValues, s.checkDecimalComma, s.dropNumberedHeader} {
		if err := step(); err != nil {
			return nil, err
		}
	}
	columns, err := s.expertColumns()
	if err != nil {
		return nil, err
	}
	t := &Table{Tokens: len(s.rows), TopK: len(columns), IDs: make([]int64, 0, len(s.rows)*len(columns))}
	for row := range s.rows {
		for _, column := range columns {
			t.IDs = append(t.IDs, s.row(row)[column])
		}
	}
	return t, nil
}

func (s *sheet) row(i int) []int64 { return s.values[i*s.width:][:s.width] }

func (s *sheet) cells(l line) []string {
	cells := l.cells(s.separator)
	return cells[min(s.margin, leadingEmpty(cells)):]
}

func leadingEmpty(cells []string) int {
	return max(0, slices.IndexFunc(cells, func(c string) bool { return c != "" }))
}

// findRows starts the table at the first line that holds only numbers.
func findRows(lines []line) (*sheet, error) {
	for i, l := range lines {
		separator, numbers, words := bestSeparator(l)
		if numbers == 0 || words > 0 {
			continue
		}
		s := &sheet{separator: separator, above: lines[:i], rows: lines[i:], margin: len(l.text)}
		for j := 0; j < len(s.rows) && s.margin > 0; j++ {
			s.margin = min(s.margin, leadingEmpty(s.rows[j].cells(separator)))
		}
		return s, nil
	}
	// The last line is the one least likely to be a title.
	last := lines[len(lines)-1]
	separator, _, _ := bestSeparator(last)
	cells := last.cells(separator)
	word := slices.IndexFunc(cells, func(c string) bool { _, ok := number(c); return !ok && c != "" })
	if word < 0 {
		return nil, last.errorf("there are no expert ids; write one row of them for each token")
	}
	return nil, last.errorf("column %d: %.40q is not a number, and no line holds only numbers; "+
		"write one row of expert ids for each token, and remove any columns of text", word+1, cells[word])
}

// bestSeparator returns the first separator in l that splits it into numbers
// alone, or else the one that finds the most numbers.
func bestSeparator(l line) (best byte, numbers, words int) {
	best = ','
	numbers, words = countNumbers(l.cells(best))
	for _, separator := range []byte(separators) {
		if strings.IndexByte(l.text, separator) < 0 {
			continue
		}
		n, w := countNumbers(l.cells(separator))
		if n > 0 && w == 0 {
			return separator, n, w
		}
		if n > numbers {
			best, numbers, words = separator, n, w
		}
	}
	return best, numbers, words
}

// checkTitles refuses a line above the table that may be a damaged row, because
// skipping it would lose a token.
func (s *sheet) checkTitles() error {
	for _, l := range s.above {
		cells := s.cells(l)
		numbers, _ := countNumbers(cells)
		_, anyNumbers, words := bestSeparator(l)
		inShape := len(cells) == s.width && (numbers > 0 || s.width == 1 && looksNumeric(l.text))
		if inShape || anyNumbers > words || anyNumbers > 1 && 2*anyNumbers >= s.width {
			return l.errorf("%.60q mixes numbers and text; correct it if it is a token's row, or start it with # if it is a title", l.text)
		}
	}
	return nil
}

// looksNumeric reports whether a word of text starts with a digit.
var looksNumeric = regexp.MustCompile(`(^|[^\pL\pN_-])-?\pN`).MatchString

// grouped matches a whole number that is another whole number if its mark
// separates thousands.
var grouped = regexp.MustCompile(`^[1-9]\d{0,2}[.,]000$`)

func (s *sheet) readValues() error {
	var groupedErr error
	var sawPlain bool
	for _, l := range s.rows {
		cells := s.cells(l)
		for i, cell := range cells {
			v, ok := number(cell)
			if !ok && cell != "" && !noValue.MatchString(cell) {
				return l.errorf("column %d: %.40q is not a number; correct it, using the separator of line %d, or start the line with # to skip it",
					s.margin+i+1, cell, s.rows[0].number)
			}
			id, err := toID(v)
			if err != nil {
				return l.errorf("column %d: %.40q %w", s.margin+i+1, cell, err)
			}
			s.values = append(s.values, id)
			// The first of several columns may be an index, which is always plain.
			sawPlain = sawPlain || (i > 0 || s.width == 1) && !isFloat(cell)
			if groupedErr == nil && strings.HasSuffix(cell, "000") && grouped.MatchString(cell) {
				groupedErr = l.errorf("column %d: %q could be %d or %d; write ids as plain integers", s.margin+i+1, cell, id, 1000*id)
			}
		}
		if len(cells) != s.width {
			return l.errorf("it has %s, but line %d has %d; give every token the same number, with -1 for no expert",
				columnCount(len(cells)), s.rows[0].number, s.width)
		}
	}
	// Where no id is a plain integer, three decimals are just the file's format.
	if sawPlain {
		return groupedErr
	}
	return nil
}

// checkDecimalComma refuses a file whose every row is like "3,0".
func (s *sheet) checkDecimalComma() error {
	if s.separator != ',' || s.width != 2 || s.names != nil || len(s.rows) < 2 {
		return nil
	}
	for i := range s.rows {
		if s.row(i)[1] != 0 {
			return nil
		}
	}
	return s.rows[0].errorf("%.40q and every row after it could be two ids, or one with a decimal comma; write plain integers, or %s",
		s.rows[0].text, nameColumns)
}
