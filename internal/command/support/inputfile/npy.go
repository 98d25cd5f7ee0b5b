package inputfile

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const npyMagic = "\x93NUMPY"

// The header is a Python dict with these three keys. Python 2 wrote sizes as 12L.
var (
	npyDescr = regexp.MustCompile(`['"]descr['"]\s*:\s*(?:['"]([^'"]*)['"]|\[)`)
	npyOrder = regexp.MustCompile(`['"]fortran_order['"]\s*:\s*(True|False)\b`)
	npyShape = regexp.MustCompile(`['"]shape['"]\s*:\s*\(\s*((?:\d+L?\s*,\s*)*(?:\d+L?\s*)?)\)`)
	npyType  = regexp.MustCompile(`^(?:[<>|][iu]1|[<>][iuf][248])$`)
	digits   = regexp.MustCompile(`\d+`)
)

// array is the content of a .npy file, whose data is known to fill its shape.
type array struct {
	dtype   string
	fortran bool
	// shape is dims as the header has it.
	shape string
	dims  []int
	body  []byte
}

func parseArray(data []byte) (*array, error) {
	header, body, err := splitNPY(data[len(npyMagic):])
	if err != nil {
		return nil, err
	}
	descr, order, shape := npyDescr.FindStringSubmatch(header), npyOrder.FindStringSubmatch(header), npyShape.FindStringSubmatch(header)
	if descr == nil || order == nil || shape == nil {
		return nil, fmt.Errorf("the .npy header %.100q lacks a valid descr, fortran_order or shape; save the file again", strings.TrimSpace(header))
	}
	a := &array{dtype: descr[1], fortran: order[1] == "True", shape: strings.Join(strings.Fields(shape[1]), " "), body: body}
	if a.dtype == "" {
		return nil, errors.New("the array has named fields; save a plain array of numbers")
	}
	if !npyType.MatchString(a.dtype) {
		return nil, fmt.Errorf("the array's type is %.20q, not an integer or a float of up to 64 bits; save it with astype('int64')", a.dtype)
	}
	// Floats cannot overflow here, and are exact at any size that a file can have.
	need := float64(a.size())
	for _, dim := range digits.FindAllString(a.shape, -1) {
		n, _ := strconv.ParseFloat(dim, 64)
		if n == 0 {
			return nil, fmt.Errorf("the array's shape is (%.60s), so it is empty; save at least one row", a.shape)
		}
		need, a.dims = need*n, append(a.dims, int(min(n, maxFileBytes)))
	}
	switch {
	case need > float64(len(body)):
		return nil, fmt.Errorf("the shape (%.60s) needs %.12g bytes of data, but the file has %d; it is cut short, so copy or save it again",
			a.shape, need, len(body))
	case need < float64(len(body)):
		return nil, fmt.Errorf("the shape (%.60s) needs %.12g bytes of data, but the file has %d; save one array to a new file",
			a.shape, need, len(body))
	}
	return a, nil
}

func (a *array) size() int { return int(a.dtype[2] - '0') }

func (a *array) elements() int { return len(a.body) / a.size() }

// at returns an element by its place in C order.
func (a *array) at(i int) float64 {
	if a.fortran {
		rest := i
		i = 0
		for _, dim := range slices.Backward(a.dims) {
			i, rest = i*dim+rest%dim, rest/dim
		}
	}
	return npyValue(a.dtype, a.body[i*a.size():][:a.size()])
}

func parseNPY(data []byte) (*Table, error) {
	a, err := parseArray(data)
	if err != nil {
		return nil, err
	}
	if len(a.dims) != 1 && len(a.dims) != 2 {
		return nil, fmt.Errorf("the array's shape is (%.60s); save one layer's ids with the shape (tokens, top-k)", a.shape)
	}
	t := &Table{Tokens: a.dims[0], TopK: a.elements() / a.dims[0], IDs: make([]int64, a.elements())}
	for i := range t.IDs {
		if t.IDs[i], err = toID(a.at(i)); err != nil {
			return nil, fmt.Errorf("element [%d, %d]: %.12g %w", i/t.TopK, i%t.TopK, a.at(i), err)
		}
	}
	return t, nil
}

// splitNPY takes what follows the magic string.
func splitNPY(data []byte) (header string, body []byte, err error) {
	if len(data) < 6 {
		return "", nil, errors.New("the file ends inside the .npy header; copy or save it again")
	}
	var length uint64
	switch major, minor := data[0], data[1]; {
	case major == 1 && minor == 0:
		length, data = uint64(binary.LittleEndian.Uint16(data[2:])), data[4:]
	case (major == 2 || major == 3) && minor == 0:
		length, data = uint64(binary.LittleEndian.Uint32(data[2:])), data[6:]
	default:
		return "", nil, fmt.Errorf(".npy version %d.%d is not 1.0, 2.0 or 3.0; save the file again with numpy.save", major, minor)
	}
	if length > uint64(len(data)) {
		return "", nil, fmt.Errorf("the .npy header claims %d bytes, but only %d follow; copy or save the file again", length, len(data))
	}
	return string(data[:length]), data[length:], nil
}

// npyValue decodes one element of a type that matches npyType.
func npyValue(dtype string, b []byte) float64 {
	var bits uint64
	for i := range b {
		if dtype[0] == '<' {
			i = len(b) - 1 - i
		}
		bits = bits<<8 | uint64(b[i])
	}
	switch unused := 64 - 8*len(b); {
	case dtype[1] == 'u':
		return float64(bits)
	case dtype[1] == 'i':
		return float64(int64(bits<<unused) >> unused)
	case len(b) == 8:
		return math.Float64frombits(bits)
	case len(b) == 4:
		return float64(math.Float32frombits(uint32(bits)))
	case bits&0x7C00 == 0x7C00:
		return math.NaN()
	default:
		// This moves a float16's fields into a float64 and corrects the exponent's bias.
		return math.Ldexp(math.Float64frombits(bits>>15<<63|bits&0x7FFF<<42), 1023-15)
	}
}
