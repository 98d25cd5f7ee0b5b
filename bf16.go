package shunter

import "math"

// BF16 is a bfloat16: the upper half of a float32. Combine sums rows of these, unless
// it is given another Element.
type BF16 uint16

// ToBF16 rounds to the nearest BF16, with ties to even, as Combine does.
func ToBF16(x float32) BF16 {
	if x != x {
		return 0x7FFF
	}
	bits := math.Float32bits(x)
	return BF16((bits + 0x7FFF + bits>>16&1) >> 16)
}

// Float32 returns the value of x.
func (x BF16) Float32() float32 { return math.Float32frombits(uint32(x) << 16) }
