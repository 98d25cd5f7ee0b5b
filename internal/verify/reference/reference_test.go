package reference

import (
	"fmt"
	"math"
	"math/big"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: wanted %v, got %v", what, want, got)
	}
}

// twoRanks has experts 0 and 1 on rank 0, and 2, 3 and 4 on rank 1.
func twoRanks() *Layer {
	return &Layer{Ranks: 2, Experts: 5, TopK: 2, IDs: [][]int64{{4, 2, 0, -1, 2, 2}, {1, 2}}}
}

func TestPlacementWorkedByHand(t *testing.T) {
	l := twoRanks()
	l.Align = 4
	p := l.Place(1)
	equal(t, "rows by rank", p.Rows, []Row{{0, 0, 0, -1}, {1, 0, 2, -1}, {2, 1, 0, -1}})
	equal(t, "counts", p.Counts, []int32{4, 0, 1})
	equal(t, "ends by rank", p.ExpertEnds, []int32{4, 4, 8})
	equal(t, "sources' ends", p.SourceEnds, []int32{2, 3})
	equal(t, "spans", p.Spans, []int64{3, 3<<32 | 1, 0, 0, 1, 1 << 32})
	equal(t, "ids", []int64{p.LocalID(p.Rows[2], 0), p.LocalID(p.Rows[2], 1)}, []int64{-1, 0})
	equal(t, "weights", p.Weights(nil, p.Rows[2], []float32{5, 6}, false), []float32{0, 6})
	equal(t, "kept weights", p.Weights(nil, p.Rows[2], []float32{5, 6}, true), []float32{5, 6})

	l.ByExpert, l.Align = true, 3
	p = l.Place(1)
	equal(t, "rows by expert", p.Rows, []Row{{6, 0, 0, 0}, {0, 0, 0, 1}, {1, 0, 2, 0}, {2, 0, 2, 1}, {3, 1, 0, 1}})
	equal(t, "ends by expert", p.ExpertEnds, []int32{4, 6, 7})
	equal(t, "size and arrivals", []int{p.Size, p.Arrivals}, []int{9, 3})

	l.ExpertStride = 10
	equal(t, "ends at a stride", l.Place(1).ExpertEnds, []int32{4, 10, 21})
	equal(t, "dispatch layout", l.DispatchLayout(0, 2), DispatchLayout{[]byte{0, 1, 1, 0, 0, 1}, []int32{1, 2}, []int32{3}, []int32{1, 0, 3, 0, 1}})
}

func TestChecksNameTheFirstDifference(t *testing.T) {
	l := twoRanks()
	sent := func(source, token int) []byte { return []byte{byte(source), byte(token)} }
	sum := Combine{Layer: l, Rank: 1, Hidden: 1, Row: func(int, int, int) []uint16 { return []uint16{Narrow(1)} }}
	equal(t, "right rows", l.Place(1).CheckRows([]byte{0, 0, 0, 2, 1, 0}, 2, sent), nil)
	equal(t, "right sum", sum.Check([]uint16{Narrow(2)}), nil)
	for want, err := range map[string]error{
		"row 1 (token 2 of rank 0), byte 1: wanted 0x02, got 0x07": l.Place(1).CheckRows([]byte{0, 0, 0, 7, 9, 9}, 2, sent),
		"has 2 rows, but should have 3":                            l.Place(1).CheckRows([]byte{0, 0, 0, 2}, 2, sent),
		"token 0, value 0: wanted 2 (0x4000), got 3":               sum.Check([]uint16{Narrow(3)}),
		"has 0 combined rows":                                      sum.Check(nil),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("wanted an error with %q, got %v", want, err)
		}
	}
}

func TestTreesWorkedByHand(t *testing.T) {
	// In FP32, 1 vanishes beside huge. In BF16, it vanishes beside 256.
	const huge = 1 << 30
	for _, test := range []struct {
		name string
		tree Tree
		ids  []int64
		rows []float32
		want float32
	}{
		{"choices in order", Tree{}, []int64{2, 1, 0}, []float32{huge, -huge, 1}, 1},
		{"ranks ascend", Tree{Ranks: true}, []int64{2, 1, 0}, []float32{huge, -huge, 1}, 0},
		{"ranks by last choice", Tree{Ranks: true, ByLastChoice: true}, []int64{0, 2, 1, 0}, []float32{1, huge, -huge, 1}, 2},
		{"choices are not rounded", Tree{}, []int64{0, 0, 2}, []float32{256, 1, -256}, 1},
		{"a rank's sum is rounded", Tree{Ranks: true}, []int64{0, 0, 2}, []float32{256, 1, -256}, 0},
		{"ranks are not rounded", Tree{Ranks: true}, []int64{0, 1, 2}, []float32{256, 1, -256}, 1},
		{"the own node's choices are not rounded", Tree{Nodes: true}, []int64{0, 1, 2}, []float32{256, 1, -256}, 1},
		{"another node's choices are rounded", Tree{Nodes: true}, []int64{2, 0, 2}, []float32{256, -256, 1}, 0},
		{"a node's sum is rounded", Tree{Ranks: true, Nodes: true}, []int64{0, 1, 2}, []float32{256, 1, -256}, 0},
	} {
		l := &Layer{Ranks: 3, Experts: 3, TopK: len(test.ids), NodeOf: []int{0, 0, 1}, IDs: [][]int64{test.ids}, ByExpert: true, Tree: test.tree}
		sum := Combine{Layer: l, Hidden: 1, Row: func(_, _, choice int) []uint16 { return []uint16{Narrow(test.rows[choice])} }}
		var got [1]uint16
		sum.Token(got[:], 0)
		equal(t, test.name, Widen(got[0]), test.want)
	}
}

