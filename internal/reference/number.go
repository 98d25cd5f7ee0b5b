package reference

import "math"

// NaN is the one NaN that a sum gives in BF16, and NaN32 has its bits in FP32.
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

// addRow adds weight times row to sum, rounding each result once.
func addRow(sum []float32, weight float32, row []uint16) {
	row = row[:len(sum)]
	if weight == 1 {
		for i, x := range row {
			sum[i] += Widen(x)
		}
		return
	}
	for i, x := range row {
		// The product is exact in float64. Rounding the sum first to float64 and
		// then to float32 can only go wrong if the first lands on a tie of the
		// second, and a tie has its low 28 bits clear.
		product, addend := float64(weight)*float64(Widen(x)), float64(sum[i])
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
