package simd

import (
	"encoding/binary"
	"math"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

const (
	fp8NaN = 0x7F
	fp8Max = 448
	fp4Max = 6
)

func castPortable(dst, scales, src mem.Addr, n int, f layout.Format, global float32) {
	for at, block := 0, 0; at < n; at, block = at+f.Block(), block+1 {
		in := mem.Slice[uint16](src.Add(2*int64(at)), min(f.Block(), n-at))
		var top uint16
		for _, x := range in {
			if x &= bf16Abs; x <= bf16Inf {
				top = max(top, x)
			}
		}
		scale, factor := blockScale(fromBF16(top), f, global)
		if to := mem.Slice[byte](scales.Add(int64(block*f.ScaleBytes())), f.ScaleBytes()); len(to) == 1 {
			to[0] = byte(scale)
		} else {
			binary.NativeEndian.PutUint32(to, scale)
		}
		out := mem.Slice[byte](dst.Add(int64(f.RowBytes(at))), f.RowBytes(len(in)))
		for i, x := range in {
			// The conversion keeps the compiler from fusing the product with a sum.
			switch q := float32(fromBF16(x) * factor); {
			case f.Bits == 8:
				out[i] = toFP8(q)
			case i%2 == 0:
				out[i/2] = toFP4(q)
			default:
				out[i/2] |= toFP4(q) << 4
			}
		}
	}
}

// blockScale returns the bits of the scale of a block whose largest magnitude is a, and the
// factor that its values are multiplied by.
func blockScale(a float32, f layout.Format, global float32) (scale uint32, factor float32) {
	largest := float32(fp8Max)
	if f.Bits == 4 {
		largest = fp4Max
	}
	if f.Scale == layout.ScaleE4M3 {
		code := toFP8(float32(global * float32(a*(1/largest))))
		if s := fromFP8(code); s != 0 {
			factor = global / s
		}
		return uint32(code), factor
	}
	a = max(a, 1e-4)
	if scale = math.Float32bits(a * (1 / largest)); f.Scale == layout.ScaleFP32 {
		return scale, largest / a
	}
	const mantissa = 1<<23 - 1
	scale = (scale + mantissa) &^ mantissa
	if factor = 1 / math.Float32frombits(scale); f.Scale == layout.ScaleUE8M0 {
		scale >>= 23
	}
	return scale, factor
}

// roundSmall rounds q to a small format that has that many bits of fraction, and whose least normal
// number is 2^least. It returns the bits of the magnitude, which is at most largest.
//
// Let 2^e be |q| rounded down to a power of two, but at least 2^least. The format's spacing at q is
// FP32's spacing at 2^(e+23-fraction). So adding that power makes the hardware round, and leaves
// the count of steps in the low bits of the sum.
func roundSmall(q, largest float32, fraction uint32, least int) byte {
	size := min(math.Float32bits(q)&0x7FFFFFFF, math.Float32bits(largest))
	exponent := max(size>>23, uint32(127+least))
	sum := math.Float32bits(math.Float32frombits(size) + math.Float32frombits((exponent+23-fraction)<<23))
	return byte(sum + (exponent-uint32(127+least))<<fraction)
}

// toFP8 rounds q to E4M3.
func toFP8(q float32) byte {
	if q != q {
		return fp8NaN
	}
	return roundSmall(q, fp8Max, 3, -6) | byte(math.Float32bits(q)>>31<<7)
}

// toFP4 rounds q to E2M1.
func toFP4(q float32) byte {
	if q != q {
		q = fp4Max
	}
	return roundSmall(q, fp4Max, 1, 0) | byte(math.Float32bits(q)>>31<<3)
}

func fromFP8(code byte) float32 {
	if code&fp8NaN == fp8NaN {
		return float32(math.NaN())
	}
	return math.Float32frombits(uint32(code&0x80)<<24|uint32(code&0x7F)<<20) * 0x1p120
}
