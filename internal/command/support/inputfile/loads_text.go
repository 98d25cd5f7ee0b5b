package inputfile

import (
	"errors"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Text has counts in long form, with a row for each layer and expert, or else as a table.

const nameCounts = `name the columns on a first line, as "layer,expert_0,expert_1,..." or as "expert_0,expert_1,..."`

var (
	// wordAndNumber matches names such as "layer_3", "E12" and "model.layers.3.mlp".
	wordAndNumber = regexp.MustCompile(`^\pL[^\d]*(\d{1,9})[^\d]*$`)
	// rowName matches those of them that are surely no damaged count.
	rowName = regexp.MustCompile(`(?i)^([el]|\D*(layer|block|expert)\D*)\d{1,9}\D*$`)
)

// label returns the number of a layer or an expert.
func label(cell string) (int, bool) {
	if v, ok := number(cell); ok {
		return int(v), v == math.Trunc(v) && math.Abs(v) <= math.MaxInt32
	}
	match := wordAndNumber.FindStringSubmatch(cell)
	if match == nil {
		return 0, false
	}
	n, _ := strconv.Atoi(match[1])
	return n, true
}

func (l *Loads) readLines(lines []line) error {
	for i, header := range lines {
		for _, separator := range []byte(separators) {
			cells := header.cells(separator)
			if names := each(cells, meaning); slices.Contains(names, expertName) && slices.Contains(names, countName) && isLong(cells, lines[i+1:], separator) {
				return l.readLong(header, lines[i+1:], separator)
			}
			if namesExperts(cells) && i+1 < len(lines) {
				return l.readTable(lines[:i+1], lines[i+1:], separator)
			}
		}
		if separator, ok := startsTable(header); ok {
			return l.readTable(lines[:i], lines[i:], separator)
		}
	}
	if len(lines) == 0 {
		return nil
	}
	return lines[len(lines)-1].errorf(`%.40q is not a row of counts, nor is any line before it; write a row for each layer, `+
		`or the columns "layer_id,expert_id,count"`, lines[len(lines)-1].text)
}

// isLong tells a header from a title that has the same words, such as "Expert counts".
func isLong(header []string, rest []line, separator byte) bool {
	if separator != ' ' || len(rest) == 0 {
		return true
	}
	cells := rest[0].cells(separator)
	_, words := countNumbers(cells)
	return words == 0 && (len(cells) == len(header) || len(cells) == len(header)+1) && !slices.ContainsFunc(cells, func(c string) bool { return strings.Contains(c, ",") })
}

// namesExperts reports whether most cells are one word with different numbers.
func namesExperts(cells []string) bool {
	stems := map[string]int{}
	for _, cell := range cells {
		if wordAndNumber.MatchString(cell) {
			if stems[stem(cell)]++; stems[stem(cell)] > max(len(cells)/2, 1) {
				return true
			}
		}
	}
	return false
}

func each[T, U any](items []T, f func(T) U) []U {
	results := make([]U, len(items))
	for i, item := range items {
		results[i] = f(item)
	}
	return results
}

func (l *Loads) readLong(header line, rows []line, separator byte) error {
	l.sparse = true
	cells := header.cells(separator)
	// A printed DataFrame has no name over its index.
	if separator == ' ' && len(rows) > 0 && len(rows[0].cells(separator)) == len(cells)+1 {
		cells = slices.Insert(cells, 0, "")
	}
	names, column := each(cells, meaning), map[string]int{}
	for i, name := range names {
		if earlier, twice := column[name]; twice && name != "" {
			return header.errorf("both %.40q and %.40q could hold the %s; keep one", cells[earlier], cells[i], name)
		}
		column[name] = i
	}
	_, hasLayers := column[layerName]
	if i := slices.IndexFunc(cells, func(c string) bool { return meaning(c) == "" && !indexName.MatchString(c) }); i >= 0 && !hasLayers {
		return header.errorf(`column %d, %.40q, may hold the layers; name it "layer_id", or remove it`, i+1, cells[i])
	}
	var c counts
	for _, row := range rows {
		cells := row.cells(separator)
		// Files that were joined repeat their header.
		if slices.Equal(each(cells, meaning), names) {
			continue
		}
		if len(cells) > len(names) || len(cells) <= max(column[layerName], column[expertName], column[countName]) {
			return row.errorf("it has %s, but the header on line %d names %d; correct it, or start it with # to skip it", columnCount(len(cells)), header.number, len(names))
		}
		id := map[string]int{}
		for _, name := range []string{layerName, expertName} {
			if at, ok := column[name]; ok {
				if id[name], ok = label(cells[at]); !ok {
					return row.errorf("column %d: %.40q is not the %s's number; correct it, or start the line with # to skip it", at+1, cells[at], name)
				}
			}
		}
		// Recorders count padding as expert -1.
		if id[expertName] != -1 {
			c = append(c, count{row, column[countName], cells[column[countName]], id[layerName], id[expertName]})
		}
	}
	return c.addTo(l)
}

// startsTable reports whether a line is a row of numbers, perhaps after a layer's name.
func startsTable(l line) (separator byte, ok bool) {
	for _, separator := range []byte(separators) {
		cells := l.cells(separator)
		cells = cells[leadingEmpty(cells):]
		if len(cells) > 2 && rowName.MatchString(cells[0]) {
			cells = cells[1:]
		}
		if len(cells) > 0 && !slices.ContainsFunc(cells, isText) && (strings.IndexByte(l.text, separator) >= 0 || separator == ' ') {
			return separator, true
		}
	}
	return 0, false
}

func isText(cell string) bool { return cell != "" && !isNumber(cell) && !noValue.MatchString(cell) }

// table is a text file's counts with what labels them.
type table struct {
	rows []line
	// cells is by row, without the margin of empty columns.
	cells  [][]string
	margin int
	header line
	names  []string
}

func (l *Loads) readTable(above, rows []line, separator byte) error {
	t := &table{rows: rows, cells: each(rows, func(row line) []string { return row.cells(separator) }), margin: math.MaxInt}
	for _, cells := range t.cells {
		t.margin = min(t.margin, leadingEmpty(cells))
	}
	t.cells = each(t.cells, func(cells []string) []string { return cells[t.margin:] })
	if len(above) > 0 {
		above[len(above)-1] = t.dropRemarks(above[len(above)-1], separator)
	}
	if err := t.findHeader(above, separator); err != nil {
		return err
	}
	width := len(t.cells[0])
	if width == 0 {
		return t.rows[0].errorf("it has no counts; correct it, or start it with # to skip it")
	}
	for i, cells := range t.cells {
		if len(cells) != width {
			return t.rows[i].errorf("it has %s, but line %d has %d; give every expert a count, with 0 for no load", columnCount(len(cells)), t.rows[0].number, width)
		}
	}
	rowLabel, columns, err := t.columns()
	if err != nil {
		return err
	}
	// A row is an expert where the labels say so, or where there is one column.
	byExpert := rowLabel >= 0 && t.names != nil && meaning(t.names[rowLabel]) == expertName || len(columns) == 1 && len(t.rows) > 1 ||
		t.names != nil && strings.Contains(strings.ToLower(t.names[width-1]), layerName) && rowLabel != width-1
	var c counts
	seen := map[int]line{}
	for i, cells := range t.cells {
		row := i
		if rowLabel >= 0 {
			var ok bool
			if row, ok = label(cells[rowLabel]); !ok {
				return t.rows[i].errorf("column %d: %.40q is not a layer's number; correct it, or start the line with # to skip it", t.margin+rowLabel+1, cells[rowLabel])
			}
		}
		if earlier, twice := seen[row]; twice {
			return t.rows[i].errorf("line %d is numbered %d too; put counts that add up in separate files", earlier.number, row)
		}
		seen[row] = t.rows[i]
		for _, column := range columns {
			c = append(c, count{t.rows[i], t.margin + column.at, cells[column.at], row, column.number})
			if byExpert {
				c[len(c)-1].layer, c[len(c)-1].expert = column.number, row
			}
		}
	}
	if err := c.addTo(l); err != nil {
		return err
	}
	if len(c) != len(l.Layers)*l.Experts {
		return errors.New("its experts are not numbered from 0 without gaps; number them so, and give each a count")
	}
	return nil
}

// dropRemarks removes the columns that a header of experts names otherwise, if they hold no
// number. It returns the header without them.
func (t *table) dropRemarks(header line, separator byte) line {
	names := header.cells(separator)
	if !namesExperts(names) || separator == ' ' {
		return header
	}
	for at := len(names) - 1; at >= t.margin; at-- {
		i := at - t.margin
		if _, ok := label(names[at]); ok || namesRows(names[at]) || slices.ContainsFunc(t.cells, func(cells []string) bool { return i < len(cells) && isNumber(cells[i]) }) {
			continue
		}
		names = slices.Delete(names, at, at+1)
		t.cells = each(t.cells, func(cells []string) []string { return slices.Delete(cells, min(i, len(cells)), min(i+1, len(cells))) })
	}
	return line{header.number, strings.Join(names, string(separator))}
}

// findHeader takes the names from the first row, or from the line above it.
func (t *table) findHeader(above []line, separator byte) error {
	if first := t.cells[0]; len(t.rows) > 1 && len(first) > 1 {
		switch numbers := first[leadingEmpty(first):]; {
		case numbered(numbers, 0) && len(numbers) > 2, first[0] == "" && len(first) == len(t.cells[1]) && numbered(numbers, 0):
			t.header, t.names, t.rows, t.cells = t.rows[0], first, t.rows[1:], t.cells[1:]
		case numbered(numbers, 1) && len(numbers) > 4 && len(above) == 0:
			return t.rows[0].errorf("%.40q could be a header or a layer's counts; delete it if it is a header, or else %s", t.rows[0].text, nameCounts)
		}
	}
	width := len(t.cells[0])
	for i, l := range slices.Backward(above) {
		cells := l.cells(separator)
		cells = cells[min(t.margin, leadingEmpty(cells)):]
		numbers, words := countNumbers(cells)
		fits := len(cells) == width || len(cells) == width-1 && width > 2
		switch last := i == len(above)-1 && t.names == nil; {
		case last && fits && isHeader(cells):
			t.header, t.names = l, cells
		case last && len(cells) > width && width > 1 && numbers == 0 && !slices.ContainsFunc(cells[1:], func(c string) bool { return !wordAndNumber.MatchString(c) }):
			return t.rows[0].errorf("it has %s, but the header on line %d names %d; give every expert a count, with 0 for no load", columnCount(width), l.number, len(cells))
		case numbers > words || numbers > 0 && len(cells) == width:
			return l.errorf("%.60q mixes numbers and text; correct it if it is a layer's row, or start it with # if it is a title", l.text)
		}
	}
	// Some writers leave out the name of the rows' labels.
	if t.names != nil && len(t.names) == width-1 {
		t.names = slices.Insert(t.names, 0, "")
	}
	if t.names != nil && len(t.names) != width {
		return t.rows[0].errorf("it has %s, but the header on line %d names %d; give every expert a count, with 0 for no load", columnCount(width), t.header.number, len(t.names))
	}
	return nil
}

func namesRows(name string) bool {
	return meaning(name) == layerName || meaning(name) == expertName || indexName.MatchString(name)
}

// isHeader reports whether cells are words, or numbers beside the name of the rows' labels.
func isHeader(cells []string) bool {
	numbers, _ := countNumbers(cells)
	return numbers == 0 || slices.ContainsFunc(cells, func(c string) bool { return c != "" && namesRows(c) })
}

// column is one of counts, with the number of its expert.
type column struct{ at, number int }

// columns returns the column that labels the rows, or -1, and those of counts.
func (t *table) columns() (rowLabel int, columns []column, err error) {
	rowLabel = -1
	first := each(t.cells, func(cells []string) string { return cells[0] })
	if rowName.MatchString(first[0]) {
		rowLabel = 0
	}
	width, named := len(t.cells[0]), 0
	for at := range width {
		switch {
		case t.names != nil && width > 1 && namesRows(t.names[at]):
			// The layers' own numbers go before a mere index.
			if rowLabel < 0 || meaning(t.names[at]) != "" {
				rowLabel = at
			}
		case at != rowLabel:
			columns = append(columns, column{at, len(columns)})
		}
	}
	if t.names == nil {
		return rowLabel, columns, t.checkUnnamed(first)
	}
	for i, c := range columns {
		if n, ok := label(t.names[c.at]); ok && width > 1 {
			columns[i].number, named = n, named+1
		}
	}
	for _, c := range columns {
		if _, ok := label(t.names[c.at]); !ok && width > 1 && (named > 0 || otherName.MatchString(t.names[c.at]) || width == 3) {
			return 0, nil, t.header.errorf(`column %d, %.40q, is not an expert's; remove it, or write the columns "layer_id,expert_id,count"`, t.margin+c.at+1, t.names[c.at])
		}
	}
	if len(columns) == 0 {
		return 0, nil, t.header.errorf(`no column holds counts; write the columns "layer_id,expert_id,count"`)
	}
	// Names may count from 1, as R's do.
	if least := slices.Min(each(columns, func(c column) int { return c.number })); least == 1 && !strings.Contains(strings.ToLower(t.names[columns[0].at]), layerName) &&
		(rowLabel < 0 || meaning(t.names[rowLabel]) != expertName) {
		columns = each(columns, func(c column) column { return column{c.at, c.number - 1} })
	}
	return rowLabel, columns, nil
}

// checkUnnamed refuses columns without names that seem to hold numbers of layers or experts.
func (t *table) checkUnnamed(first []string) error {
	values := each(t.cells, func(cells []string) []float64 {
		return each(cells, func(cell string) float64 { v, _ := number(cell); return v })
	})
	start := values[0][0]
	switch width := len(values[0]); {
	case width == 3 && (len(values) > 8 || enumerates(values)):
		return t.rows[0].errorf(`its three columns have no names; write "layer_id,expert_id,count" above them, in their order`)
	case width > 1 && numbered(first, int(start)) && (len(first) > 3 || len(first) > 1 && start == 0):
		return t.rows[0].errorf("column %d could number the rows or hold counts; %s", t.margin+1, nameCounts)
	}
	return nil
}
