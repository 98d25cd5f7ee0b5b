package inputfile

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"testing"
)

func npyFile(version byte, dtype, fortran, shape string, body []byte) string {
	header := fmt.Sprintf("{'descr': %s, 'fortran_order': %s, 'shape': (%s), }   \n", dtype, fortran, shape)
	length := binary.LittleEndian.AppendUint32(nil, uint32(len(header)))
	if version == 1 {
		length = length[:2]
	}
	return npyMagic + string([]byte{version, 0}) + string(length) + header + string(body)
}

func encode(dtype string, ids []int64) []byte {
	float16 := map[int64]uint64{-1: 0xBC00, 2: 0x4000, 3: 0x4200, 5: 0x4500, 9: 0x4880, 17: 0x4C40, 200: 0x5A40}
	var body []byte
	for _, id := range ids {
		bits, ok := map[string]uint64{
			"f2": float16[id], "f4": uint64(math.Float32bits(float32(id))), "f8": math.Float64bits(float64(id)),
		}[dtype[1:]]
		if !ok {
			bits = uint64(id)
		}
		b := binary.LittleEndian.AppendUint64(nil, bits)[:dtype[2]-'0']
		if dtype[0] == '>' {
			slices.Reverse(b)
		}
		body = append(body, b...)
	}
	return body
}

func TestNPYForms(t *testing.T) {
	dtypes := []string{"|i1", "|u1"}
	for _, kind := range []string{"i2", "i4", "i8", "u2", "u4", "u8", "f2", "f4", "f8"} {
		dtypes = append(dtypes, "<"+kind, ">"+kind)
	}
	for _, dtype := range dtypes {
		odd := int64(-1)
		if dtype[1] == 'u' {
			odd = 200
		}
		ids, columns, quoted := []int64{5, 17, 2, 9, odd, 3}, []int64{5, 9, 17, odd, 2, 3}, "'"+dtype+"'"
		for version := byte(1); version <= 3; version++ {
			expectTable(t, npyFile(version, quoted, "False", "2, 3", encode(dtype, ids)), Table{2, 3, ids})
			expectTable(t, npyFile(version, quoted, "True", "2L, 3L", encode(dtype, columns)), Table{2, 3, ids})
			expectTable(t, npyFile(version, quoted, "False", "6,", encode(dtype, ids)), Table{6, 1, ids})
		}
	}
}

func TestNPYRefusals(t *testing.T) {
	file := func(dtype, shape string, body ...byte) string { return npyFile(1, dtype, "False", shape, body) }
	for data, want := range map[string]string{
		npyMagic + "\x02\x00\xFF\xFF\xFF\xFF{}":    "claims 4294967295 bytes, but only 2 follow",
		npyMagic + "\x04\x00\x00\x00\x00\x00":      "version 4.0",
		file("'|i1'", "-1, 2", 1, 2):               "lacks a valid",
		file("'|i1'", "2, 2", 1, 2, 3):             "needs 4 bytes of data, but the file has 3; it is cut short",
		file("'|i1'", "1, 2", 1, 2, 3):             "save one array",
		file("'<i8'", "4294967296, 4294967296", 1): "cut short",
		file("'|i1'", "0, 6"):                      "is empty",
		file("'|i1'", "", 1):                       "shape is ()",
		file("'|i1'", "1, 1, 2", 1, 2):             "one layer's ids",
		file("'|b1'", "1,", 1):                     `type is "|b1"`,
		file("'|O'", "1,", 1):                      `type is "|O"`,
		file("[('a', '|i1')]", "1,", 1):            "named fields",
		file("'|i1'", "2, 1", 1, 0xFE):             "element [1, 0]: -2 is negative",
		file("'<u4'", "1,", 255, 255, 255, 255):    "4294967295 is too large",
		file("'<f2'", "1,", 0, 0x38):               "0.5 is not a whole number",
		file("'<f2'", "1,", 0, 0x7C):               "write -1",
	} {
		expectError(t, data, want)
	}
}

func TestNPYCutAnywhereIsRefused(t *testing.T) {
	whole := npyFile(2, "'<i4'", "False", "2, 3", encode("<i4", small.IDs))
	for n := range len(whole) {
		if got, err := parse([]byte(whole[:n])); err == nil {
			t.Errorf("the first %d of %d bytes were read as %v", n, len(whole), got)
		}
	}
}
