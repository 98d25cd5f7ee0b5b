package inputfile

import (
	"regexp"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"
)

// This file tells a table's labels, its header and its index, from its ids.

const (
	nameColumns = `add a first line of column names such as "expert_0,expert_1"`
	// enoughRows is the fewest rows from which a pattern counts as evidence.
	enoughRows = 16
)

var (
	indexName = regexp.MustCompile(`(?i)^(|unnamed: \d+|level_\d+|index|idx|i|id|no\.?|(token|tok|row|pos|position)s?([ _]?(id|idx|index|no|number))?)$`)
	otherName = regexp.MustCompile(`(?i)layer|weight|score|prob|logit|count|step|batch|seq|sample|time|token|rank|total`)
)

func columnCount(n int) string { return english.Plural(n, "column", "") }

// numbered reports whether cells are first, first+1 and so on.
func numbered(cells []string, first int) bool {
	for i, cell := range cells {
		if v, _ := number(cell); v != float64(first+i) {
			return false
		}
	}
	return len(cells) > 0
}

// labelsIndex reports whether cells are the names of an index, followed by
// numbers for names: pandas writes ",0,1,2" by default.
func labelsIndex(cells []string) bool {
	n := slices.IndexFunc(cells, func(c string) bool { return !indexName.MatchString(c) })
	return n > 0 && (numbered(cells[n:], 0) || cells[0] != "" && numbered(cells[n:], 1))
}

// findHeader sets the width, and takes the header out if its text shows it to be one.
func (s *sheet) findHeader() error {
	first := s.cells(s.rows[0])
	s.width = len(first)
	if len(s.rows) > 1 {
		// Some writers leave out the index's name altogether.
		unnamed := numbered(first, 0) && s.width > 1 && len(s.cells(s.rows[1])) == s.width+1 && s.indexCounts(1)
		if unnamed {
			first = slices.Insert(first, 0, "")
		}
		if labelsIndex(first) {
			s.header, s.names, s.width, s.rows = s.rows[0], first, len(first), s.rows[1:]
			return nil
		}
	}
	if len(s.above) == 0 {
		return nil
	}
	last := s.above[len(s.above)-1]
	names := s.cells(last)
	if numbers, _ := countNumbers(names); numbers > 0 && !labelsIndex(names) || s.width == 1 && looksNumeric(last.text) {
		return nil
	}
	if len(names) == s.width-1 && len(names) > 1 && s.indexCounts(0) {
		names = slices.Insert(names, 0, "")
	}
	if len(names) > s.width && s.separator != ' ' && stem(names[s.width]) == stem(names[s.width-1]) {
		return s.rows[0].errorf("it has %s, but the header on line %d names %d; write -1 for no expert, or remove the spare names",
			columnCount(s.width), last.number, len(names))
	}
	if len(names) == s.width && !slices.Contains(names[leadingEmpty(names):], "") {
		s.header, s.names, s.above = last, names, s.above[:len(s.above)-1]
	}
	return nil
}

// indexCounts reports whether the first cells of two or more rows, from the
// given one on, count up from 0 or 1.
func (s *sheet) indexCounts(from int) bool {
	var column []string
	for _, l := range s.rows[from:] {
		cells := s.cells(l)
		if len(cells) == 0 {
			return false
		}
		column = append(column, cells[0])
	}
	return len(column) > 1 && (numbered(column, 0) || numbered(column, 1))
}

// dropNumberedHeader decides on a first row of 0,1,2 and so on. It is what pandas
// writes as a header without an index, but a token could choose those experts.
func (s *sheet) dropNumberedHeader() error {
	first := s.cells(s.rows[0])
	asPandas := numbered(first, 0) && !slices.ContainsFunc(first, isFloat)
	switch {
	case s.names != nil:
		return nil
	case asPandas && (s.restAreFloats() || s.runIsUnlikely()):
		s.header, s.names, s.rows, s.values = s.rows[0], first, s.rows[1:], s.values[s.width:]
		return nil
	case asPandas || (numbered(first, 0) || numbered(first, 1)) && s.runIsUnlikely():
		return s.rows[0].errorf("%.40q could be a header of column numbers or a token's experts; delete it if it is a header, or else %s",
			s.rows[0].text, nameColumns)
	}
	return nil
}

func isFloat(cell string) bool { return strings.ContainsAny(cell, ".,eE") }

// restAreFloats reports whether every row after the first ends in a float.
func (s *sheet) restAreFloats() bool {
	return len(s.rows) > 1 && !slices.ContainsFunc(s.rows[1:], func(l line) bool {
		return !isFloat(s.cells(l)[s.width-1])
	})
}

