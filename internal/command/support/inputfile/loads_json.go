package inputfile

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// jsonStart matches the start of a list or an object, but not of a title in brackets.
var jsonStart = regexp.MustCompile(`^\s*(\{|\[\s*([\[{\]"]|[-\d][-+.\deE]*\s*(,|\]\s*$)))`)

// jsonLine matches a line that begins an object, or a list of lists or objects.
var jsonLine = regexp.MustCompile(`^\s*(\{\s*("|$)|\[\s*([\[{]|$))`)

const jsonForms = `write a list with a list of counts for each layer, alone or under "logical_count"`

func (l *Loads) readJSON(text string) error {
	var value any
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			return fmt.Errorf("line %d is not valid JSON: %w", 1+strings.Count(text[:max(syntax.Offset-1, 0)], "\n"), err)
		}
		return err
	}
	if fields, ok := value.(map[string]any); ok {
		switch names := fieldsMeaning(fields, countName); {
		case len(names) == 0 && (fields["physical_to_logical_map"] != nil || fields["layer_list"] != nil || fields["version"] != nil):
			return errors.New("it is a placement, and has no counts; --previous takes the placement that is in force")
		case len(names) > 1:
			return fmt.Errorf("both %.40q and %.40q could hold the counts; keep one", names[0], names[1])
		case len(names) == 1:
			value = fields[names[0]]
		}
	}
	// The first element at each depth shows the form.
	depth, first := 0, value
	for list, ok := first.([]any); ok && len(list) > 0; list, ok = first.([]any) {
		depth, first = depth+1, list[0]
	}
	record, _ := first.(map[string]any)
	switch {
	case depth == 1 && len(fieldsMeaning(record, expertName)) > 0:
		l.sparse = true
		return children(value, "record", func(_ int, record any) error { return l.addRecord(record) })
	case depth == 1 && record == nil:
		return l.addLayers([]any{value})
	case depth == 3:
		return children(value, "step", func(_ int, step any) error { return l.addLayers(step) })
	}
	return l.addLayers(value)
}

// fieldsMeaning returns the names of the fields that have a meaning, in order.
func fieldsMeaning(fields map[string]any, wanted string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(fields)), func(name string) bool { return meaning(name) != wanted })
}

// children visits the items of a list, or of an object whose names are numbers.
func children(value any, unit string, visit func(int, any) error) error {
	switch value := value.(type) {
	case []any:
		for i, item := range value {
			if err := visit(i, item); err != nil {
				return fmt.Errorf("%s %d: %w", unit, i, err)
			}
		}
	case map[string]any:
		for _, name := range slices.Sorted(maps.Keys(value)) {
			i, ok := label(name)
			if !ok {
				return fmt.Errorf("the field %.40q is not the number of a %s; %s", name, unit, jsonForms)
			}
			if err := visit(i, value[name]); err != nil {
				return fmt.Errorf("%s %d: %w", unit, i, err)
			}
		}
	default:
		return fmt.Errorf("%s is not a list of %ss; %s", jsonText(value), unit, jsonForms)
	}
	return nil
}

func jsonText(value any) string {
	text, _ := json.Marshal(value)
	return fmt.Sprintf("%.40s", text)
}

func (l *Loads) addLayers(value any) error {
	return children(value, layerName, func(layer int, counts any) error {
		if list, ok := counts.([]any); !ok {
			l.sparse = true
		} else if len(list) == 0 || l.Experts > 0 && len(list) != l.Experts {
			return fmt.Errorf("it has %d counts; every layer needs one for each expert, and the first has %d", len(list), l.Experts)
		}
		return children(counts, expertName, func(expert int, count any) error { return l.addJSON(layer, expert, count) })
	})
}

func (l *Loads) addJSON(layer, expert int, count any) error {
	load, ok := count.(float64)
	if text, isText := count.(string); isText {
		// Converters from CSV write numbers as strings.
		ok = json.Unmarshal([]byte(text), &load) == nil && isNumber(text)
	}
	if !ok {
		return fmt.Errorf("%s is not a count; %s", jsonText(count), jsonForms)
	}
	return l.add(layer, expert, load)
}

func (l *Loads) addRecord(value any) error {
	fields, _ := value.(map[string]any)
	var found []any
	for _, wanted := range []string{layerName, expertName, countName} {
		names := fieldsMeaning(fields, wanted)
		if len(names) != 1 {
			return errors.New(`it needs one field each like "layer_id", "expert_id" and "count"`)
		}
		found = append(found, fields[names[0]])
	}
	layer, isLayer := label(fmt.Sprint(found[0]))
	expert, isExpert := label(fmt.Sprint(found[1]))
	if !isLayer || !isExpert {
		return fmt.Errorf("%s and %s are not the numbers of a layer and an expert", jsonText(found[0]), jsonText(found[1]))
	}
	return l.addJSON(layer, expert, found[2])
}
