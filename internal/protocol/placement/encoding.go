package placement

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize/english"
)

// A file of version 1 has one table, and one of version 2 has a table for each layer.
const (
	tableVersion = 1
	modelVersion = 2
)

// Decode reads the text that Encode returns, and checks it.
func Decode(text []byte) (*Table, error) {
	m, err := DecodeModel(text, 0)
	if err != nil {
		return nil, err
	}
	if !m.Unnumbered {
		return nil, errors.New("it has layers, where one table is needed")
	}
	return m.Layers[0].Table, nil
}

// DecodeModel reads the UTF-8 text of any format, and checks it. Only SGLang's format
// needs the number of ranks, which is otherwise ignored.
func DecodeModel(text []byte, ranks int) (*Model, error) {
	if !bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) {
		return nil, errors.New("it is not a table, which is a JSON object such as `shunter place` writes")
	}
	fields, err := object(text)
	var m *Model
	switch {
	case err != nil:
	case fields[sglangField] != nil:
		m, err = decodeSGLang(fields[sglangField], ranks)
	case fields[ascendField] != nil:
		m, err = decodeAscend(fields)
	default:
		m, err = decodeVersioned(fields)
	}
	if err != nil {
		return nil, err
	}
	return m, m.check()
}

func decodeVersioned(fields map[string]any) (*Model, error) {
	version, err := whole(fields["version"], `"version"`)
	switch {
	case err != nil:
	case version == tableVersion:
		err = only(fields, "version", "experts", "ranks", "shares")
	case version == modelVersion:
		err = only(fields, "version", "experts", "layers")
	default:
		err = fmt.Errorf("it has version %d, but this Shunter reads versions %d and %d; upgrade, or plan the table again", version, tableVersion, modelVersion)
	}
	if err != nil {
		return nil, err
	}
	experts, err := whole(fields["experts"], `"experts"`)
	if err != nil {
		return nil, err
	}
	if version == tableVersion {
		t, err := decodeTable(fields, experts)
		return &Model{Layers: []Layer{{Table: t}}, Unnumbered: true}, err
	}
	layers, err := objects(fields["layers"], "layers", func(fields map[string]any) (l Layer, err error) {
		if l.ID, err = whole(fields["layer"], `"layer"`); err == nil {
			l.Table, err = decodeTable(fields, experts)
		}
		return l, cmp.Or(only(fields, "layer", "ranks", "shares"), err)
	})
	slices.SortStableFunc(layers, func(a, b Layer) int { return cmp.Compare(a.ID, b.ID) })
	return &Model{Layers: layers}, err
}

func decodeTable(fields map[string]any, experts int) (t *Table, err error) {
	t = &Table{Experts: experts}
	if t.Ranks, err = lists(fields["ranks"], "ranks", "rank"); err == nil && fields["shares"] != nil {
		t.Shares, err = lists(fields["shares"], "shares", "rank")
	}
	if err != nil {
		return nil, err
	}
	return t, t.Check()
}

// only refuses any other fields than those named.
func only(fields map[string]any, names ...string) error {
	for name := range fields {
		if !slices.Contains(names, name) {
			return fmt.Errorf("it has the field %q, but the only ones are %s", name, english.WordSeries(each(names, strconv.Quote), "and"))
		}
	}
	return nil
}

// objects decodes a list of JSON objects.
func objects[T any](value any, name string, decode func(map[string]any) (T, error)) ([]T, error) {
	list, ok := value.([]any)
	if !ok {
		return nil, fmt.Errorf("%q must be a list of objects", name)
	}
	all := make([]T, len(list))
	for i := range list {
		fields, ok := list[i].(map[string]any)
		if !ok {
			return nil, fmt.Errorf("%s[%d] must be an object", name, i)
		}
		var err error
		if all[i], err = decode(fields); err != nil {
			return nil, fmt.Errorf("%s[%d]: %w", name, i, err)
		}
	}
	return all, nil
}