// runIsUnlikely reports whether, judging by the other rows, the odds are 10,000
// to 1 against a token choosing the consecutive experts of the first row.
func (s *sheet) runIsUnlikely() bool {
	others := len(s.rows) - 1
	if others < enoughRows {
		return false
	}
	experts, runs, sorted := map[int64]bool{}, 0, true
	for i := 1; i <= others; i++ {
		row := s.row(i)
		if slices.Equal(row, s.row(0)) {
			return false
		}
		for _, id := range row {
			experts[id] = true
		}
		if !slices.IsSorted(row) {
			sorted = false
		} else if row[s.width-1]-row[0] == int64(s.width-1) {
			runs++
		}
	}
	choices := 1.0
	for i := range s.width {
		choices *= float64(max(1, len(experts)-i))
		if sorted {
			choices /= float64(i + 1)
		}
	}
	// Made-up routing, such as round robin, is full of runs.
	return choices >= 10000 && 20*runs < others
}

// stem returns a column's name without its number.
func stem(name string) string { return strings.ToLower(digits.ReplaceAllString(name, "")) }

// expertColumns returns the columns that hold expert ids.
func (s *sheet) expertColumns() ([]int, error) {
	var columns []int
	stems := map[string]int{}
	for i := range s.width {
		if s.names == nil {
			columns = append(columns, i)
		} else if !indexName.MatchString(s.names[i]) || s.width == 1 {
			columns = append(columns, i)
			stems[stem(s.names[i])]++
		}
	}
	if len(columns) == 0 {
		return nil, s.header.errorf(`every column is named like an index; name the columns of ids "expert_0,expert_1" and so on`)
	}
	if len(columns) == 1 && s.width > 1 {
		return columns, s.checkOneRowPerToken(columns[0])
	}
	if len(columns) == s.width && s.width > 1 && len(stems) != 1 {
		isIndex, err := s.firstIsIndex(columns)
		if err != nil {
			return nil, err
		}
		if isIndex {
			columns = columns[1:]
			if s.names != nil {
				delete(stems, stem(s.names[0]))
			}
		}
	}
	if err := s.checkNames(columns, stems); err != nil {
		return nil, err
	}
	for _, column := range columns {
		if len(columns) > 1 && s.outgrows(column, columns) {
			return nil, s.rows[0].errorf(`column %d never repeats and grows far past the others, like an index; remove it, or name it "index"`,
				s.margin+column+1)
		}
	}
	return columns, nil
}

// checkNames refuses a column whose name sets it apart from the columns of ids.
// Names that are all different, such as "a,b,c", set none apart.
func (s *sheet) checkNames(columns []int, stems map[string]int) error {
	if len(stems) < 2 {
		return nil
	}
	usual := ""
	for _, i := range columns {
		if name := stem(s.names[i]); stems[name] > stems[usual] {
			usual = name
		}
	}
	for _, i := range columns {
		name := s.names[i]
		if otherName.MatchString(name) || stems[usual] > 1 && stem(name) != usual {
			return s.header.errorf(`column %d, %.40q, may not hold expert ids; remove it, or name all columns of ids alike, as in "expert_0,expert_1"`,
				s.margin+i+1, name)
		}
	}
	return nil
}

// checkOneRowPerToken refuses a list of (token, expert) pairs, which would
// otherwise pass for top-1 routing. Such a list repeats a token's number.
func (s *sheet) checkOneRowPerToken(experts int) error {
	for column := range s.width {
		repeats, at := 0, 0
		for i := len(s.rows) - 1; i > 0 && column != experts; i-- {
			if s.row(i)[column] == s.row(i - 1)[column] {
				repeats, at = repeats+1, i
			}
		}
		if 3*repeats >= len(s.rows) {
			return s.rows[at].errorf("token %d has more than one row; put all of a token's experts on one row", s.row(at)[column])
		}
	}
	return nil
}

// outgrows reports whether a column behaves like the index of a long table: it
// never repeats a value, and grows far past the rest of columns.
func (s *sheet) outgrows(column int, columns []int) bool {
	seen := map[int64]bool{}
	var top, topOfRest int64
	for i := range s.rows {
		row := s.row(i)
		if seen[row[column]] {
			return false
		}
		seen[row[column]], top = true, max(top, row[column])
		for _, other := range columns {
			if other != column {
				topOfRest = max(topOfRest, row[other])
			}
		}
	}
	return len(s.rows) >= enoughRows && top > 2*topOfRest
}

// firstIsIndex decides on a first column that no name explains.
func (s *sheet) firstIsIndex(columns []int) (bool, error) {
	n, start := len(s.rows), s.row(0)[0]
	for i := range n {
		if s.row(i)[0] != start+int64(i) {
			return false, nil
		}
	}
	if s.outgrows(0, columns) {
		return true, nil
	}
	if start == 0 && n > 1 || start == 1 && n > 2 || n >= enoughRows {
		return false, s.rows[0].errorf(`column %d could number the rows or hold expert ids; name the columns on a first line, `+
			`as "index,expert_0,..." or as "expert_0,expert_1,..."`, s.margin+1)
	}
	return false, nil
}
