// Package inputfile reads the experts that a router chose, or how often it chose
// each, from files as people and their tools save them. It refuses those that
// could be read in two ways. See docs/routing-files.md.
package inputfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
)

// Table holds the chosen experts of at least one token.
type Table struct {
	Tokens, TopK int
	// IDs has TopK ids for each token in turn. An id of -1 means no expert.
	IDs []int64
}

const maxFileBytes = 1 << 30

// Read loads a routing file. Its content decides the format, not its name.
func Read(path string) (*Table, error) {
	data, err := readFile(path)
	if err != nil {
		return nil, fmt.Errorf("routing file: %w", err)
	}
	table, err := parse(data)
	if err != nil {
		if _, other := parseLoads(data); other == nil {
			err = fmt.Errorf("%w. If it holds counts by layer and expert, give it to --loads", err)
		}
		return nil, fmt.Errorf("routing file %s: %w", path, err)
	}
	return table, nil
}

// readFile also takes a pipe, whose size is not known beforehand.
func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	tooLarge := fmt.Errorf("%s is larger than %d GiB; save fewer rows", path, maxFileBytes>>30)
	if info, err := f.Stat(); err == nil && info.Size() > maxFileBytes {
		return nil, tooLarge
	}
	data, err := io.ReadAll(io.LimitReader(f, maxFileBytes+1))
	if len(data) > maxFileBytes {
		return nil, tooLarge
	}
	return data, err
}

// otherFormats are those that are likely to be passed by mistake.
var otherFormats = []struct{ magic, name string }{
	{"PK\x03\x04", "a ZIP archive, such as .npz, .xlsx or .pt"},
	{"\xD0\xCF\x11\xE0", "an Excel workbook"},
	{"\x1F\x8B", "compressed with gzip"},
	{"PAR1", "a Parquet file"},
	{"\x89HDF", "an HDF5 file"},
	{"version https://git-lfs", "a Git LFS pointer"},
}

const saveAgain = "save it with numpy.save, or as CSV in UTF-8"

func checkFormat(data []byte) error {
	for _, f := range otherFormats {
		if bytes.HasPrefix(data, []byte(f.magic)) {
			return fmt.Errorf("it is %s; %s", f.name, saveAgain)
		}
	}
	return nil
}

func parse(data []byte) (*Table, error) {
	if err := checkFormat(data); err != nil {
		return nil, err
	}
	read := parseText
	if bytes.HasPrefix(data, []byte(npyMagic)) {
		read = parseNPY
	}
	t, err := read(data)
	if err != nil {
		return nil, err
	}
	const routingMapColumns = 8
	if t.TopK >= routingMapColumns && slices.Min(t.IDs) == 0 && slices.Max(t.IDs) == 1 {
		return nil, fmt.Errorf("its %d columns hold only 0 and 1, like a routing map of tokens by experts; save the experts' ids instead", t.TopK)
	}
	return t, nil
}

// The causes for which a number is not an id. Each follows the value in a message.
var (
	errMissing  = errors.New("is not an expert id; write -1 for no expert")
	errFraction = errors.New("is not a whole number; save only the expert ids, without weights or scores")
	errNegative = errors.New("is negative; the only negative id is -1, for no expert")
	errTooLarge = errors.New("is too large for an expert id; if it stands for no expert, write -1 in a signed type")
)

// toID checks a value of any type. Every id that it accepts is exact in a float64.
func toID(v float64) (int64, error) {
	switch {
	case math.IsNaN(v) || math.IsInf(v, 0):
		return 0, errMissing
	case v != math.Trunc(v):
		return 0, errFraction
	case v < -1:
		return 0, errNegative
	case v > math.MaxInt32:
		return 0, errTooLarge
	}
	return int64(v), nil
}
