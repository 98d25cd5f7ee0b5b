package routing

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"regexp"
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

func parseNPY(data []byte) (*Table, error) {
	header, body, err := splitNPY(data[len(npyMagic):])
	if err != nil {
		return nil, err
	}
	descr, order, shape := npyDescr.FindStringSubmatch(header), npyOrder.FindStringSubmatch(header), npyShape.FindStringSubmatch(header)
	if descr == nil || order == nil || shape == nil {
		return nil, fmt.Errorf("the .npy header %.100q lacks a valid descr, fortran_order or shape; save the file again", strings.TrimSpace(header))
	}
	dtype := descr[1]
	if dtype == "" {
		return nil, errors.New("the array has named fields; save a plain array of ids")
	}
	if !npyType.MatchString(dtype) {
		return nil, fmt.Errorf("the array's type is %.20q, not an integer or a float of up to 64 bits; save the ids with astype('int64')", dtype)
	}
	size := int(dtype[2] - '0')
	t, err := npyTable(strings.Join(strings.Fields(shape[1]), " "), size, len(body))
	if err != nil {
		return nil, err
	}
	for i := range t.IDs {
		row, column, at := i/t.TopK, i%t.TopK, i
		if order[1] == "True" {
			at = column*t.Tokens + row
		}
		v := npyValue(dtype, body[at*size:][:size])
		if t.IDs[i], err = toID(v); err != nil {
			return nil, fmt.Errorf("element [%d, %d]: %.12g %w", row, column, v, err)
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

// npyTable allocates a table of the given shape, once the data is known to fill it.
func npyTable(shape string, size, bodyBytes int) (*Table, error) {
	dims := digits.FindAllString(shape, 3)
	if len(dims) == 1 {
		dims = append(dims, "1")
	}
	if len(dims) != 2 {
		return nil, fmt.Errorf("the array's shape is (%.60s); save one layer's ids with the shape (tokens, top-k)", shape)
	}
	// Floats cannot overflow here, and are exact at any size that a file can have.
	tokens, _ := strconv.ParseFloat(dims[0], 64)
	topK, _ := strconv.ParseFloat(dims[1], 64)
	switch need := tokens * topK * float64(size); {
	case tokens == 0 || topK == 0:
		return nil, fmt.Errorf("the array's shape is (%.60s), so it holds no ids; save at least one token", shape)
	case need > float64(bodyBytes):
		return nil, fmt.Errorf("the shape (%.60s) needs %.12g bytes of data, but the file has %d; it is cut short, so copy or save it again",
			shape, need, bodyBytes)
	case need < float64(bodyBytes):
		return nil, fmt.Errorf("the shape (%.60s) needs %.12g bytes of data, but the file has %d; save one array to a new file",
			shape, need, bodyBytes)
	}
	return &Table{Tokens: int(tokens), TopK: int(topK), IDs: make([]int64, bodyBytes/size)}, nil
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
