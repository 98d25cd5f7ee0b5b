package reference

import "math"

// Scaling is a way to scale BF16 values into FP8.
type Scaling int

// The scalings of a cast.
const (
	// Plain maps a block's largest magnitude to the largest FP8 value.
	Plain Scaling = iota + 1
	// PowerOfTwo rounds the scale up to a power of two.
	PowerOfTwo
	// UE8M0 stores that as its exponent byte, four to a word, the first lowest.
	UE8M0
	// MX is UE8M0 for blocks of 32.
	MX
)

const largestFP8 = 448

// Cast appends a row's FP8 (e4m3fn) values to data, and its scale words to scales.
// Each block of 128 or 32 values, of which the last may be short, has a scale.
func Cast(data []byte, scales []uint32, row []uint16, scaling Scaling) ([]byte, []uint32) {
	castBlock := 128
	if scaling == MX {
		castBlock = 32
	}
	for block := 0; block*castBlock < len(row); block++ {
		values := row[block*castBlock : min((block+1)*castBlock, len(row))]
		scale, factor := scaleOf(values, scaling)
		for _, x := range values {
			data = append(data, fp8(Widen(x)*factor))
		}
		switch bits := math.Float32bits(scale); {
		case scaling < UE8M0:
			scales = append(scales, bits)
		case block%4 == 0:
			scales = append(scales, bits>>23)
		default:
			scales[len(scales)-1] |= bits >> 23 << (block % 4 * 8)
		}
	}
	return data, scales
}

// CastNVFP4 appends a row's E2M1 values to data, the first of a pair in the low half of a byte. It
// appends the E4M3 scale of each block of 16 values to scales, four to a word, the first lowest.
func CastNVFP4(data []byte, scales []uint32, row []uint16, global float32) ([]byte, []uint32) {
	for block := 0; block*16 < len(row); block++ {
		values := row[block*16 : min((block+1)*16, len(row))]
		code, factor := fp8(global*float32(largestOf(values)*(1.0/6))), float32(0)
		if scale := widenFP8(code); scale != 0 {
			factor = global / scale
		}
		for i, x := range values {
			if i%2 == 0 {
				data = append(data, 0)
			}
			data[len(data)-1] |= fp4(Widen(x)*factor) << (i % 2 * 4)
		}
		if block%4 == 0 {
			scales = append(scales, 0)
		}
		scales[len(scales)-1] |= uint32(code) << (block % 4 * 8)
	}
	return data, scales
}

// fp4 returns the code of the nearest E2M1 value, or of two the even one.
func fp4(x float32) (code byte) {
	if x != x {
		return 7
	}
	magnitudes := [...]float64{0, 0.5, 1, 1.5, 2, 3, 4, 6}
	for size := math.Abs(float64(x)); code < 7; code++ {
		if middle := (magnitudes[code] + magnitudes[code+1]) / 2; size < middle || size == middle && code%2 == 0 {
			break
		}
	}
	if math.Signbit(float64(x)) {
		code += 8
	}
	return code
}

func widenFP8(code byte) float32 {
	exponent, fraction, sign := int(code>>3&15), float64(code&7), 1-2*float64(code>>7)
	switch {
	case code&0x7F == 0x7F:
		return float32(math.NaN())
	case exponent == 0:
		return float32(sign * fraction / 512)
	}
	return float32(sign * math.Ldexp(1+fraction/8, exponent-7))
}

// largestOf returns the largest magnitude that is not NaN.
func largestOf(values []uint16) float32 {
	// Magnitudes are ordered as their bits are, and NaNs follow infinity.
	const infinity = 0x7F80
	var top uint16
	for _, x := range values {
		if x &= 0x7FFF; x <= infinity {
			top = max(top, x)
		}
	}
	return Widen(top)
}

// SwizzledAt returns the index of a row's scale word in tiles of 128 rows, given the words of a row.
// The tiles are stored as [tile][word][row mod 32][row mod 128 / 32].
func SwizzledAt(row, word, words int) int { return ((row/128*words+word)*32+row%32)*4 + row%128/32 }

// scaleOf returns a block's scale, and the factor that its values are taken by.
func scaleOf(values []uint16, scaling Scaling) (scale, factor float32) {
	largest := max(largestOf(values), 1e-4)
	scale = largest * (1.0 / largestFP8)
	if scaling == Plain {
		return scale, largestFP8 / largest
	}
	if fraction, exponent := math.Frexp(float64(scale)); fraction != 0.5 && largest <= math.MaxFloat32 {
		scale = float32(math.Ldexp(1, exponent))
	}
	return scale, 1 / scale
}

// fp8 rounds to the nearest e4m3fn value, with ties to even, and saturates.
func fp8(x float32) byte {
	bits := math.Float32bits(x)
	sign, size := byte(bits>>31<<7), bits&^(1<<31)
	switch magnitude := math.Float32frombits(size); {
	case x != x:
		return 0x7F
	case magnitude >= largestFP8:
		return sign | 0x7E
	case magnitude < 1.0/64:
		// Below the least normal value, the codes count steps of 2^-9.
		return sign | byte(math.RoundToEven(float64(magnitude)*512))
	}
	// Three of the fraction's 23 bits stay, and the exponent's bias goes from 127 to 7.
	return sign | byte((size+1<<19-1+size>>20&1)>>20-(127-7)<<3)
}