// object returns the fields of a JSON object, of which none may come twice.
func object(text []byte) (map[string]any, error) {
	var fields map[string]any
	if err := json.Unmarshal(text, &fields); err != nil {
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			return nil, fmt.Errorf("line %d is not valid JSON: %w", 1+bytes.Count(text[:max(syntax.Offset-1, 0)], []byte("\n")), err)
		}
		return nil, err
	}
	// The text is known to be valid, so the decoder cannot fail.
	decoder, seen := json.NewDecoder(bytes.NewReader(text)), map[json.Token]bool{}
	for _, _ = decoder.Token(); decoder.More(); _ = decoder.Decode(new(json.RawMessage)) {
		name, _ := decoder.Token()
		if seen[name] {
			return nil, fmt.Errorf("it has the field %q twice", name)
		}
		seen[name] = true
	}
	return fields, nil
}

func whole(value any, what string) (int, error) {
	number, ok := value.(float64)
	switch {
	case value == nil:
		return 0, fmt.Errorf("%s is missing", what)
	case !ok || number != math.Trunc(number) || math.Abs(number) > math.MaxInt32:
		text, _ := json.Marshal(value)
		return 0, fmt.Errorf("%s is %.40s, but must be a whole number below 2^31", what, text)
	}
	return int(number), nil
}

func lists(value any, name, unit string) (all [][]int, err error) {
	outer, ok := value.([]any)
	if !ok {
		return nil, fmt.Errorf("%q must be a list with a list of numbers for each %s", name, unit)
	}
	all = make([][]int, len(outer))
	for i := range outer {
		if all[i], err = list(outer[i], fmt.Sprintf("%s[%d]", name, i)); err != nil {
			return nil, err
		}
	}
	return all, nil
}

func list(value any, name string) (numbers []int, err error) {
	items, ok := value.([]any)
	if !ok {
		return nil, fmt.Errorf("%s must be a list of numbers", name)
	}
	for i := range items {
		number, err := whole(items[i], fmt.Sprintf("%s[%d]", name, i))
		if err != nil {
			return nil, err
		}
		numbers = append(numbers, number)
	}
	return numbers, nil
}

// Encode returns the text of the table, with a line per rank.
func (t *Table) Encode() []byte {
	return fmt.Appendf(nil, "{\n  \"version\": %d,\n  \"experts\": %d,\n%s\n}\n", tableVersion, t.Experts, t.fields("  "))
}

func (t *Table) fields(indent string) string {
	text := listField(indent, "ranks", each(t.Ranks, numbers))
	if t.Shares != nil {
		text += ",\n" + listField(indent, "shares", each(t.Shares, numbers))
	}
	return text
}

// listField returns a JSON field whose list has each item on a new line.
func listField(indent, name string, items []string) string {
	return fmt.Sprintf("%s%q: [\n%[1]s  %[3]s\n%[1]s]", indent, name, strings.Join(items, ",\n  "+indent))
}

func numbers(list []int) string { return "[" + strings.Join(each(list, strconv.Itoa), ", ") + "]" }

// Encode returns the text of a file of Shunter's own format.
func (m *Model) Encode() []byte {
	if m.Unnumbered {
		return m.Layers[0].Merged().Encode()
	}
	layers := each(m.Layers, func(l Layer) string {
		return fmt.Sprintf("{\n      \"layer\": %d,\n%s\n    }", l.ID, l.Merged().fields("      "))
	})
	return fmt.Appendf(nil, "{\n  \"version\": %d,\n  \"experts\": %d,\n%s\n}\n", modelVersion, m.Layers[0].Experts, listField("  ", "layers", layers))
}

// EncodeAs returns the text of tables that PlanModel made for a format.
func (m *Model) EncodeAs(format Format) []byte {
	switch format {
	case SGLang:
		return m.encodeSGLang()
	case Ascend:
		return m.encodeAscend()
	}
	return m.Encode()
}
