package placement

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/google/renameio/v2"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// version is that of the format which Encode writes.
const version = 1

// maxFileBytes is far more than the largest table takes.
const maxFileBytes = 16 << 20

// Read loads a table from a file, and checks it.
func Read(path string) (*Table, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("placement table: %w", err)
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), maxFileBytes+1))
	if err != nil {
		return nil, fmt.Errorf("placement table: %w", err)
	}
	t, err := Decode(text)
	if err != nil {
		return nil, fmt.Errorf("placement table %s: %w", path, err)
	}
	return t, nil
}

// Decode reads the text of a table, and checks it.
func Decode(text []byte) (*Table, error) {
	if len(text) > maxFileBytes || !bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) {
		return nil, errors.New("it is not a table, which is a JSON object such as `shunter place` writes")
	}
	fields, err := object(text)
	if err != nil {
		return nil, err
	}
	switch found, err := whole(fields["version"], `"version"`); {
	case err != nil:
		return nil, err
	case found != version:
		return nil, fmt.Errorf("it has version %d, but this Shunter reads version %d; upgrade, or plan the table again", found, version)
	}
	for name := range fields {
		if !slices.Contains([]string{"version", "experts", "ranks", "shares"}, name) {
			return nil, fmt.Errorf(`it has the field %q, but the only ones are "version", "experts", "ranks" and "shares"`, name)
		}
	}
	t := &Table{}
	if t.Experts, err = whole(fields["experts"], `"experts"`); err != nil {
		return nil, err
	}
	if t.Ranks, err = lists(fields["ranks"], "ranks"); err != nil {
		return nil, err
	}
	if fields["shares"] != nil {
		if t.Shares, err = lists(fields["shares"], "shares"); err != nil {
			return nil, err
		}
	}
	if err := t.Check(); err != nil {
		return nil, err
	}
	return t, nil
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

func lists(value any, name string) ([][]int, error) {
	outer, ok := value.([]any)
	if !ok {
		return nil, fmt.Errorf("%q must be a list with a list of numbers for each rank", name)
	}
	all := make([][]int, len(outer))
	for rank := range outer {
		inner, ok := outer[rank].([]any)
		if !ok {
			return nil, fmt.Errorf("%s[%d] must be a list of numbers", name, rank)
		}
		for seat := range inner {
			number, err := whole(inner[seat], fmt.Sprintf("%s[%d][%d]", name, rank, seat))
			if err != nil {
				return nil, err
			}
			all[rank] = append(all[rank], number)
		}
	}
	return all, nil
}

// Encode returns the text of the table, with a line per rank.
func (t *Table) Encode() []byte {
	text := fmt.Appendf(nil, "{\n  \"version\": %d,\n  \"experts\": %d", version, t.Experts)
	text = appendLists(text, "ranks", t.Ranks)
	if t.Shares != nil {
		text = appendLists(text, "shares", t.Shares)
	}
	return append(text, "\n}\n"...)
}

func appendLists(text []byte, name string, lists [][]int) []byte {
	lines := make([]string, len(lists))
	for rank, list := range lists {
		numbers := make([]string, len(list))
		for i, number := range list {
			numbers[i] = strconv.Itoa(number)
		}
		lines[rank] = "    [" + strings.Join(numbers, ", ") + "]"
	}
	return fmt.Appendf(text, ",\n  %q: [\n%s\n  ]", name, strings.Join(lines, ",\n"))
}

// Write checks the table and saves it. A reader sees the old file or the new one,
// and never a part, whenever this process ends.
func (t *Table) Write(path string) error {
	if err := t.write(path); err != nil {
		// The temporary file's name would only mislead.
		if failed, ok := errors.AsType[*fs.PathError](err); ok {
			err = failed.Err
		}
		return fmt.Errorf("cannot write the placement table %s: %w", path, err)
	}
	return nil
}

func (t *Table) write(path string) error {
	if err := t.Check(); err != nil {
		return err
	}
	if info, err := os.Stat(path); err == nil {
		if !info.Mode().IsRegular() {
			return errors.New("it is not a regular file")
		}
		// Renaming would replace a link, and leave what it points to.
		if path, err = filepath.EvalSymlinks(path); err != nil {
			return err
		}
	}
	return renameio.WriteFile(path, t.Encode(), 0o666, renameio.WithTempDir(filepath.Dir(path)))
}
