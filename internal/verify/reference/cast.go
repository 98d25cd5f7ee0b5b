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
)

const (
	castBlock  = 128
	largestFP8 = 448
)

// Cast appends a row's FP8 (e4m3fn) values to data, and its scale words to scales.
// Each block of 128 values, of which the last may be short, has a scale.
func Cast(data []byte, scales []uint32, row []uint16, scaling Scaling) ([]byte, []uint32) {
	for block := 0; block*castBlock < len(row); block++ {
		values := row[block*castBlock : min((block+1)*castBlock, len(row))]
		scale, factor := scaleOf(values, scaling)
		for _, x := range values {
			data = append(data, fp8(Widen(x)*factor))
		}
		switch bits := math.Float32bits(scale); {
		case scaling != UE8M0:
			scales = append(scales, bits)
		case block%4 == 0:
			scales = append(scales, bits>>23)
		default:
			scales[len(scales)-1] |= bits >> 23 << (block % 4 * 8)
		}
	}
	return data, scales
}

// scaleOf returns a block's scale, and the factor that its values are taken by.
func scaleOf(values []uint16, scaling Scaling) (scale, factor float32) {
	// Magnitudes are ordered as their bits are, and NaNs follow infinity.
	const infinity = 0x7F80
	var top uint16
	for _, x := range values {
		if x &= 0x7FFF; x <= infinity {
			top = max(top, x)
		}
	}
	largest := max(Widen(top), 1e-4)
	scale = largest * (1.0 / largestFP8)
	if scaling == Plain {
		return scale, largestFP8 / largest
	}
	if fraction, exponent := math.Frexp(float64(scale)); fraction != 0.5 && top != infinity {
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