func TestMultiplyAddRoundsOnce(t *testing.T) {
	exact := func(weight, x, addend float32) float32 {
		sum := new(big.Float).SetPrec(1000).Mul(big.NewFloat(float64(weight)), big.NewFloat(float64(x)))
		rounded, _ := sum.Add(sum, big.NewFloat(float64(addend))).Float32()
		return rounded
	}
	try := func(t interface{ Fatalf(string, ...any) }, weight, x, addend float32) {
		sum := []float32{addend}
		if addRow(sum, weight, []float32{x}); sum[0] != exact(weight, x, addend) {
			t.Fatalf("%x * %x + %x: wanted %x, got %x", weight, x, addend, exact(weight, x, addend), sum[0])
		}
	}
	// These products are ties in FP32, which an addend too small for float64 breaks.
	for _, weight := range []float32{1 + 0x1p-23, 1 + 0x3p-23} {
		try(t, weight, 1.5, 0x1p-100)
		try(t, weight, 1.5, -0x1p-100)
	}
	rapid.Check(t, func(t *rapid.T) {
		try(t, rapid.Float32().Draw(t, "weight"), rapid.Float32().Draw(t, "x"), rapid.Float32().Draw(t, "addend"))
	})
}

func TestTypesWorkedByHand(t *testing.T) {
	for x, want := range map[float32]uint16{
		1: 0x3C00, -2: 0xC000, 65504: 0x7BFF, 65519: 0x7BFF, 65520: 0x7C00, -1e30: 0xFC00,
		1 + 0x1p-11: 0x3C00, 1 + 0x3p-11: 0x3C02, 0x1p-14: 0x0400, 0x1p-24: 1, 0x1p-25: 0, 0x3p-25: 2,
	} {
		equal(t, fmt.Sprint(x, " in FP16"), narrowFP16(float64(x)), want)
	}
	// A rank's sum of 2048 and 2 and 1 is 2048 in BF16, and 2052 in FP16.
	l := &Layer{Ranks: 2, Experts: 2, TopK: 4, IDs: [][]int64{{0, 0, 0, 1}}, ByExpert: true, Tree: Tree{Ranks: true}}
	for e, want := range map[Element]float32{BF16: 0, FP16: 4, FP32: 3} {
		var row, got [2]uint16
		sum := Combine{Layer: l, Hidden: 1, Element: e, Row: func(_, _, choice int) []uint16 {
			e.Set(row[:], 0, []float32{2048, 2, 1, -2048}[choice])
			return row[:]
		}}
		sum.Token(got[:], 0)
		equal(t, fmt.Sprint("the sum in type ", e), e.Get(got[:], 0), want)
	}
}

func TestFP8IsTheNearestCode(t *testing.T) {
	var values []float64
	for code := range 0x7F {
		values = append(values, math.Ldexp(float64(code&7+8*min(code>>3, 1)), max(code>>3, 1)-10))
	}
	for bits := range uint16(0x7F81) {
		x := min(float64(Widen(bits)), largestFP8)
		want, _ := slices.BinarySearch(values, x)
		if above, below := values[want]-x, x-values[max(want-1, 0)]; below < above || below == above && want%2 == 1 {
			want--
		}
		if got := [2]byte{fp8(Widen(bits)), fp8(-Widen(bits))}; got != [2]byte{byte(want), byte(want | 0x80)} {
			t.Fatalf("%g: wanted %#x, got %#x", x, want, got)
		}
	}
}

func TestNVFP4WorkedByHand(t *testing.T) {
	// The first block has the scale 2 * 3 / 6 = 1, and ties. The second is too small for any scale.
	row := make([]uint16, 18)
	for i, x := range []float32{3, -1.25, 0.125, 0.375, 0.875, 1.75, 2.5, -0.0625} {
		row[i] = Narrow(x)
	}
	row[16] = Narrow(1e-4)
	data, scales := CastNVFP4(nil, nil, row, 2)
	if want := []byte{0xC7, 0x20, 0x64, 0x86, 0, 0, 0, 0, 0}; !slices.Equal(data, want) || !slices.Equal(scales, []uint32{0x38}) {
		t.Errorf("got the values %x and the scales %x", data, scales)
	}
}

func TestCastWorkedByHand(t *testing.T) {
	row := make([]uint16, 130)
	row[0], row[1], row[2], row[128] = Narrow(896), Narrow(-2), NaN, Narrow(3)
	data, scales := Cast(nil, nil, row, PowerOfTwo)
	equal(t, "values", []byte{data[0], data[1], data[2], data[128]}, []byte{0x7E, 0xB8, 0x7F, 0x7C})
	equal(t, "scales", scales, []uint32{math.Float32bits(2), math.Float32bits(1.0 / 128)})
	_, scales = Cast(nil, nil, row, UE8M0)
	equal(t, "exponents", scales, []uint32{120<<8 | 128})
	data, _ = Cast(nil, nil, row, Plain)
	equal(t, "the largest of a plain block", data[128], 0x7E)
}
