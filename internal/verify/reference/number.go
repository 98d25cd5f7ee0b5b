package reference

import (
	"math"
	"sync"
)

// NaN is the one NaN that a sum gives in BF16 and in FP16, and NaN32 has its bits in FP32.
const (
	NaN   = 0x7FFF
	NaN32 = 0x7FFFFFFF
)

// Widen returns the value of a BF16.
func Widen(x uint16) float32 { return math.Float32frombits(uint32(x) << 16) }

// Narrow rounds to the nearest BF16, with ties to even.
func Narrow(x float32) uint16 {
	if x != x {
		return NaN
	}
	bits := math.Float32bits(x)
	return uint16((bits + 0x7FFF + bits>>16&1) >> 16)
}

// Element is the type of the rows that a combine sums. Rows are slices of 16-bit
// words whatever their type, so an FP32 value takes two, the low half first.
type Element uint8

// The types of row.
const (
	BF16 Element = iota
	FP16
	FP32
)

// Words returns the number of 16-bit words that a value takes.
func (e Element) Words() int { return 1 + int(e/FP32) }

// Get returns value i of a row.
func (e Element) Get(row []uint16, i int) float32 {
	switch e {
	case BF16:
		return Widen(row[i])
	case FP16:
		return fp16Values()[row[i]]
	}
	return math.Float32frombits(uint32(row[2*i+1])<<16 | uint32(row[2*i]))
}

// Set rounds x to the nearest value of the type, with ties to even, and makes that
// value i of a row.
func (e Element) Set(row []uint16, i int, x float32) {
	switch e {
	case BF16:
		row[i] = Narrow(x)
	case FP16:
		row[i] = narrowFP16(float64(x))
	default:
		bits := math.Float32bits(x)
		if x != x {
			bits = NaN32
		}
		row[2*i], row[2*i+1] = uint16(bits), uint16(bits>>16)
	}
}

// round returns the value of the type that is nearest to x.
func (e Element) round(x float32) float32 {
	var words [2]uint16
	e.Set(words[:], 0, x)
	return e.Get(words[:], 0)
}

// fp16Values has the value of every FP16, which has 5 bits of exponent and 10 of mantissa.
var fp16Values = sync.OnceValue(func() *[1 << 16]float32 {
	values := new([1 << 16]float32)
	for bits := range 1 << 15 {
		exponent, mantissa := bits>>10, float64(bits&1023)
		value := math.Ldexp(1024+mantissa, exponent-25)
		switch {
		case exponent == 0:
			value = math.Ldexp(mantissa, -24)
		case exponent == 31 && mantissa == 0:
			value = math.Inf(1)
		case exponent == 31:
			value = math.NaN()
		}
		values[bits], values[bits|1<<15] = float32(value), float32(-value)
	}
	return values
})

// narrowFP16 counts the steps of FP16 from zero up to the magnitude of x: 1024 for each
// power of two below it, and then those within its own.
func narrowFP16(x float64) uint16 {
	if x != x {
		return NaN
	}
	magnitude := min(math.Abs(x), 1<<16)
	exponent := math.Ilogb(max(magnitude, 0x1p-14))
	steps := uint16(exponent+14)<<10 + uint16(math.RoundToEven(math.Ldexp(magnitude, 10-exponent)))
	return steps | uint16(math.Float64bits(x)>>63)<<15
}

// widen appends the first n values of a row to dst.
func (e Element) widen(dst []float32, row []uint16, n int) []float32 {
	if e == BF16 {
		for _, x := range row[:n] {
			dst = append(dst, Widen(x))
		}
		return dst
	}
	for i := range n {
		dst = append(dst, e.Get(row, i))
	}
	return dst
}

// addRow adds weight times row to sum, rounding each result once.
func addRow(sum []float32, weight float32, row []float32) {
	row = row[:len(sum)]
	if weight == 1 {
		for i, x := range row {
			sum[i] += x
		}
		return
	}
	for i, x := range row {
		// The product is exact in float64. Rounding the sum first to float64 and
		// then to float32 can only go wrong if the first lands on a tie of the
		// second, and a tie has its low 28 bits clear.
		product, addend := float64(weight)*float64(x), float64(sum[i])
		result := product + addend
		if result-product != addend || result-addend != product {
			if math.Float64bits(result)<<36 == 0 {
				result = offTie(result, product, addend)
			}
		}
		sum[i] = float32(result)
	}
}

// offTie moves sum, the rounded a+b, one step towards the exact a+b.
func offTie(sum, a, b float64) float64 {
	part := sum - a
	switch rest := (a - (sum - part)) + (b - part); {
	case rest > 0:
		return math.Nextafter(sum, math.Inf(1))
	case rest < 0:
		return math.Nextafter(sum, math.Inf(-1))
	}
	return sum
}
