package simd

import (
	"encoding/binary"
	"math"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// copyPortable works in pieces that stay in the first-level cache, so that only
// the first destination reads the source from memory.
func copyPortable(dsts []mem.Addr, src mem.Addr, bytes int64) {
	const pieceBytes = 16 << 10
	for at := int64(0); at < bytes; at += pieceBytes {
		for _, dst := range dsts {
			move(dst, src, at, min(at+pieceBytes, bytes))
		}
	}
}

// move copies the bytes at offsets from up to, but not including, to.
func move(dst, src mem.Addr, from, to int64) {
	copy(mem.Slice[byte](dst.Add(from), int(to-from)), mem.Slice[byte](src.Add(from), int(to-from)))
}

const (
	bf16Abs = 0x7FFF
	bf16Inf = 0x7F80
	bf16NaN = 0x7FFF
	fp8NaN  = 0x7F
	fp8Max  = 448
)

func fromBF16(x uint16) float32 { return math.Float32frombits(uint32(x) << 16) }

func toBF16(v float32) uint16 {
	if v != v {
		return bf16NaN
	}
	bits := math.Float32bits(v)
	return uint16((bits + 0x7FFF + bits>>16&1) >> 16)
}

func castPortable(dst, scales, src mem.Addr, n int, pow2 bool) {
	for at := 0; at < n; at += castBlock {
		in := mem.Slice[uint16](src.Add(2*int64(at)), min(castBlock, n-at))
		var top uint16
		for _, x := range in {
			if x &= bf16Abs; x <= bf16Inf {
				top = max(top, x)
			}
		}
		scale, factor := blockScale(max(1e-4, fromBF16(top)), pow2)
		binary.NativeEndian.PutUint32(mem.Slice[byte](scales.Add(int64(at/castBlock)*4), 4), math.Float32bits(scale))
		out := mem.Slice[byte](dst.Add(int64(at)), len(in))
		for i, x := range in {
			// The conversion keeps the compiler from fusing the product with a sum.
			out[i] = toFP8(float32(fromBF16(x) * factor))
		}
	}
}

// blockScale returns the scale of a block whose largest magnitude is a, and the
// factor that its values are multiplied by.
func blockScale(a float32, pow2 bool) (scale, factor float32) {
	scale = a * float32(1.0/fp8Max)
	if !pow2 {
		return scale, fp8Max / a
	}
	const mantissa = 1<<23 - 1
	scale = math.Float32frombits((math.Float32bits(scale) + mantissa) &^ mantissa)
	return scale, 1 / scale
}

// toFP8 rounds q to e4m3fn. A block's factor keeps |q| within a rounding error
// of 448, so nothing needs clamping.
//
// Let 2^e be |q| rounded down to a power of two, but at least FP8's smallest
// normal number, 2^-6. FP8's spacing at q is FP32's spacing at 2^(e+20), so
// adding that power makes the hardware round, and leaves the count of steps in
// the low bits of the sum.
func toFP8(q float32) byte {
	if q != q {
		return fp8NaN
	}
	bits := math.Float32bits(q)
	power := max(bits&0x7F800000, (127-6)<<23) + 20<<23
	sum := math.Float32bits(math.Float32frombits(bits&0x7FFFFFFF) + math.Float32frombits(power))
	return byte(sum+sum>>20-(127-6+20)<<3) | byte(bits>>24)&0x80
}
